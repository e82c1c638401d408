"""Stage, check, publish: all inside the graph, so that no launcher has to wait."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import AsIter, AsList

from ..core.columns import Column
from ..core.engine import RunStopped
from ..core.gate import by_prefix, refusal
from ..core.rows import REJECT_COLUMNS, reject_record
from ..core.steps import output_columns, withheld_columns
from ..core.summary import Summary
from .batch import Batch, Run
from .flags import Flags
from .tally import TALLY, Counting

OUTPUT, REJECTED, SAMPLE = "output", "rejected", "sample"


class Publish(beam.PTransform):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run = run

    def expand(self, rows: Any) -> Any:
        run, batch, run_id = self.run, self.run.batch, self.run.flags.run_id
        batch.sink.claim(batch.name, "output")
        batch.rejects.claim(batch.name, "rejects")
        batch.ledger.claim(batch.name)
        columns = output_columns(batch.input, batch.steps)
        sort = beam.ParDo(_Sort(withheld_columns(batch.input, batch.steps), columns))
        parts = rows | "Sort" >> sort.with_outputs(REJECTED, SAMPLE, TALLY, main=OUTPUT)
        output = parts[OUTPUT] | "Stage output" >> _stage(batch.sink, columns, run_id)
        rejects = parts[REJECTED] | "Stage rejects" >> _stage(batch.rejects, REJECT_COLUMNS, run_id)
        tallies = (parts[TALLY], *run.tallies) | "Tallies" >> beam.Flatten()
        kept = run.kept_answers | "Kept answers" >> beam.Flatten(pipeline=rows.pipeline)
        return (
            rows.pipeline
            | beam.Impulse()
            | "Check and publish"
            >> beam.Map(
                _finish,
                batch,
                run.flags,
                output=AsList(output),
                rejects=AsList(rejects),
                kept=AsList(kept),
                tallies=AsIter(tallies),
                samples=AsIter(parts[SAMPLE]),
            )
        )


@beam.ptransform_fn  # type: ignore[untyped-decorator]
def _stage(records: Any, destination: Any, columns: Any, run_id: str) -> Any:
    return destination.stage(records, columns, run_id)


class _Sort(Counting):
    def __init__(self, withheld: frozenset[str], output: Sequence[Column]) -> None:
        self.withheld, self.names = withheld, [column.name for column in output]

    def process(self, row: Any) -> Iterator[Any]:
        values, place, reject = row
        self.counts["rows_in"] += 1
        if not reject:
            self.counts["rows_out"] += 1
            yield place, {name: values[name] for name in self.names}
            return
        _, reason, detail, _ = reject
        self.counts[f"rejected.{reason}"] += 1
        if self.counts[f"rejected.{reason}"] == 1:
            yield beam.TaggedOutput(SAMPLE, (place, reason, detail))
        yield beam.TaggedOutput(REJECTED, (place, reject_record(row, self.withheld)))


def _finish(
    _: Any,
    batch: Batch,
    flags: Flags,
    *,
    output: Any,
    rejects: Any,
    kept: Any,
    tallies: Iterable[Any],
    samples: Iterable[Any],
) -> None:
    counts: Counter[str] = Counter()
    for name, count in tallies:
        counts[name] += count
    rejected = by_prefix(counts, "rejected.")
    batch.rejects.publish(list(rejects), REJECT_COLUMNS, flags.run_id)
    if refused := refusal(counts, batch.max_reject_rate, batch.allow_empty):
        batch.sink.discard(flags.run_id)
        example = _commonest(rejected, samples, str(batch.rejects))
        raise RunStopped(f"{refused}, so the output was left as it was{example}")
    batch.sink.publish(list(output), output_columns(batch.input, batch.steps), flags.run_id)
    if flags.prune:
        batch.ledger.keep_only(list(kept))
    summary = Summary(
        counts["rows_out"],
        str(batch.sink),
        str(batch.rejects),
        str(batch.ledger),
        rejected,
        calls=sum(by_prefix(counts, "calls.").values()),
        reused=counts["ledger_hits"],
        tokens_in=counts["tokens_in"],
        tokens_out=counts["tokens_out"],
    )
    flags.report(str(summary), summary=asdict(summary))


def _commonest(rejected: dict[str, int], samples: Iterable[Any], where: str) -> str:
    if not rejected:
        return ""
    _, reason, detail = min(samples, key=lambda sample: (-rejected[sample[1]], sample[0]))
    return f". See {where}; most are `{reason}`, such as: {' '.join(detail.split())}"
