"""The nightly example, run as its page says. Stand-ins answer in place of its models."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pyarrow.parquet

from rowpact.platforms.stand_in import StandInModel
from tests.support.project import REPOSITORY, rowpact

SPEC = "specs/nightly_tickets.yaml"


def blocks(page, kind):
    text = (REPOSITORY / "docs" / page).read_text()
    return re.findall(rf"^```{kind}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def test_the_page_quotes_the_example():
    spec = (REPOSITORY / SPEC).read_text()
    assert [block in spec for block in blocks("nightly.md", "yaml")] == [True] * 3


def test_the_commands_of_the_page(tmp_path, server, monkeypatch):
    monkeypatch.setattr(
        "rowpact.platforms.databricks.run.local.keras_model", lambda name: StandInModel()
    )
    shutil.copytree(REPOSITORY / "specs/data", tmp_path / "specs/data")
    shutil.copytree(tmp_path / "specs/data/tickets", tmp_path / "inbox/tickets")
    spec = (REPOSITORY / SPEC).read_text().replace("http://127.0.0.1:8080/v1", server.url)
    served = f'{{engine: openai, base_url: "{server.url}", name: small}}'
    (tmp_path / SPEC).write_text(re.sub(r"\{engine: keras.*", served, spec))
    server.answer = lambda prompt, attempt: "delivery" if "parcel" in prompt else "product"

    printed = {}
    for line in "".join(blocks("nightly.md", "sh")).splitlines():
        _, *words = shlex.split(line, comments=True)
        result = rowpact(tmp_path, *words)
        assert result.exit_code == line.endswith("# exits 1"), result.output
        printed[words[0]] = printed.get(words[0], "") + result.output
    assert blocks("nightly.md", "text")[0] in printed["run"]
    rows = pyarrow.parquet.read_table(tmp_path / "out/dev/teams").to_pylist()
    assert [row["id"] for row in rows] == [*range(101, 109)]
    assert {row["id"] for row in rows if row["team"] == "delivery"} == {102, 104, 106}
    assert server.asked["My parcel is a week late."] == 1  # Two days have it, and one ran twice.
    assert re.search(
        r"failed +day=2026-12-04.*succeeded +day=2026-12-03", printed["runs"], re.DOTALL
    )

    rehearsed = (tmp_path / "out/nightly_tickets.warehouse/output.jsonl").read_text()
    assert sorted(json.loads(line)["id"] for line in rehearsed.splitlines()) == [101, 102, 103]

    # Both days are there, in case midnight comes during the test.
    today = datetime.now(ZoneInfo("Europe/Paris")).date()
    for day in (today - timedelta(1), today):
        source = tmp_path / "inbox/tickets"
        shutil.copytree(source / "day=2026-12-01", source / f"day={day}", dirs_exist_ok=True)
    (crontab,) = blocks("nightly.md", "crontab")
    command = crontab.split(maxsplit=5)[5].replace("/srv/shop/.venv/bin/python", sys.executable)
    command = command.replace("/srv/shop", str(tmp_path))
    subprocess.run(command, shell=True, cwd=tmp_path.parent, env={"PATH": "/bin"}, check=True)
    (record,) = (json.loads(f.read_text()) for f in tmp_path.glob("out/prod/teams_runs/run-*"))
    assert record["status"] == "succeeded" and record["cost"] > 0
    assert (tmp_path / f"out/prod/teams/day={record['variables']['day']}/_SUCCESS").exists()


def test_the_spec_on_the_page_about_variables(project):
    (shown,) = blocks("variables.md", "yaml")
    project.spec.pop("targets")
    project.cli("validate")
    path = project.root / "specs/job.yaml"
    path.write_text(path.read_text() + shown)
    result = rowpact(project.root, "validate")
    assert (result.exit_code, result.stderr) == (0, "")
