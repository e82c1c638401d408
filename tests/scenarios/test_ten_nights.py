"""A nightly job's story. Every sink that keeps earlier nights must make the least possible calls.

A driver runs one night on one platform. `Expected` says what a mode has published after it.
"""

import json
from datetime import date
from typing import NamedTuple

import pyarrow as pa
import pytest
from deltalake import write_deltalake

from rowpact.platforms.databricks.forgetting import forget
from rowpact.runtime.core.engine import CANARY
from tests.databricks.conftest import workspace  # noqa: F401
from tests.databricks.jobs import Job
from tests.dataflow.conftest import bigquery, bigquery_emulator, cloud, servers  # noqa: F401
from tests.support.project import Project
from tests.support.sinks import (
    BY_DAY,
    MERGE,
    as_json,
    in_order,
    stored,
    table_rejects,
    use_emulator_here,
)

MONDAY, TUESDAY, WEDNESDAY = "2027-01-04", "2027-01-05", "2027-01-06"
OLD, NEW = "{{ text }}", "{{ text }}!"
# Pairs of id and text. A null in either breaks `input`, and the model leaves "blank" blank.
FIRST = [(1, "a"), (2, "b"), (3, None), (None, "no key"), (None, "no key"), (10, "a"), (11, "a")]
SECOND = [(4, "a"), (5, "c"), (6, "blank")]
CHANGED = [(1, "a"), (2, None), (3, "e"), *FIRST[3:], (11, "twice"), (7, "only seven")]
THIRD = [(9, "g"), (5, "c")]


class Night(NamedTuple):
    name: str
    day: str
    rows: list  # All that the source has for the day.
    calls: list
    prompt: str = OLD
    keep: bool = False  # `on_change: keep`
    has_lang: bool = False  # The input has gained a column.
    flags: tuple = ()
    forget: int | None = None  # An id to forget before the run.


STORY = [
    Night("first night", MONDAY, FIRST, ["a", "b"]),
    Night("second night", TUESDAY, SECOND, ["blank", "c"]),
    Night("a late row", MONDAY, [*FIRST, (7, "d")], ["d"]),
    Night("changed rows", MONDAY, CHANGED, ["e", "only seven"]),
    Night("the same night again", MONDAY, CHANGED, []),
    Night("an empty night", TUESDAY, [], []),
    Night("a new prompt, and keep", TUESDAY, [*SECOND[:2], (8, "f")], ["f!"], NEW, keep=True),
    Night("the new prompt", TUESDAY, [*SECOND, (8, "f")], ["a!", "blank!", "c!"], NEW),
    Night("a new column", WEDNESDAY, THIRD, ["g!"], NEW, has_lang=True),
    Night("forget and prune", WEDNESDAY, THIRD, [], NEW, has_lang=True, flags=("prune",), forget=7),
    Night("Monday after the prune", MONDAY, CHANGED[:-1], [], has_lang=True),
    Night("Tuesday after the prune", TUESDAY, [*SECOND, (8, "f")], [], NEW, has_lang=True),
]


def reply(prompt):
    return " " if prompt.startswith("blank") else prompt.upper()


def source_rows(night):
    lang = {"lang": "en"} if night.has_lang else {}
    return [{"id": key, "text": text, "day": night.day} | lang for key, text in night.rows]


class Expected:
    """A merge replaces the rows whose key it read, and a partitioned sink those of the day."""

    def __init__(self, merges):
        self.merges, self.output, self.rejects = merges, [], []

    def after(self, night):
        if night.forget:
            self._remove(lambda row: row["id"] == night.forget)
        rows, ids = source_rows(night), [key for key, _ in night.rows]
        if self.merges:
            self._remove(lambda row: row in rows if row["id"] is None else row["id"] in ids)
        elif rows:
            self._remove(lambda row: row["day"] == night.day)
        for row in rows:
            if None in row.values() or ids.count(row["id"]) > 1:
                self.rejects.append((row, "input"))
            elif row["text"] == "blank":
                self.rejects.append((row, "invalid_output"))
            else:
                asked = night.prompt.replace(OLD, row["text"])
                is_kept = night.keep and asked not in night.calls
                self.output.append(row | {"reply": reply(row["text"] if is_kept else asked)})

    def _remove(self, is_replaced):
        self.output = [row for row in self.output if not is_replaced(row)]
        self.rejects = [(row, why) for row, why in self.rejects if not is_replaced(row)]


