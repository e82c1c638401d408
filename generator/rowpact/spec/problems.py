"""What is wrong with a spec, and where."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import NamedTuple

KeyPath = tuple[str | int, ...]


class Problem(NamedTuple):
    path: KeyPath
    message: str
    warning: bool = False
    at_key: bool = False  # Point at the key and not at its value.


class Diagnostic(NamedTuple):
    file: str
    line: int
    column: int
    message: str
    warning: bool = False

    def __str__(self) -> str:
        message = f"warning: {self.message}" if self.warning else self.message
        return f"{self.file}:{self.line}:{self.column}: {message}"


class SpecError(Exception):
    def __init__(self, diagnostics: Iterable[Diagnostic]) -> None:
        self.diagnostics = sorted(set(diagnostics))
        super().__init__("\n".join(map(str, self.diagnostics)))


def closest(word: object, choices: Iterable[str]) -> str | None:
    by_lower = {choice.lower(): choice for choice in choices}
    matches = get_close_matches(str(word)[:100].strip().lower(), by_lower, n=1, cutoff=0.7)
    return by_lower[matches[0]] if matches else None


def suggest(word: object, choices: Iterable[str]) -> str:
    """The likely fix for a word that is not among the choices, to end a message with."""
    options = list(choices)
    if match := closest(word, options):
        return f"did you mean `{match}`?"
    if not options:
        return "there are none to choose from"
    return "use one of " + ", ".join([*options[:24], "..."] if len(options) > 24 else options)
