"""Hold the outcome of a smoke run to what every run promises."""

from collections.abc import Iterator

from rowpact.job.job import Job
from rowpact.platforms.base import Outcome
from rowpact.runtime.core.columns import Values
from rowpact.runtime.core.contract import Violation, conform

REJECT_KEYS = {"row", "step", "reason", "detail", "response"}


def broken_promises(job: Job, outcome: Outcome) -> Iterator[str]:
    rows_in, output, rejects = outcome
    if len(output) + len(rejects) != rows_in:
        yield f"{rows_in} rows went in, but {len(output)} came out and {len(rejects)} were rejected"
    if not output:
        yield "no row reached the output" + "".join(f": {r['detail']}" for r in rejects[:1])
    yield from dict.fromkeys(problem for row in output for problem in _row_problems(job, row))
    for reject in rejects:
        if not reject.keys() >= REJECT_KEYS:
            yield f"a reject lacks {', '.join(sorted(REJECT_KEYS - reject.keys()))}"
        elif output and reject["reason"] != "input":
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
