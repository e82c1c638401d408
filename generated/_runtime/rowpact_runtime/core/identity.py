"""What makes two rows, or two requests, the same."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from hashlib import sha256
from itertools import islice

from .columns import Column, Values
from .engine import Request, Task
from .prompts import render
from .rows import ROW_ID, Row, bad_input
from .steps import Step


def digest(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:32]


def shelf_for(task: Task, model_identity: str) -> str:
    """Names the part of a ledger that holds one model's answers to one task."""
    # Parameters that are not set are left out, so that adding one keeps every stored shelf.
    parameters = {k: v for k, v in asdict(task.parameters).items() if v not in (None, ())}
    shared = [task.format, task.schema, task.system, task.examples, parameters]
    return digest(json.dumps([*shared, model_identity]))


def request_for(step: Step, values: Values) -> Request:
    """Equal prompts share a key at temperature 0. Above it each row has its own."""
    prompt = render(step.prompt, values)
    own = values[ROW_ID] if step.parameters.temperature else ""
    return Request(digest(f"{own}\n{prompt}"), prompt)


def needs_identity(columns: Sequence[Column], steps: Sequence[Step]) -> bool:
    return any(c.key for c in columns) or any(step.parameters.temperature for step in steps)


def row_identity(row: Row, columns: Sequence[Column]) -> str | None:
    """A hash of the key, or without one of the whole row. None if the row lacks its key."""
    values = [row.values.get(column.name) for column in columns if column.key]
    if None in values:
        return None
    return digest(ascii(values or [row.values.get(column.name) for column in columns]))


def identified(identity: str, rows: Iterable[Row], columns: Sequence[Column]) -> Iterator[Row]:
    """Reject rows that share a key, and number the copies of a row that has none."""
    repeated = any(column.key for column in columns) and len(list(islice(rows, 2))) > 1
    for copy, row in enumerate(rows):
        if row.reject:
            yield row
        else:
            yield repeating(row, columns) if repeated else numbered(row, identity, copy)


def repeating(row: Row, columns: Sequence[Column]) -> Row:
    keys = ", ".join(column.name for column in columns if column.key)
    return bad_input(row, f"another row has the same key ({keys})")


def numbered(row: Row, identity: str, copy: int) -> Row:
    return Row(row.values | {ROW_ID: f"{identity}-{copy}"}, row.place)
