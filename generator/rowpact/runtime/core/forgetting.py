"""Which entries of a ledger go when some source rows are forgotten."""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from .ledger import Entry, Erasure

# Reads a ledger's answers from the start, each with its namespace.
Answers = Callable[[], Iterable[tuple[str, Entry]]]


class Traces(NamedTuple):
    """Every entry of the requests that the forgotten rows made, by namespace and key."""

    entries: dict[tuple[str, str], list[Entry]]
    unnamed: int  # Answers to other requests that name no rows, and so may be the rows' too.

    @classmethod
    def find(cls, answers: Answers, source_rows: set[str], requests: Collection[str]) -> "Traces":
        """`requests` are keys that the rows are known to have, for entries that name no rows."""
        keys, named, nameless = set(requests), set(), set()
        for _, entry in answers():
            if not source_rows.isdisjoint(entry.source_rows):
                keys.add(entry.key)
            if not entry.source_rows:
                nameless.add(entry.key)
        entries: dict[tuple[str, str], list[Entry]] = {}
        for namespace, entry in answers():
            if entry.key in keys:
                entries.setdefault((namespace, entry.key), []).append(entry)
            elif entry.source_rows and entry.key in nameless:
                named.add(entry.key)
        return cls(entries, len(nameless - keys - named))

    @property
    def nameless_keys(self) -> set[str]:
        return {e.key for entries in self.entries.values() for e in entries if not e.source_rows}


class Outcome(NamedTuple):
    erasure: Erasure
    erased: int  # Answers.
    shared: int  # Answers that stay, because other rows use them too.

    def left(self, place: str, traces: Traces, remedy: str) -> list[str]:
        """What the user must know of the answers that stay in this place."""
        sentences = []
        if self.shared:
            sentences.append(
                f"{self.shared:,} answer(s) stay in {place}, as other rows use them too."
            )
        if traces.unnamed:
            sentences.append(
                f"{traces.unnamed:,} answer(s) in {place} do not say whose they are, and one to an "
                f"earlier prompt may be these rows'. To be sure, {remedy}."
            )
        return sentences


def plan_erasure(traces: Traces, source_rows: set[str], keys_of_others: Collection[str]) -> Outcome:
    """`keys_of_others` are those of `traces.nameless_keys` that other rows are known to use."""
    used_by_others = set(keys_of_others) | {
        key
        for (_, key), entries in traces.entries.items()
        if any(set(entry.source_rows) - source_rows for entry in entries)
    }
    erasure, erased, shared = Erasure(), set[tuple[float, str]](), set[tuple[float, str]]()
    # Entries that name the rows go last, so that they can lead a second attempt to the others.
    for (namespace, key), entries in sorted(traces.entries.items(), key=_names_rows):
        survivors = []
        for entry in entries:
            others = tuple(row for row in entry.source_rows if row not in source_rows)
            stays = bool(others) if entry.source_rows else key in used_by_others
            (shared if stays else erased).add((entry.at, entry.text))
            if stays:
                survivors.append(entry._replace(source_rows=others))
        if survivors != entries:
            erasure.add(namespace, key, dict.fromkeys(survivors))
    return Outcome(erasure, len(erased - shared), len(shared))


def _names_rows(trace: tuple[tuple[str, str], list[Entry]]) -> bool:
    _, entries = trace
    return any(entry.source_rows for entry in entries)
