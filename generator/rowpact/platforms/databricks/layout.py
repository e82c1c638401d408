"""Where a batch job keeps its rows and its calls while it runs."""

from rowpact.platforms.databricks.script import Statement
from rowpact.platforms.databricks.sql import name
from rowpact.platforms.databricks.tables import DatabricksJob, Tables
from rowpact.runtime.core.steps import Step

CHUNK, SMALLEST_CHUNK = 10_000, 1_000
MOST_SQL_CHUNKS = 100  # A SQL task runs no BEGIN ... END, so each chunk is a line of job.sql.


class Layout:
    """Table names are quoted. Stage n holds the rows that go into step n."""

    def __init__(self, job: DatabricksJob) -> None:
        self.job, self.tables = job, Tables.of(job)
        self.ledger, self.rejects = name(self.tables.ledger), name(self.tables.rejects)
        self.calls, self.result = self.tables.work("calls"), self.tables.work("rows")
        self.samples = any(step.parameters.temperature for step in job.steps)
        # The most calls in a chunk, and the most chunks in a step.
        self.chunk_size = job.target.databricks.chunk_size or CHUNK
        most_calls = min(job.target.max_calls, job.target.limit or job.target.max_calls)
        if job.target.is_sql:
            self.chunk_size = max(self.chunk_size, -(-most_calls // MOST_SQL_CHUNKS))
        self.chunks = -(-most_calls // self.chunk_size)
        self.chunked = self.chunks > 1 or not job.target.is_sql
        # A sensitive column is never stored, so the stages that need one are views.
        hidden = {column.name for column in job.input if column.sensitive}
        needing = [n for n, step in enumerate(job.steps) if step.sensitive or hidden & {*step.when}]
        self.first_stored = max(needing, default=0) + 1 if hidden else 0

    def chunk_number(self) -> str:
        """job.sql runs each of its chunks anyway, so it spreads fewer calls over all of them."""
        size = str(self.chunk_size)
        if self.job.target.is_sql and self.chunk_size > SMALLEST_CHUNK:
            size = f"greatest({SMALLEST_CHUNK}, ceil(count(*) OVER () / {self.chunks}))"
        return f"(row_number() OVER (ORDER BY _hash) - 1) DIV {size}"

    def stage(self, index: int) -> str:
        purpose = f"before_{self.job.steps[index].name}"
        return self.tables.work(purpose) if index >= self.first_stored else purpose

    def create_stage(self, index: int, query: str, comment: str) -> Statement:
        kind = "TABLE" if index >= self.first_stored else "TEMPORARY VIEW"
        return Statement(f"CREATE OR REPLACE {kind} {self.stage(index)} AS\n{query}", comment)


def requests_view(step: Step) -> str:
    return f"requests_{step.name}"
