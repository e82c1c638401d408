"""Time job.sql and job.py on Sail with a free ai_query: python -m benchmarks.databricks_scale"""

import argparse
import tempfile
import time
from pathlib import Path

from rowpact.platforms.databricks.smoke.ai_query import register_ai_query
from rowpact.platforms.databricks.smoke.sail import sail_session
from rowpact.platforms.databricks.smoke.workspace import LocalWorkspace
from rowpact.runtime.core.engine import Answer
from tests.databricks.jobs import PLATFORMS, Job

MOST_GROWTH = 12  # For ten times the rows.


def seconds(platform: str, rows: int, max_calls: int) -> list[float]:
    """The first run, and a rerun that finds every answer in the ledger."""
    with tempfile.TemporaryDirectory() as scratch, sail_session(Path(scratch)) as spark:
        register_ai_query(
            spark, lambda *call: [Answer("positive")] * len(call[-1]), "result", False
        )
        job = Job(Path(scratch, "project"), platform)
        job.step["output"] = {"sentiment": {"type": "string", "enum": ["positive", "negative"]}}
        job.target["max_calls"] = max_calls
        text = "concat('Review ', id, ': the battery is fine, but the case cracked.')"
        spark.sql(f"CREATE SCHEMA {job.schema}")
        spark.sql(f"CREATE TABLE {job.schema}.source AS SELECT id, {text} text FROM range({rows})")
        workspace, resolved, times = LocalWorkspace(spark, Path(scratch)), job.resolved(), []
        for calls in (rows, 0):
            started = time.perf_counter()
            record = workspace.run(resolved)
            counts = {"output": record.rows_out, "calls": record.calls, "reused": record.reused}
            times.append(time.perf_counter() - started)
            if counts != {"output": rows, "calls": calls, "reused": rows - calls}:
                raise SystemExit(f"{platform} gave {counts}")
        return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    rows = parser.parse_args().rows
    seconds(PLATFORMS[0], 100, 100)  # Imports and first-use costs would flatter the ratio.
    worst = 0.0
    for platform in PLATFORMS:
        small, large = (seconds(platform, count, rows) for count in (rows // 10, rows))
        for run, few, many in zip(("first run", "rerun"), small, large, strict=True):
            worst = max(worst, many / few)
            sizes = f"{rows // 10:,} rows {few:.1f} s, {rows:,} rows {many:.1f} s"
            print(f"{platform}, {run}: {sizes}, {many / few:.1f} times", flush=True)
    if worst > MOST_GROWTH:
        raise SystemExit(f"time grew more than {MOST_GROWTH} times")


if __name__ == "__main__":
    main()
