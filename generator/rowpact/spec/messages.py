"""Put pydantic's errors in the spec's own terms."""

import re
from typing import Any

from pydantic_core import ErrorDetails

from rowpact.spec.problems import KeyPath, Problem, suggest

MAPPING, LIST, WHOLE = "a mapping of keys to values", "a list", "a whole number"
EXPECTED = {
    "bool": "true or false",
    "dict": MAPPING,
    "finite": "a finite number",
    "float": "a number",
    "int": WHOLE,
    "list": LIST,
    "model": MAPPING,
    "string": "text",
    "tuple": LIST,
}
# What people type from habit, where spelling gives no hint.
ALIASES = {
    "bigint": "integer",
    "bool": "boolean",
    "datetime": "timestamp",
    "dict": "object",
    "double": "number",
    "float": "number",
    "int": "integer",
    "list": "array",
    "money": "decimal",
    "ndjson": "jsonl",
    "numeric": "decimal",
    "str": "string",
    "struct": "object",
    "text": "string",
    "tsv": "csv",
}


def to_problem(error: ErrorDetails, data: Any) -> Problem:
    kind, context, value = error["type"], error.get("ctx", {}), error["input"]
    path = _path_in(data, error["loc"])
    subject = next((f"`{part}`" for part in reversed(path) if isinstance(part, str)), "the spec")
    if kind == "spec":
        at_key = context["at_key"] or "[key]" in error["loc"]
        return Problem((*path, *context["path"]), context["message"], at_key=at_key)
    if kind == "extra_forbidden":
        return Problem(path, value.message, at_key=True)
    if kind == "missing":
        return Problem((*path, error["loc"][-1]), f"`{error['loc'][-1]}` is missing")
    if kind == "union_tag_not_found":
        key = context["discriminator"].strip("'")
        return Problem((*path, key), f"`{key}` is missing")
    if kind == "union_tag_invalid":
        key = context["discriminator"].strip("'")
        return Problem((*path, key), _not_a_choice(key, context["tag"], context["expected_tags"]))
    if kind == "literal_error":
        return Problem(path, _not_a_choice(str(error["loc"][-1]), value, context["expected"]))
    if kind in ("too_short", "string_too_short"):
        return Problem(path, f"{subject} is empty")
    if re.search("_(type|parsing|number)$", kind) and (
        expected := EXPECTED.get(kind.split("_")[0])
    ):
        if value is None:
            expected += ", not empty"
        elif isinstance(value, str):
            expected += f", not `{value[:60]}`"
        return Problem(path, f"{subject} must be {expected}")
    return Problem(path, f"{subject} " + re.sub(r"^\w+ should", "must", error["msg"]))


def _not_a_choice(key: str, value: object, quoted_choices: str) -> str:
    choices = re.findall(r"'([^']*)'", quoted_choices)
    alias = ALIASES.get(str(value).lower())
    return f"unknown {key} `{str(value)[:60]}`; {suggest(alias if alias in choices else value, choices)}"


def _path_in(data: Any, location: KeyPath) -> KeyPath:
    """Keep the parts of a location that are in the file. The rest name the members of unions."""
    path: list[str | int] = []
    tagged = None
    for part in location:
        if isinstance(data, dict):
            is_tag = part in (data.get("platform"), data.get("type"), data.get("engine"))
            if is_tag and tagged is not data and part != location[-1]:
                tagged = data
                continue
            if part not in data:
                continue
        elif not (isinstance(data, list) and isinstance(part, int)):
            continue
        path.append(part)
        data = data[part]
    return tuple(path)
