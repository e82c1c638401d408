name: visits
description: One step of each kind that a ledger hashes in its own way.

input:
  id: {type: integer, key: true}
  at: {type: timestamp, key: true}
  text: string

steps:
  - name: classify
    system: Say how the visit went; use one word.
    prompt: "mood: {{ text }}"
    parameters: {max_tokens: 8, stop: "\n"}
    output:
      mood: {type: string, enum: [good, bad]}
  - name: extract
    prompt: "people: {{ text }}"
    output:
      people: {type: integer, maximum: 100}
  - name: reply
    when: {mood: bad}
    prompt: "reply: {{ at }}"
    allow_truncated: true
    parameters:
      temperature: 0.7
      stop: ['"""', "a; b", "it's {{ ${x}", "one that is long enough to be given a line of its own"]
    output:
      reply: string
  - name: embed
    embed: "embed: {{ text }}"
    output:
      vector: {type: vector, dimensions: 2}

quality: {max_reject_rate: 0.5}

targets:
  prod:
    platform: databricks-sql
    source: {type: table, name: main.released.source}
    sink: {type: table, name: main.released.visits}
    model: {endpoint: databricks-gemma-3-12b}
    models:
      extract: {endpoint: system.ai.meta-llama-3-3-70b-instruct}
      embed: {endpoint: databricks-gte-large-en, revision: "2"}
    max_calls: 100
