"""Whatever a source holds is read exactly or rejected, and what a sink writes reads back equal."""

import io
from dataclasses import replace
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from fractions import Fraction

import pyarrow as pa
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from rowpact.runtime.core.columns import Column
from rowpact.runtime.core.engine import Answer
from rowpact.runtime.core.spellings import EPOCH_UNITS, Spelling
from rowpact.runtime.core.steps import Reject, Step
from rowpact.runtime.io.csv_format import Csv
from rowpact.runtime.io.csv_source import CsvSource
from rowpact.runtime.io.jsonl_format import Jsonl
from rowpact.runtime.io.jsonl_source import JsonlSource
from rowpact.runtime.io.parquet_format import Parquet
from rowpact.runtime.io.parquet_source import ParquetSource
from rowpact.runtime.io.source import Split
from tests.runtime.files import as_parquet

EPOCH = datetime(1970, 1, 1)
MONEY = Column("x", "decimal", precision=22, scale=2)
TIMESTAMP = Column("x", "timestamp")


def only_value(source, content, column):
    """The value of the one row, or None if it is rejected."""
    content = content.encode() if isinstance(content, str) else content
    (row,) = source.read(Split("f"), io.BytesIO(content), [column])
    return None if row.reject else row.values["x"]


def from_csv(text, column, **spelling):
    return only_value(CsvSource("f", spelling=Spelling(**spelling)), f"x\n{text}", column)


def from_jsonl(text, column, **spelling):
    return only_value(JsonlSource("f", spelling=Spelling(**spelling)), f'{{"x": {text}}}', column)


def from_parquet(value, column, kind=None, **spelling):
    source = ParquetSource("f", spelling=Spelling(**spelling))
    return only_value(source, as_parquet(x=pa.array([value], kind)), column)


def from_answer(text, column):
    step = Step(name="s", prompt=(), format="json", output=(column,))
    verdict = step.judge(Answer(f'{{"x": {text}}}'))
    return None if isinstance(verdict, Reject) else verdict["x"]


numerals = st.builds(
    "{}{}{}".format,
    st.integers(-(10**24), 10**24) | st.integers(2**53 - 3, 2**53 + 3) | st.integers(-99, 99),
    st.just("") | st.text("0159", min_size=1, max_size=22).map(".{}".format),
    st.just("") | st.integers(-330, 330).map("e{}".format),
)


def is_long_print_of(value, text):
    """Whether the text is this float, printed with more digits than it needs."""
    digits = len(Decimal(text).as_tuple().digits)
    return isinstance(value, float) and Decimal(f"{value:.{digits - 1}e}") == Decimal(text)


@given(numerals, st.sampled_from([Column("x", "integer"), Column("x", "number"), MONEY]))
@example("1344800117571260417", Column("x", "number"))
@example("923456789012345.67", Column("x", "number"))
def test_any_numeral_is_read_exactly_or_rejected(text, column):
    written = Fraction(text)
    stored = [from_csv(text, column), from_jsonl(text, column), from_jsonl(f'"{text}"', column)]
    if "e" not in text:
        stored.append(from_parquet(Decimal(text), column))
    for value in stored:
        assert value is None or Fraction(str(value)) == written or is_long_print_of(value, text)
    answered = from_answer(text, column)
    assert answered is None or Fraction(str(answered)) == written


@given(
    st.floats(allow_nan=False, allow_infinity=False),
    st.integers(-(2**63), 2**63 - 1),
    st.integers(-(10**22) + 1, 10**22 - 1),
)
def test_what_a_type_can_hold_is_never_rejected(number, integer, cents):
    amount = Decimal(cents).scaleb(-2)
    for read in (from_csv, from_jsonl, from_answer):
        assert read(repr(number), Column("x", "number")) == number
        assert read(str(integer), Column("x", "integer")) == integer
        assert read(str(amount), MONEY) == str(amount)
    assert from_parquet(amount, MONEY) == str(amount)


@given(
    st.datetimes(datetime(1700, 1, 1), datetime(2200, 1, 1)),
    st.integers(0, 999),
    st.integers(-14 * 60, 14 * 60),
)
@example(datetime(1969, 12, 31, 23, 59, 59, 999999), 999, 0)
def test_an_instant_is_the_same_in_every_format(moment, nanoseconds, offset):
    expected = moment.isoformat() + "Z"
    local = moment.replace(tzinfo=UTC).astimezone(timezone(timedelta(minutes=offset)))
    text = local.isoformat(timespec="microseconds")
    text = f"{text[:26]}{nanoseconds:03}{text[26:]}"
    count = (moment - EPOCH) // timedelta(microseconds=1) * 1000 + nanoseconds

    assert from_csv(text, TIMESTAMP) == from_answer(f'"{text}"', TIMESTAMP) == expected
    assert from_csv(text, TIMESTAMP, timestamp_format="%Y-%m-%dT%H:%M:%S.%f%z") == expected
    for zone in (None, "+05:30"):
        assert from_parquet(count, TIMESTAMP, pa.timestamp("ns", zone)) == expected
    for unit, in_a_second in EPOCH_UNITS.items():
        number = f"{Decimal(count) * in_a_second / 10**9:f}"
        for read in (from_csv, from_jsonl):
            assert read(number, TIMESTAMP, timestamp_format=unit) == expected


