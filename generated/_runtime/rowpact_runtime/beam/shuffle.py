"""Shuffle values by a hash, many to an element.

Beam spends far longer on an element or a group than a step does on a row. So values travel as
pickled lists, and are grouped into buckets of hashes rather than by single hashes.
"""

import pickle
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

import apache_beam as beam
from apache_beam.transforms.window import GlobalWindows

BUCKETS = 1024
HELD_BYTES = 32 * 2**20  # The most that a worker's thread gathers before it sends lists on.
SIZE_EVERY = 16  # One value in this many is measured.

T = TypeVar("T")
Packed = bytes


def pack(values: list[Any]) -> Packed:
    return pickle.dumps(values, pickle.HIGHEST_PROTOCOL)


def unpack(packed: Packed) -> list[Any]:
    return pickle.loads(packed)


def slot_of(digest: str, slots: int) -> int:
    """Hashes that are close share a slot, so a bucket's hashes fall in few shards."""
    return int(digest[:8], 16) * slots >> 32


class Lists:
    """Gathers values into one list for each bucket."""

    def __init__(self) -> None:
        self.lists: dict[int, list[Any]] = defaultdict(list)
        self.count = self.size = 0

    def add(self, bucket: int, value: Any) -> bool:
        """Return whether it is time to `drain`."""
        self.lists[bucket].append(value)
        if self.count % SIZE_EVERY == 0:
            self.size += SIZE_EVERY * len(pack([value]))
        self.count += 1
        return self.size > HELD_BYTES

    def drain(self) -> Iterator[tuple[int, list[Any]]]:
        while self.lists:
            yield self.lists.popitem()
        self.count = self.size = 0


class IntoBuckets(beam.DoFn):
    """Turns (hash, value) into (bucket, (kind, packed values)), ready for a GroupByKey."""

    def __init__(self, kind: str, buckets: int = BUCKETS) -> None:
        self.kind, self.buckets = kind, buckets

    def start_bundle(self) -> None:
        self.lists = Lists()

    def process(self, keyed: Any) -> Any:
        digest, value = keyed
        return self._drain() if self.lists.add(slot_of(digest, self.buckets), value) else None

    def finish_bundle(self) -> Iterator[Any]:
        return map(GlobalWindows.windowed_value, self._drain())

    def _drain(self) -> Iterator[Any]:
        for bucket, values in self.lists.drain():
            yield bucket, (self.kind, pack(values))


class Bucket(Generic[T]):
    """The values of one kind in a group. It can be iterated again, and holds only a small one."""

    def __init__(self, group: Iterable[Any], kind: str) -> None:
        self.group, self.kind = group, kind
        self.held: list[T] | None = []
        size = 0
        for packed in self.parts():
            size += len(packed)
            if size > HELD_BYTES:
                self.held = None
                break
            self.held += unpack(packed)

    def parts(self) -> Iterator[Packed]:
        return (packed for kind, packed in self.group if kind == self.kind)

    def lists(self) -> Iterable[list[T]]:
        return map(unpack, self.parts()) if self.held is None else [self.held]

    def __iter__(self) -> Iterator[T]:
        for values in self.lists():
            yield from values
