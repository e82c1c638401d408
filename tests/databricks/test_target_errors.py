"""What Databricks cannot honour is a spec error."""

import pytest

from rowpact.platforms.databricks.spec import Endpoint
from tests.databricks.jobs import Job

PYSPARK = {"platform": "databricks-pyspark"}
STREAM = {"sink": {"type": "streaming_table", "name": "a.b.c"}}
EMBED = {"name": "e", "embed": "{{ text }}", "output": {"v": {"type": "vector", "dimensions": 2}}}
SIZE = {"entity": "system.ai.llama", "version": 1, "model_units": 1}


def source(name="a.b.source", **more):
    return {"source": {"type": "table", "name": name, **more}}


def errors(job):
    result = job.cli("validate")
    assert result.exit_code == 2
    assert result.stderr.startswith("specs/job.yaml:")
    return result.stderr


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (source("shop.reviews"), "write catalog.schema.table"),
        (source("a.b.c; DROP TABLE x"), "is not a Unity Catalog table"),
        (source("A.b.`X`") | {"ledger": "a.b.x"}, "both the source and the ledger"),
        (source("a.b.c_rejects") | {"sink": {"type": "table", "name": "a.b.c"}}, "the rejects"),
        ({"rejects": "hive_metastore.b.c"}, "Unity Catalog"),
        ({"rejects": "a.b.c__rowpact_rows"}, "the job's own tables"),
        (source(where="1 = 1; DROP TABLE x"), "with no ; in it"),
        ({"sink": {"type": "table", "name": "a.b.c", "channel": "preview"}}, "has a `channel`"),
        (source(where="a) OR (b"), "a ) with no partner"),
        (source(where="a = 'it's'"), "a ' with no partner"),
        (source(where="a -- note"), "with no -- in it"),
        (source(where="a = '${x}'"), "would rewrite ${"),
        *((source(where=w), "no parameter :day") for w in ("dt = :day", "a IN (1,:day)", ":day")),
        (source(where="dt BETWEEN :first AND '2026-01-01'"), "no parameter :first"),
        (source(where="dt > ?"), "no parameter ?"),
        ({"databricks": {"cluster": {"id": "1"}}}, "runs on a SQL warehouse"),
        (PYSPARK | {"databricks": {"cluster": {"id": "1", "workers": 2}}}, "`id` alone"),
        (PYSPARK | {"databricks": {"cluster": {"node_type": "a", "runtime": "14.3.x"}}}, "15.4"),
        ({"databricks": {"schedule": {"cron": "30 6 * * *"}}}, "starts with seconds"),
        ({"databricks": {"host": "http://shop.example.com"}}, "https://"),
        ({"model": {"endpoint": "e", "provisioned": SIZE | {"tokens_per_second": 1}}}, "either"),
        ({"model": {"endpoint": "databricks-e", "provisioned": SIZE}}, "reserved"),
        ({"model": {"endpoint": "system.ai.e", "provisioned": SIZE}}, "reserved"),
        (STREAM | PYSPARK, "needs `platform: databricks-sql`"),
        (STREAM | {"limit": 5}, "no first rows"),
        (STREAM | {"ledger": "a.b.d"}, "has no ledger"),
    ],
)
def test_a_target(tmp_path, change, message):
    job = Job(tmp_path)
    job.target |= change
    assert message in errors(job)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"parameters": {"seed": 1}}, "takes no `seed`"),
        (
            {"output": {"o": {"type": "object", "fields": {f"f{n}": "date" for n in range(64)}}}},
            "has 65",
        ),
        ({"prompt": "{{ v }}"}, "the vector `v` cannot go in a prompt"),
        ({}, "cannot both chat and embed"),
    ],
)
def test_a_step(tmp_path, change, message):
    job = Job(tmp_path)
    job.spec["steps"] = [EMBED, job.step | change]
    assert message in errors(job)


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--local"], "needs --input"), (["--model", "x"], "add --local"), (["--prune"], "not apply")],
)
def test_a_wrong_call(tmp_path, flags, message):
    job = Job(tmp_path)
    job.target |= STREAM
    result = job.cli("run", *flags)
    assert (result.exit_code, message in result.stderr) == (2, True)


@pytest.mark.parametrize("change", [PYSPARK, {"limit": 10}])
def test_each_target_needs_its_own_sink(tmp_path, change):
    job = Job(tmp_path)
    job.spec["targets"]["other"] = {"extends": "test", **change}
    assert f"`test` also writes {job.schema}.x: give each target its own" in errors(job)


def test_a_stream_takes_few_steps(tmp_path):
    job = Job(tmp_path)
    job.target |= STREAM
    job.spec["steps"] += [job.step | {"name": n, "output": {n: "string"}} for n in "abcd"]
    assert "up to 4 steps" in errors(job)


@pytest.mark.parametrize("where", ["raw:day = ':day'", "id::STRING = '?'", "f(x):a.b > 0", "`a`:b"])
def test_a_colon_that_is_no_parameter(tmp_path, where):
    job = Job(tmp_path)
    job.target |= source(where=where)
    assert job.resolved().target.source.where == where


@pytest.mark.parametrize(
    ("model", "parameter"),
    [
        ({"endpoint": "system.ai.claude-opus-4-7"}, "temperature"),
        ({"endpoint": "databricks-claude-sonnet-5"}, "top_p"),
        ({"endpoint": "mine", "omit": ["temperature"]}, "temperature"),
    ],
)
def test_a_model_that_does_not_sample(tmp_path, model, parameter):
    job = Job(tmp_path)
    job.target["model"], job.step["parameters"] = model, {parameter: 0.5}
    assert f"takes no `{parameter}`" in errors(job)


@pytest.mark.parametrize("name", ["claude-sonnet-4-5", "claude-3-7-sonnet", "claude-opus-4-1"])
def test_older_claude_models_are_asked_as_before(name):
    assert not Endpoint(endpoint=f"databricks-{name}").omitted
