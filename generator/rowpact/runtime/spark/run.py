"""One run of job.py. It keeps the same tables as job.sql, in the same order."""

import argparse
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pyspark.sql import Column as SparkColumn
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from ..core.columns import Column
from ..core.engine import RunStopped
from ..core.gate import TRIAL_CALLS
from .answers import (
    Columns,
    ModelStep,
    ai_query_call,
    opened,
    outcome,
    parsed,
    reply,
    reply_parts,
    said,
    unwrapped,
    verdict,
)
from .gates import Gate, Limits
from .rows import (
    CHANGED_ROW,
    input_reject,
    limit_order,
    request_hash,
    request_identity,
    requests,
    row_id,
    step_reject,
    typed_input,
)
from .sql import aliased, literal, names, table_name
from .tables import (
    CALL_COLUMNS,
    CHECKSUM,
    IS_TRUSTED,
    IS_UNANSWERED,
    NEWEST_ENTRY,
    Tables,
    chunk_number,
    create_calls,
    entry,
)


@dataclass(frozen=True, kw_only=True)
class Job:
    tables: Tables
    description: str = ""
    input: tuple[Column, ...]
    withheld: tuple[str, ...] = ()  # The columns that no reject may show.
    sampled: bool = False
    limits: Limits
    chunk_size: int
    why_not_prune: str | None = None


def ai_query(
    endpoint: str,
    request: str,
    *,
    model_parameters: Mapping[str, Any] | None = None,
    response_format: str | None = None,
) -> SparkColumn:
    """The reply to the column `request`. PySpark has no function of its own for this."""
    call = ai_query_call(endpoint, request, model_parameters or {}, response_format)
    return F.expr(reply(call)["_reply"])


def lowest(rows: DataFrame, columns: Sequence[Column], limit: int) -> DataFrame:
    order = (F.expr(sql).asc_nulls_last() for sql in limit_order(columns))
    return rows.orderBy(*order).limit(limit)


