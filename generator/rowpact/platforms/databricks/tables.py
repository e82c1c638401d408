"""The tables of a job."""

from collections.abc import Mapping
from dataclasses import replace

from rowpact.job.job import Job
from rowpact.platforms.databricks.spec import DatabricksTarget
from rowpact.runtime.spark import tables

DatabricksJob = Job[DatabricksTarget]


class Tables(tables.Tables):
    @classmethod
    def of(cls, job: DatabricksJob) -> tables.Tables:
        target, sink = job.target, job.target.sink.name
        rejects, ledger = target.rejects or f"{sink}_rejects", target.ledger or f"{sink}_ledger"
        return tables.Tables(job.name, target.source_name, sink, rejects, ledger)


def is_ours(job: DatabricksJob, tags: Mapping[str, str | None], comment: str | None) -> bool:
    """Whether the job may write to a table. Its first statement applies the same rule."""
    return tags.get(tables.OWNER_TAG) == job.name or Tables.of(job).owner_mark in (comment or "")


def neighbours(job: DatabricksJob) -> dict[str, tables.Tables]:
    """By name, the tables of each of the spec's targets in the same workspace, this one too."""
    return {
        name: Tables.of(replace(job, target=other))
        for name, other in job.spec.targets.items()
        if isinstance(other, DatabricksTarget)
        and other.databricks.host == job.target.databricks.host
    }


def why_not_prune(job: DatabricksJob) -> str | None:
    if job.target.limit:
        return "--prune would delete the answers of the rows that `limit` leaves out"
    for name, other in neighbours(job).items():
        if name != job.target_name and other.ledger == Tables.of(job).ledger:
            return f"--prune would delete the answers of `{name}`, which shares the ledger"
    return None
