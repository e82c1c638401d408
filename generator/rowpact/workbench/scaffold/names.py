"""Turn other people's names into those that a spec allows."""

import re
import unicodedata
from collections.abc import Iterable

from rowpact.runtime.core.columns import fold_name


def snake_case(text: str, fallback: str) -> str:
    """`fallback` stands in for a name with no Latin letter, and before one that opens with a digit."""
    latin = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    name = "_".join(re.findall("[a-z0-9]+", re.sub("(?<=[a-z])(?=[A-Z])", "_", latin).lower()))
    return (name if name[:1].isalpha() else f"{fallback}_{name}")[:60].rstrip("_")


def unused(name: str, taken: Iterable[str]) -> str:
    folded = set(map(fold_name, taken))
    options = (name if number == 1 else f"{name}_{number}" for number in range(1, len(folded) + 2))
    return next(option for option in options if fold_name(option) not in folded)


def column_names_for(headers: Iterable[str]) -> dict[str, str]:
    """A distinct column name for each header."""
    names: dict[str, str] = {}
    for header in headers:
        names[header] = unused(snake_case(header, "column"), names.values())
    return names
