name: check_image
description: The job that check_image.sh builds and runs.

input:
  text: string

steps:
  - {name: clean, python: "check_image_step.py:tidy", requirements: [humanize], output: {body: string}}
  - {name: parts, split: body, into: part, characters: 12}
  - name: classify
    prompt: "Review: {{ part }}"
    output:
      sentiment: {type: string, enum: [positive, negative]}

targets:
  local:
    platform: beam
    source: {type: inline, rows: [{text: tasty}, {text: it broke}, {text: works as it should}]}
    sink: {type: jsonl, path: out/labels}
    model: {engine: keras, path: gemma.keras}
  dataflow:
    extends: local
    sink: {type: bigquery, table: my-project.shop.labels}
    model: {engine: openai, base_url: "https://models.example.com/v1", name: gemma}
    dataflow:
      project: my-project
      region: us-central1
      temp_location: gs://my-bucket/dataflow
      image: us-central1-docker.pkg.dev/my-project/ml/check-image
