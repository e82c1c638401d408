"""Render a row into a prompt."""

import json
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from .columns import Image, Values
from .conditions import value_at


@dataclass(frozen=True)
class Slot:
    column: str
    truncate: int | None = None
    default: str | None = None
    fields: tuple[str, ...] = ()  # The way into an object: `risk.title` has the one field `title`.
    join: str | None = None  # What stands between the items of an array. Null items are left out.

    @property
    def path(self) -> str:
        return ".".join((self.column, *self.fields))


Prompt = tuple[str | Slot, ...]


def render(prompt: Prompt, row: Values) -> str:
    return "".join([part if isinstance(part, str) else _fill(part, row) for part in prompt])


def text_form(value: Any) -> str:
    """Text as it is, and anything else as compact JSON whose numbers have no exponent."""
    return value if isinstance(value, str) else _json_form(value)


def _fill(slot: Slot, row: Values) -> str:
    value = row[slot.column]
    if slot.fields:
        value = value_at(value, slot.fields)
    if slot.join is not None and value is not None:
        value = slot.join.join(text_form(item) for item in value if item is not None)
    return slot.default or "" if value is None else text_form(value)[: slot.truncate]


def _json_form(value: Any) -> str:
    if isinstance(value, float):
        return format(Decimal(repr(value + 0.0)), "f").removesuffix(".0")
    if isinstance(value, list):
        return "[" + ",".join(map(_json_form, value)) + "]"
    if isinstance(value, dict):
        return "{" + ",".join(f'"{name}":{_json_form(v)}' for name, v in value.items()) + "}"
    return repr(value) if isinstance(value, Image) else json.dumps(value, ensure_ascii=False)
