name: review_sentiment
description: Label each review, and recommend a next step for the negative ones.

input:
  id: {type: string, key: true}
  text: {type: string, description: The review as the customer wrote it.}

steps:
  - name: classify
    system: You classify the sentiment of customer reviews.
    examples:
      - {input: {text: Good price and easy to use.}, output: {sentiment: positive}}
      - {input: {text: The battery died in two days.}, output: {sentiment: negative}}
      - {input: {text: I am not happy with it.}, output: {sentiment: negative}}
      - {input: {text: I love it.}, output: {sentiment: positive}}
    prompt: "{{ text }}"
    parameters: {max_tokens: 8}
    output:
      sentiment: {type: string, enum: [negative, positive]}

  - name: recommend
    when: {sentiment: negative}
    system: You advise a shop's support team. Say in one sentence what it should do for the customer.
    examples:
      - input: {text: The battery died in two days.}
        output: {recommendation: Apologise and send a new battery.}
      - input: {text: The strap broke and nobody replied to my email.}
        output: {recommendation: Call the customer today and offer a refund.}
    prompt: "Review: {{ text | truncate(2000) }}"
    parameters: {max_tokens: 64, stop: "\n"}
    output:
      recommendation: string

targets:
  local:
    platform: beam
    source: {type: csv, path: specs/data/reviews.csv}
    sink: {type: jsonl, path: out/review_sentiment}
    model: {engine: keras, preset: "hf://HuggingFaceTB/SmolLM2-135M-Instruct"}
  warehouse:
    platform: databricks-sql
    source: {type: table, name: main.shop.reviews}
    sink: {type: table, name: main.shop.review_sentiment}
    model: {endpoint: databricks-meta-llama-3-3-70b-instruct}
    models:
      classify: {endpoint: databricks-gemma-3-12b}
    databricks:
      warehouse_id: 0123456789abcdef
      schedule: {cron: "0 0 5 * * ?"}
      notifications: {on_failure: data@example.com}
  backfill:
    extends: warehouse
    platform: databricks-pyspark
    source: {type: table, name: main.shop.review_archive, where: "language = 'en'"}
    sink: {type: table, name: main.shop.review_archive_sentiment}
    max_calls: 5000000
    databricks: {}
  live:
    extends: warehouse
    sink: {type: streaming_table, name: main.shop.review_sentiment_live}