class OnBeam:
    """Each day is a file, and the sink has partitions."""

    sink, env = BY_DAY, None

    def __init__(self, root, request):
        self.server = request.getfixturevalue("server")
        self.server.answer = lambda prompt, _: reply(prompt)
        self.job = Project(root, self.server.url)
        self.job.target |= {"sink": self.sink, "source": self.source()}

    def source(self):
        return {"type": "jsonl", "path": "{{ vars.day }}.jsonl"}

    def load(self, day, rows):
        (self.job.root / f"{day}.jsonl").write_text("".join(json.dumps(r) + "\n" for r in rows))

    def forget(self, key):
        result = self.job.cli("forget", "--key", f"id={key}")
        assert result.exit_code == 0, result.output

    def run(self, night, rows):
        """Return the prompts that the night asked."""
        self.load(night.day, rows)
        self.server.forget()
        flags = [f"--{flag}" for flag in night.flags]
        self.job.run(f"--var=day={night.day}", *flags, env=self.env)
        return [prompt for prompt in self.server.asked.elements() if prompt != CANARY.prompt]

    def tables(self):
        return stored(self.job)


class OnDelta(OnBeam):
    sink = MERGE

    def source(self):
        return {"type": "delta", "path": "in", "where": "day = {{ vars.day }}"}

    def load(self, day, rows):
        schema = pa.schema({"id": "int64", "text": "string", "day": "date32", "lang": "string"})
        table = pa.Table.from_pylist([r | {"day": date.fromisoformat(day)} for r in rows], schema)
        write_deltalake(self.job.root / "in", table, mode="overwrite", predicate=f"day = '{day}'")


class OnBigQuery(OnBeam):
    sink = {"type": "bigquery", "table": "my-project.shop.x", "mode": "merge"}  # noqa: RUF012

    def __init__(self, root, request):
        super().__init__(root, request)
        self.bigquery = request.getfixturevalue("bigquery")
        use_emulator_here(request)

    def tables(self):
        return as_json(self.bigquery.rows("x")), table_rejects(self.bigquery.rows("x_rejects"))


class OnDatabricksSql:
    platform = "databricks-sql"

    def __init__(self, root, request):
        self.job = Job(root, self.platform, request.getfixturevalue("workspace"))
        self.job.answer = reply
        self.job.target["sink"]["mode"] = "merge"
        self.job.target["source"]["where"] = "day = {{ vars.day }}"
        self.days = {}

    def forget(self, key):
        tables = self.job.workspace
        forget(self.job.resolved(), [{"id": key}], tables.rows, tables.tables_in)

    def run(self, night, rows):
        self.days[night.day] = rows
        self.job.load([{"lang": "en"} | row for day in self.days.values() for row in day])
        return self.job.run(vars={"day": night.day}, **dict.fromkeys(night.flags, True))

    def tables(self):
        nulls = {"id": None, "text": None}  # Spark's JSON leaves out a null.
        rejects = [reject | {"row": nulls | reject["row"]} for reject in self.job.rejects]
        return self.job.output, rejects


class OnPySpark(OnDatabricksSql):
    platform = "databricks-pyspark"


DRIVERS = {
    "partitions": OnBeam,
    "delta": OnDelta,
    "bigquery": OnBigQuery,
    "sql": OnDatabricksSql,
    "pyspark": OnPySpark,
}


@pytest.mark.parametrize("platform", DRIVERS)
def test_ten_nights(platform, tmp_path, request):
    driver = DRIVERS[platform](tmp_path / "project", request)
    job, expected = driver.job, Expected(merges=platform != "partitions")
    job.spec["vars"] = {"day": {"type": "date"}}
    job.spec["input"]["day"] = "date"
    job.spec["quality"] = {"max_reject_rate": 0.7, "allow_empty": True}
    for night in STORY:
        job.step |= {"prompt": night.prompt, "on_change": "keep" if night.keep else "ask_again"}
        if night.has_lang:
            job.spec["input"]["lang"] = "string"
        if night.forget:
            driver.forget(night.forget)
        assert sorted(driver.run(night, source_rows(night))) == night.calls, night.name
        expected.after(night)
        output, rejects = driver.tables()
        # A table gives an earlier row the new column as a null, and an earlier partition lacks it.
        output = [{name: value for name, value in row.items() if value} for row in output]
        assert in_order(output) == in_order(expected.output), night.name
        rejected = [(reject["row"], reject["reason"]) for reject in rejects]
        assert in_order(rejected) == in_order(expected.rejects), night.name
