"""A batch job as its templates see it."""

import math
from dataclasses import dataclass
from functools import cached_property

from rowpact.platforms.databricks import ai_query, prompts
from rowpact.platforms.databricks.spec import Endpoint
from rowpact.platforms.databricks.tables import DatabricksJob, Tables
from rowpact.runtime.core.columns import Column
from rowpact.runtime.core.gate import TRIAL_CALLS
from rowpact.runtime.core.steps import Step, withheld_columns
from rowpact.runtime.spark import rows
from rowpact.runtime.spark.answers import ModelStep
from rowpact.runtime.spark.gates import Limits
from rowpact.runtime.spark.sql import table_name

CHUNK = 10_000
MOST_SQL_CHUNKS = 100  # A SQL task has no loop, so job.sql names each chunk.


@dataclass(frozen=True)
class Stage:
    """One step of a job, with what its rows hold."""

    step: Step
    model: Endpoint
    before: dict[str, Column]  # The columns of the rows that go in.
    shown: list[Column]  # Those of them that a reject may hold.

    @cached_property
    def asking(self) -> ModelStep:
        return ai_query.model_step(self.step, self.model)

    @property
    def request(self) -> str:
        ending = ai_query.request_ending(self.step, self.model)
        return prompts.request(self.step, self.before, ending)

    @property
    def is_asked(self) -> str:
        return prompts.is_asked(self.step, self.before)

    @property
    def reads_sensitive_input(self) -> bool:
        return any(self.before[name].sensitive for name in (*self.asking.uses, *self.step.when))


@dataclass(frozen=True)
class Rows:
    """Where the rows are between two stages."""

    purpose: str
    name: str
    is_stored: bool
    columns: list[Column]


def stages(job: DatabricksJob) -> list[Stage]:
    found, columns = [], list(job.input)
    withheld = withheld_columns(job.input, job.steps)
    for step in job.steps:
        shown = [column for column in columns if column.name not in withheld]
        before = {column.name: column for column in columns}
        found.append(Stage(step, job.target.endpoint_for(step.name), before, shown))
        columns += step.output
    return found


def limits(job: DatabricksJob) -> Limits:
    quality = job.spec.quality
    return Limits(
        max_calls=job.target.max_calls,
        max_reject_rate=quality.max_reject_rate,
        max_shrink=quality.max_shrink,
        allow_empty=quality.allow_empty,
    )


def source_clauses(job: DatabricksJob, limit: int | None, stream: bool = False) -> str:
    source = job.target.source
    clauses = ["FROM STREAM" if stream else "FROM", table_name(source.name)]
    if source.where:
        clauses.append(f"WHERE ({source.where})")
    if limit:
        order = ", ".join(f"{sql} NULLS LAST" for sql in rows.limit_order(job.input))
        return f"FROM (SELECT * {' '.join(clauses)} ORDER BY {order} LIMIT {limit}) AS lowest"
    return " ".join(clauses)


class Batch:
    def __init__(self, job: DatabricksJob) -> None:
        self.job, self.tables, self.stages = job, Tables.of(job), stages(job)
        self.limits = limits(job)
        self.sampled = any(stage.asking.sampled for stage in self.stages)
        self.most_calls = min(job.target.max_calls, job.target.limit or job.target.max_calls)
        self.chunk_size = job.target.databricks.chunk_size or CHUNK
        if job.target.is_sql:
            self.chunk_size = max(self.chunk_size, math.ceil(self.most_calls / MOST_SQL_CHUNKS))
        # The chunks after the trial.
        self.chunks = math.ceil(max(self.most_calls - TRIAL_CALLS, 0) / self.chunk_size)

    @cached_property
    def rows(self) -> list[Rows]:
        """Before each stage, and after the last. A sensitive column is never stored."""
        first_stored = 0
        if any(column.sensitive for column in self.job.input):
            reading = [n for n, stage in enumerate(self.stages) if stage.reads_sensitive_input]
            first_stored = max(reading, default=-1) + 1
        columns = {f"before_{s.step.name.lower()}": [*s.before.values()] for s in self.stages}
        found = []
        for index, (purpose, known) in enumerate((columns | {"rows": [*self.job.output]}).items()):
            if index >= first_stored:
                kept = [column for column in known if not column.sensitive]
                found.append(Rows(purpose, self.tables.work(purpose), True, kept))
            else:
                found.append(Rows(purpose, purpose, False, known))
        return found
