"""A ledger in a table. Answers are inserted as they arrive."""

import json
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import apache_beam as beam
from google.cloud import bigquery

from ...core.columns import Column, Values
from ...core.engine import RunStopped
from ...core.ledger import ROLES, Entry, Namespaces
from .clients import client_for, quoted
from .inserts import insert
from .ownership import LABEL, create, find, mark, require_own
from .reading import Selection, records
from .schema import table_row, table_schema

# `shelf` is an entry's namespace and `lot` its shard, under the names that format 1 gave them.
COLUMNS = (
    Column("shelf", "string", description="Names the model and the task."),
    Column("key", "string", description="A hash of the prompt."),
    Column("answered_at", "number", description="Seconds since 1970."),
    Column("text", "string"),
    Column("status", "string"),
    Column("lot", "string", description="Names the requests that were asked together."),
    Column("receipt", "string", description="Names the rows that were written together."),
    Column("written_at", "timestamp"),
    # Format 2 adds these.
    Column("step", "string", nullable=True),
    Column("fingerprint", "string", nullable=True),
    Column("inputs", "string", nullable=True, description="A hash of the values in the prompt."),
    Column("source_rows", "array", items=Column("", "string"), description="Hashes of keys."),
    Column("max_tokens", "integer", nullable=True),
    Column("finish_reason", "string", nullable=True),
    Column("tokens_in", "integer", nullable=True),
    Column("tokens_out", "integer", nullable=True),
    Column("confidence", "number", nullable=True),
    Column("escaped_text", "string", nullable=True, description="As JSON, if it is not Unicode."),
)
FIELDS = ("answered_at", "escaped_text", *(name for name in Entry._fields if name != "at"))
RECALL = "SELECT {fields} FROM {table} WHERE shelf = @shelf"
# BigQuery refuses to delete rows that may still be in its streaming buffer.
PRUNE = """DELETE FROM {table} WHERE receipt NOT IN UNNEST(@kept)
AND written_at < TIMESTAMP_SUB(CURRENT_TIMESTAMP(), INTERVAL 90 MINUTE)"""


@dataclass(frozen=True)
class TableLedger:
    name: str
    kms_key: str | None = None
    shared_with: tuple[str, ...] = ()
    most_keys = 20_000  # They go into a filter, which may be a megabyte long.

    def __str__(self) -> str:
        return self.name

    def check(self, owner: str) -> None:
        if table := find(self.name):
            self._current_label(table, owner)

    def claim(self, owner: str) -> None:
        schema = table_schema(COLUMNS)
        if not (table := find(self.name)):
            layout = {"schema": schema, "clustering_fields": ["shelf", "lot"]}
            create(self.name, mark(owner, ROLES[0]), self.kms_key, **layout)
            return
        label = self._current_label(table, owner)
        present = {field.name for field in table.schema}
        added = [field for field in schema if field.name not in present]
        if added or table.labels[LABEL] != label:
            # One request changes both, so the table is in one format or the other.
            table.schema, table.labels = [*table.schema, *added], table.labels | {LABEL: label}
            client_for(self.name).update_table(table, ["schema", "labels"])

    def read(self, keys: Any, namespaces: Namespaces) -> Any:
        return (
            keys
            | "Open" >> beam.FlatMap(self._streams, namespaces)
            | beam.Reshuffle()
            | "Fetch" >> beam.FlatMap(_found)
        )

    def record(self, namespace: str, entries: list[Entry], shard: str) -> str:
        receipt, now = uuid.uuid4().hex, datetime.now(UTC).isoformat()
        shared = {"shelf": namespace, "lot": shard, "receipt": receipt, "written_at": now}
        rows = [table_row(shared | _record(entry), COLUMNS) for entry in entries]
        if invalid := insert(self.name, rows):
            raise RunStopped(f"cannot record answers in {self.name}: {invalid.popitem()[1]}")
        return receipt

    def recall(self, namespace: str, shard: str | None = None) -> Iterator[Entry]:
        sql, parameters = RECALL, [bigquery.ScalarQueryParameter("shelf", "STRING", namespace)]
        if shard:
            sql += " AND lot = @lot"
            parameters.append(bigquery.ScalarQueryParameter("lot", "STRING", shard))
        return map(_entry, self._query(sql, parameters))

    def reserve(self) -> AbstractContextManager[Callable[[], None]]:
        return nullcontext(lambda: None)

    def keep_only(self, receipts: list[Any]) -> None:
        self._query(PRUNE, [bigquery.ArrayQueryParameter("kept", "STRING", receipts)])

    def compact(self, published: Any) -> None:
        """BigQuery does this by itself."""

    def _current_label(self, table: Any, owner: str) -> str:
        for each in (owner, *self.shared_with):
            if table.labels.get(LABEL) in [mark(each, role) for role in ROLES]:
                return mark(each, ROLES[0])
        require_own(self.name, table, label := mark(owner, ROLES[0]))
        return label

    def _streams(self, keys: Any, namespaces: Namespaces) -> list[str]:
        """Namespaces and keys are hexadecimal, so they need no quoting."""
        where = f"shelf IN ({_listed(namespaces)})"
        if keys is None:
            return Selection(self.name, FIELDS, where).streams_with_repeats("written_at")
        if not keys:
            return []
        return Selection(self.name, FIELDS, f"{where} AND key IN ({_listed(keys)})").streams()

    def _query(self, sql: str, parameters: list[Any]) -> Any:
        config = bigquery.QueryJobConfig(query_parameters=parameters)
        query = sql.format(table=quoted(self.name), fields=", ".join(map(quoted, FIELDS)))
        return client_for(self.name).query_and_wait(query, job_config=config)


def _listed(hashes: Any) -> str:
    return ", ".join(f"'{each}'" for each in hashes)


def _found(stream: str) -> Iterator[Any]:
    return ((_entry(record), False) for record in records(stream))


def _record(entry: Entry) -> Values:
    # BigQuery cannot store half of a surrogate pair, and its escape would pass for an answer.
    text = entry.text.encode(errors="backslashreplace").decode()
    return entry._asdict() | {
        "answered_at": entry.at,
        "text": text,
        "escaped_text": None if text == entry.text else json.dumps(entry.text),
        "source_rows": list(entry.source_rows),
    }


def _entry(record: Any) -> Entry:
    fields = {name: record[name] for name in FIELDS if record[name] is not None}
    if escaped := fields.pop("escaped_text", None):
        fields["text"] = json.loads(escaped)
    fields["source_rows"] = tuple(fields.get("source_rows", ()))
    return Entry(at=fields.pop("answered_at"), **fields)
