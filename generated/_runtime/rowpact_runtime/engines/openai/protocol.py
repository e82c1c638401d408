"""The bodies of requests and replies."""

import json
import zlib
from collections.abc import Sequence
from typing import Any

from ...core.columns import VALUE_KEYWORDS, without
from ...core.engine import Answer, Request, Task


def route(task: Task) -> str:
    return "embeddings" if task.format == "vector" else "chat/completions"


def request_body(task: Task, requests: Sequence[Request], server: str) -> dict[str, Any]:
    """`server` is the kind of server, as its list of models gives it. A chat has one request."""
    if task.format == "vector":
        return {"input": [request.prompt for request in requests], "encoding_format": "float"}
    ((key, prompt),) = requests
    limit = "max_completion_tokens" if server == "openai" else "max_tokens"
    return {
        "messages": task.messages(prompt),
        limit: task.parameters.max_tokens,
        **sampling(task, key),
        **_constraint(task, server),
    }


def sampling(task: Task, key: str) -> dict[str, Any]:
    parameters = task.parameters
    settings = {
        "temperature": parameters.temperature,
        "top_p": parameters.top_p,
        "top_k": parameters.top_k,
        "stop": list(parameters.stop) or None,
        # One seed for all would give equal prompts equal samples.
        "seed": None if parameters.seed is None else zlib.crc32(key.encode(), parameters.seed) >> 1,
    }
    return {name: value for name, value in settings.items() if value is not None}


def answer_schema(task: Task, server: str) -> dict[str, Any]:
    """A server enforces maxLength by cutting the text short, so the contract checks it instead."""
    return without(task.schema, VALUE_KEYWORDS if server == "databricks" else ("maxLength",))


def read_reply(task: Task, count: int, reply: Any) -> list[Answer]:
    """Raise ValueError, LookupError, TypeError or AttributeError on a malformed reply."""
    usage = reply.get("usage") or {}
    tokens_in = int(usage.get("prompt_tokens") or 0)
    if task.format == "vector":
        vectors = {item["index"]: item["embedding"] for item in reply["data"]}
        return [Answer(json.dumps(vectors[i]), "ok", tokens_in * (i == 0)) for i in range(count)]
    choice, tokens_out = reply["choices"][0], int(usage.get("completion_tokens") or 0)
    text, finish = choice["message"].get("content") or "", choice.get("finish_reason")
    if isinstance(text, list):  # Reasoning models answer in parts.
        text = "".join(part["text"] for part in text if part["type"] == "text")
    if not isinstance(text, str) or finish in ("error", "abort") or not (text or finish):
        raise ValueError("no answer")
    if finish == "content_filter" or choice["message"].get("refusal"):
        return [Answer("the model or its content filter refused", "model_error", tokens_in)]
    cut = finish in ("length", "model_length", "repetition")
    return [Answer(text, "truncated" if cut else "ok", tokens_in, tokens_out)]


def _constraint(task: Task, server: str) -> dict[str, Any]:
    if task.format == "json":
        schema = {"name": "answer", "strict": True, "schema": answer_schema(task, server)}
        return {"response_format": {"type": "json_schema", "json_schema": schema}}
    # The protocol has no way to hold plain text to a list, but these two servers have their own.
    choices = [choice for choice in task.schema.get("enum", ()) if choice is not None]
    if choices and server == "vllm":
        return {"structured_outputs": {"choice": choices}}
    if choices and server == "llamacpp":
        quoted = (json.dumps(choice, ensure_ascii=False) for choice in choices)
        return {"grammar": "root ::= " + " | ".join(quoted)}
    return {}
