"""Reject repeated keys and number copies as a run does, holding only the keys in memory."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

from rowpact.job.job import Job
from rowpact.platforms.registry import capabilities_of
from rowpact.runtime.core.identity import numbered, repeating, row_identity
from rowpact.runtime.core.rows import Row

T = TypeVar("T")


def with_identity(
    job: Job, read: Callable[[], Iterable[Row]], consume: Callable[[Iterator[Row]], T]
) -> T:
    """Consume the rows. If a key turns out to repeat, do it again with that knowledge."""
    repeated: set[Any] = set()
    result = consume(_identified(job, read(), repeated))
    if repeated:
        del result
        return consume(_identified(job, read(), repeated))
    return result


def _identified(job: Job, rows: Iterable[Row], repeated: set[Any]) -> Iterator[Row]:
    unique = capabilities_of(job).rejects_repeated_keys
    columns = job.input if unique else [replace(column, key=False) for column in job.input]
    keys = [column.name for column in columns if column.key]
    samples = any(step.parameters.temperature for step in job.steps)
    seen: set[Any] = set()
    copies: Counter[str] = Counter()
    for row in rows:
        if keys:
            key = row.values.get(keys[0]) if len(keys) == 1 else tuple(map(row.values.get, keys))
            if key in seen and row_identity(row, columns):
                repeated.add(key)
            seen.add(key)
            if key in repeated and not row.reject:
                row = repeating(row, columns)
        if samples and not row.reject and (identity := row_identity(row, columns)):
            row = numbered(row, identity, copies[identity])
            copies[identity] += 1
        yield row
