"""For any chain of stages and any failures, each source row and each piece is accounted for."""

import io
import json
import os
import zlib
from collections import Counter
from functools import partial
from itertools import filterfalse
from random import Random

import pytest
import yaml

from rowpact.job.resolve import resolve
from rowpact.platforms.registry import read_spec
from rowpact.runtime.core import stages
from rowpact.runtime.core.engine import Answer, RunStopped
from rowpact.runtime.core.executor import Executor
from rowpact.runtime.core.gate import refusal
from rowpact.runtime.core.rows import DROPPED, HELD, Place, Row, bad_input, reject_record
from rowpact.runtime.core.stages import Collect, Explode, Keep
from rowpact.runtime.core.steps import Step
from rowpact.runtime.text.split import Split

TARGET = {
    "platform": "beam",
    "source": {"type": "jsonl", "path": "rows.jsonl"},
    "sink": {"type": "jsonl", "path": "out"},
    "model": {"engine": "openai", "base_url": "http://127.0.0.1:9/v1", "name": "m"},
}
FUNCTION = """
def change(row):
    (text,) = row.values()
    if len(text) % 7 == 0:
        raise KeyError(text)
    return text + " x"
"""


def job_of(folder, steps, columns=None, source=FUNCTION, drop=()):
    (folder / "f.py").write_text(source)
    columns = {"id": {"type": "integer", "key": True}, **(columns or {"text": "string"})}
    target = TARGET | {"sink": TARGET["sink"] | {"drop": list(drop)}}
    spec = {"name": "job", "input": columns, "steps": steps, "targets": {"local": target}}
    (folder / "job.yaml").write_text(yaml.safe_dump(spec, sort_keys=False))
    return resolve(read_spec(folder / "job.yaml"))[0]


class FailingEngine:
    """It raises on some prompts, refuses or breaks the contract on others, and answers the rest."""

    def answer(self, task, requests):
        for key, prompt, *_ in requests:
            random = Random(zlib.crc32(prompt.encode()))
            luck = 1 if prompt == "Hello" else random.random()
            if luck < 0.03:
                raise ValueError("poison")
            words = [f"w{random.randrange(99)} " * random.randint(1, 4) for _ in range(4)]
            good = {"text": words[0], "array": words[: random.randrange(4)], "integer": len(prompt)}
            fields = task.schema["properties"]
            text = json.dumps({name: good[name.rstrip("0123456789")] for name in fields})
            yield key, Answer("no", "too_long") if luck < 0.06 else Answer(text[luck < 0.1 :])


def random_steps(random):
    """A valid chain. `has` lists a row's columns by type, and `whole` those of its source row."""
    steps, has, whole = [], {"text": ["text"], "array": [], "integer": ["id"]}, None
    kinds = ["ask", "ask", "split", "explode", "keep", "collect", "collect", "python"]
    for n, kind in enumerate([*random.choices(kinds, k=random.randint(2, 12)), "ask"]):
        step, text = {"name": f"s{n}"}, random.choice(has["text"])
        before = {name: list(columns) for name, columns in has.items()}
        if kind == "ask":
            array = {"type": "array", "items": "string"}
            output = {f"text{n}": "string", f"array{n}": array, f"integer{n}": "integer"}
            step |= {"prompt": f"{n} {{{{ {text} }}}}", "output": output}
            has = {name: [*columns, f"{name}{n}"] for name, columns in has.items()}
        elif kind == "python":
            step |= {"python": "f.py:change", "uses": [text], "output": {f"text{n}": "string"}}
            has["text"].append(f"text{n}")
        elif kind == "keep":
            step["keep"] = {random.choice(has["integer"]): {"not": random.sample(range(20), 5)}}
        elif kind == "collect" and whole:
            step["collect"] = {f"array{n}": text}
            has, whole = whole, None
            has["array"].append(f"array{n}")
        elif kind == "split" or (kind == "explode" and has["array"]):
            columns = has["text" if kind == "split" else "array"]
            step |= {kind: columns.pop(random.randrange(len(columns))), "into": f"text{n}"}
            step |= {"characters": 8} if kind == "split" else {}
            has["text"].append(f"text{n}")
            whole = whole or before
        else:
            continue
        steps.append(step)
    return steps


def through(stage, rows, counts):
    if not isinstance(stage.step, Step):
        return list(stage.step.run(rows, counts))
    executor = Executor(stage.step, "")
    return [each.row for each in executor.run(rows, partial(executor.ask, FailingEngine()))]


