"""A ledger in a folder. Files are only ever added, since an object store cannot append."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import apache_beam as beam

from ..core.ledger import ROLE, Entry, decode_entries, encode_entries
from .ownership import claim_folder
from .storage import delete, delete_empty_folders, files_under, open_file, write_file


@dataclass(frozen=True)
class FileLedger:
    path: str

    def __str__(self) -> str:
        return self.path

    def claim(self, owner: str) -> None:
        claim_folder(self.path, owner, ROLE)

    def read(self, pipeline: Any, shelf: str) -> Any:
        return (
            pipeline
            | "Open ledger" >> beam.Impulse()
            | "List ledger" >> beam.FlatMap(lambda _: _answer_files(f"{self.path}/{shelf}"))
            | "Spread ledger" >> beam.Reshuffle()
            | "Read ledger" >> beam.FlatMap(_entries)
        )

    def record(self, shelf: str, entries: list[Entry], lot: str) -> str:
        path = f"{self.path}/{shelf}/{lot}/answers-{uuid.uuid4().hex}.jsonl"
        write_file(path, encode_entries(entries))
        return path

    def recall(self, shelf: str, lot: str) -> Iterator[Entry]:
        for path in _answer_files(f"{self.path}/{shelf}/{lot}"):
            yield from _entries(path)

    def keep_only(self, receipts: list[Any]) -> None:
        kept = {_name(receipt) for receipt in receipts}
        delete(path for path in _answer_files(self.path) if _name(path) not in kept)
        delete_empty_folders(self.path)


def _name(path: str) -> str:
    return path.replace("\\", "/").rsplit("/", 1)[-1]


def _answer_files(folder: str) -> list[str]:
    return [path for path in files_under(folder) if _name(path).startswith("answers-")]


def _entries(path: str) -> Iterator[Any]:
    with open_file(path) as stream:
        yield from decode_entries(stream.read().splitlines())
