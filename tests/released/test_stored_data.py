"""Ledgers and outputs that the release of format 1 wrote, under today's pipelines.

Their model said 75 for "We were 750 people", and a 500 for "slow upstream" was recorded as
`too_long`. It refused one row, which format 1 did not record.
"""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from google.cloud.bigquery import Table

from rowpact.runtime.io.ledger_files import EVAL_ANSWERS
from tests.dataflow.conftest import bigquery, bigquery_emulator, cloud, servers  # noqa: F401
from tests.dataflow.targets import reaching
from tests.workbench.reports import report

HERE = Path(__file__).parent
GOOD_ROWS = [0, 1, 2, 4, 5, 6]
OUTPUT = {0: 4, 1: 2, 2: 4, 4: 3}  # Row 4 was a reject for its thinking block.


def released(project, name, ids):
    project.spec = yaml.safe_load((HERE / name / "job.yaml").read_text())
    rows = map(json.loads, (HERE / name / "rows.jsonl").read_text().splitlines())
    project.rows([row for row in rows if row["id"] in ids])


@pytest.fixture
def upgraded(project):
    shutil.copytree(HERE / "folder/stored", project.root / "out")
    released(project, "folder", GOOD_ROWS)
    return project


def people(rows):
    return {row["id"]: row["people"] for row in rows}


def greetings(rows):
    return {row["id"]: row["greeting"] for row in rows if row["greeting"]}


def test_a_folder_is_ours_and_costs_no_call(upgraded, server, cloud):  # noqa: F811
    before = greetings(upgraded.output)
    assert [step["calls"] for step in report(upgraded, "plan")["steps"]] == [0, 0]
    upgraded.run(env=reaching(server, cloud))
    assert (people(upgraded.output), greetings(upgraded.output)) == (OUTPUT, before)
    assert [mark.name for mark in upgraded.root.glob("out/x_ledger/_rowpact*")] == [
        "_rowpact.job.local.ledger-v2"
    ]
    gained = [entry for entry in upgraded.entries if entry.fingerprint]
    assert sum(len(entry.source_rows) for entry in gained) == len(GOOD_ROWS) + 2
    assert not server.asked

    # With their new fields, complete answers outlive a change of max_tokens.
    upgraded.spec["steps"][1]["parameters"]["max_tokens"] = 300
    upgraded.run("--prune", env=reaching(server, cloud))
    assert (greetings(upgraded.output), server.asked) == (before, {})


def test_only_doubtful_answers_are_asked_again(upgraded, server, cloud):  # noqa: F811
    released(upgraded, "folder", range(8))
    with (upgraded.root / "rows.jsonl").open("a") as rows:
        rows.write('{"id": 20, "text": "a table for 6"}\n')  # Only `eval` has paid for it.
    # A kill in the middle of the migration leaves both marks.
    (upgraded.root / "out/x_ledger/_rowpact.job.local.ledger-v2").touch()
    step = report(upgraded, "plan")["steps"][0]
    assert (step["calls"], step["doubtful"]) == (2, 2)
    server.answer = lambda prompt, _: json.dumps({"people": 750 if "750" in prompt else 1})
    printed = upgraded.run(env=reaching(server, cloud))
    assert "may have spoiled 2 recorded answers" in printed
    shutil.rmtree(upgraded.root / EVAL_ANSWERS)
    upgraded.run(env=reaching(server, cloud))
    assert server.asked == {"We were 750 people": 1, "slow upstream": 1}
    assert people(upgraded.output) == OUTPUT | {7: 1, 20: 6}


def test_tables_are_ours_and_cost_no_call(project, server, cloud, bigquery):  # noqa: F811
    tables = json.loads((HERE / "bigquery/tables.json").read_text())
    for name, stored in tables.items():
        table = Table(f"my-project.shop.{name}", stored["schema"])
        table.labels = stored["labels"]
        assert not bigquery.client.insert_rows_json(
            bigquery.client.create_table(table), stored["rows"]
        )
    released(project, "bigquery", GOOD_ROWS)
    sizes = []
    for _ in range(2):
        project.run(env=reaching(server, cloud))
        sizes.append(len(bigquery.rows("x_ledger")))
    assert not server.asked and sizes[0] == sizes[1]
    assert people(bigquery.rows("x")) == OUTPUT
    assert greetings(bigquery.rows("x")) == greetings(tables["x"]["rows"])
    assert bigquery.client.get_table("shop.x_ledger").labels["rowpact"].startswith("ledger-v2_")
    named = [row for entry in bigquery.rows("x_ledger") for row in entry["source_rows"] or []]
    assert len(named) == len(GOOD_ROWS) + 2
