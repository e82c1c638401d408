"""Lay out the records of a target's runs."""

from collections.abc import Sequence

from rich.text import Text

from rowpact.console.terminal import plain, show, table
from rowpact.job.job import Job
from rowpact.runtime.core.cost import money
from rowpact.runtime.core.summary import Summary

HEADINGS = (
    "started (UTC)",
    "status",
    "variables",
    "rows in",
    "rejected",
    "calls",
    "tokens",
    "cost",
)


def show_runs(job: Job, records: Sequence[Summary]) -> None:
    if not records:
        show(f"{job.name}/{job.target_name} has no recorded run.")
        return
    show(table(HEADINGS, map(_cells, records), figures_from=3), "")
    for record in records:
        if record.cause:
            show(f"{_started(record)} failed: {record.cause}")
        elif record.rejected:
            reasons = ", ".join(f"{why} {n:,}" for why, n in sorted(record.rejected.items()))
            show(f"{_started(record)} rejected: {reasons}")
    if any(record.status == "started" for record in records):
        show("A run that is still `started` is under way, or died before it could say why.")
    if any(record.is_estimated for record in records):
        show("Figures marked ~ are estimates, since the model did not count its tokens.")
    if costs := [record.cost for record in records if record.cost is not None]:
        show(f"These runs cost {money(sum(costs))} in all.")


def _cells(record: Summary) -> list[str | Text]:
    about = "~" if record.is_estimated else ""
    return [
        _started(record),
        plain(record.status, "red" if record.status == "failed" else ""),
        " ".join(f"{name}={value}" for name, value in record.variables.items()),
        f"{record.rows_in:,}",
        f"{sum(record.rejected.values()):,}",
        f"{record.calls:,}",
        f"{about}{record.tokens_in + record.tokens_out:,}",
        "" if record.cost is None else f"{about}{money(record.cost)}",
    ]


def _started(record: Summary) -> str:
    return (record.started_at or "").replace("T", " ")[:19]
