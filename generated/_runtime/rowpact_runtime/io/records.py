"""Read JSON objects as rows, whatever the case of their keys."""

import json
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from ..core.columns import Column, Values
from ..core.contract import EXACT_JSON, Violation
from ..core.engine import RunStopped
from ..core.rows import Place, Row, checked_row, unreadable_row
from .source import FileSource


def parse_object(text: str) -> dict[str, Any] | str:
    """The object, or what is wrong with the text."""
    try:
        value = EXACT_JSON.decode(text.lstrip("\ufeff"))
    except Violation as violation:
        return f"the object {violation.problem}"
    except json.JSONDecodeError as error:
        return f"not valid JSON: {error.msg.lower()} at character {error.pos + 1}"
    except (ValueError, ArithmeticError, RecursionError):
        return "the JSON is nested too deeply or holds a huge number"
    return value if isinstance(value, dict) else "not a JSON object"


def object_reader(
    source: FileSource, columns: Sequence[Column], given: Values | None = None
) -> Callable[[str, Place], Row]:
    """`given` has values for the columns that an object may lack."""

    @lru_cache(1024)
    def keys_for(keys: tuple[str, ...]) -> dict[str, str]:
        found = source.find_columns("the object", keys, columns)
        return {name: keys[position] for name, position in found.items()}

    def read(text: str, place: Place) -> Row:
        record = parse_object(text)
        if isinstance(record, str):
            return unreadable_row(columns, text, place, record)
        try:
            found = {name: record[key] for name, key in keys_for(tuple(record)).items()}
        except RunStopped as ambiguity:
            return unreadable_row(columns, text, place, str(ambiguity))
        return checked_row(columns, given | found if given else found, place, source.spelling)

    return read
