"""Write CSV that is safe to open in a spreadsheet, and that reads back exactly.

Null is an empty field and empty text is "". A file whose formulas are not escaped has its names
in quotes, which tells our reader to take no apostrophe away.
"""

import codecs
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..core.columns import Column, Values
from ..core.prompts import text_form

# Text that has apostrophes already gets one more, so that taking one away always restores it.
FORMULA = re.compile(r"'*\s*[-=+@]")
NUMBER_OR_PHONE = re.compile(r"[-+][ (.]{0,2}[0-9][-0-9 ().,]*([eE][-+]?[0-9]+)?")
NEEDS_QUOTES = re.compile(r'[",\r\n]')
FIELD = re.compile(r',("(?:[^"]|"")*+"|[^,]*)')


@dataclass(frozen=True)
class Csv:
    escape_formulas: bool = True

    extension = ".csv"

    def encode(self, records: Sequence[Values], columns: Sequence[Column]) -> bytes:
        lines = [",".join(c.name if self.escape_formulas else in_quotes(c.name) for c in columns)]
        lines += [",".join(map(self._field, record.values())) for record in records]
        text = "\r\n".join(lines) + "\r\n"
        return text.encode("utf-8-sig")  # Without the mark, Excel misreads accents.

    def _field(self, value: Any) -> str:
        if value is None:
            return ""
        if not isinstance(value, str):
            value = str(value) if type(value) is int else text_form(value)
        elif self.escape_formulas and FORMULA.match(value) and not NUMBER_OR_PHONE.fullmatch(value):
            value = "'" + value  # Or a spreadsheet would run it as a formula.
        return in_quotes(value) if not value or NEEDS_QUOTES.search(value) else value


def format_of(file: str, opening: bytes) -> Csv | None:
    """How a sink wrote this file, if one did."""
    if os.path.basename(file).startswith("part-") and opening.startswith(codecs.BOM_UTF8):
        return Csv(escape_formulas=not opening.startswith(codecs.BOM_UTF8 + b'"'))
    return None


def as_written(written_by: Csv, text: str, fields: list[str]) -> list[str | None]:
    """The values behind a record that a sink wrote, from its text and its parsed fields."""
    if written_by.escape_formulas and "'" in text:
        fields = [f.removeprefix("'") if FORMULA.match(f) else f for f in fields]
    if '""' in text and "" in fields:
        typed = FIELD.findall(f",{text}")
        return [field if raw else None for field, raw in zip(fields, typed, strict=False)]
    return [field or None for field in fields]


def in_quotes(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'
