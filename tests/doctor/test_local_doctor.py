"""`rowpact doctor` on targets that run on this machine."""

import os
import threading

import pytest

from rowpact.job.resolve import resolve
from rowpact.platforms import doctor
from rowpact.platforms.registry import read_spec
from rowpact.runtime.core.prompts import render
from tests.dataflow.emulators import free_port
from tests.doctor.report import Report
from tests.support.project import numbered
from tests.support.server import Reply


@pytest.fixture(autouse=True)
def source(project):
    project.rows(numbered(3))


def test_each_step_gets_the_request_of_a_run_about_a_made_up_row(project, server):
    project.spec["input"]["text"] = {"type": "string", "sensitive": True}
    project.step |= {"system": "Be brief.", "parameters": {"max_tokens": 7, "temperature": 0.5}}
    second = {"name": "again", "prompt": "Again: {{ reply }}", "output": {"more": "string"}}
    project.spec["steps"].append(second)
    project.generate()
    before = project.stored(".")
    report = Report(project)
    assert report.having("ok") == [
        "source",
        "sink",
        "rejects",
        "ledger",
        "runs",
        "step ask",
        "step again",
    ]
    assert project.stored(".") == before
    assert not (project.root / "out").exists()
    assert len(server.bodies) == 2
    assert not any("row" in prompt for prompt in server.asked)

    def forms():
        return {repr(body | {"messages": body["messages"][:-1]}) for body in server.bodies}

    tried = forms()
    server.forget()
    project.run()
    assert forms() == tried
    assert not Report(project).having("failed")  # The folders are now this target's own.


@pytest.mark.parametrize(
    ("answer", "status", "words"),
    [
        (Reply(400, "response_format is unsupported"), "failed", "response_format is unsupported"),
        (Reply(400, "over the maximum context length"), "failed", "context length"),
        (Reply(401), "failed", "wants a key"),
        (Reply(404, "no model m"), "failed", "no model m"),
        (Reply(503, "loading"), "failed", "loading"),
        ("Hello!", "warning", "invalid_output"),
    ],
)
def test_a_call_that_goes_wrong_is_not_repeated(project, server, answer, status, words):
    project.spec["input"]["text"] = {"type": "string", "sensitive": True}
    project.step["output"] = {"stars": "integer"}
    server.answer = lambda prompt, attempt: answer
    Report(project).says("step ask", status, words)
    assert len(server.bodies) == 1


def test_the_made_up_row_has_what_other_kinds_of_step_add(project):
    project.spec["input"]["tags"] = {"type": "array", "items": "string"}
    project.spec["steps"].insert(0, {"name": "each", "explode": "tags", "into": "tag"})
    project.step["prompt"] = "Define {{ tag }}"
    project.cli("validate")
    (job,) = resolve(read_spec(project.root / "specs/job.yaml"))
    step, row = doctor.trial(job, job.steps[0])
    assert render(step.prompt, row) == f"Define {row['tag']}"


def test_vectors_of_another_length(project, server):
    vector = {"v": {"type": "vector", "dimensions": 3}}
    project.spec["steps"] = [{"name": "e", "embed": "{{ text }}", "output": vector}]
    server.answer = lambda prompt, attempt: [0.5, 0.5]
    Report(project).says("step e", "failed", "vectors of 2 dimensions")


def test_no_calls_still_looks_for_the_key(project, server, monkeypatch):
    project.target["model"]["api_key_env"] = "SHOP_KEY"
    Report(project, "--no-calls").says("step ask", "failed", "SHOP_KEY")
    monkeypatch.setenv("SHOP_KEY", "k")
    Report(project, "--no-calls").says("step ask", "unchecked", "leave out --no-calls")
    assert server.bodies == []


def test_a_server_that_is_not_running(project):
    project.target["model"]["base_url"] = f"http://127.0.0.1:{free_port()}/v1"
    Report(project).says("step ask", "failed", "start the server")


@pytest.mark.parametrize(
    ("rows", "status", "words"),
    [
        (None, "failed", "nothing matches"),
        ([], "failed", "allow_empty"),
        ([{"id": "one", "text": "a"}], "failed", "1 of the first 1 rows break `input`"),
        ([{"id": "one", "text": "a"}] * 50 + numbered(200), "warning", "50 of the first 100"),
    ],
)
def test_the_source(project, rows, status, words):
    (project.root / "rows.jsonl").unlink()
    if rows is not None:
        project.rows(rows)
    Report(project).says("source", status, words)


def test_places_that_cannot_be_written(project, monkeypatch):
    (project.root / "out/x").mkdir(parents=True)
    (project.root / "out/x/notes.txt").write_text("mine")
    project.target["rejects"] = "rows.jsonl.bak/rejects"
    (project.root / "rows.jsonl.bak").touch()
    monkeypatch.setattr(os, "access", lambda path, mode: str(path) != "out")  # Root may write all.
    report = Report(project)
    report.says("sink", "failed", "such as notes.txt")
    report.says("rejects", "failed", "rows.jsonl.bak is a file")
    report.says("ledger", "failed", "you may not write in out")


def test_a_keras_model_is_loaded_and_asked(project):
    from tests.engine.tiny_models import save_tiny_gemma

    project.target["model"] = {"engine": "keras", "path": "tiny.keras"}
    project.step["output"] = {"mood": {"type": "string", "enum": ["good", "bad"]}}
    Report(project).says("model tiny.keras", "failed", "no such file")
    save_tiny_gemma(project.root / "tiny.keras")
    Report(project).says("step ask", "ok", "meets the contract")


def test_the_text_report_shows_fixes_and_no_escape_sequence(project, server):
    server.answer = lambda prompt, attempt: Reply(400, "\x1b[2J[red]no")
    result = project.cli("doctor")
    assert result.exit_code == 1
    assert "\\x1b[2J[red]no\n          Fix: " in result.stdout
    assert result.stdout.endswith("5 ok, 0 with a warning, 1 failed, 0 could not be checked\n")


def test_checks_run_together_and_a_hung_one_is_left_behind(monkeypatch):
    both = threading.Barrier(2, timeout=60)
    meeting = doctor.Check("meets", lambda: str(both.wait()))
    assert [finding.status for finding in doctor.examine([meeting] * 2)] == ["ok", "ok"]
    monkeypatch.setattr(doctor, "LOOKUP_SECONDS", 0)
    release = threading.Event()
    (finding,) = doctor.examine([doctor.Check("hangs", release.wait)])
    release.set()
    assert finding.status == "unchecked"
