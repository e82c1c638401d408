"""Read what a job says about its run."""

import json
import re
from collections.abc import Mapping

from rowpact.platforms.databricks.sql import name
from rowpact.platforms.databricks.tables import DatabricksJob, Tables
from rowpact.runtime.core.summary import Summary

SUMMARY_LINE = re.compile(r"^summary: (\{.*\})$", re.MULTILINE)
# What engines put around the message of raise_error, and after any error.
WRAPPING = re.compile(
    r"\A.*?\[USER_RAISED_EXCEPTION\] | SQLSTATE: .*|\s*JVM stacktrace:.*"
    r"|\A.*\n[\w.]*RunStopped: ",
    re.DOTALL,
)


def counts_query(job: DatabricksJob, calls: str | None) -> str:
    """Each `outcome` with its `total`. `calls` names what has a row for each call."""
    tables = Tables.of(job)
    counts = [
        f"SELECT 'output' AS outcome, count(*) AS total FROM {name(tables.output)}",
        f"SELECT reason, count(*) FROM {name(tables.rejects)} GROUP BY reason",
        calls and f"SELECT 'calls', count(*) FROM {calls}",
    ]
    return "\nUNION ALL ".join(filter(None, counts))


def counts_after(job: DatabricksJob, start_ms: int, end_ms: int) -> str:
    """The query for a run of job.sql, whose work tables are gone by then."""
    period = f"timestamp_millis({start_ms}) AND timestamp_millis({end_ms})"
    calls = f"{name(Tables.of(job).ledger)} WHERE asked_at BETWEEN {period}"
    return counts_query(job, calls if job.target.sink.type == "table" else None)


def counts_in_log(log: str) -> dict[str, int]:
    """The counts that job.py printed."""
    return json.loads(["{}", *SUMMARY_LINE.findall(log)][-1])


def summary(counts: Mapping[str, int], job: DatabricksJob) -> Summary:
    tables = Tables.of(job)
    ledger = tables.ledger if job.target.sink.type == "table" else ""
    rejected = {reason: n for reason, n in counts.items() if reason not in ("output", "calls")}
    rows_out, calls = counts.get("output", 0), counts.get("calls", 0)
    return Summary(rows_out, tables.output, tables.rejects, ledger, rejected, calls)


def error_text(message: str) -> str:
    return WRAPPING.sub("", message).strip()
