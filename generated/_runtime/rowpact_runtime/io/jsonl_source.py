"""Read JSON Lines."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import IO, ClassVar

from ..core.columns import Column, Values
from ..core.engine import RunStopped
from ..core.rows import Row
from .lines import LineSource
from .records import object_reader, parse_object
from .source import Split

LINES_TO_SURVEY = 200


@dataclass(frozen=True)
class JsonlSource(LineSource):
    omits_nulls = True
    no_objects: ClassVar[str] = (
        "is not JSON Lines: write one object on each line or, for one array, set `type: json`"
    )

    def named_values(
        self, file: str, stream: IO[bytes], columns: Sequence[Column]
    ) -> Iterator[Values]:
        return self._objects(file, (line for _, line in self._lines(Split(file), stream)))

    def _rows(
        self, split: Split, stream: IO[bytes], columns: Sequence[Column], given: Values
    ) -> Iterator[Row]:
        lines = self._lines(split, stream)
        first = [] if split.start else list(islice(lines, LINES_TO_SURVEY))
        records = self._objects(split.name, (line for _, line in first))
        if names := dict.fromkeys(name for record in records for name in record):
            self.require_columns(split.name, list(names), columns, given)
        read = object_reader(self, columns, given)
        for place, line in chain(first, lines):
            yield read(line, place)

    def _objects(self, file: str, lines: Iterable[str]) -> Iterator[Values]:
        """The lines that are objects. Stop on a file that is one JSON document, or is not JSON."""
        opening, found = None, False
        for line in lines:
            if opening is None and (opening := line.strip()) in ("[", "{"):
                break
            if isinstance(record := parse_object(line), dict):
                found = True
                yield record
        if opening and "\0" in opening[:4] and not found:  # UTF-16 with no mark is valid UTF-8.
            raise UnicodeError
        if opening and not found and (opening == "{" or not opening.startswith("{")):
            raise RunStopped(f"{file} {self.no_objects}")
