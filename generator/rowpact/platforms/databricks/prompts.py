"""A step's request in SQL. It gives the text of runtime/prompts.py."""

from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

from rowpact.platforms.databricks.sql import call, case, literal, long_literal, name
from rowpact.runtime.core.columns import Column
from rowpact.runtime.core.prompts import Slot
from rowpact.runtime.core.steps import Step

MOMENT_FORMAT = literal("yyyy-MM-dd'T'HH:mm:ss.SSSSSS'Z'")


def request(step: Step, columns: Mapping[str, Column]) -> str:
    """The text that the model gets, or NULL for a row that is rejected or that `when` skips."""
    parts: list[str] = []
    pieces = filter(None, (step.task.preamble(), *step.prompt))
    for is_text, run in groupby(pieces, key=lambda piece: isinstance(piece, str)):
        if is_text:
            parts.append(long_literal("".join(map(str, run))))
        else:
            parts += [_slot(slot, columns[slot.column]) for slot in run if isinstance(slot, Slot)]
    conditions = ["_reject IS NULL", *(_is_among(columns[c], v) for c, v in step.when.items())]
    return case([(" AND ".join(conditions), call("concat", *parts) if parts[1:] else parts[0])])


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
    return f"CAST({value} AS STRING)"


def _slot(slot: Slot, column: Column) -> str:
    text = text_form(column, name(column.name))
    if slot.truncate:
        text = call("left", text, str(slot.truncate))
    return text if slot.default is None else call("coalesce", text, literal(slot.default))


def _is_among(column: Column, values: tuple[Any, ...]) -> str:
    prefix = f"{column.type.upper()} " if column.type in ("date", "timestamp") else ""
    members = [prefix + literal(value) for value in values if value is not None]
    tests = [f"{name(column.name)} IS NULL"] if None in values else []
    tests += [call(f"{name(column.name)} IN ", *members)] if members else []
    return f"({' OR '.join(tests)})" if tests[1:] else tests[0]


def _number(value: str) -> str:
    """A cast writes 1.0E-4 or 1.25E7: move the point by the exponent."""
    text = f"CAST(abs({value}) AS STRING)"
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
        part.type not in ("number", "timestamp") and not any(f.nullable for f in part.fields)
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
    if column.type in ("string", "date", "timestamp"):
        return call("regexp_replace", f"to_json(array({text}))", r"'\\A\\[|\\]\\z'", "''")
    return call("coalesce", text, "'null'")
