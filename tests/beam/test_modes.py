"""Sinks that keep earlier runs' rows. tests/scenarios/test_ten_nights.py has their usual life."""

import json
import os
import shutil
from datetime import UTC, date, datetime
from decimal import Decimal

import duckdb
import pyarrow as pa
import pyarrow.dataset
import pytest
from deltalake import DeltaTable, write_deltalake

from rowpact.job.local_rows import file_rows
from rowpact.runtime.beam.lock import locked
from rowpact.runtime.core.columns import Column
from rowpact.runtime.core.engine import RunStopped
from rowpact.runtime.io.delta_source import DeltaSource
from tests.databricks.conftest import workspace  # noqa: F401
from tests.dataflow.targets import on_dataflow
from tests.doctor.report import Report
from tests.support.forked import run_forked
from tests.support.sinks import BY_DAY, MERGE, batch_of, delta_rows, nightly, stored
from tests.workbench.reports import commit, report

DAY, NEXT_DAY = "2027-01-01", "2027-01-02"
# Runs a pipeline, and prints each file and folder of a partition that it opens or lists.
WATCHED = """
import os, runpy, sys

def hook(event, arguments):
    if event in ("open", "os.scandir", "os.listdir") and "/day=" in str(arguments[0]):
        print("touched", arguments[0])

sys.addaudithook(hook)
del sys.argv[0]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def rows_of(day, texts):
    return [{"id": key, "text": text, "day": day} for key, text in texts]


def ids(rows):
    return sorted((row.get("row") or row)["id"] for row in rows)


def read_back(project, source):
    """What another pipeline would read from the output."""
    spec = project.spec | {"name": "reader", "vars": {}}
    target = project.target | {"source": source, "sink": {"type": "stdout"}}
    (project.root / "specs/reader.yaml").write_text(json.dumps(spec | {"targets": {"t": target}}))
    result = project.cli("plan", "specs/reader.yaml", "--json")
    (project.root / "specs/reader.yaml").unlink()
    return json.loads(result.stdout)["rows"] if result.stdout else result.stderr


def test_a_merge_replaces_every_piece_of_the_rows_that_it_read(project):
    nightly(project, MERGE)
    project.spec["input"] |= {"id": {"type": "integer", "key": True, "maximum": 9}}
    project.spec["input"] |= {"words": {"type": "array", "items": "string"}}
    project.spec["steps"][:0] = [
        {"name": "each", "explode": "words", "into": "word"},
        {"name": "some", "keep": {"word": {"not": "dull"}}},
    ]
    project.step["prompt"] = "{{ word }}"

    def run(words, status=0):
        project.rows([{"id": k, "text": "", "day": DAY, "words": w} for k, w in words.items()])
        project.run(status=status)
        output, rejects = stored(project)
        return sorted((r["id"], r["word_index"], r["word"]) for r in output), rejects

    output, rejects = run(
        {1: ["a", "b", "c"], 2: ["d"], 3: ["e"], 4: ["f", " ", " "], 5: ["g"], 9: ["h"]}
    )
    assert len(output) == 8 and ids(rejects) == [4, 4]
    # The bound now rejects row 9, whose key is spelled as text, and "x" is no key at all.
    project.spec["input"]["id"]["maximum"] = 8
    output, rejects = run({1: ["b"], 2: [], 3: ["dull"], 4: ["f", " "], "9": ["h"], "x": ["i"]})
    assert output == [(1, 0, "b"), (4, 0, "f"), (5, 0, "g")]
    assert sorted(str(reject["row"]["id"]) for reject in rejects) == ["4", "9", "x"]

    # A run that fails adds its rejects, and clears none, so that no row is left in neither table.
    project.spec["quality"]["max_reject_rate"] = 0
    after, rejects = run({4: ["f"], 5: [" "]}, status=1)
    assert after == output
    assert sorted(str(reject["row"]["id"]) for reject in rejects) == ["4", "5", "9", "x"]
    assert not list(project.root.glob("out/*/_staging"))


def test_a_delta_table_keeps_its_types_and_properties_and_sail_opens_it(project, workspace):  # noqa: F811
    properties = {"delta.enableChangeDataFeed": True, "team": "it's ours"}
    nightly(project, MERGE | {"properties": properties})
    project.spec["input"] |= {
        "id": {"type": "string", "key": True},
        "At": {"type": "timestamp", "key": True},
        "cost": {"type": "decimal", "precision": 20, "scale": 2},
        "who": {"type": "array", "items": {"type": "object", "fields": {"name": "string"}}},
    }
    row = {"id": "o'\\", "text": "é", "day": DAY, "At": "2027-01-01T09:30:00.5Z"}
    row |= {"cost": "123456789012345678.91", "who": [{"name": "A"}]}
    project.rows([row, row | {"id": "other"}])
    project.run()
    project.spec["input"]["who"]["items"]["fields"] = {"age": "integer", "name": "string"}
    project.rows([row | {"text": "new", "who": [{"name": "B", "age": 3}]}])
    project.run()

    table = project.root / "out/x"
    found = workspace.spark.read.format("delta").load(str(table)).toArrow().sort_by("id")
    native = {"day": date(2027, 1, 1), "At": datetime(2027, 1, 1, 9, 30, 0, 500_000, UTC)}
    row |= native | {"cost": Decimal(row["cost"])}
    assert found.to_pylist() == [
        row | {"text": "new", "reply": "NEW", "who": [{"name": "B", "age": 3}]},
        row | {"id": "other", "reply": "É", "who": [{"name": "A", "age": None}]},
    ]
    configuration = DeltaTable(table).metadata().configuration
    assert (configuration["delta.enableChangeDataFeed"], configuration["team"]) == (
        "true",
        "it's ours",
    )
    assert "delta" in read_back(project, {"type": "parquet", "path": "out/x"})


def test_a_delta_sink_is_replaced_by_default_and_keeps_its_mode(project, server):
    nightly(project, {"type": "delta", "path": "out/x", "properties": {"team": "a"}})
    project.rows(rows_of(DAY, [(1, "a"), (2, None)]))
    project.run()
    del project.spec["input"]["day"]
    project.rows([{"id": 3, "text": "b"}])
    project.run()
    assert stored(project) == ([{"id": 3, "text": "b", "reply": "B"}], [])
    assert DeltaTable(project.root / "out/x").metadata().configuration["team"] == "a"
    assert read_back(project, {"type": "delta", "path": "out/x"}) == 1

    server.forget()
    project.rows([{"id": 4, "text": "c"}])
    project.target["sink"]["properties"] = {"delta.appendOnly": True}
    assert "cannot set `properties`" in project.run(status=1)
    assert not server.asked and ids(delta_rows(project.root / "out/x")) == [3]


SINKS = [{"type": "jsonl", "path": "out/x"}, BY_DAY, BY_DAY | {"type": "csv"}, MERGE]
SINKS += [{"type": "delta", "path": "out/x"}]


def test_no_sink_is_taken_over_in_another_layout(project, monkeypatch):
    monkeypatch.chdir(project.root)
    sinks = []
    for sink in SINKS:
        nightly(project, sink)
        sinks.append(batch_of(project).sink)
    for first in sinks:
        first.claim("job.local", "output")
        for other in sinks:
            if other is not first:
                with pytest.raises(RunStopped, match="A sink keeps its layout"):
                    other.claim("job.local", "output")
        with pytest.raises(RunStopped, match=r"belongs to job\.local"):
            first.claim("another.job", "output")
        shutil.rmtree("out/x")


@pytest.mark.parametrize("file_type", ["parquet", "csv", "jsonl"])
def test_partitions_open_as_one_data_set(project, server, file_type):
    nightly(project, BY_DAY | {"type": file_type})
    project.spec["quality"]["max_reject_rate"] = 1
    project.rows(rows_of(DAY, [(1, "a"), (2, "b")]) + rows_of(NEXT_DAY, [(3, "c")]))
    assert report(project, "plan")["steps"][0]["calls"] == 2
    only_rejects = ["2027-01-03"] if file_type == "jsonl" else []
    for day in (DAY, NEXT_DAY, *only_rejects):
        project.run(f"--var=day={day}")
        assert ("c" in server.asked) == (day != DAY)
    expected = [(1, "A", DAY), (2, "B", DAY), (3, "C", NEXT_DAY)]
    folder = project.root / "out/x"
    query = f"SELECT id, reply, CAST(day AS TEXT) FROM '{folder}/*/part-*.{file_type}' ORDER BY id"
    assert duckdb.sql(query).fetchall() == expected
    files = pyarrow.dataset.dataset(folder, format=file_type.removesuffix("l"), partitioning="hive")
    assert sorted((r["id"], r["reply"], r["day"]) for r in files.to_table().to_pylist()) == expected
    assert read_back(project, {"type": file_type, "path": "out/x"}) == 3
    (reject,) = file_rows(
        next(project.root.glob(f"out/x_rejects/day={DAY}/part-*")), [Column("detail", "string")]
    )
    assert f"day is {NEXT_DAY}, and this run replaces day={DAY}" in reject.values["detail"]

    (folder / f"day={DAY}/_SUCCESS").unlink()
    assert "has no _SUCCESS" in read_back(project, {"type": file_type, "path": "out/x"})
    assert read_back(project, {"type": file_type, "path": f"out/x/day={NEXT_DAY}"}) == 1


def test_max_shrink_compares_one_partition_and_no_run_lists_the_others(project):
    nightly(project, BY_DAY)
    project.rows(rows_of(DAY, [(n, "a") for n in range(120)]))
    project.run()
    project.rows(rows_of(NEXT_DAY, [(1, "a")]))
    (project.root / "watched.py").write_text(WATCHED)
    arguments = [project.folder / "main.py", f"--var=day={NEXT_DAY}"]
    status, printed = run_forked(
        project.root / "watched.py", arguments, project.root, dict(os.environ), 240
    )
    assert (
        status == 0 and f"touched out/x/day={NEXT_DAY}" in printed and f"day={DAY}" not in printed
    )
    project.rows(rows_of(DAY, [(1, "a")]))
    assert "max_shrink" in report(project, "plan", status=1)["stoppers"][0]
    assert "where the last output had 120" in project.run(status=1)
    project.rows([])
    assert "allow_empty" in project.run(status=1)
    assert len(stored(project)[0]) == 121


@pytest.mark.parametrize("sink", [MERGE, BY_DAY], ids=["merge", "partitions"])
def test_a_breaking_change_stops_before_any_call(project, server, sink):
    nightly(project, sink)
    project.spec["input"] |= {"note": "string", "text": {"type": "string", "enum": ["a"]}}
    project.rows([{"id": 1, "text": "a", "day": DAY, "note": "n"}])
    project.run()
    commit(project.root)
    server.forget()

    del project.spec["input"]["note"]
    project.spec["input"]["text"]["enum"].append("b")
    project.rows(rows_of(NEXT_DAY, [(2, "b")]))
    flags = [f"--var=day={NEXT_DAY}"] if sink is BY_DAY else []
    assert "note: removed from the output" in project.run(*flags, status=1)
    assert not server.asked
    assert "contract_version: 2" in report(project, "plan", *flags, status=1)["stoppers"][0]
    Report(project, "--no-calls", *flags).says("contract", "failed", "contract_version: 2")
    assert "next run stops" in project.cli("diff").output

    project.target["sink"]["contract_version"] = 2
    assert "next run stops" not in project.cli("diff").output
    project.run(*flags)
    assert [(row["id"], row.get("note")) for row in stored(project)[0]] == [(1, "n"), (2, None)]

    # No version lets two types, or two keys, stand in one table.
    project.target["sink"]["contract_version"] = 3
    columns = project.spec["input"]
    project.rows([{"id": 3, "text": "a", "day": NEXT_DAY, "note": 1, "shop": "s"}])
    for change in (
        {"note": "integer"},
        {"id": {"type": "string", "key": True}},
        {"shop": {"type": "string", "key": True}},
    ):
        project.spec["input"] = columns | change
        stopper = report(project, "plan", *flags, status=1)["stoppers"][0]
        assert "breaking" in stopper and "contract_version" not in stopper


@pytest.mark.parametrize("sink", [MERGE, BY_DAY], ids=["merge", "partitions"])
def test_two_targets_fill_one_sink_under_one_lock(project, server, sink):
    nightly(project, sink)
    if sink is BY_DAY:
        project.spec["targets"]["backfill"] = {"extends": "local", "vars": {"day": NEXT_DAY}}
    else:
        project.spec["targets"]["backfill"] = {"extends": "local", "limit": 5}
    assert project.cli("validate").stderr == ""
    project.rows(rows_of(NEXT_DAY, [(1, "a")]))
    project.generate()
    assert project.cli("run", "--target", "backfill").exit_code == 0
    project.rows(rows_of(DAY, [(2, "a")]))
    with locked(str(project.root / "out/x_ledger"), "job.backfill"):
        assert "another run is using" in project.run(status=1)
    project.run()
    assert ids(stored(project)[0]) == [1, 2] and server.asked["a"] == 1


def test_diff_tells_a_sinks_harmless_keys_from_its_breaking_ones(project):
    nightly(project, MERGE)
    other = MERGE | {"path": "out/y", "mode": "replace"}
    project.spec["targets"]["other"] = {"extends": "local", "sink": other}
    project.generate()
    commit(project.root)
    other |= {"properties": {"team": "a"}, "provenance": True}
    assert "breaks" not in project.cli("diff").output
    other["drop"] = "text"
    assert "no longer writes text" in project.cli("diff").output
    other["mode"] = "merge"
    assert "changes the layout" in project.cli("diff").output


def test_dataflow_targets_that_share_a_sink_have_one_job_name(project):
    nightly(project, MERGE)
    on_dataflow(project)["sink"] = MERGE | {"path": "gs://my-bucket/x"}
    project.spec["targets"]["backfill"] = other = {"extends": "local"}
    project.generate()
    assert "--job_name=job-backfill" in (project.folder / "main.py").read_text()
    assert "deltalake==" in (project.folder / "requirements.txt").read_text()
    other["dataflow"] = project.target["dataflow"] | {"region": "europe-west1"}
    assert "the same `dataflow.region`" in project.cli("validate").stderr


def test_a_delta_source_reads_the_newest_version_and_binds_values(tmp_path):
    names = ["plain", "it's", "back\\", "' OR ''='"]
    moment = datetime(2027, 1, 1, 9, tzinfo=UTC)
    table = pa.table({"ID": [-1, 2, 3, 4], "shop": names, "at": [moment] * 4})
    write_deltalake(tmp_path, table, partition_by="shop")
    DeltaTable(tmp_path).delete("ID = 2")
    columns = [Column("id", "integer", key=True), Column("shop", "string")]

    def read(where=None, kind="string", value=None):
        source = DeltaSource(str(tmp_path), where=where)
        source = source.bound({"v": value}, {"v": kind}) if where else source
        return sorted(row.values["id"] for row in source.rows(columns))

    assert read() == [-1, 3, 4]
    assert [read("shop = {{ vars.v }}", value=name) for name in names] == [[-1], [], [3], [4]]
    assert read("ID = 2 -{{ vars.v }}", "integer", -1) == [3]
    assert read("at >= {{ vars.v }} -- a comment", "timestamp", "2027-01-01T09:00:00Z") == [
        -1,
        3,
        4,
    ]
    limited = DeltaSource(str(tmp_path), limit=2)
    assert list(limited.rows(columns)) == sorted(limited.scan(columns), key=lambda r: r.place)[:2]
    with pytest.raises(RunStopped, match="No field named nothing"):
        read("nothing = 1")
    with pytest.raises(RunStopped, match="has no column 'text'"):
        list(DeltaSource(str(tmp_path)).rows([Column("text", "string")]))
    with pytest.raises(RunStopped, match="is not a Delta table"):
        list(DeltaSource(str(tmp_path / "none")).rows(columns))


def test_smoke_and_the_data_contract_know_each_sink(project):
    nightly(project, BY_DAY)
    write_deltalake(project.root / "in", pa.Table.from_pylist(rows_of(DAY, [(1, "a"), (2, None)])))
    project.target["source"] = {"type": "delta", "path": "in"}
    table = {"type": "bigquery", "table": "my-project.shop.x", "mode": "merge"}
    project.spec["targets"] |= {
        "delta": {"extends": "local", "sink": MERGE | {"path": "out/y"}},
        "table": {"extends": "local", "sink": table},
    }
    result = project.cli("smoke")
    assert result.exit_code == 0, result.output
    assert not (project.root / "out").exists()
    contract = project.cli("export", "odcs", "--target", "local").stdout
    assert "path: out/x/day=*/part-*" in contract


KEYLESS = {"input": {"id": "integer", "text": "string", "day": "date"}}
SECRET_KEY = {
    "input": KEYLESS["input"] | {"id": {"type": "integer", "key": True, "sensitive": True}}
}
DELTA_SOURCE = {"type": "delta", "path": "in"}
ERRORS = [
    ({}, {"sink": MERGE | {"type": "parquet"}}, "a folder cannot merge"),
    (KEYLESS, {"sink": MERGE}, "give an input column `key: true`"),
    (SECRET_KEY, {"sink": MERGE}, "`id` is sensitive"),
    ({}, {"sink": MERGE | {"drop": "id"}}, "`id` is not in the output"),
    ({}, {"sink": BY_DAY | {"type": "delta"}}, "a table takes `merge`"),
    ({}, {"sink": BY_DAY | {"partition_by": None}}, "needs `partition_by`"),
    ({}, {"sink": BY_DAY | {"mode": "replace"}}, "is for `mode: replace_partitions`"),
    ({}, {"sink": BY_DAY | {"partition_by": "dya"}}, "unknown column `dya`"),
    ({}, {"sink": BY_DAY | {"partition_by": "text"}}, "add `vars: {text: {type: string}}`"),
    ({"vars": {"day": {"type": "string"}}}, {}, "is of type date, and the variable string"),
    ({}, {"limit": 5}, "`limit` would replace a whole partition"),
    ({}, {"rejects": "my-project.shop.bad"}, "the rejects have partitions too"),
    ({}, {"source": {"type": "jsonl", "path": "out/*/*/*.jsonl"}}, "overlaps the source"),
    ({}, {"source": DELTA_SOURCE | {"path": "out/x"}, "sink": MERGE}, "overlaps the source"),
    ({}, {"source": DELTA_SOURCE | {"path": "in/{{ vars.day }}"}}, "put the variable in `where`"),
    (
        {},
        {"source": DELTA_SOURCE | {"where": "a = 'b\\'' AND c = {{ vars.day }}"}},
        "double the quote",
    ),
    ({}, {"sink": MERGE | {"mode": "replace", "contract_version": 2}}, "has no version"),
    ({}, {"sink": MERGE | {"properties": {"rowpact.owner": "me"}}}, "kept for rowpact"),
]


@pytest.mark.parametrize(("spec", "target", "message"), ERRORS)
def test_spec_errors(project, spec, target, message):
    nightly(project, BY_DAY)
    project.spec |= spec
    project.target |= target
    result = project.cli("validate")
    assert result.exit_code == 2 and message in result.stderr, result.output


@pytest.mark.parametrize(
    ("keys", "differing"),
    [
        ({"ledger": "out/l"}, "ledger"),
        ({"rejects": "out/r"}, "rejects"),
        ({"sink": SINKS[-1]}, "sink"),
    ],
)
def test_targets_that_share_a_sink_share_its_ledger_and_rejects(project, keys, differing):
    nightly(project, MERGE)
    project.spec["targets"]["other"] = {"extends": "local"} | keys
    assert f"give the two the same `{differing}`" in project.cli("validate").stderr
