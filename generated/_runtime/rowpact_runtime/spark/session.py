"""What the parts of a run of job.py share: its settings, its options and its work tables."""

import argparse
from dataclasses import dataclass

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from ..core.columns import Column
from ..core.engine import RunStopped
from .answers import (
    Columns,
)
from .gates import Gate, Limits
from .sql import aliased
from .tables import (
    Tables,
)


@dataclass(frozen=True, kw_only=True)
class Job:
    tables: Tables
    description: str = ""
    input: tuple[Column, ...]
    output: tuple[Column, ...] = ()  # Unless it is the input and the answers.
    withheld: tuple[str, ...] = ()  # The columns that no reject may show.
    sampled: bool = False
    limits: Limits
    chunk_size: int
    why_not_prune: str | None = None


class Session:
    def __init__(self, spark: SparkSession, job: Job) -> None:
        self.spark, self.job, self.options = spark, job, _options()
        self.work_tables: list[str] = []

    def replace(self, table: str, rows: DataFrame) -> None:
        rows.write.mode("overwrite").option("overwriteSchema", True).saveAsTable(table)
        self.work_tables.append(table)

    def execute(self, *statements: str) -> None:
        for statement in statements:
            self.spark.sql(statement)


def _options() -> argparse.Namespace:
    """A Databricks job passes each flag with a value."""
    parser = argparse.ArgumentParser()
    for flag in ("--retry-rejects", "--prune", "--allow-shrink"):
        parser.add_argument(flag, nargs="?", const="true", choices=["true", "false"])
    given = vars(parser.parse_args())
    return argparse.Namespace(**{option: value == "true" for option, value in given.items()})


def with_columns(rows: DataFrame, *layers: Columns) -> DataFrame:
    for columns in layers:
        rows = rows.selectExpr("*", *aliased(columns))
    return rows


def stop_unless(gate: Gate, rows: DataFrame, by: str | None = None) -> None:
    columns = aliased({"passes": gate.passes, "why_not": gate.why_not})
    results = rows.groupBy(by).agg(*map(F.expr, columns)) if by else rows.selectExpr(*columns)
    for result in results.collect():
        if not result["passes"]:
            raise RunStopped(result["why_not"])
