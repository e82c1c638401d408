"""Send each row of a stream to the output or to the rejects."""

from collections.abc import Iterator
from typing import Any, NoReturn

import apache_beam as beam
from apache_beam.metrics import Metrics

from ...core.engine import RunStopped
from ...core.rows import REJECT_COLUMNS, Place, Row, reject_record
from ...core.steps import Reject
from ..oversize import reject_parts
from ..tally import NAMESPACE
from .stream import Stream
from .watch import Watch

OUTPUT, REJECTED = "output", "rejected"


class Deliver(beam.PTransform):
    def __init__(self, stream: Stream) -> None:
        super().__init__()
        self.stream = stream

    def expand(self, rows: Any) -> Any:
        stream, watch = self.stream, self.stream.watch(rows.pipeline)
        columns, withheld = stream.output, stream.withheld
        stream.sink.prepare(stream.name, OUTPUT, columns)
        stream.rejects.prepare(stream.name, "rejects", REJECT_COLUMNS)
        sort = beam.FlatMap(_sort, withheld, columns).with_outputs(REJECTED, main=OUTPUT)
        parts = rows | "Sort" >> sort
        refused = (
            parts[OUTPUT]
            | "Write output" >> _write(stream.sink, columns, watch)
            | "Refused" >> beam.Map(_sink_reject, withheld)
        )
        return (
            (parts[REJECTED], refused)
            | "Rejects" >> beam.Flatten()
            | "Fit" >> beam.FlatMap(_counted_parts, stream.rejects.max_bytes)
            | "Write rejects" >> _write(stream.rejects, REJECT_COLUMNS, watch)
            | "Lose nothing" >> beam.Map(_stop, watch)
        )


@beam.ptransform_fn  # type: ignore[untyped-decorator]
def _write(records: Any, sink: Any, columns: Any, watch: Watch) -> Any:
    return sink.write(records, columns, watch)


def _sort(row: Any, withheld: frozenset[str], columns: Any) -> Iterator[Any]:
    if not row.piece:
        Metrics.counter(NAMESPACE, "rows_in").inc()
    if row.aside:
        Metrics.counter(NAMESPACE, "dropped").inc()
    elif row.reject:
        yield beam.TaggedOutput(REJECTED, reject_record(row, withheld))
    else:
        yield {column.name: row.values[column.name] for column in columns}


def _sink_reject(refused: Any, withheld: frozenset[str]) -> Any:
    record, why = refused
    return reject_record(Row(record, Place("", 0, "", 0), Reject(None, "sink", why)), withheld)


def _counted_parts(reject: Any, limit: int) -> Any:
    Metrics.counter(NAMESPACE, f"rejected.{reject['reason']}").inc()
    return reject_parts(reject, limit)


def _stop(refused: Any, watch: Watch) -> None:
    _, why = refused

    def fail() -> NoReturn:
        raise RunStopped(f"the rejects cannot be written: {why}")

    watch.persist(fail)
