"""Read values as files and tables spell them. An ambiguous spelling is refused, never guessed."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

from .columns import Column, fold_name
from .contract import EXACT_JSON, Digits, Violation, timestamp_text

BOOLEANS = dict.fromkeys(("true", "t", "yes", "y", "1"), True)
BOOLEANS |= dict.fromkeys(("false", "f", "no", "n", "0"), False)
# How exports write "no value". In a string column these are text.
NULL_WORDS = frozenset(("", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "\\n"))
NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]{1,3})?")
PLAIN_FRACTION = re.compile(r"-?[0-9]+\.[0-9]+")
# Only groups that cannot be a decimal comma: 1,234,567 and 1,234.5, but not 1,234.
GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}((,[0-9]{3}){2,}(\.[0-9]+)?|,[0-9]{3}\.[0-9]+)")
GROUPED_AS_STATED = re.compile(r"[+-]?[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]+)?")
GROUPING_SPACE = re.compile(r"(?<=[0-9])[ '\u2019\u00a0\u202f](?=[0-9]{3}(?![0-9]))")
STATE_DECIMAL = 'set `decimal: ","` or `decimal: "."` on the source'
SWAP_MARKS = str.maketrans(",.", ".,")
CLEAR_DATES: tuple[str, ...] = ("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d-%b-%Y")
CLEAR_DATES += tuple(f for m in ("%b", "%B") for f in (f"%d {m} %Y", f"{m} %d, %Y", f"{m} %d %Y"))
CLEAR_TIMES = ("", " %H:%M:%S", " %H:%M", " %I:%M %p", " %I:%M:%S %p")
# fromisoformat takes more than this: it finds a date in 1701011230000, and a fraction in 10.30.
ISO_MOMENT = re.compile(
    r"[0-9]{4}(-[0-9]{2}-[0-9]{2}|[0-9]{4}|-?W[0-9]{2}-?[0-9])"
    r"([Tt _]([01][0-9]|2[0-3])(:?[0-9]{2}(:?[0-9]{2}([.,][0-9]+)?)?)?"
    r"( ?(Z|UTC|[+-][0-9]{2}(:?[0-5][0-9]){0,2}))?)?"
)
NANOSECONDS = re.compile(r"(?<=[.,][0-9]{6})[0-9]{1,3}(?![0-9])")
SPREADSHEET_DAY = re.compile(r"[1-6][0-9]{4}(\.[0-9]+)?")
# The values of `timestamp_format` for a count since 1970, with each one's units in a second.
EPOCH_UNITS = {
    "epoch_seconds": 1,
    "epoch_milliseconds": 10**3,
    "epoch_microseconds": 10**6,
    "epoch_nanoseconds": 10**9,
}
STATE_EPOCH = "set `timestamp_format: epoch_seconds` or `epoch_milliseconds` on the source"
NUMBER_TYPES = frozenset((int, float, Decimal, Digits))
AS_FOUND = frozenset(("string", "image"))  # Text is not parsed for these types.
LAST_EXACT_FLOAT = 2**53  # Past this, a float cannot tell whole numbers apart.


@dataclass(frozen=True)
class Spelling:
    null_values: tuple[str, ...] = ()
    date_format: str | None = None
    timestamp_format: str | None = None
    decimal: str | None = None
    semicolons: bool = False  # Such files often come from where 1.234 is over a thousand.

    def read(self, column: Column, value: Any) -> Any:
        if isinstance(value, str):
            if value in self.null_values:
                return None
            return value if column.type in AS_FOUND else self._from_text(column, value.strip())
        kind = type(value)
        if kind is int and column.type == "integer":
            return value
        if column.type == "image" and kind is not Violation:
            return value
        if kind is Digits and column.type == "number":
            return _shortest(value)
        if kind in NUMBER_TYPES:
            return self._from_number(column, value)
        if isinstance(value, dict):
            return _with_declared_names(column, value)
        if isinstance(value, date):
            return _from_moment(column, value)
        if isinstance(value, UUID | time) and column.type == "string":
            return str(value)
        if isinstance(value, bytes):  # Hive and Impala store text without saying that it is text.
            return self.read(column, value.decode(errors="surrogateescape"))
        if isinstance(value, Violation):  # The file's reader could not read this value.
            raise Violation(value.problem)
        return value

    def _from_text(self, column: Column, text: str) -> Any:
        if text.lower() in NULL_WORDS:
            return None
        if column.type == "boolean":
            return BOOLEANS.get(text.lower(), text)
        if column.type in ("integer", "number", "decimal"):
            if text.isascii() and text.isdigit() and len(text) < 19:
                return int(text)
            if (
                column.type == "number"
                and not (self.semicolons or self.decimal == ",")
                and PLAIN_FRACTION.fullmatch(text)
            ):
                return _shortest(Decimal(text))
            self._refuse_doubtful(column, text)
            return self._from_number(column, self._number(text))
        if column.type in ("date", "timestamp"):
            if self.timestamp_format in EPOCH_UNITS and NUMBER.fullmatch(text):
                return self._from_number(column, Decimal(text))
            return _from_moment(column, self._moment(column, text))
        with suppress(ValueError, ArithmeticError, RecursionError):
            if isinstance(parsed := EXACT_JSON.decode(text), list | dict):
                return self.read(column, parsed)
        raise Violation(f"must be a JSON {column.type}", text)

    def _from_number(self, column: Column, number: int | float | Decimal) -> Any:
        if number != number:
            return None
        if column.type == "number":
            return _shortest(number) if isinstance(number, Decimal) else number
        if column.type in ("integer", "decimal"):
            return _exact(column, number)
        if column.type in ("date", "timestamp"):
            return _from_moment(column, self._since_1970(number))
        if column.type == "string" and type(number) in (int, Decimal):
            return f"{Decimal(number):f}"
        if column.type == "boolean" and isinstance(number, int):
            return BOOLEANS.get(str(number), number)
        return number

    def _refuse_doubtful(self, column: Column, text: str) -> None:
        point_is_clear = self.decimal or not (column.type == "integer" or self.semicolons)
        if not point_is_clear and re.fullmatch(r"[+-]?[1-9][0-9]{0,2}\.[0-9]{3}", text):
            raise Violation(f"may be thousands or a fraction: {STATE_DECIMAL}", text)
        if column.type != "number" and re.search(r"[eE]\+?0*[1-9][0-9]+$", text):
            raise Violation("has lost digits to a spreadsheet's notation", text)

    def _number(self, text: str) -> Decimal:
        digits = GROUPING_SPACE.sub("", text).replace("\u2212", "-")
        if self.decimal == ",":
            digits = digits.translate(SWAP_MARKS)
        if (GROUPED_AS_STATED if self.decimal else GROUPED).fullmatch(digits):
            digits = digits.replace(",", "")
        if NUMBER.fullmatch(digits):
            return Decimal(digits)
        if "," in digits and not self.decimal:
            raise Violation(f"has a comma: {STATE_DECIMAL}", text)
        raise Violation("must be a number", text)

    def _since_1970(self, count: int | float | Decimal) -> datetime:
        if self.timestamp_format not in EPOCH_UNITS:
            raise Violation(f"is a number: if it counts from 1970, {STATE_EPOCH}", count)
        written = Decimal(str(count))
        with suppress(OverflowError):
            if written.is_finite() and -30 < written.adjusted() < 30:
                top, bottom = written.as_integer_ratio()
                microseconds = top * 10**6 // (bottom * EPOCH_UNITS[self.timestamp_format])
                return datetime(1970, 1, 1) + timedelta(microseconds=microseconds)
        raise Violation(f"is not within the years 1 to 9999 in {self.timestamp_format}", count)

    def _moment(self, column: Column, text: str) -> datetime:
        stated = self.date_format
        if column.type == "timestamp" and self.timestamp_format not in (None, *EPOCH_UNITS):
            stated = self.timestamp_format
        if stated:
            with suppress(ValueError):
                return datetime.strptime(NANOSECONDS.sub("", text), stated)
        # Under such a format, 2026-03-04 is in April.
        day_before_month = stated and re.match("%Y.?%d", stated)
        if not day_before_month and ISO_MOMENT.fullmatch(text):
            with suppress(ValueError):
                return datetime.fromisoformat(text.removesuffix("UTC").rstrip())
        for day in filter(None, (self.date_format, *(() if day_before_month else CLEAR_DATES))):
            for clock in CLEAR_TIMES:
                with suppress(ValueError, re.error):
                    return datetime.strptime(text, day + clock)
        fix = "state the source's `date_format`, such as %d/%m/%Y"
        if SPREADSHEET_DAY.fullmatch(text):
            fix = "if it is a spreadsheet's day number, format the cells as dates and save again"
        elif NUMBER.fullmatch(text):
            fix = f"if it counts from 1970, {STATE_EPOCH}; if not, {fix}"
        elif column.type == "timestamp":
            fix += ", or its `timestamp_format`, such as %Y-%m-%d %H.%M"
        raise Violation(f"is not a clear {column.type}: {fix}", text)


def _with_declared_names(column: Column, found: dict[str, Any]) -> dict[str, Any]:
    absent = {fold_name(f.name): f.name for f in column.fields if f.name not in found}
    if not absent:
        return found
    renamed = {absent.get(fold_name(key), key): value for key, value in found.items()}
    if len(renamed) < len(found):
        raise Violation("has two keys that match one field")
    return renamed | found


def _shortest(number: Decimal) -> float | Decimal:
    """Some programs print a float with more digits than it needs: 0.10000000000000001 is 0.1."""
    text = str(number)
    nearest = float(text)
    if not 1e-300 < abs(nearest) < LAST_EXACT_FLOAT:
        return number
    if len(text) <= 15 or repr(nearest) == text:  # A float holds any 15 digits.
        return nearest
    digits = len(number.as_tuple().digits)
    return nearest if Decimal(f"{nearest:.{digits - 1}e}") == number else number


def _exact(column: Column, number: int | float | Decimal) -> Any:
    """The value for an integer or a decimal column."""
    written = Digits(str(number))
    if written.copy_abs() > LAST_EXACT_FLOAT and _was_a_float(column, number):
        raise Violation(f"is a float that may have lost digits, not of type {column.type}", number)
    if column.type == "integer" and -(2**64) < written < 2**64 and written == int(written):
        return int(written)
    return written


def _was_a_float(column: Column, number: int | float | Decimal) -> bool:
    if isinstance(number, Digits):
        # JSON prints a large float with an exponent or as 123.0, but a decimal may have a point too.
        return column.type == "integer" or int(number.as_tuple().exponent) >= 0
    return isinstance(number, float)


def _from_moment(column: Column, moment: date) -> Any:
    full = moment if isinstance(moment, datetime) else datetime.combine(moment, time())
    if column.type == "date" and full.time() == time():
        return full.date().isoformat()
    with suppress(OverflowError):
        if column.type == "timestamp":
            return timestamp_text(full)
        if column.type == "string":
            return timestamp_text(full) if moment is full else moment.isoformat()
    raise Violation(f"must be of type {column.type}", moment.isoformat())
