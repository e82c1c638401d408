name: question_embeddings
description: Embed support questions for search.

input:
  text: string

steps:
  - name: index
    embed: "{{ text }}"
    output:
      embedding: {type: vector, dimensions: 384}

targets:
  local:
    platform: beam
    source: {type: text, path: specs/data/questions.txt}
    sink: {type: parquet, path: out/question_embeddings}
    model: {engine: keras, preset: "hf://sentence-transformers/all-MiniLM-L6-v2"}
