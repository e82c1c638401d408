"""What a batch pipeline writes, and the limits that it keeps."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from ..core.columns import Column
from ..core.ledger import Entry
from ..core.steps import Step
from .flags import Flags


class Destination(Protocol):
    """Somewhere that a run replaces whole. `str()` of it says where."""

    def claim(self, owner: str, role: str) -> None:
        """At launch: stop unless it is new or this pipeline's own."""

    def stage(self, records: Any, columns: Sequence[Column], run_id: str) -> Any:
        """Write (place, record) pairs out of readers' sight. Return receipts for `publish`."""

    def publish(self, receipts: list[Any], columns: Sequence[Column], run_id: str) -> None:
        """Replace the old content with what was staged. A runner may call this twice."""

    def discard(self, run_id: str) -> None: ...


class Ledger(Protocol):
    def claim(self, owner: str) -> None: ...

    def read(self, pipeline: Any, shelf: str) -> Any:
        """Every Entry on a shelf, as a PCollection."""

    def record(self, shelf: str, entries: list[Entry], lot: str) -> Any:
        """Add entries for good. Return a receipt for `keep_only`."""

    def recall(self, shelf: str, lot: str) -> Iterable[Entry]:
        """The entries that were recorded for one lot."""

    def keep_only(self, receipts: list[Any]) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Batch:
    name: str
    input: Sequence[Column]
    steps: Sequence[Step]
    sink: Destination
    rejects: Destination
    ledger: Ledger
    max_calls: int
    max_reject_rate: float
    allow_empty: bool = False


@dataclass(frozen=True)
class Run:
    """Gathers, while the graph is built, what the steps hand on to Publish."""

    batch: Batch
    flags: Flags
    tallies: list[Any] = field(default_factory=list)
    kept_answers: list[Any] = field(default_factory=list)
