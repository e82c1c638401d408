name: ticket_triage
description: Route support tickets with Llama 3.1 70B on a provisioned endpoint.

input:
  id: {type: integer, key: true}
  body: {type: string, sensitive: true}

steps:
  - name: triage
    system: You route the support tickets of an online shop.
    prompt: "Ticket: {{ body | truncate(4000) }}"
    parameters: {max_tokens: 32}
    output:
      team:
        type: string
        enum: {billing: charges and refunds, delivery: late or lost parcels, product: anything else}
      urgent: {type: boolean, description: The customer needs an answer today.}

targets:
  provisioned:
    platform: databricks-pyspark
    source: {type: table, name: main.support.tickets}
    sink: {type: table, name: main.support.ticket_triage}
    model:
      endpoint: triage-llama-3-1-70b
      provisioned:
        entity: system.ai.meta_llama_v3_1_70b_instruct
        version: 2
        tokens_per_second: 6000
    max_calls: 2000000
