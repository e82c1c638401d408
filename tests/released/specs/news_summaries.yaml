name: news_summaries
description: Summarise articles, as in Databricks' guide to batch inference.

input:
  text: string

steps:
  - name: summarise
    prompt: "Summarise this article in two sentences: {{ text }}"
    parameters: {max_tokens: 100, temperature: 0.7}
    allow_truncated: true
    output:
      response: string

targets:
  sql:
    platform: databricks-sql
    source: {type: table, name: main.news.articles}
    sink: {type: table, name: main.news.summaries}
    model: {endpoint: databricks-meta-llama-3-3-70b-instruct}
    limit: 1000
  pyspark:
    extends: sql
    platform: databricks-pyspark
    sink: {type: table, name: main.news.summaries_pyspark}
    databricks:
      cluster: {node_type: i3.2xlarge, workers: 2, runtime: 17.3.x-cpu-ml-scala2.13}
