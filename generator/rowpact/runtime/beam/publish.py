"""Stage, check, publish: all inside the graph, so that no launcher has to wait."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import apache_beam as beam
from apache_beam.pvalue import AsIter, AsList

from ..core.columns import Column
from ..core.engine import RunStopped
from ..core.gate import by_prefix, refusal
from ..core.ledger import RUNS, LastRun
from ..core.rows import Place
from ..core.summary import Summary
from .batch import Batch, Replace, Run, Staged
from .flags import Flags
from .tally import TALLY, Counting, summed

OUTPUT, REJECTED, SAMPLE = "output", "rejected", "sample"


class Sample(NamedTuple):
    """The first reject of its reason in a bundle."""

    place: Place
    reason: str
    detail: str


class Publish(beam.PTransform):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run = run

    def expand(self, rows: Any) -> Any:
        run, batch, run_id = self.run, self.run.batch, self.run.flags.run_id
        columns, reject_columns = batch.output, batch.mode.reject_columns
        sort = beam.ParDo(_Sort(batch.withheld, columns, batch.mode))
        parts = rows | "Sort" >> sort.with_outputs(REJECTED, SAMPLE, TALLY, main=OUTPUT)
        output = parts[OUTPUT] | "Stage output" >> _stage(batch.sink, columns, run_id)
        rejects = parts[REJECTED] | "Stage rejects" >> _stage(batch.rejects, reject_columns, run_id)
        tallies = (parts[TALLY], *run.tallies) | "Tallies" >> beam.Flatten()
        kept = run.receipts | "Receipts" >> beam.Flatten(pipeline=rows.pipeline)
        read = AsList(run.read | "Keys read" >> beam.Flatten()) if run.read else []
        published = (
            rows.pipeline
            | beam.Impulse()
            | "Check and publish"
            >> beam.Map(
                _finish,
                batch,
                run.flags,
                run.last_run,
                run.fingerprints,
                output=AsList(output),
                rejects=AsList(rejects),
                read=read,
                kept=AsList(kept),
                tallies=AsIter(tallies),
                samples=AsIter(parts[SAMPLE]),
            )
        )
        batch.ledger.compact(published)
        return published


@beam.ptransform_fn  # type: ignore[untyped-decorator]
def _stage(records: Any, sink: Any, columns: Any, run_id: str) -> Any:
    return sink.stage(records, columns, run_id)


class _Sort(Counting):
    def __init__(self, withheld: frozenset[str], output: Sequence[Column], mode: Replace) -> None:
        self.mode = mode
        self.withheld, self.names = withheld, [column.name for column in output]

    def process(self, row: Any) -> Iterator[Any]:
        place, reject = row.place, row.reject
        if not row.piece:  # The step that cuts a source row into pieces counts it.
            self.counts["rows_in"] += 1
        if row.aside:
            self.counts["dropped"] += 1
            return
        if not reject:
            self.counts["rows_out"] += 1
            yield place, {name: row.values[name] for name in self.names}
            return
        reason = reject.reason
        if reject.step:
            self.counts[f"rejected_by.{reject.step}"] += 1
        if row.piece:
            self.counts[f"rejected_pieces.{reason}"] += 1
        self.counts[f"rejected.{reason}"] += 1
        if self.counts[f"rejected.{reason}"] == 1:
            yield beam.TaggedOutput(SAMPLE, Sample(place, reason, reject.detail))
        yield beam.TaggedOutput(REJECTED, (place, self.mode.reject_record(row, self.withheld)))


def _finish(
    _: Any,
    batch: Batch,
    flags: Flags,
    last_run: LastRun | None,
    fingerprints: dict[str, str],
    *,
    output: Any,
    rejects: Any,
    read: Any,
    kept: Any,
    tallies: Iterable[Any],
    samples: Iterable[Any],
) -> None:
    counts = summed(tallies)
    summary = Summary(
        rows_in=counts["rows_in"],
        rows_out=counts["rows_out"],
        output=str(batch.sink),
        rejects=str(batch.rejects),
        ledger=str(batch.ledger),
        rejected=by_prefix(counts, "rejected."),
        dropped=counts["dropped"],
        calls=sum(by_prefix(counts, "calls.").values()),
        reused=counts["ledger_hits"],
        tokens_in=counts["tokens_in"],
        tokens_out=counts["tokens_out"],
    )
    staged = Staged(list(output), list(rejects), list(read), summary.rows_in)
    batch.mode.publish_rejects(batch, staged, flags.run_id)
    if refused := refusal(counts, batch.max_reject_rate, batch.allow_empty, batch.stages):
        batch.sink.discard(flags.run_id)
        batch.rejects.discard(flags.run_id)
        flags.report(summary=asdict(summary))
        example = _commonest(summary.rejected, samples, str(batch.rejects))
        raise RunStopped(f"{refused}, so the output was left as it was{example}")
    batch.mode.publish_output(batch, staged, flags.run_id)
    receipts, this_run = list(kept), LastRun(str(batch.sink), summary.rows_in, fingerprints)
    if flags.prune or this_run != last_run:
        note = this_run.entry(batch.name, time.time())
        receipts.append(batch.ledger.record(RUNS, [note], flags.run_id))
    # An empty source says nothing about which answers the next run will need.
    if flags.prune and (summary.rows_in or flags.allow_shrink):
        batch.ledger.keep_only(receipts)
    flags.report(str(summary), summary=asdict(summary))


def _commonest(rejected: dict[str, int], samples: Iterable[Sample], where: str) -> str:
    if not rejected:
        return ""
    first = min(samples, key=lambda sample: (-rejected[sample.reason], sample.place))
    return f". See {where}; most are `{first.reason}`, such as: {' '.join(first.detail.split())}"
