"""The steps of a batch that ask no model. Their rules are in `core`."""

from collections.abc import Iterator
from typing import Any

import apache_beam as beam

from ..core.conditions import column_of
from ..core.rows import HELD, Row
from ..core.stages import Collect, RowStep
from .batch import Run
from .shuffle import BUCKETS, Bucket, IntoBuckets
from .tally import TALLY, Counting

# What a list in the shuffle holds.
GATHERED, PASSING = "gathered", "passing"
COLLECT_BUCKETS = BUCKETS * 8  # A bucket's rows are sorted in memory, and a document is large.


class Apply(beam.PTransform):
    """A step that takes one row at a time: `split`, `explode`, `keep` or `python`."""

    def __init__(self, step: RowStep, run: Run) -> None:
        super().__init__()
        self.step, self.run = step, run

    def expand(self, rows: Any) -> Any:
        parts = rows | beam.ParDo(_Apply(self.step)).with_outputs(HELD, TALLY, main="rows")
        self.run.tallies.append(parts[TALLY])
        if getattr(self.step, "holds_without", None) is not None:
            # A source row goes round the steps of its pieces, straight to their `collect`.
            self.run.held = parts[HELD] | "Hold" >> beam.ParDo(_BySourceRow(()))
        return parts["rows"]


class CollectPieces(beam.PTransform):
    def __init__(self, step: Collect, run: Run) -> None:
        super().__init__()
        self.step, self.run = step, run

    def expand(self, rows: Any) -> Any:
        columns = tuple(map(column_of, self.step.arrays.values()))
        pieces = rows | "Bucket" >> beam.ParDo(_BySourceRow(columns))
        parts = (
            (self.run.held, pieces)
            | beam.Flatten()
            | beam.GroupByKey()
            | beam.ParDo(_Collect(self.step)).with_outputs(TALLY, main="rows")
        )
        self.run.tallies.append(parts[TALLY])
        return parts["rows"]


class _Apply(Counting):
    def __init__(self, step: RowStep) -> None:
        self.step = step

    def process(self, row: Any) -> Iterator[Any]:
        for each in self.step.run([row], self.counts):
            yield beam.TaggedOutput(HELD, each) if each.aside == HELD else each


class _BySourceRow(IntoBuckets):
    def __init__(self, collected: tuple[str, ...]) -> None:
        super().__init__(GATHERED, COLLECT_BUCKETS)
        self.collected = collected

    def process(self, row: Any) -> Any:
        if row.piece and row.is_live:
            row = row._replace(values={name: row.values[name] for name in self.collected})
        is_gathered = row.aside == HELD or (row.piece and not row.aside)
        return self.add(GATHERED if is_gathered else PASSING, row.identity, row)


class _Collect(Counting):
    def __init__(self, step: Collect) -> None:
        self.step = step

    def process(self, grouped: Any) -> Iterator[Any]:
        _, group = grouped
        yield from Bucket(group, PASSING)
        yield from self.step.run(sorted(Bucket(group, GATHERED), key=_order), self.counts)


def _order(row: Row) -> tuple[str, int, tuple[int, ...]]:
    """A held row has no indexes, so it comes just before its pieces."""
    return row.identity, row.copy, row.place.indexes
