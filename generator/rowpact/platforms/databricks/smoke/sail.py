"""A Spark session on Sail, a Spark-compatible engine that runs in this process with no Java."""

import os
import re
import signal
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

from rowpact.platforms.databricks.script import QUOTED
from rowpact.runtime.spark.sql import literal, table_name

SET_VARIABLE = re.compile(r"(?:SET VAR|DECLARE OR REPLACE) (?P<name>\w+) =\s")
VARIABLE = re.compile(rf"{QUOTED}|\b_\w+")
EXECUTE = re.compile(r"EXECUTE IMMEDIATE\s")
VIEW = re.compile(r"CREATE OR REPLACE TEMPORARY VIEW\s+(?P<name>\w+)")
READ_NAME = re.compile(rf"{QUOTED}|\b(?:FROM|JOIN|TABLE)\s+(\w+)")
ONLY_METADATA = re.compile(r"COMMENT ON |DESCRIBE |ALTER TABLE\s+\S+\s+(?:CLUSTER|ALTER)\s")
ADD_COLUMNS = re.compile(r"ALTER TABLE (?P<table>\S+) ADD COLUMNS \((?P<columns>.*)\)")
CREATED_ONCE = re.compile(r"CREATE TABLE IF NOT EXISTS\s+(?P<table>\S+)")
REPLACED = re.compile(
    r"CREATE OR (?:REFRESH STREAMING TABLE|REPLACE MATERIALIZED VIEW|REPLACE TABLE)\s+(?P<table>\S+)"
    rf"(?:(?: \(\n.*?\n\))?\s+COMMENT\s+(?P<comment>{QUOTED}))?(?:\s+TBLPROPERTIES\s*\(.*?\))?\s+AS\s",
    re.DOTALL,
)


@contextmanager
def sail_session(warehouse: Path, verbose: bool = False) -> Iterator[Any]:
    os.environ.setdefault("RUST_LOG", "info" if verbose else "off")
    # With statistics, Sail calls ai_query once for a whole file whose requests are all equal.
    os.environ["SAIL_PARQUET__STATISTICS_ENABLED"] = "none"
    # pyspark.sql.functions looks at this variable to tell which kind of session it serves.
    with warnings.catch_warnings(), mock.patch.dict(os.environ, SPARK_CONNECT_MODE_ENABLED="1"):
        warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas")
        from pysail.spark import SparkConnectServer
        from pyspark.sql.connect.session import SparkSession

        server = SparkConnectServer("127.0.0.1")
        server.start()
        try:
            assert server.listening_address
            builder = SparkSession.builder.remote(f"sc://127.0.0.1:{server.listening_address[1]}")
            builder = builder.config("spark.sql.warehouse.dir", str(warehouse))
            spark = builder.config("spark.sql.session.timeZone", "UTC").create()
            # The client would wait ten minutes for a server that has gone.
            spark.client.set_retry_policies([])
            # Sail takes over Ctrl-C to stop its server. Take it back, to cancel the statement.
            with suppress(ValueError):  # Only the main thread may.
                signal.signal(signal.SIGINT, signal.getsignal(signal.SIGINT))
            try:
                yield spark
            finally:
                spark.stop()
        finally:
            server.stop()


class SailDialect:
    """Runs a job's statements on Sail, in other words where Sail lacks what Databricks has.

    `kept` gives the folders of the tables that outlive the session.
    """

    def __init__(self, sql: Callable[[str], Any], kept: Mapping[str, Path]) -> None:
        self.sql = sql
        self.kept = {table_name(table): folder for table, folder in kept.items()}
        self.variables: dict[str, str] = {}  # Each as a literal.
        self.views: dict[str, str] = {}  # Each as the statement that creates it.

    def __call__(self, statement: str) -> Any:
        if found := SET_VARIABLE.match(statement):
            self.variables[found["name"]] = literal(self._value(statement[found.end() :]))
            return None
        if statement.startswith("DECLARE") or ONLY_METADATA.match(statement):
            return None
        if found := EXECUTE.match(statement):
            return self(self._value(statement[found.end() :]))
        if found := VIEW.match(statement):
            self.views[found["name"]] = statement
            return None
        return self._run(self._reworded(statement))

    def _reworded(self, statement: str) -> str:
        if found := REPLACED.match(statement):  # Every refresh is a full one here.
            query = re.sub(r"FROM\s+STREAM\s", "FROM ", statement[found.end() :])
            comment = f"TBLPROPERTIES ('comment' = {found['comment']}) " if found["comment"] else ""
            return f"CREATE OR REPLACE TABLE {found['table']} {comment}AS {query}"
        if found := ADD_COLUMNS.match(statement):
            definitions = (column.split(" ") for column in found["columns"].split(", "))
            nulls = ", ".join(f"CAST(NULL AS {kind}) AS {name}" for name, kind in definitions)
            return (
                f"MERGE WITH SCHEMA EVOLUTION INTO {found['table']} USING (SELECT *, {nulls} FROM "
                f"{found['table']} WHERE FALSE) AS nothing ON FALSE WHEN NOT MATCHED THEN INSERT *"
            )
        if (found := CREATED_ONCE.match(statement)) and found["table"] in self.kept:
            folder = self.kept[found["table"]]
            if (folder / "_delta_log").exists():  # It has its columns, and Sail would compare them.
                statement = f"{found[0]} USING DELTA"
            return f"{statement} LOCATION {literal(str(folder))}"
        return statement

    def _value(self, expression: str) -> Any:
        if expression.isdecimal():
            return int(expression)
        return self._run(f"SELECT {expression} AS value").collect()[0]["value"]

    def _run(self, statement: str) -> Any:
        """Sail ties a view to its tables as they are when it is created, so it is created anew."""
        for view in dict.fromkeys(READ_NAME.findall(statement)):
            if view in self.views:
                self._run(self.views[view])
        return self.sql(
            VARIABLE.sub(lambda found: self.variables.get(found[0], found[0]), statement)
        )
