"""A table that a batch run replaces whole: rows are staged as files, and one load job swaps them in."""

import json
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import apache_beam as beam
from apache_beam.io.filesystems import FileSystems
from google.api_core.exceptions import GoogleAPICallError, NotFound
from google.cloud import bigquery

from ...core.columns import Column, Values
from ...core.engine import RunStopped
from ...core.identity import digest
from ...core.rows import REJECT_COLUMNS, rejected
from ...core.steps import Reject
from ..batch import Batch
from ..oversize import reject_parts
from ..storage import delete, delete_folder, files_under, open_file
from .clients import client_for, quoted
from .ownership import create, find, mark, require_own
from .reading import Selection, records
from .schema import SYNONYMS, refusal, table_row, table_schema

ROW_BYTES = 99_000_000  # A load job's limit is 100 MB.
# A load job takes 10,000 files at most, however many bundles the runner makes.
STAGED_FILES = 64
STAGED_BY_A_RUN = r"-\d{8}T\d{6}Z-[0-9a-f]{6}/"


@dataclass(frozen=True)
class Table:
    name: str
    staging: str  # A folder, local or gs://.
    kms_key: str | None = None

    def __str__(self) -> str:
        return self.name

    def check(self, owner: str, role: str) -> None:
        if table := find(self.name):
            require_own(self.name, table, mark(owner, role))

    def claim(self, owner: str, role: str) -> None:
        # A new table has no schema until it is published, so no query mistakes it for empty output.
        label = mark(owner, role)
        require_own(self.name, find(self.name) or create(self.name, label, self.kms_key), label)

    def is_published(self) -> bool:
        return bool(client_for(self.name).get_table(self.name).schema)

    def count_rows(self) -> int:
        return client_for(self.name).get_table(self.name).num_rows or 0

    def stage(self, records: Any, columns: Sequence[Column], run_id: str) -> Any:
        return (
            records
            | "Encode" >> beam.FlatMap(_sharded_lines, columns)
            | beam.GroupByKey()
            | "Write" >> beam.Map(_write_shard, self._folder(run_id))
        )

    def publish(self, receipts: list[Any], columns: Sequence[Column], run_id: str) -> None:
        self.load(receipts, table_schema(columns), run_id)
        self.discard(run_id)

    def load(self, files: list[str], schema: Sequence[Any], run_id: str) -> None:
        client = client_for(self.name)
        # A second call finds the first one's job, and its files may be gone by then.
        job_id = f"rowpact-{run_id}-{digest(self.name)}"
        location = client.get_table(self.name).location
        try:
            job = client.get_job(job_id, location=location)
        except NotFound:
            job = self._load(sorted(files), schema, job_id=job_id, location=location)
        try:
            job.result()
        except GoogleAPICallError as error:
            raise RunStopped(f"{self.name} was left as it was: {error.message}") from error

    def discard(self, run_id: str) -> None:
        delete_folder(self._folder(run_id))

    def discard_all(self) -> None:
        """Remove what runs that were killed have staged."""
        staged = re.compile(re.escape(f"{self.staging}/{self.name}") + STAGED_BY_A_RUN)
        delete(filter(staged.match, files_under(self.staging)))

    def values(self, names: Sequence[str]) -> Iterator[Values]:
        """These columns of every published row."""
        if (table := find(self.name)) and table.schema:
            for stream in Selection(self.name, names, None).streams():
                yield from records(stream)

    def delete(self, rows: Sequence[Values]) -> None:
        """Delete the rows that match any of these, which come from `values`, in one statement."""
        self.discard_all()
        if not rows:
            return
        client, names = client_for(self.name), list(rows[0])
        standard = {old: new for new, old in SYNONYMS.items()}
        stored = client.get_table(self.name).schema
        types = {field.name: standard.get(field.field_type, field.field_type) for field in stored}
        matches, parameters = [], []
        for number, values in enumerate({tuple(row.values()) for row in rows}):
            own = {name: f"{name}_{number}" for name in names}
            matches.append(" AND ".join(f"{quoted(name)} = @{own[name]}" for name in names))
            parameters += [
                bigquery.ScalarQueryParameter(own[name], types[name], value)
                for name, value in zip(names, values, strict=True)
            ]
        sql = f"DELETE FROM {quoted(self.name)} WHERE {' OR '.join(matches)}"
        try:
            client.query_and_wait(
                sql, job_config=bigquery.QueryJobConfig(query_parameters=parameters)
            )
        except GoogleAPICallError as error:
            raise RunStopped(f"{self.name} was left as it was: {error.message}") from error

    def history_note(self) -> str:
        return (
            f"BigQuery's time travel and fail-safe keep the rows of {self.name} for up to 14 days."
        )

    def _folder(self, run_id: str) -> str:
        return f"{self.staging}/{self.name}-{run_id}"

    def _load(self, files: list[str], schema: Sequence[Any], **job: Any) -> Any:
        client = client_for(self.name)
        config = bigquery.LoadJobConfig(
            schema=schema,
            source_format="NEWLINE_DELIMITED_JSON",
            create_disposition="CREATE_NEVER",
            write_disposition="WRITE_TRUNCATE",
        )
        if self.kms_key:
            key = bigquery.EncryptionConfiguration(self.kms_key)
            config.destination_encryption_configuration = key
        if files and files[0].startswith("gs://"):
            return client.load_table_from_uri(files, self.name, job_config=config, **job)
        with tempfile.TemporaryFile() as whole:
            for file in files:
                with open_file(file) as part:
                    shutil.copyfileobj(part, whole)
            upload = {"size": whole.tell(), "rewind": True, "job_config": config}
            return client.load_table_from_file(whole, self.name, **upload, **job)


class FitTable(beam.PTransform):
    """Reject the rows that BigQuery cannot take, since one of them would fail the whole load."""

    def __init__(self, batch: Batch) -> None:
        super().__init__()
        self.columns = batch.output

    def expand(self, rows: Any) -> Any:
        return rows | beam.Map(_screened, self.columns)


def _screened(row: Any, columns: Any) -> Any:
    why = refusal(row.values, columns, ROW_BYTES) if row.is_live else None
    return rejected(row, Reject(None, "sink", why)) if why else row


def _sharded_lines(placed: Any, columns: Any) -> Iterator[tuple[int, bytes]]:
    _, whole = placed
    for record in reject_parts(whole, ROW_BYTES) if REJECT_COLUMNS[0] in columns else [whole]:
        line = json.dumps(table_row(record, columns), ensure_ascii=False).encode() + b"\n"
        yield zlib.crc32(line) % STAGED_FILES, line


def _write_shard(shard: Any, folder: str) -> str:
    number, lines = shard
    path = f"{folder}/{number}.jsonl"
    with FileSystems.create(path) as file:
        for line in lines:
            file.write(line)
    return path
