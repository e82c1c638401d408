"""The keys by which a merge, and an erasure, find a source row's output and rejects."""

import json
from collections.abc import Collection, Sequence

from .columns import Column, Values
from .contract import Violation, conform
from .identity import digest, row_identity
from .rows import Place, Row, reject_record
from .spellings import Spelling

_read = Spelling().read


def key_columns(columns: Sequence[Column]) -> tuple[Column, ...]:
    """Without their constraints: a row may have been published before one was added."""
    return tuple(
        Column(column.name, column.type, key=True, precision=column.precision, scale=column.scale)
        for column in columns
        if column.key
    )


def usable_key(keys: Sequence[Column], found: Values) -> Values | None:
    """The key among values as a file or table holds them. None if it is null or ill-typed."""
    try:
        return {key.name: conform(key, found.get(key.name), _read) for key in keys}
    except Violation:
        return None


def key_identity(keys: Sequence[Column], key: Values) -> str:
    """The `identity` of the rows that have this key."""
    identity = row_identity(Row(key, Place("", 0, "", 0)), keys)
    assert identity
    return identity


def keyless_identity(row: Row, columns: Sequence[Column], withheld: Collection[str]) -> str:
    """Names a rejected row that has no usable key by what is stored of it.

    A hash of a sensitive value could be guessed, so there the reject's place stands in for it.
    """
    stored = reject_record(row, withheld)
    detail = stored["detail"] if any(column.sensitive for column in columns) else ""
    return digest(json.dumps([stored["row"], detail], sort_keys=True))
