"""Read a Delta table. One worker scans it, since only the log's reader knows its deleted rows."""

from collections.abc import Mapping, Sequence
from typing import Any

import apache_beam as beam

from ..core.columns import Column
from ..core.variables import VariableType
from ..io.delta_source import DeltaSource
from .flags import Flags


class ReadDelta(beam.PTransform):
    def __init__(self, source: DeltaSource, columns: Sequence[Column]) -> None:
        super().__init__()
        self.source, self.columns = source, columns

    def expand(self, pipeline: Any) -> Any:
        next(self.source.scan(self.columns), None)  # A wrong path or `where` stops the launch.
        return pipeline | beam.Impulse() | "Scan" >> beam.FlatMap(_rows, self.source, self.columns)


def bind_where(read: ReadDelta, flags: Flags, types: Mapping[str, VariableType]) -> ReadDelta:
    return ReadDelta(read.source.bound(flags.vars, types), read.columns)


def _rows(_: Any, source: DeltaSource, columns: Any) -> Any:
    return source.rows(columns)
