"""Formats with one row a line, which workers can read in ranges."""

import codecs
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO

from ..core.columns import Column, Values
from ..core.rows import Place, Row, checked_row
from .source import (
    MAX_ROW_CHARACTERS,
    SPLIT_BYTES,
    FileSource,
    Opener,
    Split,
    is_gzip,
    opening_bytes,
    refuse_other_formats,
    within_limit,
)


@dataclass(frozen=True)
class LineSource(FileSource):
    def splits(self, name: str, size: int, open_file: Opener) -> Iterable[Split]:
        if size <= SPLIT_BYTES or is_gzip(name) or self.encoding != "utf-8":
            return [Split(name)]
        return [Split(name, start, start + SPLIT_BYTES) for start in range(0, size, SPLIT_BYTES)]

    def _lines(self, split: Split, stream: IO[bytes]) -> Iterator[tuple[Place, str]]:
        """The lines that are not blank."""
        whole = split.end is None
        lines = self._text_lines(split.name, stream) if whole else _starting_within(split, stream)
        for number, line in enumerate(lines, 1):
            if line.strip():
                yield Place(split.name, split.start, "line", number), line.rstrip("\r\n")


def _starting_within(split: Split, stream: IO[bytes]) -> Iterator[str]:
    assert split.end
    if not split.start:
        refuse_other_formats(split.name, opening_bytes(stream))
    position = stream.seek(max(0, split.start - 1))
    if split.start:
        position += len(stream.readline(MAX_ROW_CHARACTERS))
    while position < split.end and (line := stream.readline(MAX_ROW_CHARACTERS)):
        position += len(line)
        text = within_limit(split.name, line.removeprefix(codecs.BOM_UTF8).decode())
        yield from text.rstrip("\r\n").split("\r")


@dataclass(frozen=True)
class TextSource(LineSource):
    def _rows(
        self, split: Split, stream: IO[bytes], columns: Sequence[Column], given: Values
    ) -> Iterator[Row]:
        for place, line in self._lines(split, stream):
            yield checked_row(columns, {columns[0].name: line}, place, self.spelling)
