name: review_stream
description: Label reviews as they arrive, and recommend a next step for the negative ones.

input:
  id: {type: string, key: true}
  text: {type: string, description: The review as the customer wrote it.}

steps:
  - name: classify
    system: You classify the sentiment of customer reviews.
    prompt: "Review: {{ text | truncate(4000) }}"
    parameters: {max_tokens: 8}
    output:
      sentiment: {type: string, enum: [positive, neutral, negative]}

  - name: recommend
    when: {sentiment: negative}
    system: You advise a shop's support team on what to do for an unhappy customer.
    prompt: "Review: {{ text | truncate(4000) }}"
    parameters: {max_tokens: 64}
    output:
      recommendation: {type: string, enum: [refund, replacement, call, apology]}
      urgent: {type: boolean, description: Whether someone may be hurt.}

targets:
  l4:
    platform: beam
    source: {type: pubsub, subscription: projects/my-project/subscriptions/reviews}
    sink: {type: bigquery, table: my-project.shop.review_labels}
    model: {engine: keras, path: "gs://my-bucket/models/gemma3_instruct_4b_text.keras"}
    dataflow:
      project: my-project
      region: us-central1
      temp_location: gs://my-bucket/dataflow
      image: us-central1-docker.pkg.dev/my-project/ml/review-stream
      gpu: {type: nvidia-l4}
      max_workers: 2
      service_account: reviews@my-project.iam.gserviceaccount.com
      labels: {team: support}
