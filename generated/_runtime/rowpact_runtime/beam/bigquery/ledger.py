"""A ledger in a table. Answers are inserted as they arrive."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import apache_beam as beam
from google.cloud import bigquery

from ...core.columns import Column
from ...core.engine import RunStopped
from ...core.ledger import ROLE, Entry
from .clients import client_for, quoted
from .inserts import insert
from .ownership import find_or_create, mark, require_own
from .reading import ReadRecords, Selection
from .schema import table_row, table_schema

ENTRY = ("key", "answered_at", "text", "status")
COLUMNS = (
    Column("shelf", "string", description="Names the model and the task."),
    Column("key", "string", description="A hash of the prompt."),
    Column("answered_at", "number", description="Seconds since 1970."),
    Column("text", "string"),
    Column("status", "string"),
    Column("lot", "string", description="Names the requests that were asked together."),
    Column("receipt", "string", description="Names the rows that were written together."),
    Column("written_at", "timestamp"),
)
RECALL = "SELECT key, answered_at, text, status FROM {table} WHERE shelf = @shelf AND lot = @lot"
# BigQuery refuses to delete rows that may still be in its streaming buffer.
PRUNE = """DELETE FROM {table} WHERE receipt NOT IN UNNEST(@kept)
AND written_at < TIMESTAMP_SUB(CURRENT_TIMESTAMP(), INTERVAL 90 MINUTE)"""


@dataclass(frozen=True)
class TableLedger:
    name: str
    kms_key: str | None = None

    def __str__(self) -> str:
        return self.name

    def claim(self, owner: str) -> None:
        label = mark(owner, ROLE)
        layout = {"schema": table_schema(COLUMNS), "clustering_fields": ["shelf", "lot"]}
        require_own(self.name, find_or_create(self.name, label, self.kms_key, **layout), label)

    def read(self, pipeline: Any, shelf: str) -> Any:
        selection = Selection(self.name, ENTRY, f"shelf = '{shelf}'")
        records = pipeline | "Read ledger" >> ReadRecords(selection)
        return records | "Entries" >> beam.Map(_entry)

    def record(self, shelf: str, entries: list[Entry], lot: str) -> str:
        receipt, now = uuid.uuid4().hex, datetime.now(UTC).isoformat()
        shared = {"shelf": shelf, "lot": lot, "receipt": receipt, "written_at": now}
        rows = [table_row(shared | dict(zip(ENTRY, e, strict=True)), COLUMNS) for e in entries]
        if invalid := insert(self.name, rows):
            raise RunStopped(f"cannot record answers in {self.name}: {invalid.popitem()[1]}")
        return receipt

    def recall(self, shelf: str, lot: str) -> Iterator[Entry]:
        wanted = {"shelf": shelf, "lot": lot}.items()
        parameters = [bigquery.ScalarQueryParameter(name, "STRING", v) for name, v in wanted]
        return map(_entry, self._query(RECALL, parameters))

    def keep_only(self, receipts: list[Any]) -> None:
        self._query(PRUNE, [bigquery.ArrayQueryParameter("kept", "STRING", receipts)])

    def _query(self, sql: str, parameters: list[Any]) -> Any:
        config = bigquery.QueryJobConfig(query_parameters=parameters)
        query = sql.format(table=quoted(self.name))
        return client_for(self.name).query_and_wait(query, job_config=config)


def _entry(record: Any) -> Any:
    return tuple(record[name] for name in ENTRY)
