"""One story of several runs. Every platform must make the same calls and write the same rows."""

from typing import NamedTuple

import pytest

from rowpact.runtime.core.engine import CANARY, Answer, RunStopped
from tests.databricks.conftest import workspace  # noqa: F401
from tests.databricks.jobs import PLATFORMS, Job
from tests.support.project import Project
from tests.support.server import Reply
from tests.workbench.reports import report

ROWS = {1: "a", 2: "b", 3: "a", 4: None}
MORE = ROWS | {5: "c", 6: "a"}
TROUBLE = MORE | {7: "refused", 8: "blank"}
LAST = TROUBLE | {9: "d", 10: "e", 11: "f", 12: "g", 13: "h", 14: "i", 15: "j", 16: "k", 17: "l"}
REJECTED = {4: "input", 7: "model_error", 8: "invalid_output"}


class Night(NamedTuple):
    name: str
    rows: dict
    calls: list | None  # Of both steps. None: the model is down, and the run must fail.
    rejects: dict
    prompt: str = "{{ text }}"
    max_tokens: int = 256
    flags: tuple = ()
    mended: bool = False  # The model now answers the rows that it refused or left blank.


STORY = [
    Night("first run", ROWS, ["a", "b", "then A"], {4: "input"}),
    Night("rerun", ROWS, [], {4: "input"}),
    Night("new rows", MORE, ["c"], {4: "input"}),
    Night("changed prompt", MORE, ["a ", "b ", "c "], {4: "input"}, prompt="{{ text }} "),
    Night("the old prompt, and more tokens", MORE, [], {4: "input"}, max_tokens=300),
    Night("refusals", TROUBLE, ["blank", "refused"], REJECTED),
    Night("refused again", TROUBLE, ["refused"], REJECTED),
    Night("outage", LAST, None, {}),
    Night("after the outage", LAST, [*"defghijkl", "refused"], REJECTED),
    Night("retry", LAST, ["blank", "refused"], {4: "input"}, flags=("retry_rejects",), mended=True),
    Night("prune", TROUBLE, [], {4: "input"}, flags=("prune",)),
    Night("a pruned row returns", TROUBLE | {9: "d"}, ["d"], {4: "input"}),
]


def reply(night, prompt):
    """The model's text, or None for an error."""
    if night.calls is None or (prompt == "refused" and not night.mended):
        return None
    return " " if prompt == "blank" and not night.mended else prompt.upper()


class OnBeam:
    def __init__(self, root, server):
        self.job, self.server = Project(root, server.url), server

    def run(self, night, rows):
        self.job.rows(rows)
        self.server.forget()
        refusal = Reply(400 if night.calls else 401)
        self.server.answer = lambda prompt, _: reply(night, prompt) or refusal
        flags = [f"--{flag.replace('_', '-')}" for flag in night.flags]
        planned = report(self.job, "plan", *(flag for flag in flags if flag != "--prune"))["steps"]
        self.job.run(*flags, status=1 if night.calls is None else 0)
        asked = [prompt for prompt in self.server.asked.elements() if prompt != CANARY.prompt]
        if night.calls is not None:
            check_plan(planned, asked)
        return sorted(asked)


class OnDatabricks:
    def __init__(self, root, platform, workspace):  # noqa: F811
        self.job = Job(root, platform, workspace)

    def run(self, night, rows):
        self.job.load(rows)
        self.job.answer = lambda prompt: reply(night, prompt) or Answer("no", "model_error")
        if night.calls is None:
            with pytest.raises(RunStopped):
                self.job.run()
            return None
        asked = self.job.run(**dict.fromkeys(night.flags, True))
        if night is STORY[0]:  # Later plans cannot see the ledger, which is in the workspace.
            lines = (f"{row['id']},{row['text'] or ''}\n" for row in rows)
            (self.job.root / "rows.csv").write_text("".join(["id,text\n", *lines]))
            check_plan(report(self.job, "plan", "--input", "rows.csv")["steps"], asked)
        return asked


def check_plan(steps, asked):
    second = sum(prompt.startswith("then") for prompt in asked)
    for step, made in zip(steps, (len(asked) - second, second), strict=True):
        assert step["calls"] == made if step["exact"] else step["calls"] >= made


def published(night):
    return [
        {"id": key, "text": text, "reply": text.upper(), "more": "THEN A" if text == "a" else None}
        for key, text in night.rows.items()
        if key not in night.rejects
    ]


@pytest.mark.parametrize("platform", ["beam", *PLATFORMS])
def test_the_story(platform, tmp_path, request):
    if platform == "beam":
        driver = OnBeam(tmp_path, request.getfixturevalue("server"))
    else:
        driver = OnDatabricks(tmp_path, platform, request.getfixturevalue("workspace"))
    job, output = driver.job, None
    job.spec["quality"] = {"max_reject_rate": 0.4}
    job.spec["steps"].append(
        {
            "name": "b",
            "when": {"reply": "A"},
            "prompt": "then {{ reply }}",
            "output": {"more": "string"},
        }
    )
    for night in STORY:
        job.step |= {"prompt": night.prompt, "parameters": {"max_tokens": night.max_tokens}}
        asked = driver.run(night, [{"id": key, "text": text} for key, text in night.rows.items()])
        if night.calls is not None:
            output = published(night)
            assert asked == night.calls, night.name
            assert {r["row"]["id"]: r["reason"] for r in job.rejects} == night.rejects, night.name
        assert sorted(job.output, key=lambda row: row["id"]) == output, night.name
