"""One run of job.py. It keeps the same tables as job.sql, in the same order."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from pyspark.sql import Column as SparkColumn
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from ..core.columns import Column
from ..core.engine import RunStopped
from ..core.steps import SPLIT_ADVICE
from .answers import (
    ModelStep,
    ai_query_call,
    reply,
)
from .ledger import Ledger
from .output import Output
from .rows import (
    CHANGED_ROW,
    HELD,
    input_reject,
    limit_order,
    request_hash,
    row_id,
    step_reject,
    typed_input,
)
from .session import Job, Session
from .sql import aliased, literal, names
from .tables import (
    create_calls,
)


def ai_query(
    endpoint: str,
    request: str,
    *,
    model_parameters: Mapping[str, Any] | None = None,
    response_format: str | None = None,
    files: str | None = None,
) -> SparkColumn:
    """The reply to the column `request`. PySpark has no function of its own for this."""
    call = ai_query_call(endpoint, request, model_parameters or {}, response_format, files)
    return F.expr(reply(call)["_reply"])


def lowest(rows: DataFrame, columns: Sequence[Column], limit: int) -> DataFrame:
    order = (F.expr(sql).asc_nulls_last() for sql in limit_order(columns))
    return rows.orderBy(*order).limit(limit)


def columns_of(rows: DataFrame) -> list[Column]:
    """The spec's columns among the rows'. A reject needs to know only which are decimals."""
    return [
        Column(name, "decimal" if kind.startswith("decimal") else "string")
        for name, kind in rows.dtypes
        if not name.startswith("_")
    ]


class Run:
    """Creating a run reads the command line, and checks and prepares the job's tables."""

    is_live = "_reject IS NULL"

    def __init__(self, spark: SparkSession, job: Job) -> None:
        self.spark, self.job, self.tables = spark, job, job.tables
        self.session = Session(spark, job)
        self.ledger, self.output = Ledger(self.session), Output(self.session)
        self.columns = list(job.input)
        if self.session.options.prune and job.why_not_prune:
            raise RunStopped(job.why_not_prune)
        for query in self.tables.ownership_checks(self.tables.written):
            spark.sql(query).collect()
        self.session.work_tables.append(calls := self.tables.work("calls"))
        self.session.execute(*self.tables.create_rejects_and_ledger(), create_calls(calls))
        if "fingerprint" not in spark.table(self.ledger.ledger).columns:
            self.session.execute(*self.tables.upgrade_ledger())

    def checked(self, source: DataFrame) -> DataFrame:
        """The rows in the contract's types. A bad row stays in the flow, with its `_reject` set."""
        columns = self.job.input
        facts = {"_row_id": row_id(columns, self.job.sampled), "_reject": input_reject()}
        typed = source.selectExpr(
            *aliased(typed_input(columns, is_read="_unread" in source.columns))
        )
        return typed.selectExpr(*names(columns), *aliased(facts))

    def stored(self, rows: DataFrame, purpose: str, *unneeded: str) -> DataFrame:
        """Write the rows to a work table, without some private columns, and read them back."""
        self.session.replace(self.tables.work(purpose), rows.drop(*unneeded))
        return self.spark.table(self.tables.work(purpose))

    def check_size(self, rows: DataFrame) -> None:
        self.output.check_size(rows)

    def new_calls(self, step: ModelStep, prompts: DataFrame) -> Iterator[DataFrame]:
        return self.ledger.new_calls(step, prompts)

    def record(self, step: ModelStep, replies: DataFrame) -> None:
        self.ledger.record(step, replies)

    def answered(self, step: ModelStep, prompts: DataFrame) -> DataFrame:
        """The rows with the step's columns, or with their `_reject` set."""
        self.columns += step.output
        verdicts = self.ledger.verdicts(step)
        joined = prompts.join(verdicts, F.expr(f"_hash = {request_hash(step)}"), "left")
        advice = f"IF(_status <=> 'too_long', {literal(SPLIT_ADVICE)}, '')"
        problem = f"({CHANGED_ROW['problem']} || {advice})"
        reject = step_reject(step, self.shown(prompts), problem, CHANGED_ROW["status"])
        marks = [mark for mark in ("_row_id", "_dropped", HELD) if mark in prompts.columns]
        columns = names([*columns_of(prompts), *step.output])
        return joined.selectExpr(*columns, *marks, f"{reject} AS _reject")

    def shown(self, rows: DataFrame) -> list[Column]:
        """The columns that a reject of these rows holds."""
        return [column for column in columns_of(rows) if column.name not in self.job.withheld]

    def publish(self, rows: DataFrame, check_rows: Callable[[], None] | None = None) -> None:
        """Write the rejects, apply the gate, publish the output in one commit, and tidy up."""
        columns = self.job.output or [column for column in self.columns if not column.is_private]
        good = rows.where(self.is_live).selectExpr(*names(columns))
        self.output.publish(rows, good, columns, check_rows)
        self._finish()

    def _finish(self) -> None:
        self.ledger.answers().createOrReplaceTempView("answers")
        self.session.execute(self.tables.note_reuse(self.ledger.steps))
        if self.session.options.prune:
            self.session.execute(self.tables.prune())
        print("summary:", json.dumps(self.output.counts()))
        self.session.execute(*(f"DROP TABLE {table}" for table in self.session.work_tables))
