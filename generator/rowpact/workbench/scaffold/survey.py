"""Read the whole of a user's file, so that what is drafted holds for every row."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from rowpact.job.local_rows import file_type
from rowpact.runtime.core.columns import Column
from rowpact.runtime.core.engine import RunStopped
from rowpact.runtime.io.csv_source import CsvSource
from rowpact.runtime.io.source import Split
from rowpact.workbench.scaffold.headers import csv_header, lines, records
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
        self.words += sum(text.count(" ") + len(text) // 8 for text in texts)
        self.longest = max([self.longest, *map(len, texts)])
        if self.keys is not None:
            self.keys.update(str(v).strip() for v in values if isinstance(v, str | int))
            self.keys = self.keys if len(self.keys) == self.types.count else None
        if self.classes is not None:
            self.classes.update(str(v) for v in values if type(v) in (str, int))
            self.classes = self.classes if len(self.classes) <= MOST_CLASSES else None


@dataclass
class Survey:
    format: str
    rows: int = 0
    columns: dict[str, ColumnSurvey] = field(default_factory=dict)  # By the file's own names.
    notes: list[str] = field(default_factory=list)


def survey_file(path: Path, encoding: str) -> Survey:
    survey = Survey(file_type(path))
    if survey.format == "text" and _is_table(path, encoding):
        survey.format = "csv"
    rows = _rows(path, encoding, survey)
    while batch := list(islice(rows, BATCH_ROWS)):
        for header in dict.fromkeys(header for row in batch for header in row):
            if header not in survey.columns:
                is_id = snake_case(header, "column").rpartition("_")[2] in ("id", "key", "uuid")
                types = TypeSurvey(spelled=survey.format == "csv")
                types.nulls = survey.rows > 0
                survey.columns[header] = ColumnSurvey(types, set() if is_id else None)
        if len(survey.columns) > MOST_COLUMNS:
            raise RunStopped(f"{path} has more than {MOST_COLUMNS:,} columns")
        for header, column in survey.columns.items():
            column.take([row.get(header) for row in batch])
        survey.rows += len(batch)
    if not survey.columns:
        raise RunStopped(f"{path} has no rows" + "".join(f". {note}" for note in survey.notes))
    return survey


def _is_table(path: Path, encoding: str) -> bool:
    """Spreadsheets save tab-separated text as .txt."""
    tabs = {line.count("\t") for line in islice(lines(path, encoding), 100)}
    return len(tabs) == 1 and 0 not in tabs


def _rows(path: Path, encoding: str, survey: Survey) -> Iterator[dict[str, Any]]:
    if survey.format == "text":
        return ({"text": line} for line in lines(path, encoding))
    return _csv_rows(path, encoding, survey) if survey.format == "csv" else records(path, encoding)


def _csv_rows(path: Path, encoding: str, survey: Survey) -> Iterator[dict[str, Any]]:
    """The pipeline's own reader, asked for every column as text."""
    counts = Counter(csv_header(path, encoding))
    headers = [header for header, count in counts.items() if count == 1 and header.strip()]
    if repeated := [header for header, count in counts.items() if count > 1 and header.strip()]:
        survey.notes.append(f"Left out, as the header repeats them: {', '.join(repeated)}.")
    reader = CsvSource(str(path), {header: header for header in headers}, encoding=encoding)
    columns = [Column(header, "string", nullable=True) for header in headers]
    broken = []
    with path.open("rb") as stream:
        for values, _, reject in reader.read(Split(str(path)), stream, columns):
            if reject:
                broken.append(reject.detail)
            else:
                yield values
    if broken:
        survey.notes.append(f"A run will reject {len(broken):,} row(s). The first is {broken[0]}.")
