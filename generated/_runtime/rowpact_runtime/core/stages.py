"""The steps that change the number of rows: `explode`, `keep`, `collect`, and what `split` shares.

Each has `run`, which takes rows in any state and counts what it did. Rejected and dropped rows pass
through, so every source row is still accounted for at the end.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from .columns import Values
from .conditions import Conditions, holds, value_at
from .identity import digest
from .rows import DROPPED, HELD, Place, Row, rejected
from .steps import Reject

MOST_PIECES = 100_000  # That one step may make of one row.


class RowStep(Protocol):
    """A step that asks no model."""

    @property
    def name(self) -> str: ...

    def run(self, rows: Iterable[Row], counts: Counter[str]) -> Iterator[Row]: ...


class TooManyPieces(Exception):
    pass


@dataclass(frozen=True, kw_only=True)
class FanOut:
    """Makes one row for each part of a column's value."""

    kind: ClassVar[str]
    name: str
    column: str
    into: str
    key: tuple[str, ...] = ()  # The names of the input's key columns.
    leaves_behind: tuple[str, ...] = ()  # The columns that no piece needs.
    # If a `collect` follows, the source row is held for it, without these columns.
    holds_without: tuple[str, ...] | None = None

    @property
    def index(self) -> str:
        return f"{self.into}_index"

    def parts(self, value: Any) -> Sequence[Any]:
        """The parts of a value that is not null. It raises TooManyPieces past MOST_PIECES."""
        raise NotImplementedError

    def run(self, rows: Iterable[Row], counts: Counter[str]) -> Iterator[Row]:
        for row in rows:
            if row.is_live:
                yield from self._rows_of(row, counts)
            else:
                yield row

    def _rows_of(self, row: Row, counts: Counter[str]) -> Iterator[Row]:
        value = row.values[self.column]
        try:
            parts = [] if value is None else self.parts(value)
        except TooManyPieces:
            detail = f"{self.column} has more than {MOST_PIECES:,} pieces, the most for one row"
            yield rejected(row, Reject(self.name, "too_many_pieces", detail))
            return
        counts[f"passed.{self.name}"] += len(parts)
        if self.holds_without is not None:
            yield row._replace(values=_without(row.values, self.holds_without), aside=HELD)
        elif not parts:
            yield dropped(row, self.key)
        elif not row.piece:
            counts["rows_in"] += 1  # The source row itself goes no further, to be counted there.
        shared = _without(row.values, (self.column, *self.leaves_behind))
        whole = row.piece or self._source_sample(row)
        repeats: Counter[str] = Counter()
        for index, part in enumerate(parts):
            content = digest(part if isinstance(part, str) else ascii(part))
            piece = f"{whole}/{content}-{repeats[content]}"
            repeats[content] += 1
            values = shared | {self.into: part, self.index: index}
            place = row.place._replace(indexes=(*row.place.indexes, index))
            yield Row(values, place, None, row.identity, row.copy, piece)

    def _source_sample(self, row: Row) -> str:
        return f"{row.identity}-{row.copy}"


@dataclass(frozen=True, kw_only=True)
class Explode(FanOut):
    kind: ClassVar[str] = "explode"

    def parts(self, value: list[Any]) -> list[Any]:
        if len(value) > MOST_PIECES:
            raise TooManyPieces
        return value


@dataclass(frozen=True, kw_only=True)
class Keep:
    kind: ClassVar[str] = "keep"
    name: str
    conditions: Conditions
    key: tuple[str, ...] = ()

    def run(self, rows: Iterable[Row], counts: Counter[str]) -> Iterator[Row]:
        for row in rows:
            if not row.is_live:
                yield row
            elif holds(self.conditions, row.values):
                counts[f"passed.{self.name}"] += 1
                yield row
            else:
                yield dropped(row, self.key)


@dataclass(frozen=True, kw_only=True)
class Collect:
    kind: ClassVar[str] = "collect"
    name: str
    arrays: Mapping[str, str]  # For each new column, the path of its items in a piece.

    def run(self, rows: Iterable[Row], counts: Counter[str]) -> Iterator[Row]:
        """Each held row must come just before its pieces, and those in order."""
        held: Row | None = None
        pieces: list[Row] = []
        for row in rows:
            if row.piece:
                # A piece that was rejected before an earlier `collect` has no held row.
                if held and (row.is_live or _source(row) == _source(held)):
                    pieces.append(row)
                if not row.is_live:
                    yield row
                continue
            if held:
                yield self._whole(held, pieces, counts)
            held, pieces = (row if row.aside == HELD else None), []
            if not held:
                yield row
        if held:
            yield self._whole(held, pieces, counts)

    def _whole(self, held: Row, pieces: list[Row], counts: Counter[str]) -> Row:
        counts[f"passed.{self.name}"] += 1
        if rejects := [piece.reject for piece in pieces if piece.reject]:
            first = rejects[0]
            detail = (
                f"{len(rejects):,} of its pieces were rejected, "
                f"the first by step {first.step} as {first.reason}"
            )
            return rejected(held, Reject(self.name, "incomplete", detail))
        kept = [piece.values for piece in pieces if not piece.aside]
        arrays = {
            name: [value_at(values, path.split(".")) for values in kept]
            for name, path in self.arrays.items()
        }
        return held._replace(values=held.values | arrays, aside="")


def dropped(row: Row, key: Sequence[str]) -> Row:
    return row._replace(values={name: row.values[name] for name in key}, aside=DROPPED)


def source_place(row: Row) -> Place:
    return row.place._replace(indexes=())


def _source(row: Row) -> tuple[str, int, Place]:
    return row.identity, row.copy, source_place(row)


def _without(values: Values, names: Sequence[str]) -> Values:
    return {name: value for name, value in values.items() if name not in names}
