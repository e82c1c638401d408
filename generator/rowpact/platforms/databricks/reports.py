"""Read what a job says about its run."""

import json
import re
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

from rowpact.platforms.databricks.tables import DatabricksJob, Tables
from rowpact.runtime.core.contract import timestamp_text
from rowpact.runtime.core.summary import StepFigures, Summary
from rowpact.runtime.spark.sql import table_name

SUMMARY_LINE = re.compile(r"^summary: (\{.*\})$", re.MULTILINE)


def counts_query(job: DatabricksJob) -> str:
    """For a job with no run record: each `outcome` with its `total`."""
    tables = Tables.of(job)
    return (
        f"SELECT 'output' AS outcome, count(*) AS total FROM {table_name(tables.output)}\n"
        f"UNION ALL SELECT reason, count(*) FROM {table_name(tables.rejects)} GROUP BY reason"
    )


def counted(job: DatabricksJob, rows: Iterable[Mapping[str, Any]]) -> Summary:
    tables = Tables.of(job)
    rejected = {row["outcome"]: int(row["total"]) for row in rows}
    rows_out = rejected.pop("output")
    return Summary(
        rows_in=rows_out + sum(rejected.values()),
        rows_out=rows_out,
        rejected=rejected,
        output=tables.output,
        rejects=tables.rejects,
        ledger="",
    )


def record_in_log(job: DatabricksJob, log: str) -> Summary | None:
    """The record that job.py printed."""
    found = SUMMARY_LINE.findall(log)
    return summary(job, found[-1]) if found else None


def summary(job: DatabricksJob, record: str) -> Summary:
    """From a row of the table of runs, as record.as_json gives it."""
    tables, stored = Tables.of(job), json.loads(record)
    for key in ("started_at", "ended_at"):
        if key in stored:
            stored[key] = timestamp_text(datetime.fromisoformat(stored[key]))
    for key in ("variables", "rejected"):
        stored[key] = json.loads(stored.get(key, "{}"))
    order = {step.name: place for place, step in enumerate(job.steps)}
    figures = json.loads(stored.pop("steps", "[]"))
    reshaping = {stage.name for stage in job.stages} - set(order)  # Their rejects are counted too.
    steps = [StepFigures(**s, estimated=True) for s in figures if s["name"] not in reshaping]
    steps.sort(key=lambda step: order.get(step.name, len(order)))
    places = {"output": tables.output, "rejects": tables.rejects, "ledger": tables.ledger}
    return Summary.of_figures(stored | places).with_steps(steps)
