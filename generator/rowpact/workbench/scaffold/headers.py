"""Find a file's columns when no spec names them yet."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from rowpact.job.local_rows import file_type
from rowpact.runtime.core.columns import Column, fold_name
from rowpact.runtime.core.engine import RunStopped
from rowpact.runtime.io.csv_source import DELIMITERS, LINES_TO_SEARCH
from rowpact.runtime.io.lines import TextSource
from rowpact.runtime.io.records import parse_object
from rowpact.runtime.io.source import MAX_ROW_CHARACTERS, Split

LINE = Column("text", "string")
VALUE_LIKE = re.compile(r"[-+]?[0-9][0-9 .,:/T-]*Z?")
TITLE_ROWS = 12


def names_present(path: Path, encoding: str, wanted: set[str]) -> set[str]:
    """Which of these folded names the file has. Any object may be the first to have one."""
    if file_type(path) in ("csv", "text"):
        return wanted & set(map(fold_name, csv_header(path, encoding)))
    seen: set[str] = set()
    absent = set(wanted)
    for record in records(path, encoding):
        if not record.keys() <= seen:
            seen.update(record)
            absent -= set(map(fold_name, record))
        if not absent:
            break
    return wanted - absent


def records(path: Path, encoding: str) -> Iterator[dict[str, Any]]:
    """The objects of a JSON Lines or Parquet file."""
    if file_type(path) == "parquet":
        yield from _parquet_records(path)
        return
    for number, line in enumerate(lines(path, encoding)):
        if not number and (line.strip() == "{" or line.lstrip().startswith("[")):
            raise RunStopped(f"{path} is not JSON Lines: write one object on each line")
        if isinstance(record := parse_object(line), dict):
            yield record


def lines(path: Path, encoding: str) -> Iterator[str]:
    """The lines that are not blank."""
    with path.open("rb") as stream:
        for row in TextSource(str(path), encoding=encoding).read(Split(str(path)), stream, [LINE]):
            yield row.values["text"]


def csv_header(path: Path, encoding: str) -> list[str]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    top = [f"{line}\n" for line in islice(lines(path, encoding), LINES_TO_SEARCH)]
    if top and "\0" in top[0]:
        raise RunStopped(f"{path} is not {encoding} text: state its `encoding`, such as utf-16")
    if not top:
        raise RunStopped(f"{path} is empty")
    tables = [table for delimiter in DELIMITERS if (table := _table(top, delimiter))]
    if not tables:
        return next(csv.reader(top[:1], delimiter="\x1f"))
    # Prose and decimals are full of commas, so the separator is the one that splits most lines alike.
    rows = max(tables, key=lambda table: (len(table), len(table[0])))
    used = sum(any(cell.strip() for cell in column) for column in zip(*rows, strict=True))
    filled = [row for row in rows[:TITLE_ROWS] if _is_filled(row, used)] or rows
    header = next((row for row in filled if not any(map(_is_value, row))), filled[0])
    if _is_value(header[0]):
        raise RunStopped(f"{path} seems to have no header: add a first line that names its columns")
    return header


def _table(top: list[str], delimiter: str) -> list[list[str]]:
    """The records of the commonest width, if this separator splits most of the lines."""
    rows = []
    with suppress(csv.Error):
        for row in csv.reader(top, delimiter=delimiter, skipinitialspace=True):
            rows += [row] * any(map(str.strip, row))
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
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        for batch in pq.ParquetFile(path).iter_batches(2048):
            yield from batch.to_pylist()
    except pa.ArrowException as error:
        raise RunStopped(f"cannot read {path} as Parquet: {error}") from None
