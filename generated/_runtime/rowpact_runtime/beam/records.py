"""The record of each run. It is written as `started` first, so that a run that dies shows too."""

import json
import os
import re
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import islice

from ..core.engine import RunStopped
from ..core.gate import by_prefix, without_example
from ..core.ledger import timestamp
from ..core.summary import RUN_ROLE, StepFigures, Summary, spec_of
from .batch import Batch
from .flags import Flags
from .launch import INTERRUPTED, STOPPED
from .storage import check_folder, claim_folder, files_under, move, read_file, write_file

RECORD = re.compile(r"run-[^/]*\.json")
# A run that is under way is among this many, even if later ones were refused the lock.
RECENT_RUNS = 10


@dataclass(frozen=True)
class RunFolder:
    path: str

    def __str__(self) -> str:
        return self.path

    def check(self, owner: str, role: str) -> None:
        check_folder(self.path, [spec_of(owner)], [RUN_ROLE])

    def claim(self, owner: str) -> None:
        claim_folder(self.path, [spec_of(owner)], [RUN_ROLE])

    def write(self, record: Summary) -> None:
        path, content = self._file(record.id), json.dumps(record.figures()).encode() + b"\n"
        if "://" in path:  # An object appears whole or not at all.
            write_file(path, content)
        else:
            write_file(draft := f"{self.path}/.{uuid.uuid4().hex}", content)
            move([draft], [path])

    def find(self, run_id: str) -> Summary | None:
        return next(self._read(list(files_under(self._file(run_id)))), None)

    def latest(self, owner: str, most: int) -> list[Summary]:
        files = [
            path for path in files_under(self.path) if RECORD.fullmatch(os.path.basename(path))
        ]
        records = self._read(sorted(files, reverse=True))
        return list(islice((record for record in records if record.pipeline == owner), most))

    def _file(self, run_id: str) -> str:
        return f"{self.path}/run-{run_id}.json"

    def _read(self, files: list[str]) -> Iterator[Summary]:
        for file in files:
            with suppress(ValueError, TypeError):  # A damaged record must not stop later runs.
                yield Summary.of_figures(json.loads(read_file(file)))


def start_record(batch: Batch, flags: Flags) -> None:
    """The run holds the ledger's lock, so an earlier record that is still `started` is of a run
    that died. That one gains what it spent, which only the ledger knows."""
    for record in batch.runs.latest(batch.name, RECENT_RUNS):
        if record.status == "started" and not record.calls:
            batch.runs.write(_with_steps(record, batch, _spending(batch, record.id)))
    batch.runs.write(_started(batch, flags))


def summary_of(batch: Batch, flags: Flags, counts: Mapping[str, int]) -> Summary:
    """The record of a run that has all of its answers."""
    return replace(
        _with_steps(_started(batch, flags), batch, counts),
        rows_in=counts.get("rows_in", 0),
        rows_out=counts.get("rows_out", 0),
        rejected=by_prefix(counts, "rejected."),
        dropped=counts.get("dropped", 0),
    )


def end_record(batch: Batch, summary: Summary, cause: str | None = None) -> Summary:
    ended = replace(
        summary,
        status="failed" if cause else "succeeded",
        cause=without_example(cause) if cause else None,
        ended_at=timestamp(time.time()),
    )
    batch.runs.write(ended)
    return ended


@contextmanager
def recording_failure(batch: Batch, flags: Flags) -> Iterator[None]:
    """Nothing waits for a job on Dataflow, so the transforms that can stop a run use this too.

    If a runner then tries again and succeeds, the end of the run replaces the record.
    """
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        with suppress(Exception):  # The run's own error says more.
            _record_failure(batch, flags, _cause(error))
        raise


def _record_failure(batch: Batch, flags: Flags, cause: str) -> None:
    batch.sink.check(batch.name, "output")  # Nothing is written beside another's sink.
    batch.runs.claim(batch.name)
    if not (record := batch.runs.find(flags.run_id)):
        record = _started(batch, flags)
    elif record.status == "succeeded" or record.rows_in:
        return  # The run got as far as to say how it ended.
    else:
        record = _with_steps(record, batch, _spending(batch, record.id))
    flags.report(summary=end_record(batch, record, record.cause or cause).figures())


def _started(batch: Batch, flags: Flags) -> Summary:
    sensitive = {column.name for column in batch.input if column.sensitive}
    return Summary(
        id=flags.run_id,
        pipeline=batch.name,
        status="started",
        variables={name: None if name in sensitive else v for name, v in flags.vars.items()},
        started_at=timestamp(flags.started),
        output=str(batch.sink),
        rejects=str(batch.rejects),
        ledger=str(batch.ledger),
    )


def _with_steps(record: Summary, batch: Batch, counts: Mapping[str, int]) -> Summary:
    names = [step.name for step in batch.steps]
    return record.with_steps([StepFigures.of(n, counts, batch.prices.get(n)) for n in names])


def _spending(batch: Batch, run_id: str) -> Counter[str]:
    counts: Counter[str] = Counter()
    for entry in batch.ledger.bought(run_id):
        counts[f"calls.{entry.step}"] += 1
        counts[f"tokens_in.{entry.step}"] += entry.tokens_in
        counts[f"tokens_out.{entry.step}"] += entry.tokens_out
    return counts


def _cause(error: BaseException) -> str:
    """The text of an error that is not rowpact's own may quote a row."""
    if isinstance(error, RunStopped):
        return str(error)
    text = f"{type(error).__name__}: {error}"
    if INTERRUPTED.match(text):
        return "interrupted"
    stops = STOPPED.findall(text)
    return stops[-1] if stops else f"the pipeline failed with {type(error).__name__}"
