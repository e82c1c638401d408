"""Constants, the declaration of run variables, and `inherit`."""

import json

import jsonschema
import pytest

from rowpact.cli.project import load_jobs
from tests.dataflow.targets import on_dataflow

DAY = {"type": "date"}
TEXT = {"type": "string"}


def targets_of(project):
    result = project.cli("validate")
    assert result.exit_code == 0, result.output
    jsonschema.validate(project.spec, json.loads(project.cli("schema").stdout))
    return {job.target_name: job.target for job in load_jobs([project.root / "specs"])}


def errors_of(project):
    result = project.cli("validate")
    assert result.exit_code == 2, result.output
    return [line for line in result.output.splitlines() if line.startswith("specs/job.yaml:")]


def test_each_target_gets_its_own_constants(project):
    project.spec["vars"] = {"env": "dev", "calls": 10, "size": "007", "format": "csv"}
    project.target["sink"] = {"type": "jsonl", "path": "out/{{vars.env}}/{{ vars.size }}"}
    project.target["max_calls"] = "{{ vars.calls }}"
    project.target["model"]["extra_body"] = {"a": "{{ vars.calls }}", "b": ["{{ vars.size }}"]}
    project.spec["targets"] |= {
        "prod": {"extends": "local", "vars": {"env": "prod", "calls": 500}},
        "eu": {"extends": "prod", "vars": {"env": "e\\1"}},
    }
    targets = targets_of(project)
    assert [(each.sink.path, each.max_calls) for each in targets.values()] == [
        ("out/dev/007", 10),
        ("out/prod/007", 500),
        ("out/e\\1/007", 500),
    ]
    assert targets["prod"].model.extra_body == {"a": 500, "b": ["007"]}


def test_a_spec_with_no_vars_keeps_its_text(project):
    text = "{{ vars.day }} and {{ other }}"
    project.target["source"] = {"type": "inline", "rows": [{"id": 1, "text": text}]}
    assert "warning: the spec has no `vars`" in project.cli("validate").output
    assert targets_of(project)["local"].source.rows[0]["text"] == text


def test_only_vars_is_special(project):
    project.spec["vars"] = {"a": "b"}
    row = {"id": 1, "text": "{{ a }} ${a} {{{ vars.a }}}"}
    project.target["source"] = {"type": "inline", "rows": [row]}
    assert targets_of(project)["local"].source.rows[0]["text"] == "{{ a }} ${a} {b}"


def test_a_plain_value_for_a_run_variable_is_its_default_and_is_not_pasted(project):
    project.spec["vars"] = {"shop": TEXT, "unused": DAY}
    where = "shop = {{vars.shop}}"
    project.target["source"] = {"type": "bigquery", "table": "p.d.t", "where": where}
    project.target["vars"] = {"shop": "north"}
    project.spec["targets"] |= {
        "dated": {"extends": "local", "vars": {"shop": DAY | {"default": "2026-12-01"}}},
        "later": {"extends": "dated", "vars": {"shop": "2026-12-02"}},
    }
    assert {t.source.where for t in targets_of(project).values()} == {"shop = {{ vars.shop }}"}
    values = [job.run_values() for job in load_jobs([project.root / "specs"])]
    assert values == [{"shop": "north"}, {"shop": "2026-12-01"}, {"shop": "2026-12-02"}]


def bigquery(where):
    return {"source": {"type": "bigquery", "table": "p.d.t", "where": where}}


def files(path):
    return {"source": {"type": "jsonl", "path": path}}


