"""Call an endpoint, and read its reply.

ai_query gives no finish reason. So a text answer comes as the one field of a JSON object, which
does not parse if max_tokens cut it off.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace

from rowpact.platforms.databricks.spec import Endpoint
from rowpact.platforms.databricks.sql import (
    Cte,
    call,
    case,
    literal,
    long_literal,
    select,
    struct,
)
from rowpact.runtime.core.columns import VALUE_KEYWORDS, object_schema, without
from rowpact.runtime.core.steps import Step

LEDGER_VERSION = 1
TOO_LONG = "(?i)context.(length|window)|prompt token count|(prompt|input) is too long"
WITHHELD = "withheld: it may quote a sensitive column"
ENVELOPE, ENVELOPE_FIELD = "text", "answer"  # The name of a text step's schema, and of its field.
ENVELOPE_TOKENS = 10


def in_envelope(step: Step) -> bool:
    return step.format == "text" and not step.allow_truncated


def replies(
    step: Step, model: Endpoint, rows: str, kept: Sequence[str], prefix: str = ""
) -> list[Cte]:
    """From rows with _request, to the `kept` columns and what `outcome` reads."""
    bare = case([("""NOT startswith(_reply, '{"r":{')""", "get_json_object(_reply, '$.r')")])
    fields = (f"get_json_object(_reply, '$.r.{field}')" for field in ("result", "response"))
    parts = [
        f"{call('coalesce', *fields, bare)} AS _raw",
        "nullif(get_json_object(_reply, '$.r.errorMessage'), '') AS _error",
    ]
    ctes = [
        (f"{prefix}asked", select([*kept, f"{_reply(step, model)} AS _reply"], f"FROM {rows}")),
        (f"{prefix}replies", select(["*", *parts], f"FROM {prefix}asked")),
    ]
    if in_envelope(step):
        whole = select(["*", f"{_whole_text(step)} AS _whole"], f"FROM {prefix}replies")
        ctes.append((f"{prefix}opened", whole))
    return ctes


def outcome(step: Step) -> list[str]:
    """The columns _status and _answer. Unless the status is ok, the answer is what went wrong."""
    branches = [
        (f"_error RLIKE {literal(TOO_LONG)}", "'too_long'"),
        ("_error IS NOT NULL OR _raw IS NULL", "'model_error'"),
        *[("_whole IS NULL", "'truncated'")] * in_envelope(step),
    ]
    error = f"IF(_error IS NULL, NULL, {literal(WITHHELD)})" if step.sensitive else "_error"
    answer = call("coalesce", error, *["_whole"] * in_envelope(step), "_raw")
    return [f"{case(branches, literal('ok'))} AS _status", f"{answer} AS _answer"]


def request_hash(step: Step, model: Endpoint) -> str:
    """The ledger's key: the request, the model and its settings, and the row when sampling."""
    asking = [_model_parameters(step), step.parameters.stop, response_format(step)]
    settings = json.dumps([LEDGER_VERSION, model.identity(), *asking])
    parts = [literal(hashlib.sha256(settings.encode()).hexdigest()[:16])]
    parts += ["_row_id"] if step.parameters.temperature else []
    return f"sha2(concat({', '.join(parts)}, _request), 256)"


def response_format(step: Step) -> str | None:
    if in_envelope(step):
        field = replace(step.output[0], name=ENVELOPE_FIELD, nullable=False)
        title, schema = ENVELOPE, object_schema((field,))
    elif step.format == "json":
        title, schema = "answer", dict(step.task.schema)
    else:
        return None
    named = {"name": title, "schema": without(schema, VALUE_KEYWORDS), "strict": True}
    return json.dumps({"type": "json_schema", "json_schema": named}, ensure_ascii=False)


def max_tokens(step: Step) -> int:
    """What the endpoint is told. The envelope does not come out of the answer's share."""
    return step.parameters.max_tokens + ENVELOPE_TOKENS * in_envelope(step)


def _reply(step: Step, model: Endpoint) -> str:
    """The call, as JSON text: with failOnError off, endpoints return three different types."""
    arguments = [literal(model.endpoint), "_request", "failOnError => false"]
    if parameters := _model_parameters(step):
        arguments.append(f"modelParameters => {struct(**parameters)}")
    if schema := response_format(step):
        arguments.append("responseFormat =>\n  " + long_literal(schema).replace("\n", "\n  "))
    return f"to_json(named_struct('r', {call('ai_query', *arguments)}))"


def _whole_text(step: Step) -> str:
    """The text in the envelope, up to a `stop`. NULL if it was cut off before its end or one."""
    whole = f"get_json_object(_raw, '$.{ENVELOPE_FIELD}')"
    if not step.parameters.stop:
        return whole
    stopped = cut = f"""get_json_object(concat(_raw, '"}}'), '$.{ENVELOPE_FIELD}')"""
    for stop in map(literal, step.parameters.stop):
        whole, stopped = (call("substring_index", text, stop, "1") for text in (whole, stopped))
    return call("coalesce", whole, call("nullif", stopped, cut))


def _model_parameters(step: Step) -> dict[str, str]:
    if step.format == "vector":
        return {}
    given = replace(step.parameters, max_tokens=max_tokens(step))
    numbers = {key: getattr(given, key) for key in ("max_tokens", "temperature", "top_p", "top_k")}
    parameters = {key: literal(value) for key, value in numbers.items() if value is not None}
    if given.stop and not in_envelope(step):  # The endpoint would stop inside the envelope.
        parameters["stop"] = call("array", *map(literal, given.stop))
    return parameters
