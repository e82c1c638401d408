"""A folder of part files, replaced whole. It is complete when it has _SUCCESS."""

import os
import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, Protocol

import apache_beam as beam

from ..core.columns import Column, Values
from ..core.engine import RunStopped
from .ownership import claim_folder
from .storage import delete, delete_folder, files_under, move, write_file

PART_SIZE = 64 * 2**20  # Roughly, in bytes of memory.


class FileFormat(Protocol):
    @property
    def extension(self) -> str: ...

    def encode(self, records: Sequence[Values], columns: Sequence[Column]) -> bytes: ...


@dataclass(frozen=True)
class Folder:
    path: str
    format: FileFormat

    def __str__(self) -> str:
        return self.path

    def claim(self, owner: str, role: str) -> None:
        claim_folder(self.path, owner, role)

    def stage(self, records: Any, columns: Sequence[Column], run_id: str) -> Any:
        return (
            records
            | beam.BatchElements(PART_SIZE, PART_SIZE, element_size_fn=_size, record_metrics=False)
            | beam.Map(lambda part: self._stage_part(part, columns, run_id))
        )

    def publish(self, receipts: list[Any], columns: Sequence[Column], run_id: str) -> None:
        staged = sorted(receipts) or [self._stage_part([], columns, run_id)]
        parts = [f"part-{run_id}-{n:05}{self.format.extension}" for n in range(len(staged))]
        present = {os.path.relpath(path, self.path) for path in files_under(self.path)}
        old = {name for name in present - set(parts) if name.startswith("part-")}
        moves = {s[1]: part for s, part in zip(staged, parts, strict=True) if part not in present}
        was_complete = "_SUCCESS" in present
        try:
            delete(self._paths(["_SUCCESS"] * was_complete))
            move(self._paths(moves), self._paths(moves.values()))
        except RunStopped:
            if was_complete:
                self._restore(parts)
            raise
        delete(self._paths(old))
        write_file(f"{self.path}/_SUCCESS", b"")
        self.discard(run_id)

    def discard(self, run_id: str) -> None:
        """Remove what this run staged, and what crashed runs left."""
        delete_folder(f"{self.path}/_staging")

    def _stage_part(self, part: list[Any], columns: Sequence[Column], run_id: str) -> Any:
        part = sorted(part, key=itemgetter(0))
        name = f"_staging/{run_id}-{uuid.uuid4().hex}"
        write_file(f"{self.path}/{name}", self.format.encode([r for _, r in part], columns))
        return part[0][0] if part else (), name

    def _restore(self, new_parts: list[str]) -> None:
        with suppress(RunStopped):
            delete(set(self._paths(new_parts)) & files_under(self.path).keys())
            write_file(f"{self.path}/_SUCCESS", b"")

    def _paths(self, names: Iterable[str]) -> list[str]:
        return [f"{self.path}/{name}" for name in names]


def _size(placed: Any) -> int:
    return 400 + _bytes(placed[1])


def _bytes(value: Any) -> int:
    if isinstance(value, dict):
        return sum(map(_bytes, value.values()))
    if isinstance(value, list) and value:
        return len(value) * _bytes(value[0])
    return 40 + (len(value) if isinstance(value, str) else 0)
