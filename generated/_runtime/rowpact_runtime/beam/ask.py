"""Answer one step for every row of a batch: from the ledger where it can be, or else by the model.

The rules are the executor's. Here rows meet their answers in shuffles, a bucket of requests at a
time, so no worker holds the data set, the ledger or all the rows of one common prompt.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import TaggedOutput

from ..core.engine import Model
from ..core.executor import Executor, Known, Reply, Settled, Waiting
from ..core.ledger import Entry
from ..core.rows import answered
from ..core.steps import Step
from .batch import Ledger, Run
from .shards import CallModel
from .shuffle import BUCKETS, Bucket, IntoBuckets, pack, unpack
from .tally import TALLY, Counting

# What a list in a shuffle holds, and the names of the outputs that carry them.
WAITING, RECORDED, KEPT, REPLIES = "waiting", "recorded", "kept", "replies"
DONE, CALLS, ENTRIES = "done", "calls", "entries"
FILE_BYTES = 32 * 2**20


class Ask(beam.PTransform):
    def __init__(self, step: Step, model: Model, run: Run) -> None:
        super().__init__()
        self.step, self.model, self.run = step, model, run

    def expand(self, rows: Any) -> Any:
        run, ledger = self.run, self.run.batch.ledger
        executor = Executor(self.step, self.model.identity(), run.flags.retry_rejects)
        run.fingerprints[self.step.name] = executor.fingerprint
        # A bucket's answers are held in memory, and a vector is large.
        buckets = BUCKETS * 16 if self.step.format == "vector" else BUCKETS

        route = beam.FlatMap(_route, executor).with_output_types(Any)
        routed = rows | "Route" >> route.with_outputs(DONE, main=WAITING)
        waiting = routed[WAITING] | "Bucket rows" >> beam.ParDo(IntoBuckets(WAITING, buckets))
        keys = routed[WAITING] | "Keys" >> beam.ParDo(_Keys(ledger.most_keys))
        found = rows.pipeline | "Read ledger" >> _read(ledger, executor, keys, buckets)
        looked_up = (waiting, found) | "Look up" >> _join(_LookUp(executor, run.flags.prune))

        call = CallModel(executor, self.model, run, looked_up[TALLY])
        replies = (
            looked_up[CALLS]
            | "Call the model" >> call
            | "Bucket replies" >> beam.ParDo(IntoBuckets(REPLIES, buckets))
        )
        settle = _Settle(executor, run.flags.prune)
        settled = (looked_up[WAITING], replies) | "Settle" >> _join(settle)

        run.tallies.extend([looked_up[TALLY], settled[TALLY]])
        for label, parts in {"reused": looked_up, "new": settled}.items():
            record = _record(ledger, executor.namespaces.current, run.flags.run_id)
            run.receipts.append(parts[ENTRIES] | f"Note the rows of {label} answers" >> record)
        return (
            (routed[DONE], looked_up[DONE], settled[DONE])
            | "Gather" >> beam.Flatten()
            | "Unpack" >> beam.FlatMap(unpack).with_output_types(Any)
        )


def _route(row: Any, executor: Executor) -> Iterator[Any]:
    routed = executor.route(row)
    if isinstance(routed, Waiting):
        yield routed.key, routed
    else:
        yield TaggedOutput(DONE, pack([routed]))


class _Keys(beam.DoFn):
    """A bundle's distinct keys, as one list. It stops at one more than the ledger can take."""

    def __init__(self, most: int) -> None:
        self.most = most

    def start_bundle(self) -> None:
        self.keys: set[str] = set()

    def process(self, keyed: Any) -> None:
        if len(self.keys) <= self.most:
            key, _ = keyed
            self.keys.add(key)

    def finish_bundle(self) -> Iterator[Any]:
        yield beam.window.GlobalWindows.windowed_value(list(self.keys))


def _union(key_lists: Iterable[Any], most: int) -> Any:
    keys: set[str] = set()
    for each in key_lists:
        keys.update(each)
        if len(keys) > most:
            break
    return list(keys)


@beam.ptransform_fn  # type: ignore[untyped-decorator]
def _read(pipeline: Any, ledger: Ledger, executor: Executor, keys: Any, buckets: int) -> Any:
    """The entries of the run's requests. Where those are very many, it reads all of the step's."""
    wanted = (
        keys
        | beam.CombineGlobally(_union, ledger.most_keys)
        | "Few enough" >> beam.Map(_few_enough, ledger.most_keys)
    )
    found = ledger.read(wanted, executor.namespaces) | beam.Map(_by_origin).with_outputs(
        KEPT, main=RECORDED
    )
    return [
        found[kind] | f"Bucket {kind}" >> beam.ParDo(IntoBuckets(kind, buckets))
        for kind in (RECORDED, KEPT)
    ] | beam.Flatten()


def _few_enough(keys: Any, most: int) -> Any:
    return frozenset(keys) if len(keys) <= most else None


def _by_origin(found: Any) -> Any:
    entry, is_from_eval = found
    return TaggedOutput(KEPT, (entry.key, entry)) if is_from_eval else (entry.key, entry)


@beam.ptransform_fn  # type: ignore[untyped-decorator]
def _join(parts: Any, meet: beam.DoFn) -> Any:
    return (
        parts
        | beam.Flatten()
        | beam.GroupByKey()
        | beam.ParDo(meet).with_outputs(WAITING, CALLS, ENTRIES, TALLY, main=DONE)
    )


@beam.ptransform_fn  # type: ignore[untyped-decorator]
def _record(entries: Any, ledger: Ledger, namespace: str, run_id: str) -> Any:
    return (
        entries
        | beam.BatchElements(FILE_BYTES, FILE_BYTES, element_size_fn=_size, record_metrics=False)
        | beam.Map(lambda batch: ledger.record(namespace, batch, run_id))
    )


def _size(entry: Entry) -> int:
    return 1000 + len(entry.text) + 100 * len(entry.source_rows)


class _Meeting(Counting):
    """Rows and answers of one bucket."""

    def __init__(self, executor: Executor, prunes: bool) -> None:
        self.executor, self.prunes = executor, prunes

    def start_bundle(self) -> None:
        super().start_bundle()
        self.executor.counts = self.counts

    def serve(self, bucket: int, waiting: Bucket[Waiting], settled: dict[str, Settled]) -> Any:
        for part in waiting.lists():
            if done := [answered(row, settled[key].verdict) for key, row in part if key in settled]:
                yield pack(done)
            if unsettled := [each for each in part if each.key not in settled]:
                yield TaggedOutput(WAITING, (bucket, (WAITING, pack(unsettled))))
        if settled:
            for entry in self.executor.new_entries(waiting, settled, every_row=self.prunes):
                yield TaggedOutput(ENTRIES, entry)


class _LookUp(_Meeting):
    def process(self, grouped: Any) -> Iterator[Any]:
        bucket, group = grouped
        waiting: Bucket[Waiting] = Bucket(group, WAITING)
        known = Known(Bucket(group, RECORDED), Bucket(group, KEPT))
        settled, calls = self.executor.look_up(waiting, known)
        if calls:
            yield TaggedOutput(CALLS, pack(list(calls.values())))
        yield from self.serve(bucket, waiting, settled)


class _Settle(_Meeting):
    def process(self, grouped: Any) -> Iterator[Any]:
        bucket, group = grouped
        replies: Bucket[Reply] = Bucket(group, REPLIES)
        for output in self.serve(bucket, Bucket(group, WAITING), self.executor.settle(replies)):
            assert getattr(output, "tag", None) != WAITING, "a call got no reply"
            yield output
