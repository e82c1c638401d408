"""A Spark session with what a job expects of a Databricks workspace."""

import io
import re
import runpy
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

from rowpact.platforms.databricks.render import script, shipped_files
from rowpact.platforms.databricks.reports import counts_before_tidying, counts_in_log, error_text
from rowpact.platforms.databricks.script import bound, job_parameters, python_flags, split_script
from rowpact.platforms.databricks.smoke.sail import SailDialect
from rowpact.platforms.databricks.tables import DatabricksJob, Tables
from rowpact.platforms.rendering import write_files
from rowpact.platforms.runtime_files import PACKAGE, runtime_files
from rowpact.runtime.core.columns import Column, Values
from rowpact.runtime.core.engine import RunStopped
from rowpact.runtime.io.parquet_format import Parquet, nullable
from rowpact.runtime.spark.sql import literal, table_name

SET_TAG = re.compile(r"ALTER TABLE\s+(\S+)\s+SET\s+TAGS\s*\(\s*'(\w+)'\s+=\s+'(\w+)'\)")
# The views of information_schema that a job reads, with their columns.
FACTS = {
    "tables": ("table_schema", "table_name", "comment"),
    "table_tags": ("schema_name", "table_name", "tag_name", "tag_value"),
}


class LocalWorkspace:
    """`kept` gives the folders of the tables that outlive the session."""

    def __init__(self, spark: Any, scratch: Path, kept: Mapping[str, Path] | None = None) -> None:
        self.spark, self.scratch, self.spark_sql = spark, scratch, spark.sql
        self.kept = kept or {}
        self.tags: dict[str, dict[str, str]] = {}  # By the table's quoted name.
        self.watch: Callable[[str], None] = lambda statement: None
        self.session = self.new_session()

    def new_session(self) -> Callable[[str], Any]:
        """What runs the statements of one run."""
        return SailDialect(self.spark_sql, self.kept)

    def load(self, table: str, columns: Sequence[Column], rows: Sequence[Values]) -> None:
        """Make a source table. Like any table, it may hold nulls."""
        self.load_parquet(table, Parquet().encode(rows, list(map(nullable, columns))))

    def load_parquet(self, table: str, content: bytes) -> None:
        folder, quoted = Path(tempfile.mkdtemp(dir=self.scratch)), table_name(table)
        (folder / "rows.parquet").write_bytes(content)
        self._create_schema(table)
        self.spark_sql(f"DROP TABLE IF EXISTS {quoted}")
        self.spark_sql(f"CREATE TABLE {quoted} USING PARQUET LOCATION {literal(str(folder))}")

    def exists(self, table: str) -> bool:
        return self.spark.catalog.tableExists(table_name(table))

    def read(self, table: str) -> list[dict[str, Any]]:
        return self.spark_sql(f"SELECT * FROM {table_name(table)}").toArrow().to_pylist()

    def run(self, job: DatabricksJob, **flags: bool) -> dict[str, int]:
        """Run the job's generated code. Return its counts, or raise RunStopped."""
        from pyspark.errors import PySparkException

        self.describe_tables(Tables.of(job).written)
        parameters, text = job_parameters(**flags), script(replace(job, standalone=True))
        try:
            if job.target.is_sql:
                return self.run_sql(text, parameters, counts_before_tidying(job))
            folder = Path(tempfile.mkdtemp(dir=self.scratch))
            write_files(folder, {"job.py": text} | runtime_files({"job.py": text}))
            write_files(folder, shipped_files(job))
            return counts_in_log(self.run_python(folder / "job.py", python_flags(parameters)))
        except PySparkException as error:
            raise RunStopped(error_text(str(error))) from None

    def sql(self, statement: str) -> Any:
        self.watch(statement)
        if found := SET_TAG.match(statement):
            table, tag, value = found.groups()
            self.tags.setdefault(table, {})[tag] = value
            return None
        return self.session(statement)

    def execute(self, statement: str, parameters: dict[str, str]) -> list[Any]:
        result = self.sql(bound(statement, parameters))
        return result.collect() if statement.startswith(("SELECT", "WITH")) else []

    def describe_tables(self, tables: Sequence[str]) -> None:
        """Put these tables in information_schema, which only Unity Catalog has."""
        catalogs: dict[str, dict[str, list[tuple[str, ...]]]] = {}
        for table in tables:
            self._create_schema(table)
            catalog, schema, short = table.split(".")
            facts = catalogs.setdefault(catalog, {view: [] for view in FACTS})
            if not self.exists(table):
                self.tags.pop(table_name(table), None)
                continue
            facts["tables"].append((schema, short, self._comment(table)))
            tags = self.tags.get(table_name(table), {})
            facts["table_tags"] += [(schema, short, *tag) for tag in tags.items()]
        for catalog, facts in catalogs.items():
            for view, names in FACTS.items():
                rows = [dict(zip(names, row, strict=True)) for row in facts[view]]
                columns = [Column(name, "string") for name in names]
                self.load(f"{catalog}.information_schema.{view}", columns, rows)

    def run_sql(
        self, text: str, parameters: dict[str, str], counting: str | None = None
    ) -> dict[str, int]:
        """Run job.sql. Return what the query `counting` gives, before any table is dropped."""
        self.session = self.new_session()
        statements = split_script(text)
        drops = [statement for statement in statements if statement.startswith("DROP")]
        for statement in statements[: len(statements) - len(drops)]:
            self.execute(statement, parameters)
        counts = dict(self.execute(counting, {})) if counting else {}
        for statement in drops:
            self.execute(statement, parameters)
        return counts

    def run_python(self, path: Path, flags: list[str]) -> str:
        """Run a job.py on the runtime that lies with it, and return what it printed."""
        self.session = self.new_session()
        try:
            with (
                mock.patch("sys.argv", [str(path), *flags]),
                mock.patch("sys.path", list(sys.path)),
                mock.patch("pyspark.sql.SparkSession.Builder.getOrCreate", lambda _: self.spark),
                mock.patch.object(self.spark, "sql", self.sql),
                redirect_stdout(io.StringIO()) as printed,
            ):
                runpy.run_path(str(path), run_name="__main__")
        except Exception as error:
            if type(error).__name__ == RunStopped.__name__:  # The runtime's copy of the class.
                raise RunStopped(str(error)) from None
            raise
        finally:
            for module in [name for name in sys.modules if name.split(".")[0] == PACKAGE]:
                del sys.modules[module]
        return printed.getvalue()

    def _comment(self, table: str) -> str:
        described = self.spark_sql(f"DESCRIBE TABLE EXTENDED {table_name(table)}").collect()
        facts = {fact["col_name"]: fact["data_type"] for fact in described}
        return f"{facts.get('Comment', '')} {facts.get('Table Properties', '')}"

    def _create_schema(self, table: str) -> None:
        self.spark_sql(f"CREATE SCHEMA IF NOT EXISTS {table_name(table.rpartition('.')[0])}")
