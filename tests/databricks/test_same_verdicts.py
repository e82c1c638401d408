"""Any number, decimal, date and timestamp gets the same verdict from Python and from SQL."""

import json
import random
from decimal import Decimal

import pytest

from rowpact.runtime.core.columns import Column
from rowpact.runtime.core.engine import Answer
from rowpact.runtime.core.rows import Place, checked_row
from rowpact.runtime.core.spellings import Spelling
from rowpact.runtime.core.steps import Reject
from rowpact.runtime.spark.rows import typed_input
from rowpact.spec.columns import ColumnSpec, to_columns

COLUMNS = {
    "whole": {"type": "integer"},
    "number": {"type": "number"},
    "money": {"type": "decimal", "precision": 7, "scale": 2, "maximum": 5000.005},
    "big": {"type": "decimal", "precision": 38, "scale": 4},
    "day": {"type": "date"},
    "moment": {"type": "timestamp"},
}
NULLABLE = {name: column | {"nullable": True} for name, column in COLUMNS.items()}


def digits(draw, *lengths):
    return "".join(draw.choices("00112345678999", k=draw.choice(lengths)))


def number(draw):
    if draw.random() < 0.2:  # Doubles as they print, and the edges of each type.
        edge = draw.choice([2**53, 2**63, 10**5, 10**34, 5000]) + draw.randint(-2, 2)
        return draw.choice([str(edge), str(-edge), repr(draw.random() * 10 ** draw.randint(0, 9))])
    whole = draw.choice(["", "-"]) + str(int(digits(draw, 1, 2, 4, 5, 15, 16, 17, 19, 34, 40)))
    fraction = "." + digits(draw, 1, 2, 3, 4, 12, 20) if draw.random() < 0.5 else ""
    return whole + fraction


def answered_number(draw):
    if draw.random() < 0.8:
        return number(draw)
    return f"{draw.randint(-999, 999)}.{digits(draw, 1, 3)}e{draw.choice([-400, -3, 1, 2, 400])}"


def day(draw):
    year = draw.choice([0, 1, 1600, 1900, 1969, 2024, 2026, 9999])
    return f"{year:04}-{draw.choice([0, 1, 2, 2, 12, 13]):02}-{draw.choice([1, 28, 29, 31, 32]):02}"


def moment(draw):
    parts = [
        f"{draw.choice(values):02}" for values in ([0, 9, 23, 24], [0, 30, 59, 60], [7, 59, 60])
    ]
    clock = draw.choice("::::::.").join(parts[: draw.choice([2, 3, 3, 3])])
    fraction = "." + digits(draw, 1, 3, 6, 9) if draw.random() < 0.4 else ""
    offset = draw.choice(["", "", "Z", "+02:00", "-09:30", "+14:00", "+02:75"])
    return f"{day(draw)}{draw.choice('T ')}{clock}{fraction}{offset}"


def drawn(numbers, count):
    """Each row has text in one column."""
    draw = random.Random(13)
    makers = dict.fromkeys(COLUMNS, numbers) | {"day": day, "moment": moment}
    return [{name: makers[name](draw)} for name in COLUMNS for _ in range(count)]


def check_answers(job, count=300):
    job.step |= {"prompt": "{{ id }}", "output": NULLABLE}
    job.spec["quality"], job.target["max_calls"] = {"max_reject_rate": 1}, 6 * count
    answers = []
    for n, row in enumerate(drawn(answered_number, count)):
        ((name, text),) = row.items()
        is_quoted = name in ("day", "moment") or (name in ("money", "big") and n % 2)
        answers.append(f'{{"{name}": {json.dumps(text) if is_quoted else text}}}')
    job.answer = lambda request: answers[int(request.split("\n")[-1])]
    job.load([{"id": n, "text": ""} for n in range(len(answers))])
    job.run()
    (step,) = job.resolved().steps
    verdicts = [step.judge(Answer(answer)) for answer in answers]
    compare(job, answers, [None if isinstance(v, Reject) else v for v in verdicts])


def compare(job, given, expected):
    found = {row["id"]: {name: row[name] for name in COLUMNS} for row in job.output}
    assert [
        (text, found.get(n)) for n, text in enumerate(given) if found.get(n) != expected[n]
    ] == []
    for name in COLUMNS:  # Each column has both verdicts, so neither side can pass by refusing all.
        accepted = sum(values[name] is not None for values in filter(None, expected))
        assert 0 < accepted < len(given) / len(COLUMNS)


def test_in_an_answer(sql_job):
    check_answers(sql_job)


def check_source(job, count=300):
    job.spec["input"] = {"id": {"type": "integer", "key": True}, **NULLABLE}
    job.step["prompt"], job.spec["quality"] = "same", {"max_reject_rate": 1}
    job.target["max_calls"] = 1
    rows = [
        {"id": n, **dict.fromkeys(COLUMNS), **row} for n, row in enumerate(drawn(number, count))
    ]
    # Only files take an integer written with a point, or a double printed with extra digits.
    rows = [row | {"whole": None} if "." in (row["whole"] or "") else row for row in rows]
    columns = job.resolved().input
    stored = [columns[0], *(Column(name, "string") for name in COLUMNS)]
    job.workspace.load(job.target["source"]["name"], stored, rows)
    job.run()
    expected = []
    for row in rows:
        checked = checked_row(columns, row, Place("table", 0, "row", 1), Spelling(decimal="."))
        is_long = row["number"] and Decimal(repr(float(row["number"]))) != Decimal(row["number"])
        values = {name: checked.values[name] for name in COLUMNS}
        expected.append(None if checked.reject or is_long else values)
    compare(job, rows, expected)


def test_in_a_text_column_of_the_source(sql_job):
    check_source(sql_job)


@pytest.mark.parametrize(
    ("kind", "stored", "value"),
    [
        ("whole", "9007199254740992D", 2**53),
        ("whole", "9007199254740994D", None),
        ("whole", "9007199254740993.5BD", None),
        ("whole", "1344800117571260417BD", 1344800117571260417),
        ("number", "1344800117571260417BD", None),
        ("money", "0.1D", "0.10"),
        ("money", "0.1D + 0.2D", None),
        ("moment", "1701011230000", None),
    ],
)
def test_a_stored_number(workspace, kind, stored, value):
    (column,) = to_columns({"x": ColumnSpec(**COLUMNS[kind])})
    typed = typed_input([column])
    query = f"SELECT string({typed['`x`']}), {typed['_problem']} FROM (SELECT {stored} AS x)"
    ((text, problem),) = workspace.execute(query, {})
    assert (None if problem else text) == (None if value is None else str(value))
