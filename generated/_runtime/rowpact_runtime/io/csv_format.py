"""Write CSV that is safe to open in a spreadsheet."""

import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..core.columns import Column, Values
from ..core.prompts import text_form


@dataclass(frozen=True)
class Csv:
    extension = ".csv"

    def encode(self, records: Sequence[Values], columns: Sequence[Column]) -> bytes:
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow(column.name for column in columns)
        writer.writerows(map(_cell, record.values()) for record in records)
        return text.getvalue().encode("utf-8-sig")  # Without the mark, Excel misreads accents.


def _cell(value: Any) -> str:
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return "'" + value  # Or a spreadsheet would run it as a formula.
    return "" if value is None else text_form(value)
