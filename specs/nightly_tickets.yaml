name: nightly_tickets
description: Route each day's support tickets, and keep the days before.

vars:
  inbox: specs/data/tickets
  env: dev
  day: {type: date, default: yesterday, timezone: Europe/Paris}

input:
  id: {type: integer, key: true}
  day: date
  text: string

steps:
  - name: route
    on_change: keep
    system: You route the support tickets of an online shop.
    examples: {file: specs/data/ticket_examples.jsonl}
    prompt: "{{ text | truncate(2000) }}"
    parameters: {max_tokens: 8}
    output:
      team: {type: string, enum: [billing, delivery, product]}

targets:
  dev:
    platform: beam
    source: {type: csv, path: "{{ vars.inbox }}/day={{ vars.day }}"}
    sink:
      type: parquet
      path: "out/{{ vars.env }}/teams"
      mode: replace_partitions
      partition_by: day
    model: {engine: keras, preset: "hf://HuggingFaceTB/SmolLM2-135M-Instruct"}
  prod:
    extends: dev
    vars: {inbox: inbox/tickets, env: prod}
    sink: {inherit: true, provenance: true}
    model:
      engine: openai
      base_url: http://127.0.0.1:8080/v1
      name: support-router
      price: {input: 0.1, output: 0.4}
    max_cost: 5
  warehouse:
    platform: databricks-sql
    vars: {env: prod}
    source: {type: table, name: "{{ vars.env }}.support.tickets", where: "day = {{ vars.day }}"}
    sink: {type: table, name: "{{ vars.env }}.support.teams", mode: merge}
    model: {endpoint: system.ai.gemma-3-12b}
    databricks:
      warehouse_id: 0123456789abcdef
      schedule: {cron: "0 30 2 * * ?", timezone: Europe/Paris}