class Run:
    """Creating a run reads the command line, and checks and prepares the job's tables."""

    def __init__(self, spark: SparkSession, job: Job) -> None:
        self.spark, self.job, self.tables, self.limits = spark, job, job.tables, job.limits
        self.options = _options()
        if self.options.prune and job.why_not_prune:
            raise RunStopped(job.why_not_prune)
        self.output, self.rejects, self.ledger = map(table_name, job.tables.written)
        self.requests, self.calls = job.tables.work("requests"), job.tables.work("calls")
        self.columns = list(job.input)
        self.steps: list[ModelStep] = []
        self.work_tables = [self.calls]
        for query in self.tables.ownership_checks(self.tables.written):
            spark.sql(query).collect()
        self._execute(*self.tables.create_rejects_and_ledger(), create_calls(self.calls))
        if "fingerprint" not in spark.table(self.ledger).columns:
            self._execute(*self.tables.upgrade_ledger())

    def checked(self, source: DataFrame) -> DataFrame:
        """The rows in the contract's types. A bad row stays in the flow, with its `_reject` set."""
        columns = self.job.input
        facts = {"_row_id": row_id(columns, self.job.sampled), "_reject": input_reject()}
        typed = source.selectExpr(*aliased(typed_input(columns)))
        return typed.selectExpr(*names(columns), *aliased(facts))

    def stored(self, rows: DataFrame, purpose: str) -> DataFrame:
        """Write the rows to a work table, without their sensitive columns, and read them back."""
        hidden = [column.name for column in self.job.input if column.sensitive]
        self._replace(self.tables.work(purpose), rows.drop(*hidden))
        return self.spark.table(self.tables.work(purpose))

    def check_size(self, rows: DataFrame) -> None:
        """Stop before any call if the source is empty, or has shrunk too much."""
        published = self.spark.table(self.output).count() if self._has_output() else 0
        before = self.limits.rows_behind(
            str(published), str(self.spark.table(self.rejects).count())
        )
        counts = rows.selectExpr("count(*) AS _rows").selectExpr("*", f"{before} AS _before")
        for gate in self.limits.source(literal(self.options.allow_shrink)):
            _stop_unless(gate, counts)

    def new_calls(self, step: ModelStep, prompts: DataFrame) -> Iterator[DataFrame]:
        """The distinct requests that the ledger has no answer to, a chunk at a time.

        Record each chunk before taking the next. The first is a trial, which can stop the run.
        """
        self._list_requests(step, prompts)
        self._list_calls(step)
        calls = self.spark.table(self.calls).where(F.col("_step") == step.name)
        _stop_unless(self.limits.budget(f"step {step.name}"), calls)
        chunks = sorted(row["_chunk"] for row in calls.select("_chunk").distinct().collect())
        for number, chunk in enumerate(chunks, 1):
            print(f"{step.name}: chunk {number} of {len(chunks)}", flush=True)
            batch = calls.where(F.col("_chunk") == chunk)
            if step.sensitive:  # Its prompts are never stored, so they are made again.
                texts = prompts.selectExpr(f"{request_hash(step)} AS _hash", "_request").distinct()
                yield batch.join(texts, "_hash")
            else:
                yield batch.withColumnRenamed("_prompt", "_request")
            if number == 1 and len(chunks) > 1:
                fresh = batch.where(~F.col("_is_repeat")).select("_hash")
                bad = self._verdicts(step).join(fresh, "_hash").where("_problem IS NOT NULL")
                _stop_unless(self.limits.trial(step), bad)

    def record(self, step: ModelStep, replies: DataFrame) -> None:
        """One commit to the ledger. A filter or a join here could call the model twice a row."""
        outcomes = _with_columns(replies, reply_parts(), opened(step), outcome(step))
        outcomes.selectExpr(*entry(step)).write.insertInto(self.ledger)

    def answered(self, step: ModelStep, prompts: DataFrame) -> DataFrame:
        """The rows with the step's columns, or with their `_reject` set."""
        shown = [column for column in self.columns if column.name not in self.job.withheld]
        self.columns += step.output
        verdicts = self._verdicts(step)
        joined = prompts.join(verdicts, F.expr(f"_hash = {request_hash(step)}"), "left")
        present = [column for column in self.columns if column.name in joined.columns]
        reject = step_reject(step, shown, **CHANGED_ROW)
        return joined.selectExpr(*names(present), "_row_id", f"{reject} AS _reject")

    def publish(self, rows: DataFrame) -> None:
        """Write the rejects, apply the gate, replace the output in one commit, and tidy up."""
        is_good = F.col("_reject").isNull()
        rows.where(~is_good).select("_reject.*").write.insertInto(self.rejects, overwrite=True)
        self._check_rejects(rows)
        columns = [column for column in self.columns if not column.sensitive]
        self._write_output(rows.where(is_good).selectExpr(*names(columns)))
        self._execute(*self.tables.describe_output(self.job.description, columns))
        self._answers().createOrReplaceTempView("answers")
        self._execute(self.tables.note_reuse(self.steps))
        if self.options.prune:
            self._execute(self.tables.prune())
        print("summary:", json.dumps(self._counts()))
        self._execute(*(f"DROP TABLE {table}" for table in self.work_tables))

    def _list_requests(self, step: ModelStep, prompts: DataFrame) -> None:
        groups = prompts.groupBy(*request_identity(step))
        facts = requests(step)
        gathered = {column: facts.pop(column) for column in ("_values", "_row_ids")}
        distinct = groups.agg(*map(F.expr, aliased(gathered))).selectExpr(
            *aliased(facts), *gathered
        )
        if self.steps:
            distinct.write.insertInto(self.requests)
        else:
            self._replace(self.requests, distinct)
        self.steps.append(step)

    def _list_calls(self, step: ModelStep) -> None:
        answers = self._answers().where(F.col("_step") == step.name)
        needed = answers.where(IS_UNANSWERED)
        if self.options.retry_rejects:
            # The rejects of a format 1 ledger name an entry by the hash that it is filed under.
            rejected = self.spark.table(self.rejects).selectExpr("request_hash AS _rejected")
            for key in ("_hash", "_entry.request_hash"):
                retried = answers.join(rejected, F.expr(f"_rejected = {key}"), "left_semi")
                needed = needed.union(retried)
            needed = needed.dropDuplicates(["_hash"])
        needed = needed.withColumn("_is_repeat", F.col("_entry").isNotNull())
        chunks = math.ceil(max(needed.count() - TRIAL_CALLS, 1) / self.job.chunk_size)
        first = needed.orderBy("_is_repeat", "_hash").limit(TRIAL_CALLS)
        calls = needed.join(first.selectExpr("_hash", "0 AS _trial"), "_hash", "left")
        calls.selectExpr(*CALL_COLUMNS, f"{chunk_number(chunks)} AS _chunk").write.insertInto(
            self.calls
        )

    def _answers(self) -> DataFrame:
        """Each request with its `_entry` in the ledger, if it has one."""
        listed = self.spark.table(self.requests)
        ledger = self.spark.table(self.ledger).where(IS_TRUSTED)
        entries = (
            listed.selectExpr("_step", "_hash", "explode(_hashes) AS _filed")
            .join(ledger.alias("ledger"), F.expr("request_hash = _filed"))
            .groupBy("_step", "_hash")
            .agg(F.expr(f"{NEWEST_ENTRY} AS _entry"))
        )
        return listed.join(entries, ["_step", "_hash"], "left")

    def _verdicts(self, step: ModelStep) -> DataFrame:
        answers = self._answers().where(F.col("_step") == step.name)
        texts = _with_columns(answers, said("_entry.answer"), unwrapped("_entry.status"))
        judged = aliased(verdict(step))
        return _with_columns(texts, parsed(step)).selectExpr("_hash", "_status", "_answer", *judged)

    def _check_rejects(self, rows: DataFrame) -> None:
        """A request that failed before, and fails again, counts only among the rows."""
        rejects = self.spark.table(self.rejects)
        reasons = rejects.selectExpr("request_hash AS _hash", "reason", "detail").distinct()
        new_answers = (
            self.spark.table(self.calls)
            .join(reasons, "_hash", "left")
            .where("reason IS NULL OR NOT _is_repeat")
            .selectExpr("'new answers of step ' || _step AS what", "reason", "detail")
        )
        every_row = rows.selectExpr("'rows' AS what", "_reject.reason", "_reject.detail")
        _stop_unless(self.limits.rejects(), every_row.union(new_answers), by="what")

    def _write_output(self, good: DataFrame) -> None:
        old = self.spark.table(self.output) if self._has_output() else None
        if old is None or old.dtypes != good.dtypes:
            good.createOrReplaceTempView("good_rows")
            self._execute(f"{self.tables.replace_output()} SELECT * FROM good_rows")
        elif old.selectExpr(CHECKSUM).first() != good.selectExpr(CHECKSUM).first():
            good.write.insertInto(self.output, overwrite=True)

    def _counts(self) -> dict[str, int]:
        reasons = self.spark.table(self.rejects).groupBy("reason").count().collect()
        calls = self.spark.table(self.calls).count()
        return {row["reason"]: row["count"] for row in reasons} | {
            "output": self.spark.table(self.output).count(),
            "calls": calls,
            "reused": self.spark.table(self.requests).count() - calls,
        }

    def _has_output(self) -> bool:
        return self.spark.catalog.tableExists(self.output)

    def _replace(self, table: str, rows: DataFrame) -> None:
        rows.write.mode("overwrite").option("overwriteSchema", True).saveAsTable(table)
        self.work_tables.append(table)

    def _execute(self, *statements: str) -> None:
        for statement in statements:
            self.spark.sql(statement)


def _options() -> argparse.Namespace:
    """A Databricks job passes each flag with a value."""
    parser = argparse.ArgumentParser()
    for flag in ("--retry-rejects", "--prune", "--allow-shrink"):
        parser.add_argument(flag, nargs="?", const="true", choices=["true", "false"])
    given = vars(parser.parse_args())
    return argparse.Namespace(**{option: value == "true" for option, value in given.items()})


def _with_columns(rows: DataFrame, *layers: Columns) -> DataFrame:
    for columns in layers:
        rows = rows.selectExpr("*", *aliased(columns))
    return rows


def _stop_unless(gate: Gate, rows: DataFrame, by: str | None = None) -> None:
    columns = aliased({"passes": gate.passes, "why_not": gate.why_not})
    results = rows.groupBy(by).agg(*map(F.expr, columns)) if by else rows.selectExpr(*columns)
    for result in results.collect():
        if not result["passes"]:
            raise RunStopped(result["why_not"])