@pytest.mark.parametrize(
    ("declared", "keys", "message"),
    [
        ({"day": DAY}, files("in/{{ vars.days }}"), "no variable `days`; did you mean `day`?"),
        ({"day": DAY}, files("in/{{ vars.day | upper }}"), "takes no filter"),
        ({"day": DAY}, files("in/{{ vars.day }"), "write a variable as {{ vars.NAME }}"),
        ({"day": DAY}, files("in/{{ vars.day }}/../x"), "`..` cannot follow"),
        ({"b": TEXT}, files("gs://data-{{ vars.b }}/x"), "cannot name the bucket"),
        ({"day": DAY}, {"ledger": "out/{{ vars.day }}"}, "`day` is a run variable"),
        ({"day": DAY}, bigquery("day = '{{ vars.day }}'"), "cannot stand in quotes"),
        ({"s": TEXT}, bigquery('a LIKE "it\'s \\" {{ vars.s }}%"'), "cannot stand in quotes"),
        ({"s": TEXT}, bigquery("a = '''it's {{ vars.s }}'''"), "cannot stand in quotes"),
        ({"s": TEXT}, bigquery("`{{ vars.s }}` = 1"), "cannot stand in quotes"),
        ({"s": TEXT}, bigquery("true /* {{ vars.s }} */"), "or a comment"),
        ({"s": TEXT, "q": "'"}, bigquery("a = {{ vars.q }}{{ vars.s }}'"), "stand in quotes"),
        ({"a": "x", "b": "{{ vars.a }}"}, {}, "cannot stand in a key, in `vars`"),
        ({"catalog": "dev"}, {"vars": {"catlog": "main"}}, "did you mean `catalog`?"),
        ({"day": {"type": "day"}}, {}, "unknown type `day`"),
        ({"day": {"default": "today"}}, {}, "`type` is missing"),
        ({"day": DAY | {"timezone": "Paris"}}, {}, "`Paris` is not a time zone"),
        ({"day": DAY | {"timezone": "../x"}}, {}, "is not a time zone"),
        ({"s": TEXT | {"timezone": "UTC"}}, {}, "only a date has a `timezone`"),
        ({"day": DAY | {"default": "now"}}, files("in/{{ vars.day }}"), "must be a real date"),
        ({"s": TEXT | {"default": "a/b"}}, files("in/{{ vars.s }}"), "is part of a path"),
        ({"a": None}, {}, "`a` must be text, not empty"),
        ({"a": ["x"]}, {}, "`a` must be text"),
        ({"a-b": "x"}, {}, "is not a valid name"),
        (["day"], {}, "`vars` must be a mapping"),
    ],
)
def test_a_mistake_is_one_error(project, declared, keys, message):
    project.spec["vars"] = declared
    project.target |= keys
    (error,) = errors_of(project)
    assert message in error


@pytest.mark.parametrize(
    ("source", "kind", "sink", "overlaps"),
    [
        ("out/{{ vars.v }}", "string", "out/x", True),
        ("out/{{ vars.v }}", "date", "out/x", False),
        ("out/{{ vars.v }}", "date", "out/2026-12-01", True),
        ("out/{{ vars.v }}", "integer", "out/7/x", True),
        ("out/in-{{ vars.v }}", "string", "out/x", False),
        ("out/{{ vars.v }}_ledger/*/*/*.jsonl", "string", "out/x", True),
        ("out/x/day={{ vars.v }}", "date", "out/x", True),
        ("{{ vars.v }}/x/deep/a.jsonl", "string", "out/x", True),
        ("{{ vars.v }}/y/a.jsonl", "string", "out/x", False),
        ("{{ vars.v }}{{ vars.v }}/a.jsonl", "string", "out/x", False),
        ("gs://b/{{ vars.v }}", "string", "gs://b/x", True),
        ("gs://b/day={{ vars.v }}", "string", "gs://b/x", False),
    ],
)
def test_no_value_can_make_a_run_replace_what_it_reads(project, source, kind, sink, overlaps):
    project.spec["vars"] = {"v": {"type": kind}}
    project.target["source"]["path"], project.target["sink"]["path"] = source, sink
    result = project.cli("validate")
    assert ("overlaps the source" in result.output, result.exit_code) == (overlaps, 2 * overlaps)


def test_a_block_that_inherits_keeps_the_keys_that_it_does_not_name(project):
    on_dataflow(project, max_workers=3, labels={"team": "a", "env": "dev"}, kms_key=None)
    project.target["source"]["columns"] = {"text": "Body"}
    project.spec["targets"] |= {
        "prod": {
            "extends": "local",
            "sink": {"inherit": True, "path": "gs://my-bucket/prod"},
            "dataflow": {"inherit": True, "labels": {"inherit": True, "env": "prod"}},
        },
        "eu": {
            "extends": "prod",
            "source": {"type": "csv", "path": "gs://my-bucket/eu.csv"},
            "sink": {"inherit": True, "path": "gs://my-bucket/eu"},
            "dataflow": {"inherit": True, "max_workers": None, "labels": {"env": "eu"}},
        },
    }
    local, prod, eu = targets_of(project).values()
    assert [each.dataflow.labels for each in (local, prod, eu)] == [
        {"team": "a", "env": "dev"},
        {"team": "a", "env": "prod"},
        {"env": "eu"},
    ]
    assert (prod.dataflow.max_workers, eu.dataflow.max_workers) == (3, None)
    assert (eu.sink.type, eu.dataflow.project, eu.source.columns) == ("jsonl", "my-project", {})


def test_inherit_is_an_ordinary_name_where_no_block_inherits(project):
    on_dataflow(project, labels={"inherit": "true"})
    assert targets_of(project)["local"].dataflow.labels == {"inherit": "true"}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"dataflow": {"inherit": True}}, "there is no `dataflow` to inherit"),
        ({"model": {"inherit": True, "nme": "x"}}, "did you mean `name`?"),
        ({"models": {"ask": {"inherit": True, "engine": "keras", "preset": "a"}}}, "for a block"),
    ],
)
def test_a_wrong_inherit(project, keys, message):
    project.spec["targets"]["prod"] = {"extends": "local", "sink": {"type": "stdout"}, **keys}
    (error,) = errors_of(project)
    assert message in error
