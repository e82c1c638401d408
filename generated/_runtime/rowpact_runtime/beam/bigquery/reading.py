"""Read a table in parallel through the Storage Read API."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Any

import apache_beam as beam
from google.api_core.exceptions import InvalidArgument
from google.cloud import bigquery

from ...core.columns import Values
from .clients import client_for, quoted, read_client

# A row's own time is from before its insert, which may have been retried for a while.
MARGIN = timedelta(hours=2)


@dataclass(frozen=True)
class Selection:
    table: str
    fields: Sequence[str]
    where: str | None
    limit: int | None = None
    keys: Sequence[str] = ()

    def streams(self, dry_run: bool = False) -> list[str]:
        client = client_for(self.table)
        table = client.get_table(self.table)
        # The API reads no view or external table, and takes only a simple `where` and no limit. And
        # only a query is sure to see fresh inserts.
        if table.table_type == "TABLE" and not (table.streaming_buffer or self.limit):
            with suppress(InvalidArgument):
                where = self.where or ""
                return _open(client, table, selected_fields=self.fields, row_restriction=where)
        job = client.query(self._query(), bigquery.QueryJobConfig(dry_run=dry_run))
        if dry_run:
            return []
        job.result()
        return _open(client, job.destination)

    def streams_with_repeats(self, written_at: str) -> list[str]:
        """For a table too large for a query, whose result may be 10 GB: only fresh inserts go
        through one. A row may come twice. `written_at` is the column with each row's time."""
        client = client_for(self.table)
        table = client.get_table(self.table)
        streams = _open(client, table, selected_fields=self.fields, row_restriction=self.where)
        if table.streaming_buffer:
            oldest = table.streaming_buffer.oldest_entry_time or datetime.now(UTC)
            fresh = f"{quoted(written_at)} >= TIMESTAMP '{(oldest - MARGIN).isoformat()}'"
            streams += replace(self, where=f"({self.where}) AND {fresh}").streams()
        return streams

    def _query(self) -> str:
        query = f"SELECT {_listed(self.fields)} FROM {quoted(self.table)}"
        query += f" WHERE (\n{self.where}\n)" if self.where else ""
        if self.limit:  # A table has no order, and hashes give the same rows on every run.
            orders = filter(None, (self.keys, self.fields))
            hashes = (f"FARM_FINGERPRINT(TO_JSON_STRING(STRUCT({_listed(o)})))" for o in orders)
            query += f" ORDER BY {', '.join(hashes)} LIMIT {self.limit}"
        return query


class ReadRecords(beam.PTransform):
    def __init__(self, selection: Selection) -> None:
        super().__init__()
        self.selection = selection

    def expand(self, pipeline: Any) -> Any:
        return (
            pipeline
            | beam.Impulse()
            | "Open" >> beam.FlatMap(lambda _, selection: selection.streams(), self.selection)
            | beam.Reshuffle()
            | "Fetch" >> beam.FlatMap(records)
        )


def _listed(fields: Sequence[str]) -> str:
    return ", ".join(map(quoted, fields))


def _open(client: Any, table: Any, **options: Any) -> list[str]:
    wanted = {"table": table.to_bqstorage(), "data_format": "ARROW", "read_options": options}
    parent = f"projects/{client.project}"
    session = read_client().create_read_session(parent=parent, read_session=wanted)
    return [stream.name for stream in session.streams]


def records(stream: str) -> Iterator[Values]:
    for page in read_client().read_rows(stream).rows().pages:
        yield from page.to_arrow().to_pylist()