def test_every_row_and_piece_ends_in_one_place(tmp_path):
    seen = Counter()
    for seed in range(300):
        random = Random(seed)
        job = job_of(tmp_path, random_steps(random))
        texts = ["word " * random.randrange(7) + "e" * n for n in range(12)]
        rows = [
            Row({"id": n, "text": text}, Place("f", 0, "line", n), identity=str(n))
            for n, text in enumerate(texts)
        ]
        rows[5] = bad_input(rows[5], "is broken")
        for stage in job.stages:
            before, rows = rows, through(stage, rows, Counter())
            check_stage(stage, before, rows)
        assert {row.identity for row in rows} == set(map(str, range(12)))
        assert all(row.values["id"] == int(row.identity) and row.aside != HELD for row in rows)
        key = [column.name for column in job.output if column.key]
        keys = [tuple(row.values[name] for name in key) for row in rows if row.is_live]
        assert len(set(keys)) == len(keys)
        seen.update(row.reject.reason if row.reject else row.aside for row in rows)
    reasons = {"input", "too_long", "model_error", "invalid_output", "python_error", "incomplete"}
    assert set(seen) == {"", DROPPED, *reasons}


def has_ended(row):
    return row.reject or row.aside == DROPPED


def check_stage(stage, before, after):
    step, made = stage.step, list(after)
    for row in filter(has_ended, before):
        made.remove(row)
    left = {row.place: row for row in made}
    assert len(left) == len(made)
    for row in filterfalse(has_ended, before):
        same = left.pop(row.place, None)
        if row.aside and stage.kind != "collect":
            assert same == row
        elif stage.kind in ("split", "explode"):
            parts = step.parts(row.values[step.column])
            places = [
                row.place._replace(indexes=(*row.place.indexes, n)) for n in range(len(parts))
            ]
            assert [left.pop(place).values[step.into] for place in places] == parts
            waits = stage.is_collected and not row.piece
            assert (same and same.aside) == (HELD if waits else None if parts else DROPPED)
        elif row.aside == HELD:
            pieces = [each for each in before if each.piece and each.identity == row.identity]
            ((name, item),) = step.arrays.items()
            if any(piece.reject for piece in pieces):
                assert same.reject.reason == "incomplete"
            else:
                assert same.values[name] == [each.values[item] for each in pieces if each.is_live]
        else:
            assert (same is None) == (stage.kind == "collect" and bool(row.piece))
    assert not left
    carried = [column.name for column in stage.columns]
    assert all(sorted(row.values) == sorted(carried) for row in after if row.is_live)


ASK = {"name": "ask", "prompt": "{{ piece }}", "output": {"reply": "string"}}
SPLIT = {"name": "pieces", "split": "body", "into": "piece", "characters": 5}


def test_a_piece_carries_only_what_is_needed_later(tmp_path):
    columns = dict.fromkeys(["html", "body", "title"], "string")
    collect = {"name": "together", "collect": {"replies": "reply"}}

    def carried(steps, drop=()):
        pieces, *_ = job_of(tmp_path, steps, columns, drop=drop).stages
        return [column.name for column in pieces.columns]

    assert carried([SPLIT, ASK], drop=["html"]) == ["id", "title", "piece", "piece_index"]
    assert carried([SPLIT, ASK, collect]) == ["id", "piece", "piece_index"]
    assert "title" in carried([SPLIT, ASK | {"when": {"title": "a"}}, collect])


def test_a_row_with_too_many_pieces_is_rejected_alone():
    sizes = [stages.MOST_PIECES + 1, 2]
    rows = [Row({"all": [0] * n}, Place("f", 0, "line", n)) for n in sizes]
    after = Explode(name="each", column="all", into="one").run(rows, Counter())
    assert [row.reject and row.reject.reason for row in after] == ["too_many_pieces", None, None]


CHAIN = [
    Split(name="pieces", column="text", into="piece", characters=9),
    Step(name="read", prompt=(), format="text", output=()),
    Keep(name="serious", conditions={}),
    Step(name="advise", prompt=(), format="text", output=()),
    Collect(name="together", arrays={}),
]


@pytest.mark.parametrize(
    ("rejects", "refused"),
    [
        ({"read": 100, "advise": 2}, None),
        ({"read": 101}, "101 of 1,000 rows that came of step pieces"),
        ({"advise": 3}, "3 of 20 rows that came of step serious"),
        ({"read": 11, "together": 11}, "11 of 100 rows were rejected"),
    ],
)
def test_the_gate_judges_each_number_of_rows_by_itself(rejects, refused):
    counts = {"rows_in": 100, "passed.pieces": 1000, "passed.serious": 20, "passed.together": 100}
    counts |= {f"rejected_by.{step}": n for step, n in rejects.items()}
    pieces = sum(n for step, n in rejects.items() if step != "together")
    counts |= {"rejected.truncated": pieces, "rejected_pieces.truncated": pieces}
    counts["rejected.incomplete"] = rejects.get("together", 0)
    found = refusal(counts, 0.1, False, CHAIN)
    assert found.startswith(refused) if refused else found is None


