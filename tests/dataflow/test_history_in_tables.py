"""Kept answers, records and `forget` in BigQuery's emulator, and records of a Dataflow job."""

import json
import os
from importlib import import_module

import apache_beam as beam
import pytest

from tests.dataflow.test_bigquery import SINK, ids
from tests.support.forked import run_forked
from tests.support.project import numbered
from tests.workbench.reports import report


def test_tables_keep_answers_record_runs_and_forget(project, cloud, bigquery, server):
    def cli(*arguments):
        """In a process of its own, since Google's clients keep the addresses that they found."""
        script = project.root / "rowpact_script.py"
        script.write_text("from rowpact.cli.main import main\nmain()")
        status, printed = run_forked(
            script, [*arguments, "--json"], project.root, os.environ | cloud.env, 120
        )
        assert status == 0, printed
        return json.loads(printed)

    project.target |= {"sink": SINK | {"provenance": True}}
    project.target["model"]["price"] = {"input": 1, "output": 1}
    project.rows([*numbered(2), {"id": 2, "text": "row 1"}])
    project.run(env=cloud.env)
    project.step |= {"prompt": "{{ text }}!", "on_change": "keep"}
    project.rows([*numbered(2), {"id": 2, "text": "row 1"}, {"id": 3, "text": "new"}])
    project.run(env=cloud.env)
    assert sorted(server.asked) == ["new!", "row 0", "row 1"]
    assert len({row["_ask_version"] for row in bigquery.rows("x")}) == 2

    project.target["max_calls"] = 0
    project.run("--ask-again=ask", status=1, env=cloud.env)
    failed, second, first = cli("runs")["runs"]
    assert len(bigquery.rows("x_runs")) == 3 and "max_calls is 0" in failed["cause"]
    assert (second["steps"][0]["kept"], first["cost"]) == (2, 10 / 1e6)

    assert "too new for BigQuery" in " ".join(cli("forget", "--key=id=0", "--key=id=1")["left"])
    bigquery.sql("UPDATE shop.x_ledger SET written_at = TIMESTAMP '2020-01-01' WHERE TRUE")
    cli("forget", "--key=id=0", "--key=id=1")
    assert ids(bigquery.rows("x")) == [2, 3]
    answers = [row for row in bigquery.rows("x_ledger") if row["step"]]
    assert {(row["text"], len(row["source_rows"])) for row in answers} == {
        ("ROW 1", 1),
        ("NEW!", 1),
    }


def test_a_job_records_its_own_failure_when_nothing_waits_for_it(project, monkeypatch):
    project.spec["name"] = "unwatched"
    project.rows(numbered(3))
    project.target["max_calls"] = 2
    project.generate()
    monkeypatch.chdir(project.root)
    monkeypatch.syspath_prepend(project.folder)
    generated = import_module("unwatched_pipeline.pipeline")
    pipeline = beam.Pipeline("FnApiRunner", argv=[])
    generated.build(pipeline, generated.Flags())
    assert report(project, "runs")["runs"][0]["status"] == "started"
    with pytest.raises(Exception, match="max_calls"):
        pipeline.run()
    (record,) = report(project, "runs")["runs"]
    assert record["status"] == "failed" and "needs 3 new calls" in record["cause"]
