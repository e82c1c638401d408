import csv
import gzip
import io
import json
from contextlib import nullcontext

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rowpact.runtime.core.columns import Column
from rowpact.runtime.core.engine import RunStopped
from rowpact.runtime.core.spellings import Spelling
from rowpact.runtime.io import lines
from rowpact.runtime.io.csv_source import CsvSource
from rowpact.runtime.io.jsonl_source import JsonlSource
from rowpact.runtime.io.naming import data_files, local_files
from rowpact.runtime.io.parquet_source import ParquetSource

COLUMNS = (Column("id", "string"), Column("review_text", "string"))
CLEAN = [("007", "NA"), ("2", 'a, "b";\nc'), ("3", "null")]


def read(source, content, columns=COLUMNS, name="f"):
    """Each row's values, or its reject's detail."""
    content = content.encode() if isinstance(content, str) else content
    splits = source.splits(name, len(content), lambda _: nullcontext(io.BytesIO(content)))
    rows = [row for split in splits for row in source.read(split, io.BytesIO(content), columns)]
    return [reject[2] if reject else tuple(values.values()) for values, _, reject in rows]


def as_csv(rows=CLEAN, header=("id", "review_text"), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return text.getvalue()


SAVED = {
    "clean": as_csv(),
    "bom": "\ufeff" + as_csv(quoting=csv.QUOTE_ALL),
    "crlf": as_csv(lineterminator="\r\n"),
    "cr": as_csv(lineterminator="\r", quoting=csv.QUOTE_ALL),
    "semicolons": as_csv(delimiter=";"),
    "tabs": as_csv(delimiter="\t"),
    "pipes": as_csv(delimiter="|"),
    "blank lines": "\n" + as_csv([(), CLEAN[0], ("", ""), *CLEAN[1:], (" ",)]),
    "title": 'Reviews, "March\n\n' + as_csv(),
    "sep line": "sep=;\n" + as_csv(delimiter=";"),
    "header spelling": as_csv(header=("ID", " Review Text ")),
    "other columns": as_csv([("x", b, a, "") for a, b in CLEAN], ("n", "ReviewText", "id", "")),
    "no last newline": as_csv().rstrip(),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_csv_as_people_save_it(content):
    assert read(CsvSource("f"), content) == CLEAN


@given(
    st.lists(st.tuples(st.sampled_from("123"), st.text('ab,;"\t\r\n é', min_size=1))),
    st.sampled_from(",;\t"),
)
def test_any_text_survives_a_csv_file(rows, delimiter):
    content = as_csv(rows, delimiter=delimiter, lineterminator="\r\n")
    assert read(CsvSource("f", quoted=True), content) == rows


def test_stated_options():
    source = CsvSource("f", {"review_text": "Kommentar"}, encoding="cp1252", delimiter=":")
    content = gzip.compress("id:Kommentar\n1:schön\n".encode("cp1252"))
    assert read(source, content, name="f.csv.gz") == [("1", "schön")]


def test_a_bad_csv_row_costs_that_row():
    assert read(CsvSource("f"), 'id,review_text\n1,a,b\n2\n3,"open\n4,ok\n5,"fine"\n6,\n') == [
        "f, line 2: 3 fields where the header has 2",
        "f, line 3: 1 fields where the header has 2",
        "f, line 4: a quote is not closed, or not doubled",
        ("4", "ok"),
        ("5", "fine"),
        "f, line 7: review_text is missing",
    ]


def test_quotes_in_tab_separated_text():
    source, header = CsvSource("f"), "id\treview_text\n"
    assert read(source, header + '1\t"Great" phone\n2\t5" screen\n') == [
        ("1", '"Great" phone'),
        ("2", '5" screen'),
    ]
    assert read(source, header + '1\t"open\n2\tb\n3\tc\n')[1:] == [("2", "b"), ("3", "c")]
    closed_by_chance = header + '1\t"open\n2\tis 5"\n'
    with pytest.raises(RunStopped, match=r"line 2: .*`quoted: false`"):
        read(source, closed_by_chance)
    assert read(CsvSource("f", quoted=False), closed_by_chance) == [("1", '"open'), ("2", 'is 5"')]


def test_a_point_between_semicolons_may_group_thousands():
    columns, content = (COLUMNS[0], Column("price", "number")), "id;price\n1;1.234\n2;1.25\n"
    doubtful, clear = read(CsvSource("f"), content, columns)
    assert ("`decimal" in doubtful, clear) == (True, ("2", 1.25))
    assert read(CsvSource("f", spelling=Spelling(decimal=",")), content, columns)[0] == ("1", 1234)
    assert read(CsvSource("f"), content.replace(";", ","), columns)[0] == ("1", 1.234)


def test_one_column_needs_no_quotes():
    assert read(CsvSource("f"), 'id\na, b\n"c, d"\n', COLUMNS[:1]) == [("a, b",), ("c, d",)]


@pytest.mark.parametrize(
    ("source", "content", "message"),
    [
        (CsvSource, "id,Review Text,review_text\n", "both 'Review Text' and 'review_text'"),
        (CsvSource, "id;body\n1;a\n", r"no column 'review_text' \(it has 'id', 'body'\)"),
        (CsvSource, "id,review_text\n1,café".encode("cp1252"), "f is not utf-8 .*`encoding`"),
        (CsvSource, as_csv().encode("utf-16"), "`encoding`"),
        (CsvSource, as_csv().encode("utf-16-le"), "`encoding`"),
        (CsvSource, gzip.compress(as_csv().encode()), r"\.gz"),
        (JsonlSource, '{"id": "1", "body": "a"}', "no column 'review_text'"),
        (JsonlSource, '[{"id": "1"}]', "not JSON Lines"),
        (JsonlSource, '{\n "id": "1"\n}', "not JSON Lines"),
        (ParquetSource, "id,review_text", "not Parquet"),
    ],
)
def test_a_file_that_does_not_fit_stops_the_run(source, content, message):
    with pytest.raises(RunStopped, match=message):
        read(source("f"), content)


def test_a_cut_gzip_file_stops_the_run():
    with pytest.raises(RunStopped, match="damaged"):
        read(CsvSource("f"), gzip.compress(as_csv().encode())[:-12], name="f.gz")


def test_a_bad_json_line_costs_that_row():
    content = (
        '\ufeff{"ID": 1, "Review Text": "a\u2028b"}\r\n\n{"id": \n[1]\n'
        '{"id": "4", "review_text": NaN}\n' + "[" * 100_000 + '\n{"id": "5", "review_text": ""}'
    )
    assert read(JsonlSource("f"), content) == [
        ("1", "a\u2028b"),
        "f, line 3: not valid JSON: expecting value at character 8",
        "f, line 4: not a JSON object",
        "f, line 5: review_text is missing",
        "f, line 6: the JSON is nested too deeply or holds a huge number",
        ("5", ""),
    ]


def test_a_repeated_key_is_never_a_guess():
    content = '{"id": "1", "review_text": "a"}\n{"id": "1", "id": "2", "review_text": "a"}'
    assert read(JsonlSource("f"), content)[1] == "f, line 2: the object repeats a key"


def test_nested_keys_match_whatever_their_case():
    column = Column("who", "object", fields=(Column("first_name", "string", nullable=True),))
    content = '{"Who": {"firstName": "a"}}'
    assert read(JsonlSource("f"), content, [column]) == [({"first_name": "a"},)]


@pytest.mark.parametrize("size", [1, 7, 33, 34, 35, 100])
def test_ranges_of_any_size_read_each_line_once(monkeypatch, size):
    monkeypatch.setattr(lines, "SPLIT_BYTES", size)
    rows = [(str(n), "é" * (n % 5)) for n in range(40)]
    records = ({"id": a, "review_text": b} for a, b in rows)
    content = "\ufeff" + "\n".join(json.dumps(record, ensure_ascii=False) for record in records)
    assert read(JsonlSource("f"), content) == rows


def test_parquet_is_read_by_row_group():
    file = io.BytesIO()
    table = pa.table({"ID": [1, 2, 3], "other": [b"x"] * 3, "Review Text": ["a", "b", None]})
    pq.write_table(table, file, row_group_size=2)
    assert read(ParquetSource("f"), file.getvalue()) == [
        ("1", "a"),
        ("2", "b"),
        "f, row 3: review_text is missing",
    ]


FILES = ["d/a.csv", "d/b.txt", "d/e/c.csv", "d/_SUCCESS", "d/_tmp/x.csv", "d/.x.csv", "d/[1].csv"]


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("d/a.csv", ["d/a.csv"]),
        ("d/[1].csv", ["d/[1].csv"]),
        ("d/*.csv", ["d/[1].csv", "d/a.csv"]),
        ("d/**/[ac].csv", ["d/a.csv", "d/e/c.csv"]),
        ("d/", ["d/[1].csv", "d/a.csv", "d/b.txt", "d/e/c.csv"]),
    ],
)
def test_which_files_a_path_names(path, expected):
    assert data_files(path, lambda p: [f for f in FILES if f"{f}/".startswith(f"{p}/")]) == expected


def test_a_linked_folder_is_read(tmp_path):
    for folder in ("data", "elsewhere"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "a.csv").touch()
    (tmp_path / "data/link").symlink_to(tmp_path / "elsewhere")
    found = data_files(f"{tmp_path}/data", local_files)
    assert found == [f"{tmp_path}/data/a.csv", f"{tmp_path}/data/link/a.csv"]
