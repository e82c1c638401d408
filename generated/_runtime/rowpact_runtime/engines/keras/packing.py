"""Pack the unread tokens of a step's rows end to end, and say where each one's keys are."""

from collections.abc import Iterable
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from .rows import Row, Span

NEVER = 2**30  # A position after every token's.


class Packing(NamedTuple):
    tokens: Any  # [token]
    positions: Any
    slots: Any
    rows: Any  # The number of each token's span.
    ready: list[Row]  # The rows that are read to their end.
    outputs: Any  # The last token of each of those.
    key_slots: Any  # The shared prefix's slots, and then each row's own, in order.
    key_starts: Any  # Where each row's own begin in `key_slots`, and where the last end.


def pack(spans: list[Span], prefix_length: int) -> Packing:
    lengths = [stop - start for _, start, stop in spans]
    own = [row.slots[prefix_length:stop] for row, _, stop in spans]
    shared = spans[0].row.slots[:prefix_length]
    ending = [number for number, span in enumerate(spans) if not span.row.unread]
    return Packing(
        tokens=_joined(row.tokens[start:stop] for row, start, stop in spans),
        positions=_joined(range(start, stop) for _, start, stop in spans),
        slots=_joined(row.slots[start:stop] for row, start, stop in spans),
        rows=np.repeat(np.arange(len(spans)), lengths),
        ready=[spans[number].row for number in ending],
        outputs=np.cumsum(lengths)[ending] - 1,
        key_slots=_joined([shared, *own]),
        key_starts=np.cumsum([len(shared), *map(len, own)]),
    )


def rope_table(positions: Any, frequencies: tuple[float, ...]) -> Any:
    """The cosines and sines of the rotary position embedding."""
    angles = np.outer(positions.astype(np.float32), np.array(frequencies, np.float32))
    return np.stack([np.cos(angles), np.sin(angles)])


def padded(values: Any, size: int, filler: int = 0) -> Any:
    array = np.full(size, filler, np.int32)
    array[: len(values)] = values
    return array


def _joined(parts: Iterable[Iterable[int]]) -> Any:
    return np.fromiter(chain.from_iterable(parts), np.int64)
