"""Whether a Beam target's source can be read, and its sink, rejects and ledger written."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from google.cloud import pubsub

from rowpact.job.job import Job
from rowpact.job.local_rows import has_local_source, source_rows
from rowpact.platforms.beam.destinations import destinations, mode_keywords
from rowpact.platforms.beam.doctor.google_api import as_the_run_does
from rowpact.platforms.beam.places import kinds, places
from rowpact.platforms.beam.spec.cloud import BigQuerySource, PubSubSource
from rowpact.platforms.beam.spec.target import BeamTarget
from rowpact.platforms.beam.wiring import wire
from rowpact.platforms.doctor import Check, Failed, Warned
from rowpact.platforms.python_code import built, maker
from rowpact.runtime.beam.flags import Flags
from rowpact.runtime.beam.storage import files_under, open_file
from rowpact.runtime.beam.streaming.topic import looking_up
from rowpact.runtime.core.rows import REJECT_COLUMNS, Row

FIRST_ROWS = 100
SOURCE_FIX = "correct the target's `source` or the spec's `input`, or get the right to read it"
PLACE_FIX = "do as the message says, or name another place in the target"


def place_checks(job: Job[BeamTarget]) -> list[Check]:
    # Building the runtime's objects imports their modules, which threads should not do at once.
    wiring = wire(job)
    names = {"INPUT": job.input, "flags": Flags(vars=job.run_values())}
    names["SOURCE"] = built(wiring.constants["SOURCE"], names)
    read = maker(wiring.transforms["Read"], names)  # Not yet made: that may list files.
    checks = [Check("source", partial(_check_source, job, read), SOURCE_FIX)]
    written = destinations(job)
    for key in kinds(job):
        checks.append(
            Check(key, partial(_check_place, job, key, built(written[key], names)), PLACE_FIX)
        )
    if mode := mode_keywords(job).get("mode"):
        batch = SimpleNamespace(sink=built(written["sink"], names), output=job.output)
        checks.append(
            Check("contract", partial(_check_contract, built(mode, names), batch), PLACE_FIX)
        )
    return checks


def _check_source(job: Job[BeamTarget], make_read: Callable[[], Any]) -> str:
    with as_the_run_does(SOURCE_FIX):
        read = make_read()
        if isinstance(read, beam.Create):  # The run's variables name no file.
            return _judge_rows(job, [])
        source = read.source
        if isinstance(job.target.source, PubSubSource):
            # Pulling a message would hide it from a job that is running.
            with looking_up(source.path), pubsub.SubscriberClient() as client:
                client.get_subscription(subscription=source.path)
            return f"{source.path} exists"
        # Applying the transform makes the checks of a launch. The pipeline is never run.
        beam.Pipeline("FnApiRunner", PipelineOptions([])) | read
        if isinstance(job.target.source, BigQuerySource):
            return f"{source.path} can be read, and has the columns of `input`"
        rows = source_rows(job) if has_local_source(job) else _stored_rows(job, source)
        try:
            first = list(islice(rows, FIRST_ROWS))
        except OSError as error:
            raise Failed(f"cannot read {error.filename}: {error.strerror}", SOURCE_FIX) from None
    return _judge_rows(job, first)


def _stored_rows(job: Job[BeamTarget], source: Any) -> Iterator[Row]:
    if job.target.source.type == "delta":
        yield from source.rows(job.input)
        return
    yield from source.read_all(source.files(files_under), open_file, job.input)


def _judge_rows(job: Job[BeamTarget], rows: list[Row]) -> str:
    quality = job.spec.quality
    if not rows:
        if quality.allow_empty:
            return "it has no rows, which `allow_empty` permits"
        raise Failed("it has no rows", "correct the source's `path`, or set `quality.allow_empty`")
    rejects = [row.reject for row in rows if row.reject]
    if len(rejects) <= quality.max_reject_rate * len(rows):
        return f"{len(rows) - len(rejects)} of the first {len(rows)} rows meet `input`"
    detail = f"{len(rejects)} of the first {len(rows)} rows break `input`: {rejects[0].detail}"
    fix = "correct `input` or the rows, or raise `quality.max_reject_rate`"
    is_whole_source = len(rows) < FIRST_ROWS and not job.target.limit
    raise Failed(detail, fix) if is_whole_source else Warned(detail, fix)


def _check_place(job: Job[BeamTarget], key: str, place: Any) -> str:
    name, owner = getattr(places(job), key), job.owner
    role = "output" if key == "sink" else key
    with as_the_run_does(PLACE_FIX):
        if job.target.streams:
            place.check(owner, role, job.output if key == "sink" else REJECT_COLUMNS)
        elif key == "ledger":
            place.check(owner)
        else:
            place.check(owner, role)
    if kinds(job)[key] == "topic":
        return f"{name} exists, and keeps its messages"
    if kinds(job)[key] == "folder" and "://" not in name:
        _check_writable(Path(name))
    return f"{name} is new, or is this target's to write"


def _check_contract(mode: Any, batch: Any) -> str:
    with as_the_run_does(PLACE_FIX):
        mode.check(batch)
    return f"this run's rows may join those that {batch.sink} keeps"


def _check_writable(folder: Path) -> None:
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not nearest.is_dir():
        raise Failed(f"{nearest} is a file, so {folder} cannot be made", "choose another path")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise Failed(f"you may not write in {nearest}", "change its permissions, or the path")
