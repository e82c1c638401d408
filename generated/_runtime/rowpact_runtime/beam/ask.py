"""Answer one step for every row of a batch: from the ledger where it can be, or else by the model.

The rules are the executor's. Here rows meet their answers in shuffles, a bucket of requests at a
time, so no worker holds the data set, the ledger or all the rows of one common prompt.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import AsIter, TaggedOutput
from apache_beam.transforms.window import GlobalWindows

from ..core.columns import Values
from ..core.engine import Model
from ..core.executor import Executor, Known, Settled, Waiting
from ..core.identity import digest
from ..core.ledger import Entry
from ..core.rows import answered
from ..core.steps import Reject, Step
from .batch import Ledger, Run
from .shards import CallModel
from .shuffle import BUCKETS, Bucket, IntoBuckets, pack
from .tally import TALLY, Counting

# What a list in a shuffle holds. A passing row needs no answer.
WAITING, PASSING, RECORDED, KEPT = "waiting", "passing", "recorded", "kept"
VERDICTS, REPLIES = "verdicts", "replies"
# The names of outputs.
ROWS, KEYS, CALLS, ENTRIES = "rows", "keys", "calls", "entries"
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

        route = beam.ParDo(_Route(executor, buckets, ledger.most_keys))
        routed = rows | "Route" >> route.with_outputs(KEYS, main=ROWS)
        found = routed[KEYS] | "Read ledger" >> _read(ledger, executor, buckets)
        looked_up = (routed[ROWS], found) | "Look up" >> _join(_LookUp(executor, run.flags.prune))

        call = CallModel(executor, self.model, run, looked_up[TALLY])
        replies = (
            looked_up[CALLS]
            | "Call the model" >> call
            | "Bucket replies" >> beam.ParDo(IntoBuckets(REPLIES, buckets))
        )
        settled = (looked_up[ROWS], replies) | "Settle" >> _join(_Settle(executor, run.flags.prune))

        run.tallies.extend([looked_up[TALLY], settled[TALLY]])
        for label, parts in {"reused": looked_up, "new": settled}.items():
            record = _record(ledger, executor.namespaces.current, run.flags.run_id)
            run.receipts.append(parts[ENTRIES] | f"Note the rows of {label} answers" >> record)
        return settled[ROWS]


class _Route(IntoBuckets):
    """Buckets the rows by their requests, and lists the keys up to one more than `most_keys`."""

    def __init__(self, executor: Executor, buckets: int, most_keys: int) -> None:
        super().__init__(WAITING, buckets)
        self.executor, self.most_keys = executor, most_keys

    def start_bundle(self) -> None:
        super().start_bundle()
        self.keys: set[str] = set()

    def process(self, row: Any) -> Any:
        routed = self.executor.route(row)
        if not isinstance(routed, Waiting):
            return self.add(PASSING, digest(ascii(routed.place)), routed)
        if len(self.keys) <= self.most_keys:
            self.keys.add(routed.key)
        return self.add(WAITING, routed.key, routed)

    def finish_bundle(self) -> Iterator[Any]:
        yield from super().finish_bundle()
        yield TaggedOutput(KEYS, GlobalWindows.windowed_value(list(self.keys)))


@beam.ptransform_fn  # type: ignore[untyped-decorator]
def _read(key_lists: Any, ledger: Ledger, executor: Executor, buckets: int) -> Any:
    """The entries of the run's requests. Where those are very many, it reads all of the step's."""
    wanted = (
        key_lists.pipeline
        | beam.Impulse()
        | "Keys" >> beam.Map(_wanted, AsIter(key_lists), ledger.most_keys)
    )
    return ledger.read(wanted, executor.namespaces) | beam.ParDo(_BucketEntries(RECORDED, buckets))


def _wanted(_: Any, key_lists: Iterable[Any], most: int) -> Any:
    keys: set[str] = set()
    for each in key_lists:
        keys.update(each)
        if len(keys) > most:
            return None
    return frozenset(keys)


class _BucketEntries(IntoBuckets):
    def process(self, found: Any) -> Any:
        entry, is_from_eval = found
        return self.add(KEPT if is_from_eval else RECORDED, entry.key, entry)


@beam.ptransform_fn  # type: ignore[untyped-decorator]
def _join(parts: Any, meet: beam.DoFn) -> Any:
    return (
        parts
        | beam.Flatten()
        | beam.GroupByKey()
        | beam.ParDo(meet).with_outputs(CALLS, ENTRIES, TALLY, main=ROWS)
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

    def notes(self, waiting: Iterable[Waiting], settled: dict[str, Settled]) -> Iterator[Any]:
        if settled:
            for entry in self.executor.new_entries(waiting, settled, every_row=self.prunes):
                yield TaggedOutput(ENTRIES, entry)


class _LookUp(_Meeting):
    """Passes the rows on still packed, beside the verdicts that the ledger could give."""

    def process(self, grouped: Any) -> Iterator[Any]:
        bucket, group = grouped
        waiting: Bucket[Waiting] = Bucket(group, WAITING)
        known = Known(Bucket(group, RECORDED), Bucket(group, KEPT))
        settled, calls = self.executor.look_up(waiting, known)
        if calls:
            yield TaggedOutput(CALLS, pack(list(calls.values())))
        if settled:
            yield bucket, (VERDICTS, pack([(key, each.verdict) for key, each in settled.items()]))
        yield from ((bucket, (kind, part)) for kind, part in group if kind in (WAITING, PASSING))
        yield from self.notes(waiting, settled)


class _Settle(_Meeting):
    def process(self, grouped: Any) -> Iterator[Any]:
        _, group = grouped
        waiting: Bucket[Waiting] = Bucket(group, WAITING)
        settled = self.executor.settle(Bucket(group, REPLIES))
        verdicts: dict[str, Values | Reject] = dict(Bucket(group, VERDICTS))
        verdicts |= {key: each.verdict for key, each in settled.items()}
        yield from Bucket(group, PASSING)
        for key, row in waiting:
            yield answered(row, verdicts[key])
        yield from self.notes(waiting, settled)
