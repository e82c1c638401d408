"""A folder that gains a file every few seconds."""

import sys
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import apache_beam as beam

from ...core.columns import Column
from ..folder import FileFormat
from ..storage import check_folder, claim_folder, write_file
from .watch import Watch

ROWS_A_FILE = 5000
WRITING_SECONDS = 300.0  # For the last windows to close and be written.


@dataclass(frozen=True)
class RollingFolder:
    path: str
    format: FileFormat
    window: float = 60
    max_bytes = sys.maxsize

    def check(self, owner: str, role: str, columns: Sequence[Column]) -> None:
        check_folder(self.path, [owner], [f"stream-{role}"])

    def prepare(self, owner: str, role: str, columns: Sequence[Column]) -> None:
        claim_folder(self.path, [owner], [f"stream-{role}"])

    def write(self, records: Any, columns: Sequence[Column], watch: Watch) -> Any:
        # The window runs on the clock. One on event time would drop the rows that come late.
        return (
            records
            | "Key" >> beam.Map(_keyed).with_output_types(tuple[int, Any])
            | "Window" >> beam.GroupIntoBatches(ROWS_A_FILE, self.window)
            | "Write" >> beam.FlatMap(_write, self, columns, watch)
        )

    def flush(self) -> None:
        """Wait for the rows of the open window. Raise if the folder cannot take them."""
        write_file(f"{self.path}/_writable", b"")
        time.sleep(self.window + WRITING_SECONDS)


def _keyed(record: Any) -> Any:
    return 0, record


def _write(group: Any, folder: RollingFolder, columns: Any, watch: Watch) -> list[Any]:
    name = time.strftime("part-%Y%m%dT%H%M%SZ-", time.gmtime()) + uuid.uuid4().hex[:12]
    _, records = group
    content = folder.format.encode(list(records), columns)
    watch.persist(partial(write_file, f"{folder.path}/{name}{folder.format.extension}", content))
    return []
