"""`preview`, `plan`, `eval`, `diff` and `smoke`, on jobs whose steps change the number of rows."""

import json

import pytest

from tests.beam.test_stages_on_beam import use_table
from tests.stage_cases import COLLECTED, COMPARED, SENSITIVE, SIZE, SPLIT, ask
from tests.workbench.reports import commit, refusal, report


def by_name(entries):
    return {entry["name"]: entry for entry in entries}


def results(step):
    return [
        (row["place"].partition("line ")[2], row.get("output", row.get("reject", "dropped")))
        for row in step["rows"]
    ]


def test_preview_shows_a_rows_way_through_every_stage(project, server):
    use_table(project, server, COLLECTED)
    steps = by_name(report(project, "preview", "--rows", 4)["steps"])

    assert list(steps) == [step["name"] for step in COLLECTED.steps]
    assert results(steps["each_part"])[0] == ("1 piece 0", {"part": "b", "part_index": 0})
    assert results(steps["serious"])[:2] == [("1 piece 0.0", {}), ("1 piece 0.1", "dropped")]
    first, second, _, (_, fourth) = results(steps["together"])
    assert (first[1]["titles"], second[1]["titles"]) == (["b1", "b3", "a1"], [])
    assert fourth["reason"] == "incomplete"
    assert [row["answer"] for row in steps["brief"]["rows"]] == ["first", "second", "third"]
    assert "rejected, incomplete" in project.cli("preview").stdout


def test_preview_pays_for_the_first_pieces_only_and_says_so(project, server):
    project.spec["steps"] = [
        {"name": "pieces", "split": "text", "into": "piece", "characters": 4},
        ask("reply", "{{ piece }}"),
    ]
    project.rows([{"id": 1, "text": "\n".join(f"w{n:03}" for n in range(500))}])
    assert "480 more piece(s) go no further" in project.cli("preview").stdout
    assert len(server.asked) == 20


def test_prompts_alone_go_as_far_as_they_can_without_answers(project, server):
    use_table(project, server, COLLECTED)
    steps = by_name(report(project, "preview", "--rows", 2, "--prompts-only")["steps"])
    assert [row["prompt"] for row in steps["risks"]["rows"]] == ["Read b", "Read none", "Read a"]
    briefs = [row["prompt"] for row in steps["brief"]["rows"]]
    assert briefs == ["one: <titles, not yet answered>.", "two: ."]
    assert project.cli("preview", "--prompts-only").exit_code == 0
    assert not server.asked


def test_preview_shows_no_piece_of_a_sensitive_column(project, server):
    use_table(project, server, SENSITIVE)
    shown = json.dumps(report(project, "preview"))
    assert "person_index" in shown
    assert not any(name in shown for name in ("Ann", "Bob", "Cat"))


def test_plan_counts_pieces_and_says_which_counts_depend_on_answers(project, server):
    use_table(project, server, COLLECTED)
    project.spec["steps"] = [
        *COLLECTED.steps[:4],
        ask("urge", "{{ risk.title }}"),
        *COLLECTED.steps[4:],
    ]
    plan = report(project, "plan")
    stages, steps = by_name(plan["stages"]), by_name(plan["steps"])
    assert (stages["each_part"]["rows_out"], stages["each_part"]["exact"]) == (7, True)
    assert [s["exact"] for s in plan["stages"][1:]] == [False] * 3
    figures = {name: (s["calls"], s["exact"], s["pieces_unknown"]) for name, s in steps.items()}
    assert figures == {
        "risks": (6, True, False),
        "urge": (6, False, True),
        "brief": (5, False, False),
    }
    assert "Step each_part (explode): 5 rows give 7 pieces." in project.cli("plan").stdout

    del project.spec["steps"][4]
    project.run()
    project.spec["steps"][-1] = ask("brief", "Again {{ titles | join('') }}")
    plan = report(project, "plan")
    assert all(each["exact"] for each in plan["stages"] + plan["steps"])
    assert [(s["rows"], s["calls"]) for s in plan["steps"]] == [(7, 0), (4, 3)]
    assert [s["rows_out"] for s in plan["stages"]] == [7, 18, 16, 4]

    project.spec["quality"]["max_reject_rate"] = 0.1
    (stopper,) = report(project, "plan", status=1)["stoppers"]
    assert stopper.startswith("At least 1 of 5 rows will be rejected")


@pytest.mark.parametrize("table", [SPLIT, COMPARED], ids=lambda table: table.name)
def test_plan_foresees_the_calls_after_python_splits_and_comparisons(project, server, table):
    use_table(project, server, table)
    plan = report(project, "plan")
    assert sum(step["calls"] for step in plan["steps"]) == len(table.answers)


def test_eval_scores_whole_rows_and_refuses_the_columns_of_pieces(project, server):
    use_table(project, server, COLLECTED)
    labels = project.root / "labels.jsonl"
    briefs = ["first", "other", "third", "fourth", "fifth"]
    rows = [row | {"brief": brief} for row, brief in zip(COLLECTED.rows, briefs, strict=True)]
    labels.write_text("\n".join(map(json.dumps, rows)))
    (score,) = report(project, "eval", "--labels", labels)["scores"]
    assert (score["rows"], score["right"], score["rejected"]) == (5, 3, 1)

    project.spec["steps"] = COLLECTED.steps[:2]
    del project.target["sink"]["drop"]
    assert "these columns belong to pieces" in refusal(project.cli("eval", "--labels", labels))


@pytest.mark.parametrize(
    ("index", "change", "asked"),
    [
        (0, {"requirements": ["other"]}, []),
        (1, {"characters": 99}, ["size", "brief"]),
        (3, {"keep": {"size": ["small", "large"]}}, ["brief"]),
        (4, {"collect": {"all": "size"}}, ["brief"]),
        (0, {"python": "f.py:other"}, ["size", "brief"]),
        (None, None, ["size", "brief"]),
    ],
)
def test_diff_follows_a_change_through_the_stages_and_runs_no_python(project, index, change, asked):
    source = "raise SystemExit(9)\ndef clean(row): ...\ndef other(row): ...\n"
    (project.root / "f.py").write_text(source)
    project.spec["steps"] = [
        {"name": "clean", "python": "f.py:clean", "output": {"body": "string"}},
        {"name": "pieces", "split": "body", "into": "piece", "characters": 50},
        ask("size", "{{ piece }}", SIZE),
        {"name": "large", "keep": {"size": "large"}},
        {"name": "together", "collect": {"all": "piece"}},
        ask("brief", "{{ all }}"),
    ]
    project.target["sink"]["drop"] = ["all"]
    project.cli("validate")
    commit(project.root)
    if change:
        project.spec["steps"][index] |= change
    else:
        (project.root / "f.py").write_text(source + "LIMIT = 1\n")
    specs = report(project, "diff")["specs"]
    assert [each["step"] for spec in specs for each in spec["asked_again"]] == asked


def test_smoke_passes_when_the_stand_ins_answers_are_all_dropped(project):
    project.spec["steps"].append({"name": "rare", "keep": {"reply": "never"}})
    project.rows([{"id": 1, "text": "a"}])
    assert [each["rows_out"] for each in report(project, "smoke")] == [0]
