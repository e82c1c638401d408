"""Read the rows that the spec itself lists."""

from collections.abc import Sequence
from typing import Any

import apache_beam as beam

from ..core.columns import Column
from ..io.inline import InlineSource


class ReadInline(beam.PTransform):
    def __init__(self, source: InlineSource, columns: Sequence[Column]) -> None:
        super().__init__()
        self.source, self.columns = source, columns

    def expand(self, pipeline: Any) -> Any:
        return pipeline | beam.Create(list(self.source.read(self.columns))).with_output_types(Any)
