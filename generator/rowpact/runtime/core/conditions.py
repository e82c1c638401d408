"""The conditions of `when` and `keep`, and the dotted paths by which they name a value."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any

from .columns import Type, Values


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """All of its tests must hold. A null is within no bound, and is excluded only if listed."""

    type: Type
    at_least: Any = None
    at_most: Any = None
    above: Any = None
    below: Any = None
    excluded: tuple[Any, ...] = ()
    is_null: bool | None = None

    def __contains__(self, value: Any) -> bool:
        if value in self.excluded or self.is_null not in (None, value is None):
            return False
        if (self.at_least, self.at_most, self.above, self.below) == (None, None, None, None):
            return True
        if value is None:
            return False
        ordered = self._ordered
        return (
            (self.at_least is None or ordered(value) >= ordered(self.at_least))
            and (self.at_most is None or ordered(value) <= ordered(self.at_most))
            and (self.above is None or ordered(value) > ordered(self.above))
            and (self.below is None or ordered(value) < ordered(self.below))
        )

    def _ordered(self, value: Any) -> Any:
        """Decimals and timestamps are held as text, which sorts in another order."""
        if self.type == "decimal":
            return Decimal(value)
        return datetime.fromisoformat(value) if self.type == "timestamp" else value


# By path, such as `risk.severity`: the values that it may have, or a comparison.
Conditions = Mapping[str, tuple[Any, ...] | Comparison]


def holds(conditions: Conditions, row: Values) -> bool:
    return all(value_at(row, path.split(".")) in allowed for path, allowed in conditions.items())


def value_at(value: Any, names: Sequence[str]) -> Any:
    """Follow the names into objects. Every field of a null object is null."""
    for name in names:
        if value is None:
            break
        value = value[name]
    return value


def column_of(path: str) -> str:
    return path.partition(".")[0]
