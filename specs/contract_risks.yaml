name: contract_risks
description: Find the risks in each PDF contract, and write a brief on the serious ones.

input:
  path: {type: string, key: true}
  text: string

steps:
  - name: clean
    python: "specs/steps/contracts.py:without_footers"
    output: {body: string}
  - {name: passages, split: body, into: passage, characters: 200}
  - name: read
    system: You list the risks that a passage of a contract puts on the customer.
    examples:
      - input: {passage: "The Customer pays a penalty of 500 euros for each day of delay."}
        output: {risks: [{title: Daily penalty for delay, severity: high}]}
      - input: {passage: "Notices are sent by post. The Supplier may read the Customer's files."}
        output:
          risks:
            - {title: Notices only by post, severity: low}
            - {title: Supplier may read files, severity: high}
    prompt: "Passage: {{ passage }}"
    parameters: {max_tokens: 160}
    output:
      risks:
        type: array
        items:
          type: object
          fields:
            title: {type: string, description: The risk in a few words.}
            severity: {type: string, enum: [low, high]}
  - {name: each, explode: risks, into: risk}
  - {name: serious, keep: {risk.severity: high}}
  - {name: together, collect: {titles: risk.title}}
  - name: brief
    prompt: "Warn a customer, in one sentence, of these risks:\n{{ titles | join('\n') }}"
    parameters: {max_tokens: 80}
    allow_truncated: true
    output: {brief: string}

targets:
  local:
    platform: beam
    source: {type: files, path: "specs/data/contracts/*.pdf"}  # The contracts are made up.
    sink: {type: jsonl, path: out/contract_risks, drop: [text, body]}
    model: {engine: keras, preset: "hf://HuggingFaceTB/SmolLM2-135M-Instruct"}
  volume:
    platform: databricks-pyspark
    source: {type: files, path: "/Volumes/main/legal/contracts/**/*.pdf"}
    sink: {type: table, name: main.legal.contract_risks, drop: [text, body]}
    model: {endpoint: system.ai.meta-llama-3-3-70b-instruct}
