name: booking_details
description: Extract the details of restaurant booking requests as nested JSON.

input:
  id: {type: integer, key: true}
  text: string

steps:
  - name: extract
    system: You read requests for a restaurant table.
    examples:
      - input: {text: "Five of us on Sunday at 1pm, near the window please."}
        output: {people: 5, slot: {day: Sunday, time: 1pm}, wishes: [near the window]}
      - input: {text: "Could you fit in two people?"}
        output: {people: 2, slot: {day: null, time: null}, wishes: []}
    prompt: "Request: {{ text }}"
    parameters: {max_tokens: 96}
    output:
      people: {type: integer, minimum: 1, maximum: 500, nullable: true}
      slot:
        type: object
        description: When the guests come, in their own words.
        fields:
          day: {type: string, nullable: true}
          time: {type: string, nullable: true}
      wishes: {type: array, items: string, max_length: 5}

targets:
  local:
    platform: beam
    source: {type: jsonl, path: specs/data/bookings.jsonl}
    sink: {type: parquet, path: out/booking_details}
    model: {engine: keras, preset: "hf://HuggingFaceTB/SmolLM2-135M-Instruct"}
  server:
    extends: local
    sink: {type: csv, path: out/booking_details_server}
    model: {engine: openai, base_url: "http://127.0.0.1:8080/v1", name: smollm2}
  warehouse:
    platform: databricks-sql
    source: {type: table, name: main.restaurant.requests}
    sink: {type: table, name: main.restaurant.booking_details}
    model: {endpoint: databricks-meta-llama-3-3-70b-instruct}
