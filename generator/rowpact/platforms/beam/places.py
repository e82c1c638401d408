"""Where a Beam target keeps its output, rejects and ledger."""

import re
from typing import Literal, NamedTuple

from rowpact.job.job import Job
from rowpact.platforms.beam.spec.cloud import TABLE, TOPIC, BigQuerySink, PubSubSink
from rowpact.platforms.beam.spec.target import BeamTarget
from rowpact.spec.files import FileSink

Kind = Literal["folder", "table", "topic"]


class Places(NamedTuple):
    sink: str | None  # None for stdout.
    rejects: str
    ledger: str  # A stream keeps none.


def places(job: Job[BeamTarget]) -> Places:
    target = job.target
    match target.sink:
        case FileSink(path=name) | BigQuerySink(table=name) | PubSubSink(topic=name):
            sink: str | None = name
        case _:
            sink = None
    stem = sink or f"out/{job.name}_{job.target_name}"
    return Places(sink, target.rejects or f"{stem}_rejects", target.ledger or f"{stem}_ledger")


def kinds(job: Job[BeamTarget]) -> dict[str, Kind]:
    """What each place that the job writes is, by its key in the target."""
    target, sink = job.target, job.target.sink
    beside: Kind = "folder"
    if not isinstance(sink, FileSink) and sink.type != "stdout":
        beside = "table" if sink.type == "bigquery" else "topic"
    stated = {"rejects": target.rejects} | ({} if target.streams else {"ledger": target.ledger})
    own = {} if sink.type == "stdout" else {"sink": beside}
    return own | {key: _kind(name) if name else beside for key, name in stated.items()}


def _kind(name: str) -> Kind:
    if re.fullmatch(TABLE, name):
        return "table"
    return "topic" if re.fullmatch(TOPIC, name) else "folder"
