"""Print the output as JSON lines, in the source's order, once the run has passed its checks."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from ..core.columns import Column
from ..io.jsonl_format import Jsonl


@dataclass(frozen=True)
class Stdout:
    def __str__(self) -> str:
        return "stdout"

    def check(self, owner: str, role: str) -> None:
        """There is nothing to replace."""

    def claim(self, owner: str, role: str) -> None:
        """There is nothing to mark."""

    def is_published(self) -> bool:
        return False

    def count_rows(self) -> int:
        return 0

    def stage(self, records: Any, columns: Sequence[Column], run_id: str) -> Any:
        return records

    def publish(self, receipts: list[Any], columns: Sequence[Column], run_id: str) -> None:
        records = [record for _, record in sorted(receipts, key=itemgetter(0))]
        sys.stdout.buffer.write(Jsonl().encode(records, columns))
        sys.stdout.flush()

    def discard(self, run_id: str) -> None:
        """Nothing was written."""
