"""Read JSON objects as rows, whatever the case of their keys."""

import json
from collections.abc import Callable, Sequence
from functools import lru_cache
from math import hypot
from typing import Any

from ..core.columns import Column, Values
from ..core.contract import EXACT_JSON, Digits, Violation, without_repeats
from ..core.engine import RunStopped
from ..core.rows import Place, Row, checked_row, unreadable_row
from ..core.spellings import LAST_EXACT_FLOAT
from .source import FileSource

# Leaves each number that has a point or an exponent as its bytes, until a column asks for it.
LAZY_JSON = json.JSONDecoder(parse_float=str.encode, object_pairs_hook=without_repeats)
MAY_HOLD_NUMBERS = frozenset((bytes, list, dict))
TOO_MUCH = "the JSON is nested too deeply or holds a huge number"


def parse_object(text: str, decoder: json.JSONDecoder = EXACT_JSON) -> dict[str, Any] | str:
    """The object, or what is wrong with the text."""
    try:
        value = decoder.decode(text.lstrip("\ufeff"))
    except Violation as violation:
        return f"the object {violation.problem}"
    except json.JSONDecodeError as error:
        return f"not valid JSON: {error.msg.lower()} at character {error.pos + 1}"
    except (ValueError, ArithmeticError, RecursionError):
        return TOO_MUCH
    return value if isinstance(value, dict) else "not a JSON object"


def object_reader(
    source: FileSource, columns: Sequence[Column], given: Values | None = None
) -> Callable[[str, Place], Row]:
    """`given` has values for the columns that an object may lack."""

    vectors = {column.name for column in columns if column.type == "vector"}

    @lru_cache(1024)
    def keys_for(keys: tuple[str, ...]) -> dict[str, str]:
        found = source.find_columns("the object", keys, columns)
        return {name: keys[position] for name, position in found.items()}

    def read(text: str, place: Place) -> Row:
        record = parse_object(text, LAZY_JSON)
        if isinstance(record, str):
            return unreadable_row(columns, text, place, record)
        found = {}
        try:
            for name, key in keys_for(tuple(record)).items():
                if type(value := record[key]) in MAY_HOLD_NUMBERS:
                    value = _vector(value) if name in vectors else _with_numbers(value)
                found[name] = value
        except (ArithmeticError, RecursionError):
            return unreadable_row(columns, text, place, TOO_MUCH)
        except RunStopped as ambiguity:
            return unreadable_row(columns, text, place, str(ambiguity))
        return checked_row(columns, given | found if given else found, place, source.spelling)

    return read


def _with_numbers(value: Any) -> Any:
    """A number becomes a float if that stands for exactly what was written, and otherwise Digits."""
    kind = type(value)
    if kind is bytes:
        text = value.decode()
        number = float(text)
        if len(text) <= 15 and "e" not in text and "E" not in text:  # A float holds any 15 digits.
            return number
        return number if repr(number) == text and abs(number) < LAST_EXACT_FLOAT else Digits(text)
    if kind is list:
        return _floats(value) or list(map(_with_numbers, value))
    if kind is dict:
        return {key: _with_numbers(item) for key, item in value.items()}
    return value


def _floats(items: list[Any]) -> list[float] | None:
    """The same test for a whole list at once. None unless every item passes."""
    if not items or type(items[0]) is not bytes:
        return None
    try:
        written = b", ".join(items).decode()
    except TypeError:
        return None
    numbers = list(map(float, items))
    if max(map(len, items)) <= 15 and "e" not in written and "E" not in written:
        return numbers
    is_exact = repr(numbers)[1:-1] == written and hypot(*numbers) < LAST_EXACT_FLOAT
    return numbers if is_exact else None


def _vector(value: Any) -> Any:
    """A vector is rounded to floats in any case."""
    if type(value) is list and set(map(type, value)) == {bytes}:
        return list(map(float, value))
    return _with_numbers(value)
