"""`mode: merge`: a run replaces the output and the rejects of the source rows that it read."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, cast

import apache_beam as beam

from ..core.columns import Column, Values
from ..core.keys import key_columns, key_identity, keyless_identity, usable_key
from ..core.rows import REJECT_COLUMNS, Row
from .accumulating import KeepRows
from .batch import Batch, Run, Staged

SOURCE_ROW = Column("source_row", "string", key=True, description="A hash of the source row's key.")
OUTPUT, REJECTS = "output", "rejects"


class Change(NamedTuple):
    """Delete a table's rows that have these keys, and add these rows, in one transaction."""

    rows: list[Any]  # Receipts of `stage`.
    keys: list[Any] | None  # Likewise. None stands for the keys of `rows`.
    columns: Sequence[Column]
    key_columns: Sequence[Column]


class MergingSink(Protocol):
    def check_columns(self, columns: Sequence[Column]) -> None:
        """Stop if the table stores one of them in a form that cannot take the new rows."""

    def merge(self, change: Change, owner: str, role: str, run_id: str) -> None:
        """Add the columns that the table lacks, and make the change. A runner may call it twice."""


@dataclass(frozen=True)
class Merge(KeepRows):
    """Rejects are added before their output goes, and cleared after it comes.

    So a run that fails or is killed may leave a row in both tables, and never in neither.
    """

    reject_columns = (*REJECT_COLUMNS, SOURCE_ROW)

    def check(self, batch: Batch) -> None:
        super().check(batch)
        cast(MergingSink, batch.sink).check_columns(batch.output)

    def reject_record(self, row: Row, withheld: Collection[str]) -> Values:
        return super().reject_record(row, withheld) | {SOURCE_ROW.name: row.identity}

    def publish_rejects(self, batch: Batch, staged: Staged, run_id: str) -> None:
        if staged.rejects:
            self._merge_rejects(batch, staged, None, run_id)

    def publish_output(self, batch: Batch, staged: Staged, run_id: str) -> None:
        if not staged.source_rows:
            return
        self.store_contract(batch)
        read = {role: [r for of, r in staged.read if of == role] for role in (OUTPUT, REJECTS)}
        change = Change(staged.output, read[OUTPUT], batch.output, key_columns(batch.input))
        cast(MergingSink, batch.sink).merge(change, batch.name, OUTPUT, run_id)
        self._merge_rejects(batch, staged, read[REJECTS], run_id)
        batch.sink.discard(run_id)
        batch.rejects.discard(run_id)

    def _merge_rejects(
        self, batch: Batch, staged: Staged, keys: list[Any] | None, run_id: str
    ) -> None:
        change = Change(staged.rejects, keys, self.reject_columns, [SOURCE_ROW])
        cast(MergingSink, batch.rejects).merge(change, batch.name, REJECTS, run_id)


class NoteKeys(beam.PTransform):
    """Stage the key of every row that the run read, whatever the steps go on to make of it."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run = run

    def expand(self, rows: Any) -> Any:
        batch, folder = self.run.batch, f"{self.run.flags.run_id}/keys"
        keys = key_columns(batch.input)
        rows = rows | "Name" >> beam.Map(_named, batch.input, keys, batch.withheld)
        usable = rows | "Keys" >> beam.FlatMap(_usable, keys)
        named = rows | "Hashes" >> beam.Map(lambda row: (0, {SOURCE_ROW.name: row.identity}))
        self.run.read += [
            usable | "Stage keys" >> _stage(batch.sink, OUTPUT, keys, folder),
            named | "Stage hashes" >> _stage(batch.rejects, REJECTS, [SOURCE_ROW], folder),
        ]
        return rows


@beam.ptransform_fn  # type: ignore[untyped-decorator]
def _stage(records: Any, sink: Any, role: str, columns: Any, folder: str) -> Any:
    return sink.stage(records, columns, folder) | "Label" >> beam.Map(lambda r: (role, r))


def _named(row: Any, columns: Any, keys: Any, withheld: Any) -> Any:
    """A row that broke `input` has its key as the source spelled it, or has none."""
    if not row.reject:
        return row
    if key := usable_key(keys, row.values):
        return row._replace(identity=key_identity(keys, key))
    return row._replace(identity=keyless_identity(row, columns, withheld))


def _usable(row: Any, keys: Any) -> list[Any]:
    if not row.reject:
        return [(0, {key.name: row.values[key.name] for key in keys})]
    key = usable_key(keys, row.values)
    return [(0, key)] if key else []
