"""Read delimited text. The declared columns find the header and the separator."""

import csv
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import IO, NamedTuple

from ..core.columns import Column, fold_name
from ..core.engine import RunStopped
from ..core.rows import Place, Row, checked_row, unreadable_row
from .source import MAX_ROW_CHARACTERS, FileSource, Split

DELIMITERS = (",", ";", "\t", "|")
NO_DELIMITER = "\x1f"  # A file of one column needs no quotes around its commas.
LINES_TO_SEARCH = 100


class Header(NamedTuple):
    delimiter: str
    names: list[str]
    lines: int  # Up to and including the header.
    padded: bool  # A space follows each separator.


@dataclass(frozen=True)
class CsvSource(FileSource):
    delimiter: str | None = None
    quoted: bool | None = None

    def _rows(self, split: Split, stream: IO[bytes], columns: Sequence[Column]) -> Iterator[Row]:
        csv.field_size_limit(MAX_ROW_CHARACTERS)
        lines = self._text_lines(split.name, stream)
        top = list(islice(lines, LINES_TO_SEARCH))
        if not any(line.strip() for line in top) and len(top) < LINES_TO_SEARCH:
            return
        header = self._header(split.name, top, columns)
        positions = self._find_columns(split.name, header.names, columns)
        body = chain(top[header.lines :], lines)
        width = len(header.names)
        spelling = replace(self.spelling, semicolons=header.delimiter == ";")
        for number, text, fields in self._records(split.name, body, header):
            place = Place(split.name, 0, "line", number)
            if fields is None:
                yield unreadable_row(columns, text, place, "a quote is not closed, or not doubled")
            elif not any(map(str.strip, fields)):
                continue
            elif len(fields) != width and (len(fields) > width or any(header.names[len(fields) :])):
                problem = f"{len(fields)} fields where the header has {width}"
                yield unreadable_row(columns, text, place, problem)
            elif fields == header.names:
                yield unreadable_row(columns, text, place, "the header is repeated")
            else:
                found = {name: fields[position] or None for name, position in positions.items()}
                yield checked_row(columns, found, place, spelling)

    def _header(self, file: str, top: list[str], columns: Sequence[Column]) -> Header:
        wanted = {fold_name(self.columns.get(c.name, c.name)): c.name for c in columns}
        candidates = []
        for delimiter in (self.delimiter,) if self.delimiter else DELIMITERS:
            for start in range(len(top)):
                with suppress(csv.Error):
                    reader = csv.reader(top[start:], delimiter=delimiter, skipinitialspace=True)
                    names = next(reader)
                    missing = wanted.keys() - map(fold_name, names)
                    spaces = top[start].count(delimiter + " ")
                    header = Header(
                        delimiter, names, start + reader.line_num, 0 < len(names) - 1 <= spaces
                    )
                    candidates.append(
                        (len(missing), not names, start, -len(names), missing, header)
                    )
                    if not missing:
                        break
        *_, missing, header = min(candidates, key=lambda candidate: candidate[:4])
        if "\0" in top[0]:  # UTF-16 with no mark is valid UTF-8.
            raise UnicodeError
        if missing:
            # With no column found, the line may be a row of data.
            private = len(missing) == len(wanted) and any(c.sensitive for c in columns)
            names = [name for folded, name in wanted.items() if folded in missing]
            raise self._missing(file, names, [] if private else header.names)
        if len(header.names) == 1 and not self.delimiter:
            return header._replace(delimiter=NO_DELIMITER)
        return header

    def _records(
        self, file: str, lines: Iterator[str], header: Header
    ) -> Iterator[tuple[int, str, list[str] | None]]:
        """Each record's line number, text and fields. A bad quote costs its own line only."""
        feed = _Feed(lines)
        reader = csv.reader(
            feed,
            delimiter=header.delimiter,
            quoting=csv.QUOTE_NONE if self.quoted is False else csv.QUOTE_MINIMAL,
            skipinitialspace=header.padded,
            strict=True,
        )
        # Many programs write tab-separated text, or a single column, with no quoting at all.
        maybe_unquoted = self.quoted is None and header.delimiter in ("\t", NO_DELIMITER)
        number = header.lines + 1
        while True:
            fields: list[str] | None
            try:
                fields = next(reader)
            except StopIteration:
                return
            except csv.Error:
                plain = feed.taken[0].rstrip("\r\n").split(header.delimiter)
                fields = plain if maybe_unquoted and len(feed.taken) == 1 else None
                feed.keep_first()
            if fields and len(feed.taken) > 1 and self.quoted is None and _swallows(feed, header):
                raise RunStopped(
                    f"{file}, line {number}: a quote opens here, and the lines that it encloses "
                    "look like rows: set `quoted: false` on the source if quotes are plain text, "
                    "or `quoted: true` if they enclose fields"
                )
            yield number, "".join(feed.taken).rstrip("\r\n"), fields
            number += len(feed.taken)
            feed.taken.clear()


class _Feed:
    """Lines for csv.reader that can be taken back."""

    def __init__(self, lines: Iterator[str]) -> None:
        self.lines = lines
        self.again: deque[str] = deque()
        self.taken: list[str] = []

    def __iter__(self) -> "_Feed":
        return self

    def __next__(self) -> str:
        self.taken.append(self.again.popleft() if self.again else next(self.lines))
        return self.taken[-1]

    def keep_first(self) -> None:
        self.again.extendleft(reversed(self.taken[1:]))
        del self.taken[1:]


def _swallows(feed: _Feed, header: Header) -> bool:
    """Whether a record of several lines could as well be several rows."""
    separators = len(header.names) - 1
    lines = [line for line in feed.taken if line.strip()]
    if len(lines) < 2 or not separators:
        return False
    # Prose has commas, so there it takes a whole enclosed line to raise the doubt.
    enough = header.delimiter == "\t" or len(lines) > 2
    return enough and all(line.count(header.delimiter) == separators for line in lines)
