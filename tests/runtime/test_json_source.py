"""A JSON array gives the rows that the same objects give as JSON Lines."""

import gzip
import io
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rowpact.runtime.core.columns import Column
from rowpact.runtime.core.contract import EXACT_JSON
from rowpact.runtime.core.engine import RunStopped
from rowpact.runtime.core.rows import Place, checked_row
from rowpact.runtime.core.spellings import Spelling
from rowpact.runtime.io import json_source
from rowpact.runtime.io.json_source import JsonSource
from rowpact.runtime.io.jsonl_source import JsonlSource
from rowpact.runtime.io.records import object_reader
from rowpact.runtime.io.source import Split
from tests.runtime.files import read

RECORDS = [{"ID": "a", "Review Text": 'é "x" ], {'}, {"id": "b", "review_text": "😀"}]
ROWS = [("a", 'é "x" ], {'), ("b", "😀")]
ARRAY = json.dumps(RECORDS)
ODD_ITEMS = [
    '{"t": "ok", "n": 0.1, "d": 12345678901234567890.10}',
    '{"t": "half \\ud83d of a pair"}',
    '{"t": "a", "t": "b"}',
    '{"t": "a", "n": NaN}',
    '{"t": "a", "n": -Infinity}',
    '{"t": "a", "n": 0.12345678901234567890}',
    '{"t": "a", "n": 1e99999999999999999999}',
    '{"t": "a", "n": ' + "9" * 5000 + "}",
    '{"t": "a raw\ttab"}',
    "null",
    "-12.5e+3",
    "[1, [2]]",
]


@pytest.mark.parametrize("chunk", [1, 7, 2**20])
def test_each_item_gets_the_verdict_of_a_line(monkeypatch, chunk):
    monkeypatch.setattr(json_source, "CHUNK_CHARACTERS", chunk)
    columns = [Column("t", "string"), Column("n", "number", True)]
    columns.append(Column("d", "decimal", True, precision=30, scale=2))
    lines = read(JsonlSource("f"), "\n".join(ODD_ITEMS), columns)
    assert lines[0] == ("ok", 0.1, "12345678901234567890.10")
    assert sum(isinstance(row, str) for row in lines) == len(ODD_ITEMS) - 2
    expected = [row.replace("line", "item", 1) if isinstance(row, str) else row for row in lines]
    assert read(JsonSource("f"), f"[{' , '.join(ODD_ITEMS)}]", columns) == expected


def test_an_array_as_programs_save_it():
    pretty = json.dumps(RECORDS, indent=2, ensure_ascii=False)
    assert read(JsonSource("f"), "\ufeff\n" + pretty.replace("\n", "\r\n") + "\n\n") == ROWS
    assert read(JsonSource("f"), gzip.compress(ARRAY.encode()), name="f.json.gz") == ROWS
    assert read(JsonSource("f", encoding="utf-16"), pretty.encode("utf-16")) == ROWS
    assert read(JsonSource("f"), " [ ] ") == read(JsonSource("f"), "") == []
    wrapped = json.dumps({"items": [1], "data": {"n": 2, "items": RECORDS}, "next": None})
    assert read(JsonSource("f", array="data.items"), wrapped) == ROWS


@pytest.mark.parametrize(
    ("content", "array", "cause"),
    [
        (ARRAY[:-1], None, "at line 1: it is cut short"),
        (ARRAY[:20], None, "it is cut short"),
        (ARRAY + "\n" + ARRAY, None, "at line 2: more follows the end"),
        (f'{{"a": {ARRAY}}} {{"a": {ARRAY}}}', "a", "more follows the end"),
        (ARRAY.replace("}, {", "}\n\n{"), None, "at line 3: expecting ',' or ']'"),
        (ARRAY[:-1] + ",\n]", None, "at line 2: expecting value"),
        (f'{{"a": {ARRAY}}}', None, "`array: results`, or for one object a line set `type: jsonl`"),
        (f'{{"a": {ARRAY}}}', "b", "has no key 'b'"),
        (ARRAY, "a", "has no key 'a'"),
        ('["a", "b"]', None, "an array, but not of objects"),
        ("[" * 100_000, None, "nested too deeply"),
        (ARRAY.encode("utf-16-le"), None, "`encoding`"),
        ('[{"id": "1", "body": "a"}]', None, "no column 'review_text'"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_document_stops_the_run_with_the_cause(content, array, cause):
    with pytest.raises(RunStopped, match=re.escape(cause)):
        read(JsonSource("f", array=array), content)


def test_json_lines_name_the_source_for_an_array():
    with pytest.raises(RunStopped, match="`type: json`"):
        read(JsonlSource("f"), ARRAY)


def test_the_array_is_read_as_a_stream():
    stream = io.BytesIO(json.dumps([{"t": "x" * 1000}] * 8000).encode())
    rows = JsonSource("f").read(Split("f"), stream, [Column("t", "string")])
    assert not next(rows).reject
    assert stream.tell() < 2**21


NUMBERS = st.floats(allow_nan=False, allow_infinity=False).map(repr) | st.from_regex(
    r"-?(0|[1-9][0-9]{0,18})(\.[0-9]{1,19})?([eE][+-]?[0-9]{1,3})?", fullmatch=True
)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(NUMBERS, min_size=1, max_size=3))
def test_the_quick_way_with_floats_changes_no_verdict(numbers):
    text, place = f'{{"x": {numbers[0]}, "xs": [{", ".join(numbers)}]}}', Place("f", 0, "line", 1)
    kinds = [Column("x", kind) for kind in ("number", "integer", "string", "timestamp")]
    kinds.append(Column("x", "decimal", precision=38, scale=18))
    kinds += [Column("xs", "array", items=item) for item in list(kinds)]
    source = JsonlSource("f", spelling=Spelling(timestamp_format="epoch_seconds"))
    for column in [*kinds, Column("xs", "vector", dimensions=len(numbers))]:
        quick = object_reader(source, [column])(text, place)
        exact = checked_row([column], EXACT_JSON.decode(text), place, source.spelling)
        assert bool(quick.reject) == bool(exact.reject)
        assert quick.reject or quick.values == exact.values
