"""Find a file's columns when no spec names them yet."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from rowpact.job.local_rows import file_type
from rowpact.runtime.core.columns import Column, fold_name
from rowpact.runtime.core.engine import RunStopped
from rowpact.runtime.io.csv_records import NO_DELIMITER
from rowpact.runtime.io.csv_source import DELIMITERS, LINES_TO_SEARCH
from rowpact.runtime.io.json_source import JsonSource, Scanner
from rowpact.runtime.io.jsonl_source import JsonlSource
from rowpact.runtime.io.lines import TextSource
from rowpact.runtime.io.naming import printable
from rowpact.runtime.io.source import MAX_ROW_CHARACTERS, FileSource, Split
from rowpact.runtime.io.workbook import Workbook
from rowpact.runtime.io.xlsx_source import XlsxSource

LINE = Column("text", "string")
VALUE_LIKE = re.compile(r"[-+]?[0-9][0-9 .,:/T-]*Z?")
PERIOD = re.compile(r"(19|20)[0-9]{2}([-/][0-9]{2}){0,2}")  # A column may be named after one.
SENTENCE = re.compile(r"\A\S++(\s++\S++){3}|\s\S+[.!?]\Z")
TITLE_ROWS = 12
MOST_KEYS = 4  # On the way to an array of rows.


class CsvShape(NamedTuple):
    delimiter: str
    names: list[str]  # The columns' numbers, if there is no header.
    has_header: bool


def names_present(path: Path, source: Any, wanted: set[str]) -> set[str]:
    """Which of these folded names the file has, if it is saved like `source`."""
    encoding = getattr(source, "encoding", "utf-8")
    if file_type(path) in ("csv", "text"):
        shape = csv_shape(path, encoding, getattr(source, "header", True))
        return wanted & set(map(fold_name, shape.names))
    if file_type(path) == "files":
        raise RunStopped(f"{path} is a document, and not a file of rows")
    if file_type(path) == "xlsx":
        rows = (row for top in sheet_tops(path).values() for row in csv.reader(top))
        return max((wanted & set(map(fold_name, row)) for row in rows), key=len, default=set())
    # Any object may be the first to have a name.
    seen: set[str] = set()
    absent = set(wanted)
    for record in records(path, encoding, getattr(source, "array", None)):
        if not record.keys() <= seen:
            seen.update(record)
            absent -= set(map(fold_name, record))
        if not absent:
            break
    return wanted - absent


def records(path: Path, encoding: str, array: str | None = None) -> Iterator[dict[str, Any]]:
    """The objects of a JSON, JSON Lines or Parquet file. `array` is as a json source states it."""
    if file_type(path) == "parquet":
        yield from _parquet_records(path)
        return
    reader = JsonlSource(str(path), encoding=encoding)
    if file_type(path) == "json":
        reader = JsonSource(str(path), encoding=encoding)
    elif array:
        reader = JsonSource(str(path), encoding=encoding, array=array)
    with path.open("rb") as stream, reader.explained(printable(str(path))):
        yield from reader.named_values(printable(str(path)), stream, ())


def array_within(path: Path, encoding: str) -> str | None:
    """If the file is one object, the keys that lead to its longest array of objects."""
    reader = FileSource(str(path), encoding=encoding)
    with path.open("rb") as stream, suppress(RunStopped), reader.explained(str(path)):
        scanner = Scanner(str(path), reader.text_of(str(path), stream))
        lengths = dict(_arrays(scanner, ()))
        if lengths and not scanner.peek():
            return max(lengths, key=lambda keys: lengths[keys])
    return None


def _arrays(scanner: Scanner, keys: tuple[str, ...]) -> Iterator[tuple[str, int]]:
    if scanner.peek() == "{" and len(keys) < MOST_KEYS:
        for key in scanner.each_key():
            yield from _arrays(scanner, (*keys, key))
    elif scanner.peek() == "[":
        objects = sum(scanner.value().startswith("{") for _ in scanner.members("[", "]"))
        if objects and not any("." in key for key in keys):
            yield ".".join(keys), objects
    else:
        scanner.value()


def sheet_tops(path: Path, stated: str | None = None) -> dict[str, list[str]]:
    """The first rows of the stated sheet, or of each visible one that is not blank, as CSV."""
    reader = XlsxSource(str(path), sheet=(stated,) if stated else ())
    with path.open("rb") as stream, reader.explained(printable(str(path))):
        return reader.tops(Workbook(printable(str(path)), stream))


def sheet_shape(path: Path, top: list[str], header: bool | None) -> CsvShape:
    filled = [row for row in csv.reader(top) if any(map(str.strip, row))]
    if not filled:
        raise RunStopped(f"{path} has no header in its first {LINES_TO_SEARCH} rows")
    width = max(map(len, filled))
    rows = [row + [""] * (width - len(row)) for row in filled]
    return _shape(path, ",", rows, _first_row(rows), header)


def lines(path: Path, encoding: str) -> Iterator[str]:
    """The lines that are not blank."""
    with path.open("rb") as stream:
        for row in TextSource(str(path), encoding=encoding).read(Split(str(path)), stream, [LINE]):
            yield row.values["text"]


def csv_shape(path: Path, encoding: str, header: bool | None = None) -> CsvShape:
    """`header` says whether the file has one, where the user has said so."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    top = [f"{line}\n" for line in islice(lines(path, encoding), LINES_TO_SEARCH)]
    if top and "\0" in top[0]:
        raise RunStopped(f"{path} is not {encoding} text: state its `encoding`, such as utf-16")
    if not top:
        raise RunStopped(f"{path} is empty")
    dialects = [(delimiter, True) for delimiter in DELIMITERS] + [("\t", False)]
    tables = {dialect: rows for dialect in dialects if (rows := _table(top, *dialect))}
    if tables:
        # Prose and decimals are full of commas, so the separator splits the most lines alike.
        best = max(tables, key=lambda dialect: (len(tables[dialect]), len(tables[dialect][0])))
        (delimiter, _), rows = best, tables[best]
        first = _first_row(rows)
    else:
        delimiter = NO_DELIMITER
        rows = [next(csv.reader([line], delimiter=NO_DELIMITER))[:1] for line in top]
        first = rows[0]
    return _shape(path, delimiter, rows, first, header)


