"""Rows written in the spec."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..core.columns import Column, Values
from ..core.rows import Place, Row, checked_row
from ..core.spellings import Spelling


@dataclass(frozen=True)
class InlineSource:
    rows: Sequence[Values]

    def read(self, columns: Sequence[Column]) -> Iterator[Row]:
        for number, values in enumerate(self.rows, 1):
            yield checked_row(columns, values, Place("inline", 0, "row", number), Spelling())
