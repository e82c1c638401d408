"""What streams, topics and tables cannot do."""

from collections.abc import Iterator, Sequence
from itertools import combinations

from rowpact.job.job import Job
from rowpact.platforms.beam.places import kinds, places
from rowpact.platforms.beam.spec.cloud import PubSubSource
from rowpact.platforms.beam.spec.target import BeamTarget
from rowpact.runtime.core.columns import Column
from rowpact.spec.problems import Problem

BIGQUERY_DEPTH = 15


def check_cloud(job: Job[BeamTarget]) -> Iterator[Problem]:
    source = job.target.source
    yield from _check_stream(job, source) if isinstance(source, PubSubSource) else _check_batch(job)
    where = places(job)._asdict()
    named = {"source": getattr(source, "table", None)}
    named |= {key: where[key] for key, kind in kinds(job).items() if kind != "folder"}
    for (first, one), (second, other) in combinations(named.items(), 2):
        if one == other:
            yield Problem(job.key_path(second), f"`{first}` and `{second}` are both {one}")
    if job.target.sink.type == "bigquery":
        for problem in _unstorable(job.output, 0):
            yield Problem(job.key_path("sink", "type"), problem)


def _check_stream(job: Job[BeamTarget], source: PubSubSource) -> Iterator[Problem]:
    target = job.target
    if not target.dataflow:
        message = "a pubsub source needs `dataflow`: Beam's local runners can lose its messages"
        yield Problem(job.key_path("source", "type"), message)
    for key in ("limit", "ledger", "runs", "max_calls"):
        if key in target.model_fields_set and getattr(target, key) is not None:
            instead = ": use `max_calls_per_day`" if key == "max_calls" else ""
            yield Problem(job.key_path(key), f"a stream has no `{key}`{instead}", at_key=True)
    if source.format == "text" and len(job.input) > 1:
        message = f"a text message fills one column, and `input` has {len(job.input)}: use json"
        yield Problem(job.key_path("source", "format"), message)


def _check_batch(job: Job[BeamTarget]) -> Iterator[Problem]:
    if topics := [key for key, kind in kinds(job).items() if kind == "topic"]:
        message = (
            "a batch run replaces its output whole, which a topic cannot do: use a table or files"
        )
        yield Problem(job.key_path(topics[0]), message)
    if "max_calls_per_day" in job.target.model_fields_set:
        message = "`max_calls_per_day` is for a pubsub source: use `max_calls`"
        yield Problem(job.key_path("max_calls_per_day"), message, at_key=True)
    if getattr(job.target.sink, "window", None):
        yield Problem(
            job.key_path("sink", "window"), "`window` is for a pubsub source", at_key=True
        )


def _unstorable(columns: Sequence[Column], depth: int) -> Iterator[str]:
    for column in columns:
        held = column.items or column
        levels = bool(held.fields) + bool(column.items and column.nullable)  # Each is a STRUCT.
        if column.items and held.type in ("array", "vector"):
            yield f"BigQuery has no array of arrays: make each item of `{column.name}` an object"
        elif depth + levels > BIGQUERY_DEPTH:
            yield f"BigQuery nests objects {BIGQUERY_DEPTH} deep at most: flatten `{column.name}`"
        else:
            yield from _unstorable(held.fields, depth + levels)
