"""Take rows through the steps that ask no model, in this process.

`plan` and `preview --prompts-only` do so before the model has answered. There a column that awaits
an answer has a blank in its place, and a step that needs it makes the simplest guess.
"""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import chdir, redirect_stdout
from dataclasses import fields
from functools import partial
from itertools import groupby
from typing import NamedTuple

from rowpact.console.errors import require
from rowpact.job.job import Job
from rowpact.job.stages import Stage
from rowpact.platforms.registry import platform_of
from rowpact.runtime.core.columns import Column, Values
from rowpact.runtime.core.identity import digest
from rowpact.runtime.core.python_step import PythonStep
from rowpact.runtime.core.rows import Row, answered
from rowpact.runtime.core.stages import Collect, Explode, FanOut, source_place
from rowpact.runtime.core.steps import Step


class Pending(NamedTuple):
    row: Row
    awaited: dict[str, str]  # For each column that awaits an answer, the key of that request.


def runnable(job: Job) -> Job:
    """The job with all that its steps need to run here."""
    require(*job.step_extras)
    return job.with_token_counters(partial(platform_of(job).token_model, job))


def blanks(columns: Iterable[Column]) -> Values:
    """What stands in for answers still to come. It adds nothing to a prompt."""
    return {column.name: None if column.fields else "" for column in columns}


def run_stage(
    job: Job, stage: Stage, rows: Iterable[Pending], counts: Counter[str]
) -> list[Pending]:
    """`counts` also gains `guessed.<step>`: the rows that lacked an answer which the step needs."""
    # What a Python step prints must not get into a report.
    with chdir(job.root), redirect_stdout(sys.stderr):
        if isinstance(stage.step, Collect):
            ordered = sorted(rows, key=lambda each: each.row.place)
            groups = groupby(ordered, key=lambda each: source_place(each.row))
            return [
                each for _, group in groups for each in _collected(stage.step, [*group], counts)
            ]
        return [each for pending in rows for each in _applied(stage, pending, counts)]


def _applied(stage: Stage, pending: Pending, counts: Counter[str]) -> Iterator[Pending]:
    step, (row, awaited) = stage.step, pending
    assert not isinstance(step, Step)
    if not row.is_live or stage.reads.isdisjoint(awaited):
        return (Pending(each, awaited) for each in step.run([row], counts))
    counts[f"guessed.{stage.name}"] += 1
    added = blanks(column for column in stage.columns if column.name in stage.adds)
    if isinstance(step, FanOut):
        one_piece = Explode(**{each.name: getattr(step, each.name) for each in fields(FanOut)})
        rows = one_piece.run([answered(row, {step.column: [added[step.into]]})], counts)
        return (Pending(each, awaited | {step.into: awaited[step.column]}) for each in rows)
    if isinstance(step, PythonStep):
        key = _key([pending], sorted(stage.reads))
        return iter([Pending(answered(row, added), awaited | dict.fromkeys(added, key))])
    counts[f"passed.{stage.name}"] += 1
    return iter([pending])


def _collected(step: Collect, group: list[Pending], counts: Counter[str]) -> Iterator[Pending]:
    """`group` is all that came of one source row, that row first."""
    whole, *pieces = group
    live = [each for each in pieces if each.row.is_live]
    awaited = whole.awaited
    if any(each.awaited != awaited for each in live):
        awaited = awaited | dict.fromkeys(step.arrays, _key(live, list(live[0].row.values)))
    for row in step.run((each.row for each in group), counts):
        yield Pending(row, awaited if row.is_live else whole.awaited)


def _key(rows: Sequence[Pending], columns: Sequence[str]) -> str:
    """Rows that have the same values, and await the same answers, come to the same."""
    return digest(ascii([[a.get(name, row.values[name]) for name in columns] for row, a in rows]))
