"""A whole platform in one file: a plain script, whose model repeats each prompt."""

import json
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Literal

import pytest

from rowpact.platforms import registry
from rowpact.platforms.base import Capabilities, Outcome, Platform
from rowpact.platforms.python_code import python_literal, runtime_imports
from rowpact.platforms.rendering import write_files
from rowpact.platforms.runtime_files import runtime_files, runtime_folder
from rowpact.runtime.core.summary import Summary
from rowpact.spec.base import SpecModel, TargetBase
from rowpact.spec.files import InlineSource, StdoutSink
from rowpact.spec.problems import Problem
from tests.support.project import Project

ROWS = [{"text": "one"}, {"text": "two"}]
SCRIPT = """\
import json, pathlib, sys
sys.path.insert(0, str(pathlib.Path(__file__).parent / {runtime}))
from rowpact_runtime.core.engine import Answer
from rowpact_runtime.core.prompts import render
{imports}

for row in {rows}:
    for step in {steps}:
        row |= step.judge(Answer(render(step.prompt, row)))
    print(json.dumps(row))
"""


class Echo(SpecModel):
    engine: Literal["echo"]


class ScriptTarget(TargetBase):
    platform: Literal["script"]
    source: InlineSource
    sink: StdoutSink
    model: Echo
    models: dict[str, Echo] = {}  # noqa: RUF012


class Script(Platform[ScriptTarget]):
    target_type = ScriptTarget

    def capabilities(self, job):
        return Capabilities()

    def check(self, job):
        if job.target.limit:
            yield Problem(job.key_path("limit"), "a script takes every row")

    def render(self, job):
        values = {
            "runtime": runtime_folder(job),
            "rows": job.target.source.rows,
            "steps": job.steps,
        }
        literals = {name: python_literal(value) for name, value in values.items()}
        return {"job.py": SCRIPT.format(imports="\n".join(runtime_imports(job.steps)), **literals)}

    def run(self, job, options):
        return Summary(rows_out=len(run_script(job.folder)), output="stdout", rejects="", ledger="")

    def smoke(self, job, verbose):
        files = self.render(replace(job, standalone=True))
        with tempfile.TemporaryDirectory() as scratch:
            write_files(Path(scratch), files | runtime_files(files))
            return Outcome(len(job.target.source.rows), run_script(Path(scratch)), [])


def run_script(folder):
    """With -S, Python sees no installed package, so not rowpact either."""
    printed = subprocess.check_output([sys.executable, "-I", "-S", folder / "job.py"])
    return [json.loads(line) for line in printed.splitlines()]


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "PLATFORMS", [*registry.PLATFORMS, Script()])  # The one line.
    project = Project(tmp_path)
    project.spec["input"] = {"text": "string"}
    project.target |= {
        "platform": "script",
        "source": {"type": "inline", "rows": ROWS},
        "sink": {"type": "stdout"},
        "model": {"engine": "echo"},
    }
    return project


def test_validate_knows_its_keys_and_its_rules(project):
    assert project.cli("validate").exit_code == 0
    project.target["limit"] = 1
    assert "a script takes every row" in project.cli("validate").output
    project.target["model"] = {"engin": "echo"}
    assert "did you mean `engine`?" in project.cli("validate").output


def test_generate_run_smoke_and_export_work_on_it(project):
    answered = [row | {"reply": row["text"]} for row in ROWS]
    project.generate()
    assert run_script(project.folder) == answered
    assert not (project.root / "generated/_runtime/rowpact_runtime/beam").exists()
    assert json.loads(project.cli("run", "--json").stdout)["rows_out"] == 2
    assert "--prune does not apply" in project.cli("run", "--prune").output
    assert project.cli("smoke").output == "ok   job/local: 2 rows out, 0 rejected\n"
    assert project.cli("doctor").output.startswith("unchecked platform: it has no checks")
    assert project.cli("export", "folder", "specs/job.yaml", "shipped").exit_code == 0
    assert run_script(project.root / "shipped") == answered
