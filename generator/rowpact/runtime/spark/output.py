"""How job.py writes its rejects and its output."""

from collections.abc import Callable, Sequence

from pyspark.sql import DataFrame

from ..core.columns import Column
from .session import Session, stop_unless
from .sql import literal, table_name
from .tables import (
    CHECKSUM,
)


class Output:
    def __init__(self, session: Session) -> None:
        self.session, self.spark, self.job = session, session.spark, session.job
        self.tables, self.limits = self.job.tables, self.job.limits
        self.output, self.rejects, self.ledger = map(table_name, self.tables.written)
        self.requests, self.calls = self.tables.work("requests"), self.tables.work("calls")

    def check_size(self, rows: DataFrame) -> None:
        """Stop before any call if the source is empty, or has shrunk too much."""
        published = self.spark.table(self.output).count() if self._has_output() else 0
        before = self.limits.rows_behind(
            str(published), str(self.spark.table(self.rejects).count())
        )
        counts = rows.selectExpr("count(*) AS _rows").selectExpr("*", f"{before} AS _before")
        for gate in self.limits.source(literal(self.session.options.allow_shrink)):
            stop_unless(gate, counts)

    def publish(
        self,
        rows: DataFrame,
        good: DataFrame,
        columns: Sequence[Column],
        check_rows: Callable[[], None] | None = None,
    ) -> None:
        """Write the rejects among `rows`, apply the gate, and publish `good` in one commit.

        `check_rows` is the gate on the rows of a job whose steps change their number.
        """
        rejects = rows.where("_reject IS NOT NULL").select("_reject.*")
        rejects.write.insertInto(self.rejects, overwrite=True)
        self._check_rejects(rows.limit(0) if check_rows else rows)
        if check_rows:
            check_rows()
        self._write_output(good)
        self.session.execute(*self.tables.describe_output(self.job.description, columns))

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
        stop_unless(self.limits.rejects(), every_row.union(new_answers), by="what")

    def _write_output(self, good: DataFrame) -> None:
        old = self.spark.table(self.output) if self._has_output() else None
        if old is None or old.dtypes != good.dtypes:
            good.createOrReplaceTempView("good_rows")
            self.session.execute(f"{self.tables.replace_output()} SELECT * FROM good_rows")
        elif old.selectExpr(CHECKSUM).first() != good.selectExpr(CHECKSUM).first():
            good.write.insertInto(self.output, overwrite=True)

    def counts(self) -> dict[str, int]:
        reasons = self.spark.table(self.rejects).groupBy("reason").count().collect()
        calls = self.spark.table(self.calls).count()
        return {row["reason"]: row["count"] for row in reasons} | {
            "output": self.spark.table(self.output).count(),
            "calls": calls,
            "reused": self.spark.table(self.requests).count() - calls,
        }

    def _has_output(self) -> bool:
        return self.spark.catalog.tableExists(self.output)
