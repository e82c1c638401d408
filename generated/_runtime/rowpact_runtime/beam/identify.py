"""Give each row an identity that is the same on every run, and reject repeated keys."""

from collections.abc import Iterator, Sequence
from typing import Any

import apache_beam as beam

from ..core.columns import Column
from ..core.identity import digest, identified, row_identity
from ..core.rows import Row
from .shuffle import Bucket, IntoBuckets


class Identify(beam.PTransform):
    def __init__(self, columns: Sequence[Column]) -> None:
        super().__init__()
        self.columns = columns

    def expand(self, rows: Any) -> Any:
        return (
            rows
            | beam.ParDo(_ByIdentity(self.columns))
            | beam.GroupByKey()
            | beam.FlatMap(_identified, self.columns).with_output_types(Any)
        )


class _ByIdentity(IntoBuckets):
    def __init__(self, columns: Sequence[Column]) -> None:
        super().__init__("rows")
        self.columns = columns

    def process(self, row: Any) -> Any:
        # A row that lacks its key is rejected already, and needs no company.
        identity = row_identity(row, self.columns) or digest(ascii(row.place))
        return self.add(self.kind, identity, Row(row.values, row.place, row.reject, identity))


def _identified(bucket: Any, columns: Sequence[Column]) -> Iterator[Any]:
    _, group = bucket
    return identified(Bucket(group, "rows"), columns)
