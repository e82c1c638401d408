"""What a ledger holds, wherever it is kept. docs/ledger.md describes the format."""

import json
from collections.abc import Iterable
from typing import NamedTuple

from .engine import Answer, Status, Task
from .fingerprint import answer_parameters, stated
from .identity import digest

# What a ledger's mark or label calls it: today's format, then the older one.
ROLES = ("ledger-v2", "ledger-v1")
# The namespace in which each target notes its last successful run.
RUNS = "runs"


class Entry(NamedTuple):
    """One reply of a model. An entry of format 1 has only the first four fields."""

    key: str  # The request's hash.
    at: float  # When the model replied, in seconds since 1970.
    text: str
    status: Status
    step: str = ""
    fingerprint: str = ""
    inputs: str = ""  # A hash of the step's name and of the values that its prompt used.
    source_rows: tuple[str, ...] = ()  # The identities of rows that the answer served.
    max_tokens: int | None = None
    finish_reason: str | None = None
    tokens_in: int = 0
    tokens_out: int = 0
    confidence: float | None = None

    @property
    def answer(self) -> Answer:
        return Answer(self.text, self.status, self.tokens_in, self.tokens_out, self.finish_reason)


class Namespaces(NamedTuple):
    """The parts of a ledger that hold one model's answers to one task."""

    current: str
    format_1: str  # Its hash also covers max_tokens. Nothing new is written there.

    @classmethod
    def of(cls, task: Task, model_identity: str) -> "Namespaces":
        shared = [task.format, task.schema, task.system, task.examples]
        return cls(
            current=digest(json.dumps([*shared, answer_parameters(task), model_identity])),
            format_1=digest(json.dumps([*shared, stated(task.parameters), model_identity])),
        )


class LastRun(NamedTuple):
    """What a run compares itself with, to explain its new calls and to see its source shrink."""

    sink: str
    source_rows: int
    fingerprints: dict[str, str]  # By step.

    @classmethod
    def of(cls, owner: str, entries: Iterable[Entry]) -> "LastRun | None":
        """`entries` are those of the namespace RUNS."""
        own = (entry for entry in entries if entry.key == digest(owner))
        entry = max(own, key=lambda entry: entry.at, default=None)
        return cls(**json.loads(entry.text)) if entry else None

    def entry(self, owner: str, at: float) -> Entry:
        return Entry(digest(owner), at, json.dumps(self._asdict()), "ok")
