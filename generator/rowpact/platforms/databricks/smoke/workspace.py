"""A Spark session with what a job expects of a Databricks workspace."""

import io
import re
import runpy
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

from rowpact.platforms.databricks.render import script
from rowpact.platforms.databricks.reports import counts_after, counts_in_log, error_text
from rowpact.platforms.databricks.script import (
    CHUNK_VARIABLE,
    bound,
    job_parameters,
    python_flags,
    split_script,
)
from rowpact.platforms.databricks.sql import literal, name
from rowpact.platforms.databricks.tables import DatabricksJob, Tables
from rowpact.runtime.core.columns import Column, Values
from rowpact.runtime.core.engine import RunStopped
from rowpact.runtime.io.parquet_format import Parquet

REPLACED = re.compile(
    r"\s*CREATE OR (?:REFRESH STREAMING TABLE|REPLACE MATERIALIZED VIEW|REPLACE TABLE) (\S+)"
    r"(?:(?: \(.*?\))?\n *COMMENT ([^\n]*))?(?:\nTBLPROPERTIES [^\n]*)? AS\n",
    re.DOTALL,
)
CREATED_ONCE = re.compile(r"CREATE TABLE IF NOT EXISTS (\S+)")


class LocalWorkspace:
    """`kept` gives the folders of the tables that outlive the session."""

    def __init__(self, spark: Any, scratch: Path, kept: Mapping[str, Path] | None = None) -> None:
        self.spark, self.scratch, self.spark_sql = spark, scratch, spark.sql
        self.kept = {name(table): folder for table, folder in (kept or {}).items()}
        self.view_of_chunk = ""
        self.watch: Callable[[str], None] = lambda statement: None

    def load(self, table: str, columns: Sequence[Column], rows: Sequence[Values]) -> None:
        """Make a source table. Like any table, it may hold nulls."""
        self.load_parquet(table, Parquet().encode(rows, list(map(_nullable, columns))))

    def load_parquet(self, table: str, content: bytes) -> None:
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        (folder / "rows.parquet").write_bytes(content)
        self._create_schema(table)
        self.spark_sql(f"DROP TABLE IF EXISTS {name(table)}")
        self.spark_sql(f"CREATE TABLE {name(table)} USING PARQUET LOCATION {literal(str(folder))}")

    def exists(self, table: str) -> bool:
        schema, _, short = table.rpartition(".")
        listed = self.spark_sql(f"SHOW TABLES IN {name(schema)}").collect()
        return any(row.tableName == short and not row.isTemporary for row in listed)

    def read(self, table: str) -> list[dict[str, Any]]:
        return self.spark_sql(f"SELECT * FROM {name(table)}").toArrow().to_pylist()

    def run(
        self, job: DatabricksJob, retry_rejects: bool = False, prune: bool = False
    ) -> dict[str, int]:
        """Run the job's generated code. Return its counts, or raise RunStopped."""
        from pyspark.errors import PySparkException

        self.describe_tables(Tables.of(job).written)
        parameters = job_parameters(retry_rejects, prune)
        try:
            if not job.target.is_sql:
                return counts_in_log(self.run_python(script(job), python_flags(parameters)))
            period = self.run_sql(script(job), parameters)
            return dict(self.execute(counts_after(job, *period), {}))
        except PySparkException as error:
            raise RunStopped(error_text(str(error))) from None

    def sql(self, statement: str) -> Any:
        """Run a statement, in other words where Sail lacks what Databricks has."""
        self.watch(statement)
        if statement.startswith("DECLARE"):
            return None
        if statement.startswith("CREATE OR REPLACE TEMPORARY VIEW answers_"):
            self.view_of_chunk = statement
            return None
        if statement.startswith("SET VAR"):  # Sail has no variables: put the value in the view.
            before, _, after = self.view_of_chunk.rpartition(CHUNK_VARIABLE)
            statement = before + statement.split()[-1] + after
        elif found := REPLACED.match(statement):  # Every refresh is a full one here.
            query = statement[found.end() :].replace("FROM STREAM `", "FROM `")
            comment = f"TBLPROPERTIES ('comment' = {found[2]}) " if found[2] else ""
            statement = f"CREATE OR REPLACE TABLE {found[1]} {comment}AS\n{query}"
        elif (found := CREATED_ONCE.match(statement.lstrip())) and found[1] in self.kept:
            statement += f" LOCATION {literal(str(self.kept[found[1]]))}"
        return self.spark_sql(statement)

    def execute(self, statement: str, parameters: dict[str, str]) -> list[Any]:
        result = self.sql(bound(statement, parameters))
        return result.collect() if statement.startswith(("SELECT", "WITH")) else []

    def describe_tables(self, tables: Sequence[str]) -> None:
        """Put these tables in information_schema, which only Unity Catalog has."""
        catalogs: dict[str, list[Values]] = {}
        for table in tables:
            self._create_schema(table)
            catalog, schema, short = table.split(".")
            listed = catalogs.setdefault(catalog, [])
            if self.exists(table):
                facts = self.spark_sql(f"DESCRIBE TABLE EXTENDED {name(table)}").collect()
                comment = " ".join(f[1] for f in facts if f[0] in ("Comment", "Table Properties"))
                listed.append({"table_schema": schema, "table_name": short, "comment": comment})
        columns = [Column(column, "string") for column in ("table_schema", "table_name", "comment")]
        for catalog, rows in catalogs.items():
            self.load(f"{catalog}.information_schema.tables", columns, rows)

    def _create_schema(self, table: str) -> None:
        self.spark_sql(f"CREATE SCHEMA IF NOT EXISTS {name(table.rpartition('.')[0])}")

    def run_sql(self, text: str, parameters: dict[str, str]) -> tuple[int, int]:
        """Run job.sql, and return when it started and ended, in milliseconds."""
        start = time.time_ns() // 10**6
        for statement in split_script(text):
            self.execute(statement, parameters)
        return start, time.time_ns() // 10**6

    def run_python(self, text: str, flags: list[str]) -> str:
        """Run job.py, and return what it printed."""
        path = self.scratch / "job.py"
        path.write_text(text, "utf-8")
        with (
            mock.patch("sys.argv", [str(path), *flags]),
            mock.patch("pyspark.sql.SparkSession.Builder.getOrCreate", lambda _: self.spark),
            mock.patch.object(self.spark, "sql", self.sql),
            redirect_stdout(io.StringIO()) as printed,
        ):
            runpy.run_path(str(path), run_name="__main__")
        return printed.getvalue()


def _nullable(column: Column) -> Column:
    items = column.items and _nullable(column.items)
    return replace(column, nullable=True, items=items, fields=tuple(map(_nullable, column.fields)))
