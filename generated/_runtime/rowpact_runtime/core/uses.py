"""Which answers the published rows use, where no single run reads all of those rows.

That is so for a sink that merges or has partitions, and for a ledger that targets share. There each
run notes the requests of its rows before it publishes, and notes afterwards that it has published.
"""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from .engine import RunStopped
from .identity import digest
from .ledger import USES, Entry, Erasure, LastRun

# A note has this much of each hash. A collision only keeps an answer that could have gone.
SHORT = 16
USES_A_NOTE = 10_000


class Use(NamedTuple):
    key: str  # Of the request.
    source_row: str


class Note(NamedTuple):
    """Some of a run's uses or, with no namespace, the word that the run has published."""

    run: str
    started: float
    scope: str  # The output, or the partition, that the run writes.
    by_row: bool  # The run replaces only the source rows that it reads.
    namespace: str = ""
    uses: Sequence[Use] = ()

    @classmethod
    def of(cls, entry: Entry) -> "Note":
        fields = json.loads(entry.text)
        return cls(**fields | {"uses": [Use(*use.split(":")) for use in fields["uses"].split()]})

    def entry(self) -> Entry:
        uses = " ".join(f"{key[:SHORT]}:{source_row[:SHORT]}" for key, source_row in self.uses)
        text = json.dumps(self._asdict() | {"uses": uses})
        return Entry(digest(text), self.started, text, "ok")


def check_sharers(ledger: str, sharers: Sequence[str], runs: Sequence[LastRun]) -> None:
    """Stop a prune unless each of the ledger's other targets has noted its uses."""
    for sharer in sharers:
        last = next((run for run in runs if run.owner == sharer), None)
        if not (last and last.notes_uses):
            raise RunStopped(
                f"--prune cannot know which answers {sharer} uses, which shares {ledger}: "
                "run that target once first"
            )


def has_unnoted(last: LastRun | None, has_format_1: bool) -> bool:
    """Whether a sink that keeps earlier runs has answers in its ledger that no note accounts for."""
    return (last.has_unnoted or not last.notes_uses) if last else has_format_1


def unnoted_refusal(ledger: str) -> str:
    return (
        f"--prune cannot know which answers of the earlier output, in {ledger}, the nights still "
        "to be run will need. Once this sink has all of those rows, run once with --prune "
        "--allow-shrink"
    )


def unused(notes: Iterable[Entry], answers: Iterable[tuple[str, Entry]]) -> Erasure:
    """The answers that no published or rejected row uses, and the notes that say nothing now."""
    by_key = {entry.key: Note.of(entry) for entry in notes}
    replaced_at = _replacement_times(list(by_key.values()))
    erasure, used = Erasure(), defaultdict(set)
    for key, note in by_key.items():
        standing = [
            use.key for use in note.uses if note.started >= replaced_at[_unit(note, use.source_row)]
        ]
        used[note.namespace].update(standing)
        if note.uses and not standing:
            erasure.add(USES, key)
    for namespace, entry in answers:
        if entry.key[:SHORT] not in used[namespace]:
            erasure.add(namespace, entry.key)
    return erasure


def erase_uses(erasure: Erasure, notes: Iterable[Entry], source_rows: Collection[str]) -> None:
    """Add to `erasure` all that the notes say of these source rows."""
    short = {source_row[:SHORT] for source_row in source_rows}
    for entry in notes:
        if any(source_row in entry.text for source_row in short):
            note = Note.of(entry)
            uses = [use for use in note.uses if use.source_row not in short]
            erasure.add(USES, entry.key, [note._replace(uses=uses).entry()] if uses else [])


def _replacement_times(notes: list[Note]) -> dict[tuple[str, str], float]:
    """When the last run that published each unit started. Earlier uses there are replaced.

    Later runs' uses stand too: such a run may be under way, or may have written its rejects.
    """
    published = {note.run for note in notes if not note.namespace}
    times: dict[tuple[str, str], float] = defaultdict(float)
    for note in (note for note in notes if note.run in published):
        source_rows = [use.source_row for use in note.uses] if note.by_row else [""]
        for unit in (_unit(note, source_row) for source_row in source_rows):
            times[unit] = max(times[unit], note.started)
    return times


def _unit(note: Note, source_row: str) -> tuple[str, str]:
    """What a run replaces whole."""
    return note.scope, source_row if note.by_row else ""
