"""The tables of a job."""

from dataclasses import dataclass

from rowpact.job.job import Job
from rowpact.platforms.databricks.spec import DatabricksTarget
from rowpact.platforms.databricks.sql import name

DatabricksJob = Job[DatabricksTarget]
WORK_INFIX = "__rowpact_"


@dataclass(frozen=True)
class Tables:
    """Names as the spec writes them, unquoted."""

    source: str
    output: str
    rejects: str
    ledger: str

    @classmethod
    def of(cls, job: DatabricksJob) -> "Tables":
        target, sink = job.target, job.target.sink.name
        rejects, ledger = target.rejects or f"{sink}_rejects", target.ledger or f"{sink}_ledger"
        return cls(target.source.name, sink, rejects, ledger)

    @property
    def written(self) -> tuple[str, ...]:
        return self.output, self.rejects, self.ledger

    def work(self, purpose: str) -> str:
        """The quoted name of a table that only the job itself reads."""
        return name(self.output + WORK_INFIX + purpose.lower())


def owner_mark(job: DatabricksJob) -> str:
    """What a table's comment must hold for the job to write to it."""
    return f"Written by rowpact job {job.name}."


def output_comment(job: DatabricksJob) -> str:
    return f"{job.spec.description} {owner_mark(job)}".strip()
