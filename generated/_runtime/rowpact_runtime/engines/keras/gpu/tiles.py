"""Lay out a step's tokens for attention.

A tile is a run of consecutive tokens with the cached keys of the rows they belong to. Tokens that
are each from another row do best in small tiles, and the tokens of one prompt in large ones.
"""

from typing import Any, NamedTuple

import numpy as np

from ..devices import round_up
from ..packing import NEVER, Packing, padded

FETCH_COST = 13  # Fetching a key takes about as long as scoring it this many times.


class Tiles(NamedTuple):
    query_rows: Any  # [tile, query]
    query_positions: Any
    slots: Any  # [tile, key]
    rows: Any
    positions: Any
    prefix_slots: Any  # [key]
    prefix_positions: Any


class Layout(NamedTuple):
    tokens: Any  # [token], padded
    positions: Any
    slots: Any
    chunks: list[Tiles]


def lay_out(step: Packing, prefix_length: int, size: int, chunk: int) -> Layout:
    tokens, positions, slots = (padded(a, size) for a in (step.tokens, step.positions, step.slots))
    rows = padded(step.rows, size, len(step.key_starts) - 1)

    shared, own_slots = np.split(
        padded(step.key_slots, len(step.key_slots) + 1), step.key_starts[:1]
    )
    own_starts = step.key_starts - len(shared)
    width = round_up(-(-prefix_length // 16), 1, steps=4) * 16
    prefix_keys = padded(shared, width), padded(range(len(shared)), width, NEVER)
    chunks = [
        Tiles._make(
            [
                *_tile(rows[part], positions[part], prefix_length, own_slots, own_starts),
                *prefix_keys,
            ]
        )
        for part in (slice(start, start + chunk) for start in range(0, size, chunk))
    ]
    return Layout(tokens, positions, slots, chunks)


def _tile(
    rows: Any, positions: Any, prefix_length: int, own_slots: Any, own_starts: Any
) -> list[Any]:
    # The keys of consecutive tokens are one stretch of own_slots: from the first token's row's
    # first key, to the last token's own.
    firsts = own_starts[rows]
    ends = firsts + np.maximum(positions - prefix_length + 1, 0) * (rows < len(own_starts) - 1)

    def width(queries: int) -> int:
        widest = int((ends[queries - 1 :: queries] - firsts[::queries]).max())
        # Padding costs little in a small chunk, and less than another shape would.
        return round_up(widest, 32) if len(rows) > 32 else round_up(widest, 64, steps=1)

    options = [queries for queries in (1, 4, 32, len(rows)) if queries <= len(rows)]
    queries = min(options, key=lambda count: width(count) * (FETCH_COST / count + 1))
    keys = np.minimum(firsts[::queries, None] + np.arange(width(queries)), len(own_slots) - 1)
    needed = keys < ends[queries - 1 :: queries, None]
    key_rows = np.searchsorted(own_starts, keys, side="right") - 1
    return [
        rows.reshape(-1, queries),
        positions.reshape(-1, queries),
        np.where(needed, own_slots[keys], 0),
        key_rows.astype(np.int32),
        np.where(needed, keys - own_starts[key_rows] + prefix_length, NEVER).astype(np.int32),
    ]
