"""Give each row an identity that is the same on every run, and reject repeated keys."""

from collections.abc import Iterator, Sequence
from typing import Any

import apache_beam as beam

from ..core.columns import Column
from ..core.identity import identified, row_identity


class Identify(beam.PTransform):
    def __init__(self, columns: Sequence[Column]) -> None:
        super().__init__()
        self.columns = columns

    def expand(self, rows: Any) -> Any:
        return (
            rows
            | beam.Map(_keyed, self.columns)
            | beam.GroupByKey()
            | beam.FlatMap(_identified, self.columns)
        )


def _keyed(row: Any, columns: Sequence[Column]) -> tuple[str, Any]:
    # A row that lacks its key is rejected already, and needs no company.
    return row_identity(row, columns) or str(row.place), row


def _identified(group: Any, columns: Sequence[Column]) -> Iterator[Any]:
    return identified(group[0], group[1], columns)
