"""Read what a job says about its run."""

import json
import re
from collections.abc import Mapping

from rowpact.platforms.databricks.tables import DatabricksJob, Tables
from rowpact.runtime.core.summary import Summary
from rowpact.runtime.spark.sql import table_name

SUMMARY_LINE = re.compile(r"^summary: (\{.*\})$", re.MULTILINE)
# What engines put around the message of raise_error, and after any error.
WRAPPING = re.compile(
    r"\A.*?\[USER_RAISED_EXCEPTION\] | SQLSTATE: .*|\s*JVM stacktrace:.*"
    r"|\A.*\n[\w.]*RunStopped: ",
    re.DOTALL,
)


def counts_after(job: DatabricksJob, start_ms: int, end_ms: int) -> str:
    """The query for a run of job.sql, whose work tables are gone by then."""
    period = f"timestamp_millis({start_ms}) AND timestamp_millis({end_ms})"
    ledger = table_name(Tables.of(job).ledger)
    return _counts(job, f"SELECT 'calls', count(*) FROM {ledger} WHERE asked_at BETWEEN {period}")


def counts_before_tidying(job: DatabricksJob) -> str:
    requests, calls = map(Tables.of(job).work, ("requests", "calls"))
    reused = f"{requests} LEFT ANTI JOIN {calls} USING (_step, _hash)"
    return _counts(
        job, f"SELECT 'calls', count(*) FROM {calls}", f"SELECT 'reused', count(*) FROM {reused}"
    )


def _counts(job: DatabricksJob, *of_the_ledger: str) -> str:
    """Each `outcome` with its `total`."""
    tables = Tables.of(job)
    counts = [
        f"SELECT 'output' AS outcome, count(*) AS total FROM {table_name(tables.output)}",
        f"SELECT reason, count(*) FROM {table_name(tables.rejects)} GROUP BY reason",
    ]
    if job.target.sink.type == "table":
        counts += of_the_ledger
    return "\nUNION ALL ".join(counts)


def counts_in_log(log: str) -> dict[str, int]:
    """The counts that job.py printed."""
    return json.loads(["{}", *SUMMARY_LINE.findall(log)][-1])


def summary(counts: Mapping[str, int], job: DatabricksJob) -> Summary:
    tables = Tables.of(job)
    ledger = tables.ledger if job.target.sink.type == "table" else ""
    rejected = dict(counts)
    rows_out, calls, reused = (rejected.pop(name, 0) for name in ("output", "calls", "reused"))
    return Summary(
        rows_in=rows_out + sum(rejected.values()),
        rows_out=rows_out,
        rejected=rejected,
        calls=calls,
        reused=reused,
        output=tables.output,
        rejects=tables.rejects,
        ledger=ledger,
    )


def error_text(message: str) -> str:
    return WRAPPING.sub("", message).strip()