def _first_row(rows: list[list[str]]) -> list[str]:
    """The table's first row, below any title."""
    used = sum(any(cell.strip() for cell in column) for column in zip(*rows, strict=True))
    filled = [row for row in rows[:TITLE_ROWS] if _is_filled(row, used)] or rows
    return next((row for row in filled if not any(map(_is_value, row))), filled[0])


def _shape(
    path: Path, delimiter: str, rows: list[list[str]], first: list[str], header: bool | None
) -> CsvShape:
    if header is None:
        header = _is_header(path, first, rows[rows.index(first) + 1 :])
    numbers = [str(number + 1) for number in range(len(first))]
    return CsvShape(delimiter, first if header else numbers, header)


def _is_header(path: Path, first: list[str], below: list[list[str]]) -> bool:
    below = [row for row in below if row != first]
    columns = [[row[n].strip() for row in below if row[n].strip()] for n in range(len(first))]
    cells = [(cell.strip(), column) for cell, column in zip(first, columns, strict=True)]
    if any(
        cell and column and not _is_value(cell) and all(map(_is_value, column))
        for cell, column in cells
    ):
        return True  # A word stands above numbers or dates.
    if _is_value(first[0]) or any(
        _is_value(cell) and not PERIOD.fullmatch(cell) for cell, _ in cells
    ):
        return False
    is_sentence = any(SENTENCE.search(cell) for cell, _ in cells)
    repeats = any(cell in column for cell, column in cells)
    if is_sentence and repeats:
        return False
    if is_sentence or repeats:
        raise RunStopped(
            f"the first line of {path} may be its header or a row: give --header or --no-header"
        )
    return True


def _table(top: list[str], delimiter: str, quoted: bool) -> list[list[str]]:
    """The records of the commonest width, if this separator splits most of the lines."""
    rows = []
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    with suppress(csv.Error):
        for row in csv.reader(top, delimiter=delimiter, skipinitialspace=True, quoting=quoting):
            if any(map(str.strip, row)):
                rows.append(row)
    widths = Counter(len(row) for row in rows if len(row) > 1)
    if not widths:
        return []
    width = max(widths, key=lambda each: (widths[each], each))
    first = next(index for index, row in enumerate(rows) if len(row) == width)
    last = max(index for index, row in enumerate(rows) if len(row) == width)
    # In a file of one column, a bare name stands above lines that hold commas here and there.
    bare = sum(len(row) == 1 for row in rows[first:last])
    prose = delimiter == "," and all(line.count(",") == line.count(", ") for line in top)
    if first and (prose or bare * 10 > len(rows) - first or widths[width] * 2 <= len(rows) - first):
        return []
    return [row for row in rows if len(row) == width]


def _is_filled(row: list[str], width: int) -> bool:
    """A title that a spreadsheet padded is not. A header above a nameless index column is."""
    return sum(bool(cell.strip()) for cell in row) * 2 > width or all(map(str.strip, row[1:]))


def _is_value(cell: str) -> bool:
    return bool(VALUE_LIKE.fullmatch(cell.strip()))


def _parquet_records(path: Path) -> Iterator[dict[str, Any]]:
    from rowpact.runtime.io import parquet_source

    with _parquet_file(path) as file:
        names = file.schema_arrow.names
        wanted = {name: name for name in names if names.count(name) == 1}
        yield from parquet_source.records(file, wanted, range(file.num_row_groups))


def parquet_precisions(path: Path) -> dict[str, int]:
    """How many digits each decimal column may have, which its values do not show."""
    with _parquet_file(path) as file:
        return {f.name: f.type.precision for f in file.schema_arrow if hasattr(f.type, "precision")}


@contextmanager
def _parquet_file(path: Path) -> Iterator[Any]:
    from rowpact.runtime.io.parquet_source import ParquetSource, opened

    name = printable(str(path))
    with (
        path.open("rb") as stream,
        ParquetSource(name).explained(name),
        opened(name, stream) as file,
    ):
        yield file