def python_result(folder, body, output, secret=False, value="private"):
    """The job, and the row that a function with this body makes."""
    steps = [{"name": "code", "python": "f.py:f", "output": output}, ASK | {"prompt": "{{ id }}"}]
    columns = {"text": {"type": "string", "sensitive": secret}}
    source = f"import datetime, decimal, sys, numpy\ndef f(row):\n    {body}\n"
    job = job_of(folder, steps, columns, source)
    (row,) = through(job.stages[0], [Row({"id": 1, "text": value}, Place("f", 0, "line", 1))], {})
    return job, row


@pytest.mark.parametrize(
    ("body", "column", "value"),
    [
        ("return {**row, 'made': row['text'].upper()}", "string", "PRIVATE"),
        ("return None", {"type": "string", "nullable": True}, None),
        ("return numpy.int64(3)", "integer", 3),
        ("return numpy.ones(2)", {"type": "vector", "dimensions": 2}, [1.0, 1.0]),
        ("return ('a', 'b')", {"type": "array", "items": "string"}, ["a", "b"]),
        ("return decimal.Decimal('1.5')", {"type": "decimal", "precision": 4, "scale": 2}, "1.50"),
        ("return datetime.datetime(2026, 1, 2, 3)", "timestamp", "2026-01-02T03:00:00Z"),
        ("return type('Markup', (str,), {})('a')", "string", "a"),
    ],
)
def test_a_function_may_return_the_usual_python_values(tmp_path, body, column, value):
    _, row = python_result(tmp_path, body, {"made": column})
    assert (row.reject, row.values["made"], type(row.values["made"])) == (None, value, type(value))


@pytest.mark.parametrize("secret", [False, True])
@pytest.mark.parametrize(
    ("body", "reason", "detail"),
    [
        ("int(row['text'])", "python_error", "f.py, line 3: ValueError"),
        ("sys.exit(row['text'])", "python_error", "f.py, line 3: SystemExit"),
        ("return {'made': row['text']}", "invalid_output", "made must be of type integer"),
    ],
)
def test_a_failing_function_rejects_its_row_and_shows_no_secret(
    tmp_path, body, reason, detail, secret
):
    job, row = python_result(tmp_path, body, {"made": "integer"}, secret)
    assert (row.reject.reason, row.reject.detail.startswith(detail)) == (reason, True)
    assert ("private" in row.reject.detail) == (not secret)
    assert ("private" in str(reject_record(row, job.withheld))) == (not secret)


@pytest.mark.parametrize(
    "call",
    [
        "print('noise')",
        "import pprint; pprint.pprint('noise')",
        "sys.stdout.write('noise')",
        "import os; os.system('echo noise')",
    ],
)
def test_what_a_function_prints_stays_out_of_standard_output(tmp_path, capfd, call):
    python_result(tmp_path, f"{call}; return 'a'", {"made": "string"})
    os.write(1, b"the ")
    print("sink")
    printed = capfd.readouterr()
    assert (printed.out, "noise" in printed.err) == ("the sink\n", True)


def test_a_function_that_asks_for_input_does_not_wait(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("typed\n"))
    _, row = python_result(tmp_path, "return input('Name? ')", {"made": "string"})
    assert (row.reject.reason, "EOFError" in row.reject.detail) == ("python_error", True)
    assert input() == "typed"


def test_a_misspelt_column_is_no_null_and_a_missing_package_is_no_rows_fault(tmp_path):
    nullable = {"made": {"type": "string", "nullable": True}}
    _, row = python_result(tmp_path, "return {'maid': 'a'}", nullable)
    assert row.reject.detail == "made is not in the dict that the function returned"
    with pytest.raises(RunStopped, match="List the package"):
        python_result(tmp_path, "import no_such_package", nullable)


def test_what_a_function_makes_of_a_sensitive_job_is_sensitive_unless_it_says_not(tmp_path):
    output = {"a": "string", "b": {"type": "string", "sensitive": False}}
    job, _ = python_result(tmp_path, "return {'a': 'a', 'b': 'b'}", output, secret=True)
    assert [column.name for column in job.output] == ["id", "b", "reply"]
    assert job.withheld == {"text", "a"}
