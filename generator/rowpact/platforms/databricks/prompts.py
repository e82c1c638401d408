"""A step's request in SQL. It gives the text of runtime/core/prompts.py."""

from collections.abc import Iterator, Mapping
from typing import Any

from rowpact.runtime.core.columns import Column
from rowpact.runtime.core.prompts import Slot
from rowpact.runtime.core.steps import Step
from rowpact.runtime.spark.sql import call, case, literal, long_literal, name, type_of

MOMENT_FORMAT = literal("yyyy-MM-dd'T'HH:mm:ss.SSSSSS'Z'")


def request(step: Step, columns: Mapping[str, Column], ending: str = "") -> str:
    """The text that the model gets, or NULL for a row that is rejected or that `when` skips."""
    texts = [
        long_literal(part) if isinstance(part, str) else slot_text(part, columns[part.column])
        for part in request_parts(step, ending)
    ]
    text = "concat(\n" + ", ".join(texts) + "\n)" if len(texts) > 1 else texts[0]
    return case([(is_asked(step, columns), text)])


def request_parts(step: Step, ending: str = "") -> list[str | Slot]:
    """ai_query takes one message, so the system text and the examples open it."""
    parts: list[str | Slot] = []
    for part in filter(None, (step.task.preamble(), *step.prompt, ending)):
        if parts and isinstance(parts[-1], str) and isinstance(part, str):
            parts[-1] += part
        else:
            parts.append(part)
    return parts


def is_asked(step: Step, columns: Mapping[str, Column]) -> str:
    conditions = (_is_among(columns[column], values) for column, values in step.when.items())
    return " AND ".join(["_reject IS NULL", *conditions])


def text_form(column: Column, value: str, depth: int = 1) -> str:
    """NULL for a NULL."""
    match column.type:
        case "string":
            return value
        case "number":
            return _number(value)
        case "timestamp":
            # Counted from the epoch, so that the session's time zone plays no part.
            epoch = "TIMESTAMP_NTZ '1970-01-01 00:00:00'"
            utc = call("timestampadd", "MICROSECOND", f"unix_micros({value})", epoch)
            return call("replace", call("date_format", utc, MOMENT_FORMAT), "'.000000'", "''")
        case "array" | "object":
            return f"to_json({value})" if _plain_json(column) else _built_json(column, value, depth)
        case "decimal":
            return f"try_cast({value} AS STRING)"  # A plain cast may write an exponent.
    return f"string({value})"


def slot_text(slot: Slot, column: Column) -> str:
    text = text_form(column, name(column.name))
    if slot.truncate:
        text = call("left", text, str(slot.truncate))
    return text if slot.default is None else call("coalesce", text, literal(slot.default))


def _is_among(column: Column, values: tuple[Any, ...]) -> str:
    members = [literal(value) for value in values if value is not None]
    if column.type in ("date", "timestamp", "decimal"):
        members = [f"CAST({member} AS {type_of(column)})" for member in members]
    is_null, is_member = f"{name(column.name)} IS NULL", call(f"{name(column.name)} IN ", *members)
    if None not in values:
        return is_member
    return f"({is_null} OR {is_member})" if members else is_null


def _number(value: str) -> str:
    """A cast writes 1.0E-4 or 1.25E7: move the point by the exponent."""
    text = f"string(abs({value}))"
    exponent = f"coalesce(try_cast(regexp_extract({text}, '[eE](.+)', 1) AS INT), 0)"
    digits = f"regexp_replace({text}, '[eE].+|[.]', '')"
    padded = call("concat", "repeat('0', -_e)", digits, "repeat('0', _e)")
    point = f"length(regexp_extract({text}, '[0-9]+', 0)) + greatest(_e, 0)"
    plain = call(
        "concat", call("left", padded, point), "'.'", call("substr", padded, f"{point} + 1")
    )
    trimmed = call("regexp_replace", plain, r"'[.]0*\\z|([.][0-9]*[1-9])0+\\z'", "'$1'")
    signed = call("concat", f"IF({value} < 0, '-', '')", trimmed)
    return call("transform", f"array({exponent})", f"_e -> {signed}") + "[0]"


def _plain_json(column: Column) -> bool:
    """to_json drops null fields, and has its own way with numbers and timestamps."""
    return all(
        part.type not in ("number", "decimal", "timestamp")
        and not any(field.nullable for field in part.fields)
        for part in parts_of(column)
    )


def parts_of(column: Column) -> Iterator[Column]:
    yield column
    for part in (column.items,) if column.items else column.fields:
        yield from parts_of(part)


def _built_json(column: Column, value: str, depth: int) -> str:
    if column.items:
        item = f"_item{depth}"
        items = call("transform", value, f"{item} -> {_json(column.items, item, depth + 1)}")
        return call("concat", "'['", call("array_join", items, "','"), "']'")
    parts = []
    for index, field in enumerate(column.fields):
        key = literal(f'{"," if index else "{"}"{field.name}":')
        parts += [key, _json(field, f"{value}.{name(field.name)}", depth)]
    return case([(f"{value} IS NOT NULL", call("concat", *parts, "'}'"))])


def _json(column: Column, value: str, depth: int) -> str:
    text = text_form(column, value, depth)
    if column.type in ("string", "decimal", "date", "timestamp"):
        return call("regexp_replace", f"to_json(array({text}))", r"'\\A\\[|\\]\\z'", "''")
    return call("coalesce", text, "'null'")
