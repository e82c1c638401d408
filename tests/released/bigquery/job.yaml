name: job
input:
  id:
    type: integer
    key: true
  text: string
steps:
- name: ask
  prompt: '{{ text }}'
  output:
    people:
      type: integer
      maximum: 100
- name: greet
  when:
    people: 4
  prompt: Greet {{ people }}
  parameters:
    temperature: 1
  output:
    greeting: string
targets:
  local:
    platform: beam
    source:
      type: jsonl
      path: rows.jsonl
    sink:
      type: bigquery
      table: my-project.shop.x
    model:
      engine: openai
      base_url: http://models.internal/v1
      name: m
quality:
  max_reject_rate: 1
