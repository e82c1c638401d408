"""A table that a stream appends to."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import apache_beam as beam

from ...core.columns import Column
from ...core.engine import RunStopped
from ..streaming.watch import Watch
from .clients import client_for
from .inserts import REQUEST_BYTES, REQUEST_ROWS, insert
from .ownership import LABEL, create, find, mark, require_own
from .schema import refusal, table_row, table_schema, type_name


@dataclass(frozen=True)
class StreamTable:
    name: str
    kms_key: str | None = None
    max_bytes = REQUEST_BYTES

    def check(self, owner: str, role: str, columns: Sequence[Column]) -> None:
        if table := find(self.name):
            self._added_fields(table, mark(owner, f"stream-{role}"), table_schema(columns))

    def prepare(self, owner: str, role: str, columns: Sequence[Column]) -> None:
        """Create the table. One that was made by hand, to partition it, must suit the contract."""
        label, wanted = mark(owner, f"stream-{role}"), table_schema(columns)
        table = find(self.name) or create(self.name, label, self.kms_key, schema=wanted)
        if added := self._added_fields(table, label, wanted):
            table.schema = [*table.schema, *added]
            client_for(self.name).update_table(table, ["schema"])

    def _added_fields(self, table: Any, label: str, wanted: Sequence[Any]) -> list[Any]:
        """What a table of ours must gain. Stop if the table still could not take the rows."""
        added = []
        if LABEL in table.labels:
            require_own(self.name, table, label)
            present = {field.name.lower() for field in table.schema}
            added = [_optional(field) for field in wanted if field.name.lower() not in present]
        if problem := next(_mismatches(wanted, [*table.schema, *added]), None):
            raise RunStopped(f"{self.name} {problem}: alter it, or choose another table")
        return added

    def write(self, records: Any, columns: Sequence[Column], watch: Watch) -> Any:
        return (
            records
            | "Batch" >> beam.BatchElements(REQUEST_ROWS, REQUEST_ROWS)
            | "Insert" >> beam.FlatMap(_insert, self.name, columns, watch)
        )


def _insert(records: Any, table: str, columns: Any, watch: Watch) -> Iterator[Any]:
    fitting = []
    for record in records:
        if why := refusal(record, columns, REQUEST_BYTES):
            yield record, why
        else:
            fitting.append(record)
    rows = [table_row(record, columns) for record in fitting]
    for index, why in watch.persist(partial(insert, table, rows)).items():
        yield fitting[index], why


def _optional(field: Any) -> Any:
    """BigQuery adds no required column to a table."""
    mode = field.mode.replace("REQUIRED", "NULLABLE")
    return type(field).from_api_repr(field.to_api_repr() | {"mode": mode})


def _mismatches(wanted: Sequence[Any], present: Sequence[Any]) -> Iterator[str]:
    unmatched = {field.name.lower(): field for field in present}
    for field in wanted:
        found = unmatched.pop(field.name.lower(), None)
        if not found:
            yield f"has no column {field.name}"
        elif type_name(found) != type_name(field):
            yield f"has {field.name} as {type_name(found)}, and the contract has {type_name(field)}"
        elif (found.mode, field.mode) == ("REQUIRED", "NULLABLE"):
            yield f"requires {field.name}, which the contract lets be null"
        else:
            yield from _mismatches(field.fields, found.fields)
    for field in unmatched.values():
        if field.mode == "REQUIRED" and not field.default_value_expression:
            yield f"requires {field.name}, which the contract lacks"
