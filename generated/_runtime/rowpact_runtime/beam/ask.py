"""Answer one step for every row: from the ledger where it can be, and otherwise by the model.

Rows meet their answers in shuffles, and a group is only ever iterated. So no worker holds the
data set, the ledger or all the rows of one common prompt.
"""

from collections.abc import Iterator
from typing import Any

import apache_beam as beam
from apache_beam.ml.inference.base import RunInference

from ..core.engine import Answer, Model
from ..core.identity import request_for, shelf_for
from ..core.ledger import entry_for, recorded_verdict
from ..core.rows import answered, skipped
from ..core.steps import Reject, Step
from .batch import Run
from .flags import Flags
from .handler import RecordingHandler
from .lots import IntoLots
from .tally import TALLY, Counting

# What a value in a shuffle is, and the names of the outputs that carry them.
ROW, ANSWER = 0, 1
DONE, WAITING, REQUEST, USED = "done", "waiting", "request", "used"
ENTRIES_A_FILE = 5000


class Ask(beam.PTransform):
    def __init__(self, step: Step, model: Model, run: Run) -> None:
        super().__init__()
        self.step, self.model, self.run = step, model, run

    def expand(self, rows: Any) -> Any:
        step, flags, ledger = self.step, self.run.flags, self.run.batch.ledger
        shelf = shelf_for(step.task, self.model.identity())

        routed = rows | "Route" >> beam.FlatMap(_route, step).with_outputs(DONE, main=WAITING)
        recorded = ledger.read(rows.pipeline, shelf) | beam.Map(_keyed_entry)
        looked_up = _join("Look up", routed[WAITING], recorded, _LookUp(step, flags))

        answers = (
            looked_up[REQUEST]
            | IntoLots(step.name, self.run.batch.max_calls, flags)
            | RunInference(
                RecordingHandler(step, self.model, ledger, shelf, flags).with_no_batching()
            )
            | beam.Map(_keyed_answer)
        )
        settled = _join("Settle", looked_up[WAITING], answers, _Settle(step, flags))

        self.run.tallies.extend([looked_up[TALLY], settled[TALLY]])
        if flags.prune:
            self.run.kept_answers.append(
                (looked_up[USED], settled[USED])
                | "Answers in use" >> beam.Flatten()
                | beam.BatchElements(ENTRIES_A_FILE, ENTRIES_A_FILE)
                | beam.Map(_record_again, ledger, shelf, flags)
            )
        return (routed[DONE], looked_up[DONE], settled[DONE]) | "Gather" >> beam.Flatten()


def _join(label: str, rows: Any, answers: Any, meet: beam.DoFn) -> Any:
    return (
        (rows, answers)
        | f"{label}: merge" >> beam.Flatten()
        | f"{label}: group" >> beam.GroupByKey()
        | label >> beam.ParDo(meet).with_outputs(WAITING, REQUEST, USED, TALLY, main=DONE)
    )


def _route(row: Any, step: Step) -> Iterator[Any]:
    if row.reject:
        yield beam.TaggedOutput(DONE, row)
    elif step.applies_to(row.values):
        yield request_for(step, row.values).key, (ROW, row)
    else:
        yield beam.TaggedOutput(DONE, skipped(row, step))


def _keyed_entry(entry: Any) -> Any:
    return entry[0], (ANSWER, entry)


def _keyed_answer(result: Any) -> Any:
    return result[0], (ANSWER, result[1])


def _record_again(entries: Any, ledger: Any, shelf: str, flags: Flags) -> Any:
    return ledger.record(shelf, entries, flags.run_id)


class _Meeting(Counting):
    def __init__(self, step: Step, flags: Flags) -> None:
        self.step, self.flags = step, flags


class _LookUp(_Meeting):
    def process(self, group: Any) -> Iterator[Any]:
        key, values = group
        newest = any_row = None
        for kind, value in values:
            if kind == ROW:
                any_row = value
            elif newest is None or value[1:] > newest[1:]:
                newest = value
        if any_row is None:
            return
        verdict = recorded_verdict(self.step, newest, self.flags.retry_rejects)
        if verdict is None:
            yield beam.TaggedOutput(REQUEST, request_for(self.step, any_row.values)[:])
        else:
            self.counts["ledger_hits"] += 1
            if self.flags.prune:
                yield beam.TaggedOutput(USED, newest)
        for kind, value in values:
            if kind == ROW and verdict is None:
                yield beam.TaggedOutput(WAITING, (key, (ROW, value)))
            elif kind == ROW:
                yield answered(value, verdict)


class _Settle(_Meeting):
    def process(self, group: Any) -> Iterator[Any]:
        key, values = group
        lost = Answer("the engine gave no answer", "model_error")
        answer = next((Answer(*value) for kind, value in values if kind == ANSWER), lost)
        verdict = self.step.judge(answer)
        self.counts[f"calls.{self.step.name}"] += 1
        self.counts[f"bad_calls.{self.step.name}"] += isinstance(verdict, Reject)
        self.counts["tokens_in"] += answer.tokens_in
        self.counts["tokens_out"] += answer.tokens_out
        if self.flags.prune and (entry := entry_for(self.step, key, answer)):
            yield beam.TaggedOutput(USED, entry)
        for kind, row in values:
            if kind == ROW:
                yield answered(row, verdict)
