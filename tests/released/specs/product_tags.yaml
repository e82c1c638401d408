name: product_tags
description: Put each product of a catalogue in a category, and list its materials.

input:
  sku: {type: string, key: true}
  title: string
  details: {type: string, nullable: true}

steps:
  - name: tag
    system: You catalogue a shop's products.
    prompt: |-
      Title: {{ title }}
      Details: {{ details | default('none') | truncate(2000) }}
    parameters: {max_tokens: 96}
    output:
      category: {type: string, enum: [clothing, electronics, garden, kitchen, toys, other]}
      materials: {type: array, items: string, max_length: 5}

targets:
  t4:
    platform: beam
    source: {type: csv, path: "gs://my-bucket/catalogue/*.csv"}
    sink: {type: parquet, path: "gs://my-bucket/product_tags"}
    model: {engine: keras, path: "gs://my-bucket/models/gemma2_instruct_2b_en.keras"}
    dataflow:
      project: my-project
      region: us-central1
      temp_location: gs://my-bucket/dataflow
      image: us-central1-docker.pkg.dev/my-project/ml/product-tags
      gpu: {type: nvidia-tesla-t4}
  vllm:
    platform: beam
    source: {type: bigquery, table: my-project.shop.products, where: "status = 'on sale'"}
    sink: {type: bigquery, table: my-project.shop.product_tags}
    model:
      engine: vllm
      name: google/gemma-3-4b-it
      context: 4096
      token_secret: projects/my-project/secrets/hugging-face-token
    dataflow:
      project: my-project
      region: us-central1
      temp_location: gs://my-bucket/dataflow
      image: us-central1-docker.pkg.dev/my-project/ml/product-tags-vllm
      gpu: {type: nvidia-l4, count: 2}
