"""What makes two rows, or two requests, the same."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from hashlib import sha256

from .columns import Column, Values
from .engine import Request
from .prompts import render
from .rows import Row, bad_input
from .steps import Step


def digest(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:32]


def request_for(step: Step, values: Values, sample: str = "") -> Request:
    """Equal prompts share a key at temperature 0. Above it `sample` gives each row its own."""
    prompt = render(step.prompt, values)
    own = sample if step.parameters.temperature else ""
    images = tuple(filter(None, map(values.get, step.images))) if step.images else ()
    return Request(digest(f"{own}\n{prompt}"), prompt, images)


def needs_identity(columns: Sequence[Column], steps: Sequence[Step]) -> bool:
    return any(c.key for c in columns) or any(step.parameters.temperature for step in steps)


def row_identity(row: Row, columns: Sequence[Column]) -> str | None:
    """A hash of the key, or without one of the whole row. None if the row lacks its key."""
    values = [row.values.get(column.name) for column in columns if column.key]
    if None in values:
        return None
    return digest(ascii(values or [row.values.get(column.name) for column in columns]))


def identified(rows: Iterable[Row], columns: Sequence[Column]) -> Iterator[Row]:
    """Reject rows that share a key, and number the copies of a row that has none.

    `rows` have their identities, and are iterated twice.
    """
    has_key = any(column.key for column in columns)
    totals = Counter(row.identity for row in rows)
    copies: Counter[str] = Counter()
    for row in rows:
        if row.reject or totals[row.identity] == 1:
            yield row
        elif has_key:
            yield repeating(row, columns)
        else:
            yield numbered(row, row.identity, copies[row.identity])
            copies[row.identity] += 1


def repeating(row: Row, columns: Sequence[Column]) -> Row:
    keys = ", ".join(column.name for column in columns if column.key)
    return bad_input(row, f"another row has the same key ({keys})")


def numbered(row: Row, identity: str, copy: int) -> Row:
    return Row(row.values, row.place, None, identity, copy)
