name: transcript_summary
description: Summarise a long meeting by noting each part, and then summarising the notes.

input:
  id: {type: string, key: true}
  transcript: string

steps:
  - {name: parts, split: transcript, into: part, tokens: 160, overlap: 20}
  - name: note
    prompt: "Say in one sentence what this part of a meeting decided.\n\n{{ part }}"
    parameters: {max_tokens: 60}
    allow_truncated: true
    output: {note: string}
  - {name: together, collect: {notes: note}}
  - name: summarise
    prompt: "Summarise these notes of a meeting in two sentences.\n\n{{ notes | join('\n') }}"
    parameters: {max_tokens: 100}
    allow_truncated: true
    output: {summary: string}

targets:
  local:
    platform: beam
    source: {type: jsonl, path: specs/data/transcripts.jsonl}  # The meetings are made up.
    sink: {type: jsonl, path: out/transcript_summary, drop: [transcript]}
    model: {engine: keras, preset: "hf://HuggingFaceTB/SmolLM2-135M-Instruct"}
