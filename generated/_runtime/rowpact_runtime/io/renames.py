"""Stop before a renamed or misspelt nullable column is read as null in every row."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import IO

from ..core.columns import Column, Values, fold_name
from ..core.contract import Violation, conform
from .naming import printable
from .source import FileSource, Opener, similar

MOST_FILES = 20
MOST_ROWS = 200_000  # In all of those files, to find a column that few rows have.
ROWS_AT_ONCE = 200


@dataclass
class FileNames:
    """The names that the first rows of a file have."""

    file: str
    folded: set[str] = field(default_factory=set)
    rows: int = 0
    counts: Counter[str] = field(default_factory=Counter)
    examples: Values = field(default_factory=dict)  # A value for each name, not null if it has one.

    def take(self, records: Sequence[Values]) -> None:
        self.rows += len(records)
        for record in records:
            self.counts.update(record.keys())
            for name, value in record.items():
                if name not in self.examples:
                    self.folded.add(fold_name(name))
                if self.examples.get(name) is None:
                    self.examples[name] = value


def refuse_renames(
    source: FileSource, files: Sequence[str], open_file: Opener, columns: Sequence[Column]
) -> None:
    nullable = [c for c in columns if c.nullable and c.name not in source.may_lack]
    if not nullable:
        return
    last = len(files) - 1
    sample = dict.fromkeys(files[last * n // (MOST_FILES - 1)] for n in range(MOST_FILES))
    surveys = []
    for file in sample:
        with open_file(file) as stream:
            surveys.append(_survey(source, file, stream, columns, MOST_ROWS // len(sample)))
    for column in nullable:
        wanted = fold_name(source.name_for(column))
        holders = [survey for survey in surveys if wanted in survey.folded]
        for survey in surveys:
            if survey.rows and wanted not in survey.folded:
                suspects = _suspects(source, column, survey, holders, columns)
                if suspects or not (holders or source.omits_nulls):
                    names = list(survey.examples)
                    raise source.no_column(survey.file, [column], names, columns, suspects)


def _survey(
    source: FileSource, file: str, stream: IO[bytes], columns: Sequence[Column], most_rows: int
) -> FileNames:
    """Read on for as long as a column seems to be there under another name."""
    given = source.from_folders(file, columns)
    survey = FileNames(printable(file))
    survey.folded = {fold_name(source.name_for(c)) for c in columns if c.name in given}
    absent = [c for c in columns if c.nullable and c.name not in source.may_lack]
    with source.explained(survey.file):
        records = islice(source.named_values(survey.file, stream, columns), most_rows)
        while absent and (batch := list(islice(records, max(ROWS_AT_ONCE, survey.rows // 8)))):
            survey.take(batch)
            absent = [c for c in absent if fold_name(source.name_for(c)) not in survey.folded]
            absent = [c for c in absent if _suspects(source, c, survey, [], columns)]
    return survey


def _suspects(
    source: FileSource,
    column: Column,
    survey: FileNames,
    holders: Sequence[FileNames],
    columns: Sequence[Column],
) -> list[str]:
    """The names under which a file may hold a column. `holders` have it under its own."""
    spare = source.spare_names(survey.examples, columns)
    spare = [name for name in spare if not any(fold_name(name) in h.folded for h in holders)]
    if not source.omits_nulls:
        return spare
    if holders:  # Then a key that comes and goes is no sign of a new name.
        spare = [name for name in spare if survey.counts[name] == survey.rows]
    alike = similar(source.name_for(column), spare, 0.6)
    return [name for name in spare if name == alike or _fits(source, column, survey.examples[name])]


def _fits(source: FileSource, column: Column, value: object) -> bool:
    if column.type in ("string", "boolean") and type(value) is int:
        return False
    try:
        return conform(column, value, source.spelling.read) is not None
    except Violation:
        return False
