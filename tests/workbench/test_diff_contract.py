import pytest

from tests.workbench.reports import commit, databricks_target, refusal, report

SOURCE, READERS, BOTH, SAFE = ["source"], ["readers"], ["source", "readers"], []


def string(**rules):
    return {"type": "string", **rules}


def integer(**rules):
    return {"type": "integer", **rules}


def decimal(precision, scale):
    return {"type": "decimal", "precision": precision, "scale": scale}


def holding(**fields):
    return {"type": "object", "fields": fields}


# The rule, a column before and after, and whom that breaks as an output and as an input.
RULES = [
    ("column-added", None, string(nullable=True), SAFE, SOURCE),
    ("column-removed", "string", None, READERS, READERS),
    ("type-changed", "integer", "number", READERS, BOTH),
    ("digits-changed", decimal(9, 2), decimal(12, 2), READERS, READERS),
    ("digits-changed", decimal(9, 2), decimal(5, 2), SAFE, SOURCE),
    ("digits-changed", decimal(9, 2), decimal(10, 3), READERS, BOTH),
    ("now-nullable", "string", string(nullable=True), READERS, READERS),
    ("now-required", string(nullable=True), "string", SAFE, SOURCE),
    ("enum-value-added", string(enum=["a"]), string(enum=["a", "b"]), READERS, READERS),
    ("enum-value-removed", string(enum=["a", "b"]), string(enum=["a"]), SAFE, SOURCE),
    ("enum-added", "string", string(enum=["a"]), SAFE, SOURCE),
    ("enum-removed", string(enum=["a"]), "string", READERS, READERS),
    ("bound-loosened", integer(minimum=1), integer(minimum=0), READERS, READERS),
    ("bound-loosened", integer(maximum=0), "integer", READERS, READERS),
    ("bound-tightened", integer(maximum=5), integer(maximum=4), SAFE, SOURCE),
    ("bound-tightened", "string", string(max_length=4), SAFE, SOURCE),
    ("pattern-changed", string(pattern="a"), string(pattern="b"), READERS, BOTH),
    ("pattern-changed", "string", string(pattern="b"), SAFE, SOURCE),
    ("description-changed", "string", string(description="New."), SAFE, SAFE),
    ("column-removed", holding(a="string", b="string"), holding(a="string"), READERS, READERS),
    (
        "type-changed",
        {"type": "array", "items": "date"},
        {"type": "array", "items": "string"},
        READERS,
        BOTH,
    ),
]


def start(project):
    assert project.cli("validate").exit_code == 0
    commit(project.root)


def changes(project):
    result = project.cli("diff", "--json")
    found = report(project, "diff", status=result.exit_code)
    assert result.exit_code == bool(found["breaking"])
    return sorted((c["rule"], c["breaks"]) for spec in found["specs"] for c in spec["changes"])


@pytest.mark.parametrize("is_input", [False, True])
@pytest.mark.parametrize(("rule", "before", "after", "as_output", "as_input"), RULES)
def test_column_rules(project, is_input, rule, before, after, as_output, as_input):
    columns = project.spec["input"] if is_input else project.step["output"]
    columns |= {"x": before} if before else {}
    start(project)
    columns.pop("x", None)
    columns |= {"x": after} if after else {}
    found = changes(project)
    assert {name for name, _ in found} == {rule}
    assert [side for _, sides in found for side in sides] == (as_input if is_input else as_output)


def test_keys_sensitive_columns_and_when(project):
    start(project)
    assert changes(project) == []
    project.spec["input"] = {"id": "integer", "text": string(sensitive=True)}
    project.step["when"] = {"id": 1}
    assert changes(project) == [
        ("column-removed", READERS),
        ("key-changed", BOTH),
        ("now-nullable", READERS),
    ]


def test_vectors(project):
    vector = {"type": "vector", "dimensions": 3}
    project.spec["steps"] = [{"name": "index", "embed": "{{ text }}", "output": {"v": vector}}]
    start(project)
    vector["dimensions"] = 4
    project.target["model"]["name"] = "other"
    assert changes(project) == [
        ("dimensions-changed", READERS),
        ("embedding-model-changed", READERS),
    ]


def test_targets_and_specs(project):
    targets = project.spec["targets"]
    targets["old"] = databricks_target()
    start(project)
    targets["new"] = targets.pop("old")
    project.target["sink"]["type"] = "csv"
    assert changes(project) == [
        ("sink-changed", READERS),
        ("target-added", SAFE),
        ("target-removed", READERS),
    ]
    project.spec["name"] = "renamed"
    assert changes(project) == [("spec-added", SAFE), ("spec-removed", READERS)]


def test_markdown_keeps_users_text_in_its_cell(project):
    project.step["output"] = {"reply": string(enum=["a"])}
    start(project)
    project.step["output"]["reply"]["enum"].append("<b>|\nx")
    lines = project.cli("diff", "--markdown").stdout.splitlines()
    assert r"| breaks readers | reply | gains \<b\>\| x |" in lines
    assert "breaks readers" in project.cli("diff").stdout


def test_a_project_deep_in_its_repository_with_a_prompt_file(project):
    (project.root / "ask.md").write_text("Old {{ text }}")
    project.step["prompt"] = {"file": "./ask.md"}
    project.cli("validate")
    inner = project.root / "team" / "job"
    inner.mkdir(parents=True)
    for name in ("specs", "ask.md"):
        (project.root / name).rename(inner / name)
    commit(project.root)
    project.root = inner
    (inner / "ask.md").write_text("New {{ text }}")
    (spec,) = report(project, "diff", "HEAD", "specs/job.yaml")["specs"]
    assert spec["asked_again"][0]["reasons"] == ["the prompt changed"]


def test_a_wrong_ref_and_a_broken_old_spec(project):
    assert "is no commit" in refusal(project.cli("diff"))
    project.step["promt"] = "x"
    project.cli("validate")
    commit(project.root)
    del project.step["promt"]
    assert "`nope` is no commit" in refusal(project.cli("diff", "nope"))
    assert refusal(project.cli("diff")).startswith("HEAD:specs/job.yaml:")
