"""Split delimited text into records, whether its quotes enclose fields or are plain text."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from ..core.engine import RunStopped
from ..core.spellings import NULL_WORDS
from .csv_format import in_quotes

NO_DELIMITER = "\x1f"  # A file of one column needs no quotes around its commas.
LINES_TO_JUDGE = 10_000
MOST_LINES_READ_AGAIN = 5_000_000
STATE_QUOTED = (
    "set `quoted: false` on the source if quotes are plain text, "
    "or `quoted: true` if they enclose fields"
)


class Layout(NamedTuple):
    delimiter: str
    names: list[str]
    lines: int = 0  # Up to and including the header.
    padded: bool = False  # A space follows each separator.
    has_quotes: bool = False  # The header is in quotes.


class Record(NamedTuple):
    number: int  # Of its first line.
    text: str
    fields: list[str] | None  # None if its quotes are broken.


def records(
    file: str, lines: Iterator[str], layout: Layout, quoted: bool | None
) -> Iterator[Record]:
    """A bad quote costs its own line only."""
    number = layout.lines + 1
    # Many programs write tab-separated text, or a single column, with no quoting at all.
    maybe_plain = quoted is None and layout.delimiter in ("\t", NO_DELIMITER)
    check_enclosed = quoted is None
    if maybe_plain:
        ahead: list[str] = []
        for line in lines:
            if '"' in line:
                ahead = [line, *islice(lines, LINES_TO_JUDGE)]
                break
            yield _plain_record(number, line, layout)
            number += 1
        quoted = layout.has_quotes or _quotes_enclose(ahead, layout)
        lines = chain(ahead, lines)
        # In one column, any text of two lines looks like two rows.
        check_enclosed = layout.delimiter == "\t" or not quoted
    if quoted is False:
        yield from (_plain_record(n, line, layout) for n, line in enumerate(lines, number))
        return
    feed, escapes_quotes = _Feed(lines), False
    reader = csv.reader(
        feed, delimiter=layout.delimiter, skipinitialspace=layout.padded, strict=True
    )
    while True:
        fields: list[str] | None
        try:
            fields = next(reader)
        except StopIteration:
            return
        except csv.Error:
            as_typed = maybe_plain and (len(feed.taken) == 1 or not quoted)
            fields = _plain_record(number, feed.taken[0], layout).fields if as_typed else None
            feed.keep_first()
            if feed.taken_back > MOST_LINES_READ_AGAIN:
                raise RunStopped(
                    f"{file} has many quotes that never close: {STATE_QUOTED}"
                ) from None
        text = "".join(feed.taken).rstrip("\r\n")
        if not escapes_quotes and '""' in text:
            escapes_quotes = any(
                '"' in field and in_quotes(field) in text for field in fields or ()
            )
        if (
            len(feed.taken) > 1
            and check_enclosed
            and _encloses_rows(feed.taken, layout, escapes_quotes)
        ):
            raise RunStopped(
                f"{file}, line {number}: a quote opens here, and the lines that it encloses "
                f"look like rows: {STATE_QUOTED}"
            )
        yield Record(number, text, fields)
        number += len(feed.taken)
        feed.taken.clear()


def _plain_record(number: int, line: str, layout: Layout) -> Record:
    text = line.rstrip("\r\n")
    fields = text.split(layout.delimiter)
    return Record(number, text, [f.lstrip(" ") for f in fields] if layout.padded else fields)


class _Feed:
    """Lines for csv.reader that can be taken back."""

    def __init__(self, lines: Iterator[str]) -> None:
        self.lines = lines
        self.again: deque[str] = deque()
        self.taken: list[str] = []
        self.taken_back = 0

    def __iter__(self) -> "_Feed":
        return self

    def __next__(self) -> str:
        self.taken.append(self.again.popleft() if self.again else next(self.lines))
        return self.taken[-1]

    def keep_first(self) -> None:
        self.taken_back += len(self.taken) - 1
        self.again.extendleft(reversed(self.taken[1:]))
        del self.taken[1:]


def _encloses_rows(lines: Iterable[str], layout: Layout, escapes_quotes: bool = False) -> bool:
    """Whether a record of several lines could as well be several rows.

    That takes more to believe in a file that `escapes_quotes` by doubling them.
    """
    delimiter, separators = layout.delimiter, len(layout.names) - 1
    first, *rest = [line.rstrip("\r\n") for line in lines if line.strip()] or [""]
    if not rest:
        return False
    all_alike = all(line.count(delimiter) == separators for line in (first, *rest))
    if all_alike and (len(rest) > 1 or delimiter == "\t"):
        return True
    if escapes_quotes or _separators(f"{first} ", layout) < separators:
        return False
    last = rest[-1]
    if first.partition(delimiter)[0].isdigit():  # The rows are numbered.
        return last.count(delimiter) >= separators and last.partition(delimiter)[0].isdigit()
    return _separators(last, layout) >= separators


def _separators(line: str, layout: Layout) -> int:
    """A comma in prose has a space after it, and a separator has none."""
    count = line.count(layout.delimiter)
    if layout.padded or layout.delimiter == "\t":
        return count
    return count - line.count(layout.delimiter + " ")


def _quotes_enclose(lines: list[str], layout: Layout) -> bool | None:
    """Whether a program that quotes fields wrote these lines, or None if they do not show it."""
    stray_quotes = escapes = 0
    quoted_for_comma = False
    needlessly_quoted: set[int] = set()  # The positions of columns.
    unquoted: set[int] = set()
    for fields in _fields_as_typed("".join(lines), layout):
        if fields is None:
            stray_quotes += 1
        for column, typed in enumerate(fields or ()):
            content = typed.lstrip(" ")[1:-1]
            if '"' not in typed:
                if typed.strip().lower() not in NULL_WORDS:
                    unquoted.add(column)
            elif re.search(f'["\r\n{layout.delimiter}]', content):
                escapes += 1
            elif re.search(r"[,;]|\A\s|\s\Z|\A\Z", content):
                quoted_for_comma = True
            else:
                needlessly_quoted.add(column)
    if stray_quotes or escapes:
        return escapes > stray_quotes
    if needlessly_quoted & unquoted:  # A program quotes all of a column, or only where it must.
        return False
    return True if quoted_for_comma else None


def _fields_as_typed(text: str, layout: Layout) -> Iterator[list[str] | None]:
    """Each record's fields with their quotes, or None for a line that has a stray quote."""
    delimiter, padding = layout.delimiter, " *" if layout.padded else ""
    field = rf'{padding}"(?:[^"]|"")*+"|[^"{delimiter}\r\n]*+'
    well_quoted = rf"(?:{field})(?:{delimiter}(?:{field}))*+(?:\r\n?|\n|\Z)"
    for found in re.finditer(rf"({well_quoted})|[^\r\n]++[\r\n]*", text):
        if (record := found[1]) is None:
            yield None
        # Two stray quotes may pair up by chance, which shows nothing.
        elif '""' in record or not _encloses_rows(record.splitlines(), layout):
            yield re.findall(f"{delimiter}({field})", delimiter + record)
