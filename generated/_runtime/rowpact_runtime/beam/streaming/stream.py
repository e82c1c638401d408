"""What a streaming pipeline writes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ...core.columns import Column
from ...core.steps import Step
from ..dataflow_jobs import Jobs
from .watch import Watch


class Outlet(Protocol):
    """One that holds rows after their messages are acknowledged also has `flush`."""

    @property
    def max_bytes(self) -> int:
        """The size of the largest record that it takes, as JSON."""

    def prepare(self, owner: str, role: str, columns: Sequence[Column]) -> None:
        """At launch: stop unless it can take these columns."""

    def write(self, records: Any, columns: Sequence[Column], watch: Watch) -> Any:
        """Write the records. Return (record, why) for those that it cannot take."""


@dataclass(frozen=True, kw_only=True)
class Stream:
    name: str
    input: Sequence[Column]
    steps: Sequence[Step]
    sink: Outlet
    rejects: Outlet

    def watch(self, pipeline: Any) -> Watch:
        flushes = [outlet.flush for outlet in (self.sink, self.rejects) if hasattr(outlet, "flush")]
        return Watch(Jobs.of(pipeline.options), flushes)
