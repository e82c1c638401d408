"""The tables that the released version wrote open whole, and cost no call."""

import json
import shutil
import uuid
from pathlib import Path

import pytest
import yaml

from rowpact.platforms.databricks.tables import is_ours
from rowpact.runtime.core.engine import Answer
from rowpact.runtime.core.fingerprint import Fingerprint

RELEASED = Path(__file__).parent / "released"
COMMENTS = json.loads((RELEASED / "comments.json").read_text())


def restore(job, catalog="main", ledger_format="DELTA"):
    """Point the job at the released spec, and at a fresh copy of its tables."""
    job.schema = f"{catalog}.s{uuid.uuid4().hex[:8]}"
    job.spec = yaml.safe_load((RELEASED / "specs/visits.yaml").read_text())
    job.target = job.spec["targets"]["prod"] | {"platform": job.target["platform"]}
    job.spec["targets"] = {"test": job.target}
    job.target["source"]["name"] = f"{job.schema}.source"
    job.target["sink"]["name"] = f"{job.schema}.visits"
    job.workspace.spark_sql(f"CREATE SCHEMA {job.schema}")
    for table, comment in (COMMENTS | {"source": ""}).items():
        folder = shutil.copytree(RELEASED / table, job.root / job.schema / table)
        kind = ledger_format if table == "visits_ledger" else "PARQUET"
        job.workspace.spark_sql(
            f"CREATE TABLE {job.schema}.{table} USING {kind} COMMENT '{comment}' LOCATION '{folder}'"
        )


def contents(job):
    return job.output, sorted((r["row"]["id"], r["step"], r["reason"]) for r in job.rejects)


def test_a_run_makes_no_call_and_upgrades_what_it_reuses(job):
    restore(job)
    assert all(is_ours(job.resolved(), {}, comment) for comment in COMMENTS.values())
    before, old_ledger = contents(job), job.ledger
    assert (len(before[0]), len(before[1]), {e["version"] for e in old_ledger}) == (5, 4, {1})
    assert (job.run(), contents(job)) == ([], before)

    def kept(ledger):
        return sorted((e["step"], e["status"], e["answer"], e["asked_at"]) for e in ledger)

    assert kept(job.ledger) == kept(old_ledger)
    for entry in job.ledger:
        assert (entry["version"], len(entry["values_hash"].partition(":")[2])) == (2, 64)
        assert Fingerprint.parse(entry["fingerprint"])
    classified = [entry for entry in job.ledger if entry["step"] == "classify"]
    assert sorted(len(entry["source_rows"]) for entry in classified) == [1, 1, 1, 1, 2, 2]

    job.spec["steps"][0]["parameters"]["max_tokens"] = 20
    job.spec["steps"][1]["parameters"] = {"max_tokens": 300}
    job.answer = lambda request: Answer("go", "truncated")
    assert [request.split("\n")[-1] for request in job.run()] == ["mood: cut", "mood: long"]


def test_the_first_run_can_retry_the_released_rejects_and_prune(job):
    restore(job)
    job.answer, entries = lambda request: "unsure", len(job.ledger)
    asked = job.run(retry_rejects=True, prune=True)
    assert [request.split("\n")[-1] for request in asked] == [
        "mood: cut",
        "mood: long",
        "mood: odd",
    ]
    assert (len(job.output), len(job.ledger)) == (5, entries + 3)


def test_a_doubtful_too_long_is_asked_again(job):
    restore(job)
    job.workspace.spark_sql(
        f"UPDATE {job.schema}.visits_ledger SET answer = 'the context window service is down' "
        "WHERE status = 'too_long'"
    )
    job.answer = lambda request: "unsure"
    assert [request.split("\n")[-1] for request in job.run()] == ["mood: long"]


def test_runs_that_are_killed_after_each_write_to_the_ledger_lose_nothing(job, monkeypatch):
    restore(job)
    before, survived = contents(job), set()

    def kill(statement):
        """Each run gets past one more of the statements that upgrade the ledger."""
        upgrades = statement.startswith(("ALTER", "EXECUTE IMMEDIATE IF", "MERGE"))
        if upgrades and statement not in survived and "TAGS" not in statement:
            survived.add(statement)
            raise KeyboardInterrupt

    monkeypatch.setattr(job.workspace, "watch", kill)
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            job.run()
        assert job.asked == []
    monkeypatch.undo()
    assert (job.run(), contents(job)) == ([], before)
    assert {entry["version"] for entry in job.ledger} == {2}
