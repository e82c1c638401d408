"""A table that batch runs merge into: staged rows are loaded beside it, and one MERGE applies them."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from google.api_core.exceptions import GoogleAPICallError, NotFound
from google.cloud import bigquery

from ...core.columns import Column
from ...core.compatibility import Contract
from ...core.engine import RunStopped
from ...core.identity import digest
from ..merge import Change
from .clients import client_for, quoted
from .ownership import LABEL, create, find, mark, require_own
from .schema import table_schema, type_name
from .table import Table

WORK_INFIX = "__rowpact_"
WORK_LIFETIME = timedelta(days=1)  # For the work tables of a run that was killed.
CLUSTERED_KEYS = 4  # BigQuery's limit.
RANGE_TYPES = {"integer": "INT64", "string": "STRING", "date": "DATE"}
# A key may have any number of rows, before and after, so keys delete and rows never match.
MERGE = """MERGE {table} AS target USING (
  SELECT FALSE AS _rowpact_delete, {columns} FROM {rows}
  UNION ALL
  SELECT TRUE, {keys_or_null} FROM (SELECT DISTINCT {keys} FROM {key_table})
) AS source ON source._rowpact_delete AND {matching}
WHEN MATCHED THEN DELETE
WHEN NOT MATCHED AND NOT source._rowpact_delete THEN INSERT ({columns}) VALUES ({values})"""


@dataclass(frozen=True)
class MergedTable(Table):
    shared_with: tuple[str, ...] = ()  # The other targets of the spec that write here.

    def check(self, owner: str, role: str) -> None:
        if table := find(self.name):
            labels = [mark(each, f"{role}-merge") for each in (owner, *self.shared_with)]
            if table.labels.get(LABEL) not in labels:
                require_own(self.name, table, labels[0])

    def claim(self, owner: str, role: str) -> None:
        """The first merge creates the table, since clustering needs its columns."""
        self.check(owner, role)

    def is_published(self) -> bool:
        return bool(find(self.name))

    def check_columns(self, columns: Sequence[Column]) -> None:
        if table := find(self.name):
            self._widened(table.schema, table_schema(columns))

    def stored_contract(self) -> Contract | None:
        held = find(self.name) and find(self._beside("contract"))
        rows = list(client_for(self.name).list_rows(held)) if held and held.schema else []
        return Contract.parse(rows[0]["contract"]) if rows else None

    def store_contract(self, contract: Contract, owner: str) -> None:
        """In a table of one row, since a description may be too short for it."""
        holder = Table(self._beside("contract"), self.staging, self.kms_key)
        if not find(holder.name):
            holder.claim(owner, "contract")
        with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
            print(json.dumps({"contract": contract.text()}), file=file, flush=True)
            schema = table_schema([Column("contract", "string")])
            holder.load([file.name], schema, datetime.now(UTC).strftime("%Y%m%dT%H%M%S%f"))

    def merge(self, change: Change, owner: str, role: str, run_id: str) -> None:
        client = client_for(self.name)
        with self._explained():
            table = self._prepared(change, owner, role)
            # A second call finds the first one's job, and its files may be gone by then.
            step = "add" if change.keys is None else "merge"
            job_id = f"rowpact-{run_id}-{step}-{digest(self.name)}"
            try:
                job = client.get_job(job_id, location=table.location)
            except NotFound:
                rows = keys = self._loaded("rows", change.rows, table.schema, owner, run_id)
                if change.keys is not None:
                    schema = table_schema(change.key_columns)
                    keys = self._loaded("keys", change.keys, schema, owner, run_id)
                sql, parameters = self._statement(table, change.key_columns, rows, keys)
                config = bigquery.QueryJobConfig(query_parameters=parameters)
                job = client.query(sql, config, job_id, location=table.location, job_retry=None)
            job.result()

    def discard(self, run_id: str) -> None:
        super().discard(run_id)
        for kind in ("rows", "keys"):
            with suppress(GoogleAPICallError):  # It expires.
                client_for(self.name).delete_table(self._work(kind, run_id), not_found_ok=True)

    def discard_all(self) -> None:
        super().discard_all()
        dataset, name = self.name.rsplit(".", 1)
        client = client_for(self.name)
        for table in client.list_tables(dataset):
            if table.table_id.startswith((f"{name}{WORK_INFIX}rows_", f"{name}{WORK_INFIX}keys_")):
                client.delete_table(table.reference, not_found_ok=True)

    def _prepared(self, change: Change, owner: str, role: str) -> Any:
        self.check(owner, role)
        wanted = table_schema(change.columns)
        if not (table := find(self.name)):
            keys = [key.name for key in change.key_columns if key.type != "number"]
            layout = {"clustering_fields": keys[:CLUSTERED_KEYS] or None}
            label, schema = mark(owner, f"{role}-merge"), self._widened([], wanted)
            return create(self.name, label, self.kms_key, schema=schema, **layout)
        if (schema := self._widened(table.schema, wanted)) != table.schema:
            table.schema = schema
            return client_for(self.name).update_table(table, ["schema"])
        return table

    def _widened(self, present: Sequence[Any], wanted: Sequence[Any]) -> list[Any]:
        """The table's fields, then those that it lacks. None is required, so that all may go."""
        fields = {field.name.lower(): field for field in present}
        for field in wanted:
            found = fields.get(field.name.lower())
            if found and type_name(found) != type_name(field):
                raise RunStopped(
                    f"{self.name} keeps earlier rows, which have {field.name} as "
                    f"{type_name(found)}, and the contract has {type_name(field)}: undo the change, "
                    "or name another sink and set `ledger` to the present one"
                )
            inner = self._widened(found.fields if found else [], field.fields)
            if not found or inner != list(found.fields):
                stored = (found or field).to_api_repr()
                stored = stored | {"mode": field.mode.replace("REQUIRED", "NULLABLE")}
                if inner:
                    stored["fields"] = [each.to_api_repr() for each in inner]
                fields[field.name.lower()] = bigquery.SchemaField.from_api_repr(stored)
        return list(fields.values())

    def _loaded(self, kind: str, files: list[str], schema: Any, owner: str, run_id: str) -> str:
        work = Table(self._work(kind, run_id), self.staging, self.kms_key)
        if not find(work.name):
            expires = datetime.now(UTC) + WORK_LIFETIME
            create(work.name, mark(owner, "work"), self.kms_key, schema=schema, expires=expires)
        if files:
            work.load(files, schema, run_id)
        return work.name

    def _statement(
        self, table: Any, key_columns: Sequence[Column], rows: str, key_table: str
    ) -> tuple[str, list[Any]]:
        names = [quoted(field.name) for field in table.schema]
        keys = [quoted(key.name) for key in key_columns]
        matching, parameters = [f"target.{key} = source.{key}" for key in keys], []
        if kind := RANGE_TYPES.get(key_columns[0].type):
            # BigQuery skips the blocks of a clustered table only for a filter on constants.
            ends = f"SELECT MIN({keys[0]}), MAX({keys[0]}) FROM {quoted(key_table)}"
            ((low, high),) = client_for(self.name).query_and_wait(ends)
            matching.append(f"target.{keys[0]} BETWEEN @low AND @high")
            parameters = [
                bigquery.ScalarQueryParameter("low", kind, low),
                bigquery.ScalarQueryParameter("high", kind, high),
            ]
        sql = MERGE.format(
            table=quoted(self.name),
            rows=quoted(rows),
            key_table=quoted(key_table),
            columns=", ".join(names),
            keys=", ".join(keys),
            keys_or_null=", ".join(name if name in keys else "NULL" for name in names),
            matching=" AND ".join(matching),
            values=", ".join(f"source.{name}" for name in names),
        )
        return sql, parameters

    def _beside(self, name: str) -> str:
        return f"{self.name}{WORK_INFIX}{name}"

    def _work(self, kind: str, run_id: str) -> str:
        return self._beside(f"{kind}_{digest(run_id)[:12]}")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except GoogleAPICallError as error:
            raise RunStopped(f"cannot merge into {self.name}: {error.message}") from error
