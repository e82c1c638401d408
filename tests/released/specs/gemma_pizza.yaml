name: gemma_pizza
description: The job from Google's guide to Gemma on Dataflow, which completes one prompt.

input:
  prompt: string

steps:
  - name: complete
    prompt: "{{ prompt }}"
    parameters: {max_tokens: 32}
    allow_truncated: true
    output:
      completion: string

targets:
  local:
    platform: beam
    source:
      type: inline
      rows:
        - prompt: "Tell me the sentiment of the phrase 'I like pizza': "
    sink: {type: stdout}
    model: {engine: keras, path: models/gemma_2b.keras, chat: false}
  dataflow:
    extends: local
    sink: {type: jsonl, path: "gs://my-bucket/gemma_pizza"}
    model: {engine: keras, path: "gs://my-bucket/models/gemma_2b_en.keras", chat: false}
    dataflow:
      project: my-project
      region: us-central1
      temp_location: gs://my-bucket/dataflow
      image: us-central1-docker.pkg.dev/my-project/ml/gemma-pizza
      gpu: {type: nvidia-l4}
