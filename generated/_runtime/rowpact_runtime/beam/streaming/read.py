"""Read Pub/Sub messages as rows. A message that cannot be read is a reject."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import apache_beam as beam
from apache_beam.io.gcp.pubsub import ReadFromPubSub
from apache_beam.options.pipeline_options import StandardOptions
from google.cloud import pubsub

from ...core.columns import Column
from ...core.engine import RunStopped
from ...core.identity import digest
from ...core.rows import Place, Row, checked_row, unreadable_row
from ...io.records import object_reader
from ...io.source import FileSource
from .topic import looking_up


@dataclass(frozen=True)
class Subscription(FileSource):
    """`path` is its name. A message's keys and spellings are matched as a file's are."""

    format: str = "json"


class ReadMessages(beam.PTransform):
    def __init__(self, source: Subscription, columns: Sequence[Column]) -> None:
        super().__init__()
        self.source, self.columns = source, columns

    def expand(self, pipeline: Any) -> Any:
        runner = pipeline.pipeline.options.view_as(StandardOptions).runner
        if "dataflow" not in runner.lower() and not os.environ.get("PUBSUB_EMULATOR_HOST"):
            raise RunStopped(
                f"{runner} acknowledges each message before it is handled, and so can lose it: "
                "run on Dataflow, or set PUBSUB_EMULATOR_HOST"
            )
        with looking_up(self.source.path), pubsub.SubscriberClient() as client:
            client.get_subscription(subscription=self.source.path)
        return (
            pipeline
            | "Pull" >> ReadFromPubSub(subscription=self.source.path, with_attributes=True)
            | "Parse" >> beam.ParDo(_Parse(self.source, self.columns))
        )


class _Parse(beam.DoFn):
    def __init__(self, source: Subscription, columns: Sequence[Column]) -> None:
        self.source, self.columns = source, columns

    def setup(self) -> None:
        is_json = self.source.format == "json"
        self.read = object_reader(self.source, self.columns) if is_json else self._text_row

    def process(self, message: Any) -> Iterator[Any]:
        message_id = message.message_id or ""
        place = Place(
            self.source.path, 0, "message", int(message_id) if message_id.isdigit() else 0
        )
        try:
            text = message.data.decode("utf-8-sig")
            row = self.read(text, place)
        except UnicodeDecodeError:
            text = message.data.decode(errors="backslashreplace")
            row = unreadable_row(self.columns, text, place, "not UTF-8 text")
        if row.reject and any(
            row.values.get(c.name) is None for c in self.columns if not c.nullable
        ):
            # The value may be there under another name, and the message cannot be read again.
            whole = unreadable_row(self.columns, text, place, "")
            row = row._replace(values=row.values | whole.values)
        yield row._replace(identity=message_id or digest(repr(message.data)))

    def _text_row(self, text: str, place: Place) -> Row:
        found = {self.columns[0].name: text or None}
        return checked_row(self.columns, found, place, self.source.spelling)
