"""How the tables here were made. It runs only with commit 06386e8 of rowpact on the path."""

import json
import tempfile
from pathlib import Path

import pyarrow.parquet as pq

from rowpact.cli.project import load_jobs
from rowpact.runtime.engine import Answer
from rowpact.smoke.databricks.ai_query import register_ai_query
from rowpact.smoke.databricks.sail import sail_session
from rowpact.smoke.databricks.workspace import LocalWorkspace

HERE = Path(__file__).parent.resolve()
TEXTS = ["fine", "fine", "cold", "cold", "slow", "odd", "cut", "long", None]
ANSWERS = {
    "mood: fine": Answer("good"),
    "mood: odd": Answer("unsure"),
    "mood: cut": Answer("go", "truncated"),
    "mood: long": Answer("prompt token count (9000) cannot exceed 8192", "too_long"),
    "mood": Answer("bad"),
    "people": Answer('{"people": 2}'),
    "reply": Answer("Sorry."),
    "embed": Answer("[0.5, 1]"),
}


def endpoint(name, parameters, schema, requests):
    prompts = [request.split("\n")[-1] for request in requests]
    return [ANSWERS.get(prompt) or ANSWERS[prompt.split(":")[0]] for prompt in prompts]


(job,) = load_jobs([HERE / "specs"])
with tempfile.TemporaryDirectory() as scratch, sail_session(Path(scratch)) as spark:
    register_ai_query(spark, endpoint, "result", False)
    workspace = LocalWorkspace(
        spark, Path(scratch), {"main.released.visits_ledger": HERE / "visits_ledger"}
    )
    rows = [{"id": n, "at": "2026-03-04T09:30:00.123456Z", "text": t} for n, t in enumerate(TEXTS)]
    workspace.load("main.released.source", job.input, rows)
    workspace.run(job)
    for table in ("source", "visits", "visits_rejects"):
        (HERE / table).mkdir()
        pq.write_table(spark.table(f"main.released.{table}").toArrow(), HERE / table / "0.parquet")
    comments = {}
    for table in ("visits", "visits_rejects", "visits_ledger"):
        facts = {
            f[0]: f[1]
            for f in spark.sql(f"DESCRIBE TABLE EXTENDED main.released.{table}").collect()
        }
        comments[table] = facts.get("Comment") or facts["Table Properties"][len("[comment=") : -1]
    (HERE / "comments.json").write_text(json.dumps(comments, indent=2) + "\n")
