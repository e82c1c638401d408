import json
from copy import deepcopy
from random import Random

import jsonschema
import pytest
import yaml

from rowpact.cli.project import load_jobs
from rowpact.runtime.core.prompts import Slot
from tests.spec.test_spec_errors import VALID, validate
from tests.support.project import REPOSITORY, rowpact

EXAMPLES = sorted((REPOSITORY / "specs").glob("*.yaml"))


def jobs_of(tmp_path, text):
    result = validate(tmp_path, text)
    assert result.exit_code == 0, result.output
    return load_jobs([tmp_path / "specs"])


def test_scalars_mean_what_was_typed(tmp_path):
    text = VALID.replace("[good, bad]", "[yes, no, on, 007, 1.10, 2026-01-01, true]")
    (job,) = jobs_of(tmp_path, text.replace("mood:", "no:"))
    (column,) = job.steps[0].output
    assert column.name == "no"
    assert column.enum == ("yes", "no", "on", "007", "1.10", "2026-01-01", "true")


@pytest.mark.parametrize(
    "saved",
    [
        VALID.replace("\n", "\r\n").encode(),
        VALID.encode("utf-8-sig"),
        VALID.encode("utf-16"),
        f"%YAML 1.2\n---\n{VALID}...\n".encode(),
        f"{VALID}---\n".encode(),
        json.dumps(yaml.safe_load(VALID)).encode(),
    ],
    ids=["crlf", "bom", "utf-16", "markers", "trailing marker", "json"],
)
def test_ways_of_saving_give_the_same_job(tmp_path, saved):
    assert jobs_of(tmp_path, saved) == jobs_of(tmp_path, VALID)


def test_extends_replaces_whole_keys_and_anchors_merge(tmp_path):
    text = VALID.replace("source: {", "source: &csv {delimiter: tab, ") + (
        "  dev: {extends: local, limit: 5, source: {type: jsonl, path: a}}\n"
        "  trial: {extends: dev, source: {<<: *csv, path: b}}\n"
    )
    local, dev, trial = (job.target for job in jobs_of(tmp_path, text))
    assert (local.limit, dev.limit, trial.limit) == (None, 5, 5)
    assert (dev.source.type, dev.model) == ("jsonl", local.model)
    assert (trial.source.path, trial.source.delimiter) == ("b", "\t")


def test_a_prompt_file_reads_the_same_from_any_editor(tmp_path):
    (tmp_path / "p.md").write_bytes("One\r\n{{ text }}".encode("utf-8-sig"))
    (job,) = jobs_of(tmp_path, VALID.replace('"Review: {{ text }}"', "{file: p.md}"))
    assert job.steps[0].prompt == ("One\n", Slot("text"))


def test_the_model_is_told_what_the_contract_says_and_no_more(tmp_path):
    def system(column):
        (job,) = jobs_of(tmp_path, VALID.replace("{type: string, enum: [good, bad]}", column))
        return job.steps[0].system

    assert system("string") == ""
    assert "- good: they liked it\n- bad" in system(
        "{type: string, enum: {good: they liked it, bad: }}"
    )
    assert "- mood (integer, at most 5): Stars" in system(
        "{type: integer, maximum: 5, description: Stars}"
    )


def test_no_damage_to_an_example_gives_a_traceback(tmp_path):
    random = Random(7)
    junk = [
        None,
        "",
        "x",
        -1,
        10**30,
        [],
        {},
        [None],
        {"type": None},
        [[1]],
        {"a": {"b": []}},
        "\0",
    ]
    originals = [yaml.load(path.read_text(), yaml.CSafeLoader) for path in EXAMPLES]
    statuses = set()
    for _ in range(400):
        spec = deepcopy(random.choice(originals))
        for _ in range(random.randint(1, 3)):
            parent, key = random.choice(list(_slots(spec)))
            if isinstance(parent, dict) and random.random() < 0.3:
                parent[key + "x"] = parent.pop(key)
            else:
                parent[key] = deepcopy(random.choice(junk))
        result = validate(tmp_path, yaml.safe_dump(spec, sort_keys=False))
        assert result.output.strip()
        statuses.add(result.exit_code)
    assert statuses == {0, 2}


def _slots(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from _slots(node[key])


def test_the_schema_describes_every_key_and_accepts_the_examples(tmp_path):
    schema = json.loads(rowpact(tmp_path, "schema").output)
    models = [schema, *(d.get("anyOf", [d])[-1] | d for d in schema["$defs"].values())]
    keys = [(name, key) for model in models for name, key in model.get("properties", {}).items()]
    assert len(keys) > 60
    assert [name for name, key in keys if not key.get("description")] == []
    for path in EXAMPLES:
        jsonschema.validate(yaml.load(path.read_text(), yaml.CSafeLoader), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(VALID.replace("max_tokens", "max_tokes")), schema)
