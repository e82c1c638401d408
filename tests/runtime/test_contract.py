import json
from datetime import UTC, date, datetime
from decimal import Decimal

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rowpact.platforms.samples import sample
from rowpact.runtime.core.columns import Column
from rowpact.runtime.core.contract import Violation, conform
from rowpact.runtime.core.engine import Answer
from rowpact.runtime.core.spellings import Spelling
from rowpact.runtime.core.steps import Reject, Step

SCALARS = [
    Column("x", "string", max_length=3),
    Column("x", "string", enum=("a", "b"), nullable=True),
    Column("x", "integer", minimum=1, maximum=5),
    Column("x", "number", maximum=-0.5, nullable=True),
    Column("x", "decimal", precision=38, scale=2, maximum=-0.105),
    Column("x", "decimal", precision=1, scale=1),
    Column("x", "boolean"),
    Column("x", "date"),
    Column("x", "timestamp"),
]
columns = st.recursive(
    st.sampled_from(SCALARS),
    lambda inner: (
        inner.map(lambda c: Column("x", "array", items=c))
        | inner.map(lambda c: Column("x", "object", fields=(c,)))
    ),
    max_leaves=3,
)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.fixed_dictionaries({"x": inner}),
    max_leaves=3,
)


def judge(column, text):
    return Step(name="s", prompt=(), format="json", output=(column,)).judge(Answer(text))


@given(columns, json_values)
def test_whatever_is_accepted_meets_the_schema(column, value):
    verdict = judge(column, json.dumps({"x": value}))
    if isinstance(verdict, Reject):
        assert verdict.reason == "invalid_output"
    else:
        jsonschema.validate(verdict["x"], column.json_schema())
        assert conform(column, verdict["x"]) == verdict["x"]


@given(columns, st.integers(0, 100))
def test_whatever_meets_the_schema_is_accepted_unchanged(column, number):
    row = {"x": sample(column.json_schema(), number)}
    assert judge(column, f"```json\n{json.dumps(row)}\n```") == row


def test_a_violation_names_its_path():
    column = Column("x", "array", items=Column("", "object", fields=(Column("n", "integer"),)))
    verdict = judge(column, '{"x": [{"n": 1}, {"n": "3"}]}')
    assert verdict.detail == "x[1].n must be of type integer (found '3')"


@pytest.mark.parametrize(
    ("kind", "found", "stated", "expected"),
    [
        ("string", "007", {}, "007"),
        ("string", "NA", {}, "NA"),
        ("string", "NA", {"null_values": ("NA",)}, None),
        ("string", 7, {}, "7"),
        ("string", float("nan"), {}, None),
        ("integer", " 007 ", {}, 7),
        ("integer", "3.0", {}, 3),
        ("integer", "9223372036854775807", {}, 2**63 - 1),
        ("integer", "1,234,567", {}, 1234567),
        ("integer", "1,234", {"decimal": "."}, 1234),
        ("integer", "N/A", {}, None),
        ("number", "1 234,5", {"decimal": ","}, 1234.5),
        ("number", "1.234,5", {"decimal": ","}, 1234.5),
        ("number", "1e-3", {}, 0.001),
        ("number", Decimal("1.5"), {}, 1.5),
        ("number", "0.10000000000000001", {}, 0.1),
        ("number", "1.000000000000000056e-01", {}, 0.1),
        (
            "timestamp",
            "1701011230000",
            {"timestamp_format": "epoch_milliseconds"},
            "2023-11-26T15:07:10Z",
        ),
        (
            "timestamp",
            1701011230.5,
            {"timestamp_format": "epoch_seconds"},
            "2023-11-26T15:07:10.500000Z",
        ),
        (
            "timestamp",
            "2026-03-04 10:30",
            {"timestamp_format": "epoch_seconds"},
            "2026-03-04T10:30:00Z",
        ),
        ("date", 86_400_000, {"timestamp_format": "epoch_milliseconds"}, "1970-01-02"),
        (
            "timestamp",
            "2026-03-04 10.30",
            {"timestamp_format": "%Y-%m-%d %H.%M"},
            "2026-03-04T10:30:00Z",
        ),
        ("timestamp", "2026-03-04 10:30", {"date_format": "%Y-%d-%m"}, "2026-04-03T10:30:00Z"),
        ("timestamp", "20260304T103000Z", {}, "2026-03-04T10:30:00Z"),
        ("timestamp", "2026-03-04 10:30:00 +0200", {}, "2026-03-04T08:30:00Z"),
        ("boolean", "YES", {}, True),
        ("boolean", 0, {}, False),
        ("date", "2026/3/4", {}, "2026-03-04"),
        ("date", "4 March 2026", {}, "2026-03-04"),
        ("date", "2026-03-04 00:00:00", {}, "2026-03-04"),
        ("date", "03/04/2026", {"date_format": "%d/%m/%Y"}, "2026-04-03"),
        ("date", date(2026, 3, 4), {}, "2026-03-04"),
        ("timestamp", "2026-03-04T01:00:00+02:00", {}, "2026-03-03T23:00:00Z"),
        ("timestamp", "2026-03-04 01:00:00.5 UTC", {}, "2026-03-04T01:00:00.500000Z"),
        ("timestamp", "03/04/2026 1:05 PM", {"date_format": "%m/%d/%Y"}, "2026-03-04T13:05:00Z"),
        ("timestamp", datetime(2026, 3, 4, tzinfo=UTC), {}, "2026-03-04T00:00:00Z"),
    ],
)
def test_clear_spellings_are_read(kind, found, stated, expected):
    value = conform(Column("x", kind, nullable=True), found, Spelling(**stated).read)
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("kind", "found", "stated", "hint"),
    [
        ("date", "03/04/2026", {}, "`date_format`"),
        ("date", "2026-03-04 10:30", {}, "type date"),
        ("date", "2026-02-30", {}, "not a clear date"),
        ("timestamp", "1701011230000", {}, "epoch_seconds` or `epoch_milliseconds"),
        ("timestamp", 1701011230, {}, "epoch_seconds` or `epoch_milliseconds"),
        ("timestamp", 1701011230000, {"timestamp_format": "epoch_seconds"}, "years 1 to 9999"),
        *(
            ("timestamp", f"2026-03-04{t}", {}, "`timestamp_format`")
            for t in (" 10.30", " 10:30.5", "-05:00", " 10:30+02:75")
        ),
        ("timestamp", "46095.4375", {}, "spreadsheet's day number"),
        ("date", "2026-W10", {}, "not a clear date"),
        ("number", "1344800117571260417", {}, "make it a decimal"),
        ("number", "1e-999", {}, "more digits"),
        ("number", "1,234", {}, "`decimal"),
        ("number", "1.5", {"decimal": ","}, "must be a number"),
        ("number", "1e999", {}, "finite"),
        ("number", "1_000", {}, "must be a number"),
        ("integer", "3.5", {}, "type integer"),
        ("integer", "1.000", {}, "`decimal"),
        ("integer", "1.23457E+15", {}, "lost digits"),
        ("integer", 1e17, {}, "type integer"),
        ("integer", "9223372036854775808", {}, "64 bits"),
        ("string", 1.1, {}, "type string"),
        ("string", "\ud800", {}, "Unicode"),
    ],
)
def test_unclear_spellings_are_refused(kind, found, stated, hint):
    with pytest.raises(Violation, match=hint):
        conform(Column("x", kind), found, Spelling(**stated).read)
