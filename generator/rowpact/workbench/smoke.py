"""Hold the outcome of a smoke run to what every run promises."""

from collections.abc import Iterator

from rowpact.job.job import Job
from rowpact.platforms.base import Outcome
from rowpact.runtime.core.columns import Values
from rowpact.runtime.core.contract import Violation, conform

REJECT_KEYS = {"row", "step", "reason", "detail", "response"}


def broken_promises(job: Job, outcome: Outcome) -> Iterator[str]:
    rows_in, output, rejects, due = outcome
    one_each = all(stage.kind in ("model", "python") for stage in job.stages)
    due = rows_in if one_each else due
    if due not in (None, len(output) + len(rejects)):
        went_in = f"{rows_in} rows went in" + ("" if one_each else f" and should make {due}")
        yield f"{went_in}, but {len(output)} came out and {len(rejects)} were rejected"
    # The stand-in's answers mean nothing, so a `keep` may well drop every row.
    may_drop_all = any(stage.kind == "keep" for stage in job.stages)
    if not output and not (may_drop_all and all(r["reason"] == "input" for r in rejects)):
        yield "no row reached the output" + "".join(f": {r['detail']}" for r in rejects[:1])
    others = {stage.name for stage in job.stages if stage.kind != "model"}
    yield from dict.fromkeys(problem for row in output for problem in _row_problems(job, row))
    for reject in rejects:
        if not reject.keys() >= REJECT_KEYS:
            yield f"a reject lacks {', '.join(sorted(REJECT_KEYS - reject.keys()))}"
        elif output and reject["reason"] != "input" and reject["step"] not in others:
            # The stand-in always answers well, so the pipeline is at fault.
            yield f"a good answer was rejected as {reject['reason']}: {reject['detail']}"
            return


def _row_problems(job: Job, row: Values) -> Iterator[str]:
    if list(row) != [column.name for column in job.output]:
        yield f"an output row has the columns {', '.join(row)}"
        return
    for column in job.output:
        try:
            conform(column, row[column.name])
        except Violation as violation:
            yield f"an output row breaks the contract: {violation.describe()}"
