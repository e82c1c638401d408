"""Make a step's new calls: count them against max_calls, try a few, then deal out the rest."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import apache_beam as beam
from apache_beam.ml.inference.base import RunInference
from apache_beam.options.pipeline_options import WorkerOptions
from apache_beam.pvalue import AsIter, AsSingleton

from ..core.engine import Model
from ..core.executor import Call, Executor, trial_calls
from ..core.gate import TRIAL_CALLS, cause_of_calls, check_budget
from ..core.ledger import LastRun
from .batch import Batch, Run
from .flags import Flags
from .handler import RecordingHandler
from .shuffle import pack, slot_of, unpack
from .tally import summed

# An engine sorts and batches the calls of one shard, so it gets many at once.
CALLS_A_SHARD = 2048
FEWEST_CALLS_A_SHARD = 128
BYTES_A_SHARD = 32 * 2**20
# Enough for each GPU or process of a worker to have one.
SHARDS_A_WORKER = 8


class Survey(NamedTuple):
    calls: int
    size: int
    trial: list[Call]


class Deal(NamedTuple):
    shards: int
    asked: frozenset[str]  # The keys of the trial.


class CallModel(beam.PTransform):
    """Turns packed lists of calls into (key, reply)."""

    def __init__(self, executor: Executor, model: Model, run: Run, lookups: Any) -> None:
        """`lookups` is the tally of the step's lookups in the ledger."""
        super().__init__()
        self.executor, self.model, self.run, self.lookups = executor, model, run, lookups

    def expand(self, calls: Any) -> Any:
        executor, run, batch = self.executor, self.run, self.run.batch
        workers = calls.pipeline.options.view_as(WorkerOptions).max_num_workers or 0
        handler = RecordingHandler(executor, self.model, batch.ledger, run.flags).with_no_batching()
        survey = calls | "Survey" >> beam.CombineGlobally(_SurveyFn())
        start = beam.FlatMap(
            _start,
            executor,
            batch,
            run.flags,
            run.last_run,
            AsIter(self.lookups),
            # Reading it makes the first call wait until the source has passed its check.
            AsSingleton(run.source_rows),
        )
        tried = survey | "Start" >> start | "Trial" >> RunInference(handler)
        plan = beam.Map(_after_trial, AsIter(tried), executor, batch.max_reject_rate, workers)
        deal = survey | "Judge the trial" >> plan
        rest = (
            calls
            | "Deal" >> beam.FlatMap(_deal, AsSingleton(deal))
            | beam.GroupByKey()
            | "Shard" >> beam.Map(_shard)
            | "Rest" >> RunInference(handler)
        )
        return (tried, rest) | beam.Flatten() | beam.FlatMap(_keyed_replies)


class _SurveyFn(beam.CombineFn):
    def create_accumulator(self) -> Survey:
        return Survey(0, 0, [])

    def add_input(self, survey: Survey, packed: Any) -> Survey:
        calls = unpack(packed)
        survey.trial.extend(calls)
        size = survey.size + sum(call.size for call in calls)
        added = Survey(survey.calls + len(calls), size, survey.trial)
        return self.compact(added) if len(added.trial) > 2 * TRIAL_CALLS else added

    def merge_accumulators(self, surveys: Iterable[Survey]) -> Survey:
        whole = self.create_accumulator()
        for survey in surveys:
            calls, size = whole.calls + survey.calls, whole.size + survey.size
            whole = Survey(calls, size, trial_calls([*whole.trial, *survey.trial]))
        return whole

    def compact(self, survey: Survey) -> Survey:
        return survey._replace(trial=trial_calls(survey.trial))

    def extract_output(self, survey: Survey) -> Any:
        return self.compact(survey)


def _start(
    survey: Any,
    executor: Executor,
    batch: Batch,
    flags: Flags,
    last_run: LastRun | None,
    lookups: Iterable[Any],
    source_rows: int,
) -> Iterator[Any]:
    step, cause = executor.step.name, ""
    counts: Counter[str] = summed(lookups)
    if survey.calls:
        cause = cause_of_calls(step, executor.fingerprint, last_run, str(batch.ledger), counts)
    check_budget(step, survey.calls, batch.max_calls, cause)
    message = f"{step}: {survey.calls:,} new calls" + (f" ({cause})" if cause else "")
    flags.report(message, step=step, total=survey.calls)
    if survey.calls:
        yield survey.trial


def _after_trial(
    survey: Any, tried: Iterable[Any], executor: Executor, max_reject_rate: float, workers: int
) -> Any:
    left = survey.calls - len(survey.trial)
    if left:
        executor.check_trial([r for packed in tried for r in unpack(packed)], max_reject_rate)
    shards = max(
        left / CALLS_A_SHARD,
        survey.size / BYTES_A_SHARD,
        min(workers * SHARDS_A_WORKER, left / FEWEST_CALLS_A_SHARD),
    )
    return Deal(math.ceil(shards), frozenset(call.key for call in survey.trial))


def _deal(packed: Any, deal: Any) -> Iterator[tuple[int, Any]]:
    """A call's shard is the same when a runner repeats this."""
    shards: dict[int, list[Call]] = defaultdict(list)
    for call in unpack(packed):
        if call.key not in deal.asked:
            shards[slot_of(call.key, deal.shards)].append(call)
    for shard, calls in shards.items():
        yield shard, pack(calls)


def _shard(grouped: Any) -> Any:
    _, parts = grouped
    return [call for packed in parts for call in unpack(packed)]


def _keyed_replies(packed: Any) -> Iterator[Any]:
    return ((reply.entry.key, reply) for reply in unpack(packed))
