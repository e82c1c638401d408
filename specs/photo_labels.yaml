name: photo_labels
description: Label each photo of a sign with its colour and its shape.

input:
  path: {type: string, key: true}
  photo: image

steps:
  - name: label
    prompt: "{{ photo }}Which colour and which shape does the sign in this photo have?"
    parameters: {max_tokens: 48}
    output:
      colour: {type: string, enum: [red, green, blue, other]}
      shape: {type: string, enum: [circle, square, triangle, other]}

targets:
  local:
    platform: beam
    source: {type: files, path: specs/data/photos}
    sink: {type: csv, path: out/photo_labels}
    model: {engine: openai, base_url: "http://127.0.0.1:11434/v1", name: "gemma3:4b"}
  vllm:
    platform: beam
    source: {type: files, path: "gs://my-bucket/photos/**/*.jpg"}
    sink: {type: bigquery, table: my-project.roads.photo_labels}
    model:
      engine: vllm
      name: google/gemma-3-4b-it
      context: 4096
      token_secret: projects/my-project/secrets/hugging-face-token
    dataflow:
      project: my-project
      region: us-central1
      temp_location: gs://my-bucket/dataflow
      image: us-central1-docker.pkg.dev/my-project/ml/photo-labels
      gpu: {type: nvidia-l4}
  warehouse:
    platform: databricks-sql
    source: {type: table, name: main.roads.photos}  # `photo` is a BINARY column.
    sink: {type: table, name: main.roads.photo_labels}
    model: {endpoint: system.ai.gemma-3-12b}
