"""Read values as files and tables spell them. An ambiguous spelling is refused, never guessed."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any

from .columns import Column, fold_name
from .contract import Violation, timestamp_text

BOOLEANS = dict.fromkeys(("true", "t", "yes", "y", "1"), True)
BOOLEANS |= dict.fromkeys(("false", "f", "no", "n", "0"), False)
# How exports write "no value". In a string column these are text.
NULL_WORDS = frozenset(("", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "\\n"))
NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,3})?")
# Only groups that cannot be a decimal comma: 1,234,567 and 1,234.5, but not 1,234.
GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}((,[0-9]{3}){2,}(\.[0-9]+)?|,[0-9]{3}\.[0-9]+)")
GROUPED_AS_STATED = re.compile(r"[+-]?[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]+)?")
GROUPING_SPACE = re.compile(r"(?<=[0-9])[ '\u2019\u00a0\u202f](?=[0-9]{3}(?![0-9]))")
STATE_DECIMAL = 'set `decimal: ","` or `decimal: "."` on the source'
SWAP_MARKS = str.maketrans(",.", ".,")
CLEAR_DATES: tuple[str, ...] = ("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d-%b-%Y")
CLEAR_DATES += tuple(f for m in ("%b", "%B") for f in (f"%d {m} %Y", f"{m} %d, %Y", f"{m} %d %Y"))
CLEAR_TIMES = ("", " %H:%M:%S", " %H:%M", " %I:%M %p", " %I:%M:%S %p")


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
            return value if column.type == "string" else self._from_text(column, value.strip())
        if isinstance(value, float | Decimal):
            return _from_number(column, value)
        if isinstance(value, date):
            return _from_moment(column, value)
        if isinstance(value, dict):
            return _with_declared_names(column, value)
        if type(value) is int and column.type in ("string", "boolean"):
            return str(value) if column.type == "string" else BOOLEANS.get(str(value), value)
        return value

    def _from_text(self, column: Column, text: str) -> Any:
        if text.lower() in NULL_WORDS:
            return None
        if column.type == "boolean":
            return BOOLEANS.get(text.lower(), text)
        if column.type in ("integer", "number"):
            if not text.isdigit():
                self._refuse_doubtful(text, whole=column.type == "integer")
            return _from_number(column, self._number(text))
        if column.type in ("date", "timestamp"):
            return _from_moment(column, self._moment(column, text))
        with suppress(ValueError, RecursionError):
            if isinstance(parsed := json.loads(text), list | dict):
                return self.read(column, parsed)
        raise Violation(f"must be a JSON {column.type}", text)

    def _refuse_doubtful(self, text: str, whole: bool) -> None:
        point_is_clear = self.decimal or not (whole or self.semicolons)
        if not point_is_clear and re.fullmatch(r"[+-]?[1-9][0-9]{0,2}\.[0-9]{3}", text):
            raise Violation(f"may be thousands or a fraction: {STATE_DECIMAL}", text)
        if whole and re.search(r"[eE]\+?0*[1-9][0-9]", text) and text[-1].isdigit():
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

    def _moment(self, column: Column, text: str) -> datetime:
        with suppress(ValueError):
            if stated := (column.type == "timestamp" and self.timestamp_format) or self.date_format:
                return datetime.strptime(text, stated)
        with suppress(ValueError):
            return datetime.fromisoformat(re.sub(r" ?UTC$", "Z", text))
        for day in filter(None, (self.date_format, *CLEAR_DATES)):
            for clock in CLEAR_TIMES:
                with suppress(ValueError, re.error):
                    return datetime.strptime(text, day + clock)
        raise Violation(
            f"is not a clear {column.type}: state the source's `date_format`, such as %d/%m/%Y",
            text,
        )


def _with_declared_names(column: Column, found: dict[str, Any]) -> dict[str, Any]:
    absent = {fold_name(f.name): f.name for f in column.fields if f.name not in found}
    return (
        {absent.get(fold_name(key), key): v for key, v in found.items()} | found
        if absent
        else found
    )


def _from_number(column: Column, number: float | Decimal) -> Any:
    if number != number:
        return None
    if column.type == "integer" and -(2**64) < number < 2**64 and number == int(number):
        # A float this large has already lost digits.
        return number if isinstance(number, float) and abs(number) > 2**53 else int(number)
    return float(number)


def _from_moment(column: Column, moment: date) -> Any:
    full = moment if isinstance(moment, datetime) else datetime.combine(moment, time())
    if column.type == "date" and full.time() == time():
        return full.date().isoformat()
    with suppress(OverflowError):
        if column.type == "timestamp":
            return timestamp_text(full)
    raise Violation(f"must be of type {column.type}", moment.isoformat())
