"""Which answers in a format 1 ledger may have been cut to fit their column.

The release that wrote format 1 held the model to bounds and patterns while it decoded, so that 750
under `maximum: 100` came out as 75. Each doubt costs the user a call, so a value that is merely
able to have been cut, as every rating from 1 to 5 is, needs evidence from its prompt too.
"""

import re
from decimal import Decimal
from typing import Any

from .columns import Column
from .engine import Answer
from .steps import Reject, Step

WRITTEN_NUMBER = re.compile(r"[0-9]+(?:,[0-9]{3}(?![0-9]))*(?:\.[0-9]+)?")
LARGEST_RATING = 10
MOST_DIGITS = 16  # llama.cpp ends any number there.


def may_be_cut(step: Step, text: str, prompt: str = "", *, keras: bool = False) -> bool:
    """`keras` says that the keras engine wrote the answer. Only it held plain text to a pattern."""
    # Gemma 4's empty thinking block was recorded without its tags, as the start of the answer.
    if keras and text.startswith("thought\n"):
        return True
    if step.format == "vector" or not any(map(_could_be_ended, step.output)):
        return False
    if step.format == "text" and not (keras or step.output[0].enum):
        return False
    values = step.judge(Answer(text))
    if isinstance(values, Reject):
        return False
    return any(_is_doubtful(column, values[column.name], prompt) for column in step.output)


def _could_be_ended(column: Column) -> bool:
    """A text's `max_length` is not here, since no decoder was ever given it."""
    if column.items:
        return column.max_length is not None or _could_be_ended(column.items)
    if column.fields:
        return any(map(_could_be_ended, column.fields))
    has_digits = any(re.search("[0-9]", str(value)) for value in column.enum)
    return column.type in ("integer", "number") or bool(column.pattern) or has_digits


def _is_doubtful(column: Column, value: Any, prompt: str) -> bool:
    if value is None or not _could_be_ended(column):
        return False
    if column.items:
        is_full = len(value) == column.max_length
        return is_full or any(_is_doubtful(column.items, item, prompt) for item in value)
    if column.fields:
        return any(_is_doubtful(field, value[field.name], prompt) for field in column.fields)
    if column.type == "string":
        return _is_doubtful_text(column, value, prompt)
    return _is_doubtful_number(column, Decimal(repr(value)), prompt)


def _is_doubtful_number(column: Column, value: Decimal, prompt: str) -> bool:
    sign, whole = -1 if value < 0 else 1, abs(int(value))
    stated = {
        text: sign * Decimal(text.replace(",", "")) for text in WRITTEN_NUMBER.findall(prompt)
    }
    if value in stated.values():
        return False
    for text, number in stated.items():
        was_impossible = "," in text or len(text) > MOST_DIGITS or not _allows(column, number)
        if was_impossible and text.startswith(str(whole)):
            return True
    with_another_digit = Decimal(sign * (whole * 10 + 9))
    return whole > 0 and not _is_scale(column) and not _allows(column, with_another_digit)


def _allows(column: Column, number: Decimal) -> bool:
    if column.type == "integer" and number != number.to_integral_value():
        return False
    if column.enum:
        return number in column.enum
    is_too_small = column.minimum is not None and number < column.minimum
    is_too_large = column.maximum is not None and number > column.maximum
    return not (is_too_small or is_too_large)


def _is_scale(column: Column) -> bool:
    """A choice, a rating or a percentage. The model is told its range, and seldom leaves it."""
    is_rating = column.maximum is not None and 0 < column.maximum <= LARGEST_RATING
    return bool(column.enum) or is_rating or (column.minimum, column.maximum) == (0, 100)


def _is_doubtful_text(column: Column, value: str, prompt: str) -> bool:
    last = value[-1:]
    if not (last.isdigit() or (last.isalpha() and column.pattern)):
        return False
    # What follows each place in the prompt that has the value: empty where it stands whole.
    sequels = re.findall(rf"(?<!\w){re.escape(value)}(\w|[.,](?=[0-9])|)", prompt)
    if sequels:
        return all(sequels)
    if column.enum or not column.pattern:
        return False
    return last.isdigit() and not re.fullmatch(column.pattern, value + last)
