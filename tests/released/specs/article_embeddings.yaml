name: article_embeddings
description: Embed help articles with GTE, for vector search.

input:
  id: {type: string, key: true}
  title: string
  body: string

steps:
  - name: index
    embed: "{{ title }}\n\n{{ body | truncate(20000) }}"
    output:
      embedding: {type: vector, dimensions: 1024}

targets:
  warehouse:
    platform: databricks-sql
    source: {type: table, name: main.help.articles}
    sink: {type: table, name: main.help.article_embeddings}
    model: {endpoint: databricks-gte-large-en}
