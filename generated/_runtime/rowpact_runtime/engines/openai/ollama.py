"""Ollama's own routes. Its OpenAI routes cut a long prompt in silence, and only these can refuse."""

import json
from collections.abc import Sequence
from typing import Any

from ...core.engine import Answer, Request, Task
from .protocol import answer_schema, sampling


def ollama_route(task: Task) -> str:
    return "../api/embed" if task.format == "vector" else "../api/chat"


def ollama_body(task: Task, requests: Sequence[Request], server: str) -> dict[str, Any]:
    if task.format == "vector":
        return {"input": [request.prompt for request in requests], "truncate": False}
    ((key, prompt),) = requests
    return {
        "messages": task.messages(prompt),
        "options": {"num_predict": task.parameters.max_tokens, **sampling(task, key)},
        "format": answer_schema(task, server) if task.format == "json" else None,
        **dict.fromkeys(("stream", "truncate", "shift"), False),
    }


def read_ollama_reply(task: Task, count: int, reply: Any) -> list[Answer]:
    tokens_in = int(reply.get("prompt_eval_count", 0))
    if task.format == "vector":
        vectors = reply["embeddings"]
        return [Answer(json.dumps(vectors[i]), "ok", tokens_in * (i == 0)) for i in range(count)]
    text, tokens_out = reply["message"]["content"], int(reply.get("eval_count", 0))
    if not reply["done"]:
        raise ValueError("no answer")
    cut = reply.get("done_reason") == "length"
    return [Answer(text, "truncated" if cut else "ok", tokens_in, tokens_out)]
