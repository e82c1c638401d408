"""What a batch pipeline writes, and the limits that it keeps."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from ..core.columns import Column
from ..core.ledger import Entry, LastRun, Namespaces
from ..core.steps import Step
from .flags import Flags


class Sink(Protocol):
    """Somewhere that a run replaces whole. `str()` of it says where."""

    def check(self, owner: str, role: str) -> None:
        """Stop unless it is new or this pipeline's own. It writes nothing."""

    def claim(self, owner: str, role: str) -> None:
        """At launch: check it, and mark it as this pipeline's own."""

    def is_published(self) -> bool: ...

    def count_rows(self) -> int:
        """How many rows it holds. This may read them all."""

    def stage(self, records: Any, columns: Sequence[Column], run_id: str) -> Any:
        """Write (place, record) pairs out of readers' sight. Return receipts for `publish`."""

    def publish(self, receipts: list[Any], columns: Sequence[Column], run_id: str) -> None:
        """Replace the old content with what was staged. A runner may call this twice."""

    def discard(self, run_id: str) -> None: ...


class Ledger(Protocol):
    """`str()` of it says where it is."""

    @property
    def shared_with(self) -> tuple[str, ...]:
        """The other targets of the spec that record their answers here."""

    @property
    def most_keys(self) -> int:
        """How many keys `read` can look for. For more, reading everything is quicker."""

    def check(self, owner: str) -> None: ...

    def claim(self, owner: str) -> None:
        """At launch: check it, mark it, and bring one of format 1 up to date."""

    def read(self, keys: Any, namespaces: Namespaces) -> Any:
        """(entry, whether `eval` kept it) pairs. `keys` holds one set of keys, or None for all."""

    def record(self, namespace: str, entries: list[Entry], shard: str) -> Any:
        """Add entries for good. Return a receipt for `keep_only`."""

    def recall(self, namespace: str, shard: str | None = None) -> Iterable[Entry]:
        """The entries that were recorded for one shard, or in the whole namespace."""

    def reserve(self) -> AbstractContextManager[Callable[[], None]]:
        """Hold room for the answers in flight. Yield a function that frees it."""

    def keep_only(self, receipts: list[Any]) -> None: ...

    def compact(self, published: Any) -> None:
        """Add to the graph whatever tidying should follow the one element of `published`."""


@dataclass(frozen=True, kw_only=True)
class Batch:
    name: str
    input: Sequence[Column]
    steps: Sequence[Step]
    sink: Sink
    rejects: Sink
    ledger: Ledger
    max_calls: int
    max_reject_rate: float
    max_shrink: float
    allow_empty: bool = False
    limit: int | None = None


@dataclass
class Run:
    """Gathers, while the graph is built, what each transform hands on to later ones."""

    batch: Batch
    flags: Flags
    last_run: LastRun | None = None
    source_rows: Any = None  # A PCollection of one number.
    fingerprints: dict[str, str] = field(default_factory=dict)  # By step.
    tallies: list[Any] = field(default_factory=list)
    receipts: list[Any] = field(default_factory=list)  # Of the entries that a prune keeps.
