"""Run variables: the values that a run is given, so that its code is the same every night."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Literal
from zoneinfo import ZoneInfo

from .columns import Column, Values
from .contract import Violation, conform
from .engine import RunStopped

VariableType = Literal["string", "integer", "date", "timestamp"]

REFERENCE = re.compile(r"\{\{\s*vars\.(\w+)\s*\}\}")
DAYS_AGO = {"today": 0, "yesterday": 1}
RANGE = ".."  # Between the first and the last day of a backfill.
MAX_CHARACTERS = 1000
INTEGER = re.compile("-?[0-9]{1,19}")
# Readers skip names that start with ., _ or ~$, and take %2F in a folder's name for a slash.
NOT_FOR_A_PATH = re.compile(r"^([._]|~\$)|[/\\*?\[%]")


@dataclass(frozen=True)
class Variable:
    name: str
    type: VariableType
    default: str | None = None  # As it would be typed.
    timezone: str = "UTC"  # Where `today` and `yesterday` are reckoned.
    in_path: bool = False  # Its value becomes part of a file's or a folder's name.

    def value(self, text: str, now: datetime | None = None) -> str | int:
        """The value that the text spells, in the form that a row's column of this type has."""
        if not text:
            raise RunStopped(f"the variable {self.name} is empty")
        if len(text) > MAX_CHARACTERS or not text.isprintable() or text != text.strip():
            raise RunStopped(
                f"the variable {self.name} must be one line of at most {MAX_CHARACTERS:,} "
                f"characters, with no white space around it (found {text[:80]!a})"
            )
        if self.type == "date" and text in DAYS_AGO:
            zone = UTC if self.timezone == "UTC" else ZoneInfo(self.timezone)
            today = (now or datetime.now(UTC)).astimezone(zone).date()
            return (today - timedelta(DAYS_AGO[text])).isoformat()
        if self.type == "date" and RANGE in text:
            raise RunStopped(
                f"the variable {self.name} takes one date here: only `rowpact run` takes a range"
            )
        if self.in_path and NOT_FOR_A_PATH.search(text) and self.type == "string":
            raise RunStopped(
                f"the variable {self.name} is part of a path, so it cannot start with ., _ or ~$, or "
                f"hold any of / \\ * ? [ % (found {text[:80]!r})"
            )
        is_integer = self.type == "integer" and INTEGER.fullmatch(text)
        try:
            value: str | int = conform(
                Column(self.name, self.type), int(text) if is_integer else text
            )
        except Violation as violation:
            raise RunStopped(f"the variable {violation.describe()}") from None
        return value


def assignments(arguments: Iterable[str]) -> dict[str, str]:
    """The text of each NAME=VALUE, by name."""
    given: dict[str, str] = {}
    for argument in arguments:
        name, equals, text = argument.partition("=")
        if not (name and equals):
            raise RunStopped(f"write --var NAME=VALUE, not --var {argument[:80]!a}")
        if name in given:
            raise RunStopped(f"the variable {name} is given twice")
        given[name] = text
    return given


def checked(
    variables: Sequence[Variable], given: Mapping[str, str], now: datetime | None = None
) -> Values:
    """The values of the variables that were given."""
    by_name = {variable.name: variable for variable in variables}
    for name in given:
        if name not in by_name:
            takes = ", ".join(by_name) or "none"
            raise RunStopped(f"this target uses no run variable {name[:80]!a}: it takes {takes}")
    return {name: by_name[name].value(text, now) for name, text in given.items()}


def resolve(variables: Sequence[Variable], given: Mapping[str, str]) -> Values:
    """The value of every variable, from the text that was given or else from its default."""
    defaults = {each.name: each.default for each in variables if each.default is not None}
    values = checked(variables, {**defaults, **given}, datetime.now(UTC))
    for variable in variables:
        if variable.name not in values:
            raise RunStopped(
                f"the variable {variable.name} has no default: "
                f"give it as --var {variable.name}={variable.type.upper()}"
            )
    return {variable.name: values[variable.name] for variable in variables}


def from_arguments(variables: Sequence[Variable], arguments: Iterable[str]) -> Values:
    return resolve(variables, assignments(arguments))


def filled(text: str, written: Callable[[str], str]) -> str:
    """The text with each {{ vars.NAME }} replaced by `written(NAME)`, which is not read again."""
    return REFERENCE.sub(lambda reference: written(reference[1]), text)


def filled_path(path: str, values: Values) -> str:
    return filled(path, lambda name: str(values[name]))
