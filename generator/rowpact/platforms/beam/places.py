"""Where a Beam target keeps its output, rejects and ledger."""

import re
from dataclasses import replace
from posixpath import normpath
from typing import Literal, NamedTuple

from rowpact.job.job import Job
from rowpact.platforms.base import WrittenFolder
from rowpact.platforms.beam.spec.cloud import TABLE, TOPIC, BigQuerySink, PubSubSink
from rowpact.platforms.beam.spec.target import BeamTarget
from rowpact.runtime.core.ledger import ROLES
from rowpact.runtime.core.summary import RUN_ROLE
from rowpact.spec.files import FileSink

Kind = Literal["folder", "table", "topic"]


class Places(NamedTuple):
    sink: str | None  # None for stdout.
    rejects: str
    ledger: str  # A stream has neither this nor `runs`.
    runs: str


def places(job: Job[BeamTarget]) -> Places:
    target = job.target
    match target.sink:
        case FileSink(path=name) | BigQuerySink(table=name) | PubSubSink(topic=name):
            sink: str | None = name
        case _:
            sink = None
    base = sink or f"out/{job.name}_{job.target_name}"
    return Places(
        sink,
        target.rejects or f"{base}_rejects",
        target.ledger or f"{base}_ledger",
        target.runs or f"{base}_runs",
    )


def kinds(job: Job[BeamTarget]) -> dict[str, Kind]:
    """What each place that the job writes is, by its key in the target."""
    target, sink = job.target, job.target.sink
    beside: Kind = "folder"
    if not isinstance(sink, FileSink) and sink.type != "stdout":
        beside = "table" if sink.type == "bigquery" else "topic"
    stated = {"rejects": target.rejects}
    if not target.streams:
        stated |= {"ledger": target.ledger, "runs": target.runs}
    own = {} if sink.type == "stdout" else {"sink": beside}
    return own | {key: _kind(name) if name else beside for key, name in stated.items()}


def siblings(job: Job[BeamTarget]) -> list[Job[BeamTarget]]:
    """The spec's other Beam targets."""
    return [
        replace(job, target_name=name, target=target)
        for name, target in job.spec.targets.items()
        if name != job.target_name and isinstance(target, BeamTarget)
    ]


def ledger_sharers(job: Job[BeamTarget]) -> tuple[str, ...]:
    """The other targets that record their answers in this one's ledger, as its mark names them.

    One that has the same sink too is left out: it is a variant for `eval`, and can never run.
    """
    own = places(job)
    return tuple(
        other.owner
        for other in siblings(job)
        if not other.target.streams
        and normpath(places(other).ledger) == normpath(own.ledger)
        and (own.sink is None or places(other).sink != own.sink)
    )


def written_folders(job: Job[BeamTarget]) -> tuple[WrittenFolder, ...]:
    prefix = "stream-" if job.target.streams else ""
    where = places(job)
    folders = [
        WrittenFolder("sink", where.sink or "", (job.owner,), (f"{prefix}output",)),
        WrittenFolder("rejects", where.rejects, (job.owner,), (f"{prefix}rejects",)),
        WrittenFolder("ledger", where.ledger, (job.owner, *ledger_sharers(job)), ROLES),
        WrittenFolder(
            "runs",
            where.runs,
            (job.name, job.owner, *(s.owner for s in siblings(job))),
            (RUN_ROLE,),
        ),
    ]
    return tuple(folder for folder in folders if kinds(job).get(folder.key) == "folder")


def _kind(name: str) -> Kind:
    if re.fullmatch(TABLE, name):
        return "table"
    return "topic" if re.fullmatch(TOPIC, name) else "folder"
