"""What `diff` says will be asked again is what the next run asks."""

import shutil
from copy import deepcopy

import pytest

from tests.databricks.jobs import Job
from tests.support.project import Project
from tests.support.server import Server
from tests.workbench.reports import commit, report

TEXTS = ["a", "bb", "ccc", "dddd"]
TEXT = {"type": "string"}


def step(name, **keys):
    return {"name": name, "prompt": name + " {{ text }}", "output": {name: TEXT}, **keys}


# One step for each rule, before and after, with the rows that it is asked again for.
EDITS = {
    "same": ({}, {}, None),
    "prompt": ({}, {"prompt": "prompt: {{ text }}"}, "all"),
    "system": ({}, {"system": "Be brief."}, "all"),
    "examples": ({}, {"examples": [{"input": {"text": "x"}, "output": {"examples": "y"}}]}, "all"),
    "parameter": ({}, {"parameters": {"seed": 9}}, "all"),
    "stated": ({}, {"parameters": {"max_tokens": 256}, "allow_truncated": True}, None),
    "bound": ({}, {"output": {"bound": TEXT | {"max_length": 99}}}, "all"),
    "renamed": ({}, {"name": "other", "output": {"other": TEXT}}, None),
    "cut": ({}, {"prompt": "cut {{ text | truncate(2) }}"}, "some"),
    "after": ({"prompt": "after {{ cut }}"}, {}, "some"),
    "wider": ({"when": {"id": 0}}, {"when": {"id": [0, 1]}}, "some"),
    "narrower": ({"when": {"id": [0, 1]}}, {"when": {"id": 0}}, None),
    "model": ({}, {}, "all"),
    "faster": ({}, {}, None),
}


def foretold(project):
    result = project.cli("diff", "--json")
    specs = report(project, "diff", status=result.exit_code)["specs"]
    return {each["step"]: each["rows"] for spec in specs for each in spec["asked_again"]}


def asked(prompts):
    firsts = [prompt.split()[0].rstrip(":") for prompt in prompts]
    return {name: "all" if firsts.count(name) >= len(TEXTS) else "some" for name in firsts}


def first_run(root, url, steps):
    project = Project(root, url)
    project.rows([{"id": n, "text": text} for n, text in enumerate(TEXTS)])
    project.spec["steps"] = steps
    project.run()
    commit(root)
    return project


def test_changes_to_steps(tmp_path, server):
    project = first_run(tmp_path, server.url, [step(name, **e[0]) for name, e in EDITS.items()])
    for each, (_, after, _) in zip(project.spec["steps"], EDITS.values(), strict=True):
        each |= after
    project.spec["steps"].append(step("new"))
    model = project.target["model"]
    project.target["models"] = {
        "model": model | {"revision": "2"},
        "faster": model | {"concurrency": 3},
    }
    server.forget()
    project.run()
    expected = {name: rows for name, (_, _, rows) in EDITS.items() if rows} | {"new": "all"}
    assert foretold(project) == asked(server.asked.elements()) == expected


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    steps = [step("greedy"), step("sampled", parameters={"temperature": 1})]
    with Server() as server:
        yield first_run(tmp_path_factory.mktemp("ran"), server.url, steps), server


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda p: p.target["sink"].update(path="out/y"), {"greedy": "all", "sampled": "all"}),
        (lambda p: p.target.update(sink={"type": "stdout"}, ledger="out/x_ledger", limit=3), {}),
        (lambda p: p.spec["input"].update(id="integer"), {"sampled": "all"}),
    ],
)
def test_changes_around_the_steps(ran, tmp_path, edit, expected):
    project, server = deepcopy(ran[0]), ran[1]
    project.root = shutil.copytree(project.root, tmp_path / "copy")
    edit(project)
    server.forget()
    project.run()
    assert foretold(project) == asked(server.asked.elements()) == expected


def test_on_databricks(tmp_path, workspace):
    job = Job(tmp_path, workspace=workspace)
    job.spec["steps"] = [step(name) for name in ("same", "model", "parameter", "system")]
    job.load([{"id": n, "text": text} for n, text in enumerate(TEXTS)])
    job.run()
    commit(tmp_path)
    job.target |= {"platform": "databricks-pyspark", "models": {"model": {"endpoint": "larger"}}}
    job.spec["steps"][2]["parameters"] = {"temperature": 0.5}
    job.spec["steps"][3]["system"] = "system"
    assert (
        foretold(job) == asked(job.run()) == dict.fromkeys(("model", "parameter", "system"), "all")
    )


def test_diff_prices_a_change_and_fails_on_answers_bought_again(project):
    def bill(*flags, status=0):
        (spec,) = report(project, "diff", *flags, status=status)["specs"] or [{"asked_again": []}]
        return [(s["rows"], s["answers"], s["cost"]) for s in spec["asked_again"]]

    project.rows([{"id": n, "text": text} for n, text in enumerate(TEXTS)])
    project.generate()
    commit(project.root)
    project.target["model"]["price"] = {"input": 1e6, "output": 2e6}
    assert bill("--fail-on-cost") == []
    project.step["prompt"] = "Now {{ text }}"
    assert bill("--fail-on-cost", status=1) == [("all", None, None)]

    project.step["prompt"] = "{{ text }}"
    project.run()
    project.step["prompt"] = "Now {{ text }}"
    # Each call read 3 tokens and wrote 2, and the new words are one token more.
    assert bill() == [("all", 4, 4 * (4 + 2 * 2))]
    assert "costs about 32.00" in project.cli("diff", "--markdown").output

    project.step["on_change"] = "keep"
    project.spec["steps"].append(step("more", prompt="On {{ reply }}"))
    assert bill("--fail-on-cost") == [("all", None, None)]  # The new step buys nothing twice.
    project.step["prompt"] += "{{ id }}"
    assert "cannot match" in project.cli("diff", "--markdown").output
    assert bill("--fail-on-cost", status=1)[0][:2] == ("all", 4)
