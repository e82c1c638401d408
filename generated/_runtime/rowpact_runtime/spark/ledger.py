"""How job.py finds its answers in the ledger, and adds the others to it."""

import math
from collections.abc import Iterator

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from ..core.gate import TRIAL_CALLS
from .answers import (
    ModelStep,
    opened,
    outcome,
    parsed,
    reply_parts,
    said,
    unwrapped,
    verdict,
)
from .keeping import Keeping, create_kept
from .rows import (
    request_identity,
    requests,
    sent,
)
from .session import Session, stop_unless, with_columns
from .sql import aliased, literal, table_name
from .tables import (
    CALL_COLUMNS,
    ENTRY_RANK,
    IS_TRUSTED,
    IS_UNANSWERED,
    chunk_number,
    provenance,
)


class Ledger:
    def __init__(self, session: Session) -> None:
        self.session, self.spark, self.job = session, session.spark, session.job
        self.tables, self.limits = self.job.tables, self.job.limits
        self.rejects, self.ledger = map(table_name, (self.tables.rejects, self.tables.ledger))
        self.requests, self.calls = self.tables.work("requests"), self.tables.work("calls")
        self.kept = self.tables.work("kept")
        self.steps: list[ModelStep] = []

    def new_calls(self, step: ModelStep, prompts: DataFrame) -> Iterator[DataFrame]:
        """The distinct requests that the ledger has no answer to, a chunk at a time.

        Record each chunk before taking the next. The first is a trial, which can stop the run.
        """
        self._list_requests(step, prompts)
        if step.keeps:
            self._keep_answers(step)
        self._list_calls(step)
        calls = self.spark.table(self.calls).where(F.col("_step") == step.name)
        stop_unless(self.limits.budget(f"step {step.name}"), calls)
        chunks = sorted(row["_chunk"] for row in calls.select("_chunk").distinct().collect())
        if step.sensitive or step.image:  # The calls table has neither its prompt nor an image.
            ready = calls.join(prompts.selectExpr(*aliased(sent(step))).distinct(), "_hash")
        else:
            ready = calls.withColumn("_request", F.col("_prompt"))
        for number, chunk in enumerate(chunks, 1):
            self._check_before_chunk(ready.where(F.col("_chunk") >= chunk))
            print(f"{step.name}: chunk {number} of {len(chunks)}", flush=True)
            batch = calls.where(F.col("_chunk") == chunk)
            yield ready.where(F.col("_chunk") == chunk)
            if number == 1 and len(chunks) > 1:
                fresh = batch.where(~F.col("_is_repeat")).select("_hash")
                bad = self.verdicts(step).join(fresh, "_hash").where("_problem IS NOT NULL")
                stop_unless(self.limits.trial(step), bad)

    def record(self, step: ModelStep, replies: DataFrame) -> None:
        """One commit to the ledger. A filter or a join here could call the model twice a row."""
        outcomes = with_columns(replies, reply_parts(), opened(step), outcome(step))
        outcomes.selectExpr(*self.tables.entry(step)).write.insertInto(self.ledger)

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
            self.session.replace(self.requests, distinct)
        self.steps.append(step)

    def _keep_answers(self, step: ModelStep) -> None:
        if self.kept not in self.session.work_tables:
            self.session.execute(create_kept(self.tables))
            self.session.work_tables.append(self.kept)
        asks_again = literal(step.name in self.session.options.ask_again.split(","))
        merges = self.job.contract_version is not None
        keeping = Keeping(self.tables, step, self.job.step_names, merges, asks_again)
        for statement in (keeping.find(), keeping.check(), keeping.drop_unfit("verdicts")):
            self.answers().createOrReplaceTempView("answers")
            self.verdicts(step).createOrReplaceTempView("verdicts")
            self.session.execute(statement)

    def _check_before_chunk(self, left: DataFrame) -> None:
        prompts = "SELECT _request AS _prompt FROM calls_left"
        checks = self.session.record.checks_before_chunk(self.steps, self.limits.max_cost, prompts)
        if checks:
            left.createOrReplaceTempView("calls_left")
            self.session.execute(*checks)

    def _list_calls(self, step: ModelStep) -> None:
        answers = self.answers().where(F.col("_step") == step.name)
        needed = answers.where(IS_UNANSWERED)
        if self.session.options.retry_rejects:
            # The rejects of a format 1 ledger name an entry by the hash that it is filed under.
            rejected = self.spark.table(self.rejects).selectExpr("request_hash AS _rejected")
            for key in ("_hash", "_entry.request_hash"):
                retried = answers.join(rejected, F.expr(f"_rejected = {key}"), "left_semi")
                needed = needed.union(retried)
            needed = needed.dropDuplicates(["_hash"])
        needed = needed.withColumn("_is_repeat", F.col("_entry").isNotNull())
        total = needed.count()
        if not total:
            return
        chunks = math.ceil(max(total - TRIAL_CALLS, 1) / self.job.chunk_size)
        first = needed.orderBy("_is_repeat", "_hash").limit(TRIAL_CALLS)
        calls = needed.join(first.selectExpr("_hash", "0 AS _trial"), "_hash", "left")
        calls.selectExpr(*CALL_COLUMNS, f"{chunk_number(chunks)} AS _chunk").write.insertInto(
            self.calls
        )

    def answers(self) -> DataFrame:
        """Each request with its `_entry` in the ledger, if it has one."""
        listed = self.spark.table(self.requests)
        ledger = self.spark.table(self.ledger).where(IS_TRUSTED)
        filed = listed.selectExpr("_step", "_hash", "explode(_hashes) AS _filed")
        if self.kept in self.session.work_tables:
            filed = filed.union(self.spark.table(self.kept))
        entries = (
            filed.join(ledger.alias("ledger"), F.expr("request_hash = _filed"))
            .selectExpr("_step", "_hash", "struct(ledger.*) AS _entry", f"{ENTRY_RANK} AS _rank")
            .where("_rank = 1")
        )
        return listed.join(entries, ["_step", "_hash"], "left")

    def verdicts(self, step: ModelStep) -> DataFrame:
        answers = self.answers().where(F.col("_step") == step.name)
        texts = with_columns(answers, said("_entry.answer"), unwrapped("_entry.status"))
        judged = aliased(verdict(step) | provenance(step))
        return with_columns(texts, parsed(step)).selectExpr("_hash", "_status", "_answer", *judged)
