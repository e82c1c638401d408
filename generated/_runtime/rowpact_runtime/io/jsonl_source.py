"""Read JSON Lines."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import chain, islice
from typing import IO

from ..core.columns import Column, fold_name
from ..core.engine import RunStopped
from ..core.rows import Row
from .lines import LineSource
from .records import object_reader, parse_object
from .source import Split

LINES_TO_SURVEY = 200


@dataclass(frozen=True)
class JsonlSource(LineSource):
    def _rows(self, split: Split, stream: IO[bytes], columns: Sequence[Column]) -> Iterator[Row]:
        lines = self._lines(split, stream)
        first = [] if split.start else list(islice(lines, LINES_TO_SURVEY))
        if first:
            self._survey(split.name, [line for _, line in first], columns)
        read = object_reader(self, columns)
        for place, line in chain(first, lines):
            yield read(line, place)

    def _survey(self, file: str, lines: list[str], columns: Sequence[Column]) -> None:
        """Stop on a file of the wrong kind, or one that lacks a column."""
        records = [record for record in map(parse_object, lines) if isinstance(record, dict)]
        opening = lines[0].strip()
        if opening in ("[", "{") or (opening.startswith("[") and not records):
            raise RunStopped(f"{file} is not JSON Lines: write one object on each line")
        keys = {fold_name(key): key for record in records for key in record}
        wanted = {
            column: fold_name(self.columns.get(column.name, column.name)) for column in columns
        }
        spare = keys.keys() - wanted.values()
        # Writers leave out nulls, so a nullable column is missing only if a near miss is there.
        missing = [
            column.name
            for column, name in wanted.items()
            if name not in keys and (not column.nullable or get_close_matches(name, spare, 1, 0.85))
        ]
        if records and missing:
            raise self._missing(file, missing, list(keys.values()))