@pytest.mark.parametrize("text", ["1.3448001175712604e+18", "1.2345678901234568e+16"])
@pytest.mark.parametrize("column", [Column("x", "integer"), MONEY], ids=["integer", "decimal"])
def test_an_id_that_has_been_through_a_float_is_rejected(text, column):
    assert from_csv(text, column) is from_jsonl(text, column) is None
    assert from_parquet(float(text), column) is None


@given(st.dates(), st.sampled_from(["", " 00:00:00"]))
def test_any_date_is_read(day, midnight):
    column = Column("x", "date")
    assert from_csv(f"{day}{midnight}", column) == from_parquet(day, column) == str(day)


@given(st.integers(10**8, 10**19), st.sampled_from(["date", "timestamp"]))
@example(1701011230000, "timestamp")
def test_a_count_is_no_time_unless_the_source_says_so(count, kind):
    assert from_csv(count, Column("x", kind)) is from_jsonl(count, Column("x", kind)) is None


@given(
    st.lists(st.integers(0, 61), min_size=1, max_size=3),
    st.lists(st.sampled_from(":.,-h"), min_size=2, max_size=2),
)
@example([10, 30], [".", "."])
def test_a_time_of_day_is_read_as_a_person_reads_it_or_rejected(parts, marks):
    clock = "".join(f"{mark}{part:02}" for mark, part in zip([" ", *marks], parts, strict=False))
    value = from_csv(f"2026-03-04{clock}", TIMESTAMP)
    if value and "-" not in clock:  # After a time, a hyphen starts an offset.
        assert value == datetime(2026, 3, 4, *parts).isoformat() + "Z"


TEXTS = st.lists(
    st.sampled_from([*"a1 ,;\t\r\n\"'=+-@é😀\0\u2028\ufeff\\", "NA", "null", "+4420", "text"]),
    max_size=4,
).map("".join)
SCALARS = {
    Column("text", "string"): TEXTS,
    Column("count", "integer"): st.integers(-(2**63), 2**63 - 1),
    Column("size", "number"): st.floats(allow_nan=False, allow_infinity=False),
    Column("cost", "decimal", precision=38, scale=3): st.integers(-(10**38) + 1, 10**38 - 1).map(
        lambda units: f"{Decimal(f'{units}e-3'):f}"
    ),
    Column("flag", "boolean"): st.booleans(),
    Column("day", "date"): st.dates().map(date.isoformat),
    Column("at", "timestamp"): st.datetimes().map(lambda moment: moment.isoformat() + "Z"),
    Column("vector", "vector", dimensions=2): st.lists(
        st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=2, max_size=2
    ),
}


@st.composite
def tables(draw):
    columns, strategies = [], {}
    for number in range(draw(st.integers(1, 4))):
        column = draw(st.just(Column("text", "string")) | st.sampled_from(list(SCALARS)))
        values = SCALARS[column]
        shape = draw(st.sampled_from(["scalar", "scalar", "array", "object"]))
        if shape == "array":
            column, values = Column("", "array", items=column), st.lists(values, max_size=2)
        elif shape == "object":
            values = st.fixed_dictionaries({column.name: values})
            column = Column("", "object", fields=(column,))
        columns.append(replace(column, name="text" + "x" * number, nullable=True))
        strategies[columns[-1].name] = values | st.none()
    rows = st.tuples(*strategies.values()).map(lambda row: dict(zip(strategies, row, strict=True)))
    return columns, draw(st.lists(rows, max_size=6))


@pytest.mark.parametrize(
    ("sink", "source"),
    [
        (Csv(), CsvSource),
        (Csv(escape_formulas=False), CsvSource),
        (Jsonl(), JsonlSource),
        (Parquet(), ParquetSource),
    ],
    ids=["csv", "unescaped csv", "jsonl", "parquet"],
)
@given(tables())
def test_any_table_reads_back_equal(sink, source, table):
    columns, records = table
    part = Split(f"out/part-1-00000{sink.extension}")
    rows = source("out").read(part, io.BytesIO(sink.encode(records, columns)), columns)
    assert [row.reject or row.values for row in rows] == records


@pytest.mark.parametrize(
    ("value", "escaped", "unescaped"),
    [
        *((text, text, text) for text in ("+442071234567", "-5", "+1 (555) 010-9999", "it's")),
        *((text, f"'{text}", text) for text in ("@bob", "=1+1", "-2+3", " =A1", "+1+cmd|x", "'=x")),
        ("", '""', '""'),
        (None, "", ""),
    ],
)
def test_only_what_may_be_a_formula_is_escaped(value, escaped, unescaped):
    columns = [Column("id", "integer"), Column("text", "string", nullable=True)]
    for sink, written in ((Csv(), escaped), (Csv(escape_formulas=False), unescaped)):
        content = sink.encode([{"id": 1, "text": value}], columns).decode()
        assert content.splitlines()[1] == f"1,{written}"
