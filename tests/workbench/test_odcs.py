import json
import re
import shutil
import subprocess
from importlib.resources import files

import jsonschema
import pytest
import yaml

from rowpact.cli.project import load_jobs
from tests.support.project import REPOSITORY, rowpact
from tests.workbench.reports import databricks_target, refusal, report

SCHEMA = files("open_data_contract_standard") / "schema.json"
COLUMNS = {
    "word": {"type": "string", "enum": {"no": "it's: not", "1e3": None}, "description": "a\n# b"},
    "code": {"type": "string", "max_length": 8, "nullable": True},
    "stars": {"type": "integer", "minimum": 0, "maximum": 5, "enum": [0, 5]},
    "price": {"type": "number", "minimum": 0.5},
    "cost": {"type": "decimal", "precision": 12, "scale": 2, "minimum": 0.01},
    "days": {"type": "array", "items": {"type": "date", "nullable": True}, "max_length": 3},
    "visit": {"type": "object", "fields": {"at": "timestamp", "paid": "boolean"}},
    "place": {"type": "vector", "dimensions": 3},
}


@pytest.fixture
def exported(project):
    project.spec["input"] |= COLUMNS | {"secret": {"type": "string", "sensitive": True}}
    project.spec["input"]["zip"] = {"type": "string", "pattern": r"\d{5}|none"}
    project.spec["targets"]["prod"] = databricks_target()
    (contract := project.root / "job.odcs.yaml").write_text(project.cli("export", "odcs").stdout)
    return contract


def imported(project, *fields, status=0, **table):
    contract = {
        "apiVersion": "v3.1.0",
        "schema": [{"name": "Sales 2026", "properties": list(fields), **table}],
    }
    (project.root / "in.yaml").write_text(yaml.safe_dump(contract))
    result = report(project, "import", "odcs", "in.yaml", status=status)
    (spec := project.root / "new.yaml").write_text(result["spec"])
    return result, load_jobs([spec])[0]


def field(name, kind, **options):
    return {"name": name, "logicalType": kind, "logicalTypeOptions": options}


def test_exports_meet_the_standards_schema(project, exported):
    validator = jsonschema.Draft201909Validator(json.loads(SCHEMA.read_text()))
    assert yaml.safe_load(exported.read_text()) == report(project, "export", "odcs")
    assert "secret" not in exported.read_text()
    validator.validate(yaml.safe_load(exported.read_text()))
    for spec in (REPOSITORY / "specs").glob("*.yaml"):
        validator.validate(yaml.safe_load(rowpact(REPOSITORY, "export", "odcs", spec).stdout))


@pytest.mark.skipif(not shutil.which("datacontract"), reason="datacontract-cli is not on PATH")
def test_datacontract_cli_accepts_the_export(exported):
    subprocess.run(["datacontract", "lint", exported, "--json-schema", str(SCHEMA)], check=True)


def test_one_jobs_output_is_the_next_ones_input(project, exported):
    result = project.cli("import", "odcs", exported)
    (spec := project.root / "next.yaml").write_text(result.stdout)
    written = {column.name: column for column in load_jobs([project.root / "specs"])[0].output}
    read = {column.name: column for column in load_jobs([spec])[0].input}
    assert read.pop("zip").pattern == f"(?:{written.pop('zip').pattern})"
    assert read == written and not result.stderr


def test_each_field_and_rule_that_cannot_be_held_is_named(project):
    result, job = imported(
        project,
        field("Order No.", "number", exclusiveMinimum=0, multipleOf=2)
        | {"primaryKey": True, "physicalType": "BIGINT"},
        field("opens", "time") | {"primaryKey": True},
        field("tags", "array"),
        field("meta", "object") | {"properties": [field("labels", "map")]},
        field("sku", "string", pattern="(?=a)", minLength=1),
        field("at", "date") | {"physicalType": "TIMESTAMP_NTZ", "classification": "restricted"},
    )
    assert list(result["left_out"]) == ["opens", "tags", "meta"]
    assert "labels" in result["left_out"]["meta"]
    assert result["unchecked"] == {"Order No.": ["multipleOf"], "sku": ["minLength", "pattern"]}
    order, _, at = job.input
    assert (order.name, order.minimum, order.key) == ("order_no", 1, False)
    assert (at.type, at.sensitive, at.nullable) == ("timestamp", True, True)


def test_rules_that_span_rows_or_tables_are_named(project):
    result, job = imported(
        project,
        field("shop", "string") | {"relationships": [{"to": "shops.code"}]},
        field("takings", "number") | {"semanticType": "measure", "transformLogic": "SUM(paid)"},
        quality=[{"metric": "rowCount", "mustBeGreaterThan": 7}],
        relationships=[{"from": "sales.shop", "to": "shops.code"}],
    )
    assert result["unchecked"] == {
        "table Sales 2026": ["quality", "relationships"],
        "shop": ["relationships"],
    }
    assert "measure" in result["left_out"]["takings"]
    assert [column.name for column in job.input] == ["shop"]


@pytest.mark.parametrize(
    ("marks", "sensitive"),
    [
        ({"classification": "Secret"}, True),
        ({"tags": ["till", "PII"]}, True),
        ({"tags": [{"pii": True}]}, True),
        ({"tags": [{"level": "restricted"}]}, True),
        ({"tags": [{"pii": False}, {"audited": True}, {"floor": 2}]}, False),
    ],
)
def test_a_marked_field_makes_its_column_sensitive_at_any_depth(project, marks, sensitive):
    phone = field("phone", "string") | marks
    buyers = field("buyers", "array") | {
        "items": field("buyer", "object") | {"properties": [phone]}
    }
    _, job = imported(project, field("note", "string"), phone, buyers, tags=[{"region": "north"}])
    assert [column.sensitive for column in job.input] == [False, sensitive, sensitive]


@pytest.mark.parametrize("pattern", ["a+", "^a", "a$", "^a$", "^a|b$", r"a\$", "^(a|b)$"])
def test_a_pattern_matches_what_it_did_or_is_named(project, pattern):
    result, job = imported(project, field("code", "string", pattern=pattern))
    if kept := job.input[0].pattern:
        for text in ("a", "b", "xa", "ax", "xb", "x\nax", "a$x"):
            assert bool(re.fullmatch(kept, text)) == bool(re.search(pattern, text))
    else:
        assert "|" in pattern and result["unchecked"] == {"code": ["pattern"]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dataset: []", "in.yaml:1:10: not an ODCS 3 contract: dataset"),
        ("- a", "not an ODCS 3 contract"),
        ("a: [", "invalid YAML"),
        ("id: x", "has no `schema`"),
        ("id: x\nid: y", "in.yaml:2:1: `id` is repeated"),
        ("schema: [{name: a}]", "a has no `properties`"),
        ("schema: [{name: a}, {name: b}]", "choose a --table; use one of a, b"),
    ],
)
def test_files_that_give_no_spec(project, text, message):
    (project.root / "in.yaml").write_text(text)
    assert message in refusal(project.cli("import", "odcs", "in.yaml"))
