"""Read the whole of a user's file, so that what is drafted holds for every row."""

import csv
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any
from uuid import UUID

from rowpact.job.local_rows import file_type
from rowpact.runtime.core.columns import MOST_DIGITS, Column
from rowpact.runtime.core.engine import RunStopped
from rowpact.runtime.io.csv_records import NO_DELIMITER, STATE_QUOTED
from rowpact.runtime.io.csv_source import CsvSource
from rowpact.runtime.io.source import Split
from rowpact.runtime.io.xlsx_source import XlsxSource
from rowpact.workbench.scaffold.headers import (
    CsvShape,
    array_within,
    csv_shape,
    lines,
    parquet_precisions,
    records,
    sheet_shape,
    sheet_tops,
)
from rowpact.workbench.scaffold.names import snake_case
from rowpact.workbench.scaffold.types import TypeSurvey

BATCH_ROWS = 4096
MOST_CLASSES = 1000
MOST_COLUMNS = 1000


@dataclass
class ColumnSurvey:
    types: TypeSurvey
    keys: set[Any] | None  # Its values, for as long as it might be a key.
    classes: Counter[str] | None = field(default_factory=Counter)  # While there are few.
    words: int = 0
    longest: int = 0

    def take(self, values: list[Any]) -> None:
        self.types.take(values)
        texts = [value for value in values if isinstance(value, str)]
        if self.types.holds_text:
            texts += [str(value) for value in values if isinstance(value, list | dict)]
        self.words += sum(text.count(" ") + len(text) // 8 for text in texts)
        self.longest = max([self.longest, *map(len, texts)])
        if self.keys is not None:
            self.keys.update(
                str(v).strip() for v in values if isinstance(v, str | int | Decimal | UUID)
            )
            self.keys = self.keys if len(self.keys) == self.types.count else None
        if self.classes is not None:
            self.classes.update(str(v) for v in values if type(v) in (str, int))
            self.classes = self.classes if len(self.classes) <= MOST_CLASSES else None


@dataclass
class Survey:
    format: str
    options: dict[str, Any]  # What the source must state, to read the file as the survey did.
    rows: int = 0
    columns: dict[str, ColumnSurvey] = field(default_factory=dict)  # By the file's own names.
    notes: list[str] = field(default_factory=list)


def survey_file(
    path: Path,
    encoding: str,
    header: bool | None = None,
    quoted: bool | None = None,
    sheet: str | None = None,
) -> Survey:
    """`header`, `quoted` and `sheet` are what the user has said of the file."""
    survey = Survey(file_type(path), {})
    if encoding != "utf-8" and survey.format not in ("parquet", "xlsx"):
        survey.options["encoding"] = encoding
    if survey.format == "text" and _is_table(path, encoding):
        survey.format = "csv"
    may_be_one_object = survey.format == "jsonl" and ".json" in map(str.lower, path.suffixes)
    if may_be_one_object and (array := array_within(path, encoding)):
        survey.format, survey.options["array"] = "json", array
    if survey.format == "xlsx":
        rows = _sheet_rows(path, header, sheet, survey)
    elif survey.format == "csv":
        rows = _csv_rows(path, csv_shape(path, encoding, header), quoted, survey)
    elif survey.format == "text":
        rows = ({"text": line} for line in lines(path, encoding))
    else:
        rows = records(path, encoding, survey.options.get("array"))
    while batch := list(islice(rows, BATCH_ROWS)):
        for name in dict.fromkeys(name for row in batch for name in row):
            if name not in survey.columns:
                types = TypeSurvey(spelled=survey.format in ("csv", "xlsx"))
                types.nulls = survey.rows > 0
                survey.columns[name] = ColumnSurvey(types, set() if is_id(name) else None)
        if len(survey.columns) > MOST_COLUMNS:
            raise RunStopped(f"{path} has more than {MOST_COLUMNS:,} columns")
        for name, column in survey.columns.items():
            column.take([row.get(name) for row in batch])
        survey.rows += len(batch)
    if not survey.columns:
        raise RunStopped(f"{path} has no rows" + "".join(f". {note}" for note in survey.notes))
    if survey.format == "parquet":
        for name, precision in parquet_precisions(path).items():
            if name in survey.columns:
                survey.columns[name].types.precision = min(precision, MOST_DIGITS)
    return survey


def is_id(header: str) -> bool:
    return snake_case(header, "column").rpartition("_")[2] in ("id", "key", "uuid")


def _is_table(path: Path, encoding: str) -> bool:
    """Spreadsheets save tab-separated text as .txt."""
    tabs = {line.count("\t") for line in islice(lines(path, encoding), 100)}
    return len(tabs) == 1 and 0 not in tabs


def _sheet_rows(
    path: Path, header: bool | None, sheet: str | None, survey: Survey
) -> Iterator[dict[str, Any]]:
    if not (tops := sheet_tops(path, sheet)):
        raise RunStopped(f"{path} has no rows")
    # A cover or a sheet of notes has fewer cells than the table.
    name = max(tops, key=lambda each: sum(map(len, csv.reader(tops[each]))))
    if sheet or len(tops) > 1:
        survey.options["sheet"] = name
    if len(tops) > 1:
        survey.notes.append(f"Of {len(tops)} sheets, it reads {name}. --sheet chooses another.")
    shape = sheet_shape(path, tops[name], header)
    stated = {each: each for each in _headers(shape, survey)}
    reader = XlsxSource(str(path), stated, sheet=(name,), header=shape.has_header)
    return _as_text(path, reader, list(stated), survey)


def _csv_rows(
    path: Path, shape: CsvShape, quoted: bool | None, survey: Survey
) -> Iterator[dict[str, Any]]:
    headers = _headers(shape, survey)
    if quoted is not None:
        survey.options["quoted"] = quoted
    stated = {header: header for header in headers}
    if not shape.has_header:
        if shape.delimiter == NO_DELIMITER:
            stated = {}
        else:
            survey.options["delimiter"] = shape.delimiter
    try:
        yield from _as_text(path, CsvSource(str(path), stated, **survey.options), headers, survey)
    except RunStopped as stop:
        flags = "give --no-quoted if quotes are plain text, or --quoted if they enclose fields"
        raise RunStopped(str(stop).replace(STATE_QUOTED, flags)) from None


def _headers(shape: CsvShape, survey: Survey) -> list[str]:
    """The names by which columns can be read."""
    counts = Counter(shape.names)
    if repeated := [header for header, count in counts.items() if count > 1 and header.strip()]:
        survey.notes.append(f"Left out, as the header repeats them: {', '.join(repeated)}.")
    if not shape.has_header:
        survey.notes.append("The file has no header, so its columns are numbered.")
        survey.options["header"] = False
    return [header for header, count in counts.items() if count == 1 and header.strip()]


def _as_text(
    path: Path, reader: CsvSource, headers: list[str], survey: Survey
) -> Iterator[dict[str, Any]]:
    """The pipeline's own reader, asked for every column as text."""
    columns = [Column(header, "string", nullable=True) for header in headers]
    broken = []
    with path.open("rb") as stream:
        for row in reader.read(Split(str(path)), stream, columns):
            if row.reject:
                broken.append(row.reject.detail)
            else:
                yield row.values
    if broken:
        survey.notes.append(f"A run will reject {len(broken):,} row(s). The first is {broken[0]}.")
