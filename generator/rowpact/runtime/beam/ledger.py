"""A ledger in a folder. Files are only ever added or deleted, since an object store cannot append."""

import os
import tempfile
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import Any

import apache_beam as beam

from ..core.engine import RunStopped
from ..core.ledger import ROLES, Entry, Namespaces
from ..io.ledger_files import (
    AnswerFile,
    answer_files,
    encode_entries,
    eval_folders,
    index_path,
    indexed,
    new_file,
    read_entries,
)
from .storage import (
    check_folder,
    claim_folder,
    delete,
    delete_empty_folders,
    explained,
    files_under,
    open_file,
    read_file,
    write_file,
)

RESERVE_BYTES = 8 * 2**20
# Compaction merges new files, and indexed ones under the first size, up to the second size.
SMALL_BYTES = 8 * 2**20
MERGED_BYTES = 64 * 2**20
READING_THREADS = 16


@dataclass(frozen=True)
class FileLedger:
    path: str
    shared_with: tuple[str, ...] = ()
    most_keys = 200_000

    def __str__(self) -> str:
        return self.path

    def check(self, owner: str) -> None:
        check_folder(self.path, (owner, *self.shared_with), ROLES)

    def claim(self, owner: str) -> None:
        claim_folder(self.path, (owner, *self.shared_with), ROLES)

    def read(self, keys: Any, namespaces: Namespaces) -> Any:
        return (
            keys
            | "List" >> beam.FlatMap(lambda _: self._files_to_read(namespaces))
            | beam.Reshuffle()
            | "Read" >> beam.FlatMap(_found, beam.pvalue.AsSingleton(keys))
        )

    def record(self, namespace: str, entries: list[Entry], shard: str) -> str:
        path = new_file(f"{self.path}/{namespace}/{shard}")
        write_file(path, encode_entries(entries))
        return path

    def recall(self, namespace: str, shard: str | None = None) -> Iterator[Entry]:
        for file in _files(self.path, f"{namespace}/{shard}" if shard else namespace):
            yield from _entries(file, None)

    @contextmanager
    def reserve(self) -> Iterator[Callable[[], None]]:
        """A full disk stops the run here. One that fills later has this file's room to spare."""
        if "://" in self.path:
            yield lambda: None
            return
        with explained("write", self.path):
            spare = tempfile.TemporaryFile(dir=self.path, buffering=0, prefix=".")  # noqa: SIM115
        with spare:
            with explained("write", self.path):
                while spare.tell() < RESERVE_BYTES:
                    spare.write(bytes(RESERVE_BYTES - spare.tell()))
            yield spare.close

    def keep_only(self, receipts: list[Any]) -> None:
        kept = {os.path.basename(receipt) for receipt in receipts}
        _remove([file for file in _files(self.path) if os.path.basename(file.path) not in kept])
        delete_empty_folders(self.path)

    def compact(self, published: Any) -> None:
        (
            published
            | "Plan compaction" >> beam.FlatMap(lambda _: _groups_to_merge(_files(self.path)))
            | "Spread compaction" >> beam.Reshuffle()
            | "Compact" >> beam.Map(self._merge)
        )

    def _files_to_read(self, namespaces: Namespaces) -> Iterator[tuple[AnswerFile, bool]]:
        """Each with whether `eval` kept it."""
        for namespace in namespaces:
            yield from ((file, False) for file in _files(self.path, namespace))
        if "://" not in self.path:
            for folder, namespace in eval_folders(namespaces):
                yield from ((file, True) for file in _files(folder, namespace))

    def _merge(self, files: Any) -> None:
        """The old files go last, so at every moment each answer is in at least one file."""
        path = new_file(f"{self.path}/{files[0].namespace}")
        try:
            with ThreadPoolExecutor(READING_THREADS) as threads:
                content, index = indexed(threads.map(read_file, [file.path for file in files]))
            write_file(path, content, durable=True)
            write_file(index_path(path), index)
        except RunStopped:
            # The disk is full, or a runner is repeating this. The output is published already.
            with suppress(RunStopped):
                delete(files_under(path))
            return
        _remove(files)
        delete_empty_folders(f"{self.path}/{files[0].namespace}")


def _files(ledger: str, within: str = "") -> list[AnswerFile]:
    return answer_files(ledger, files_under(f"{ledger}/{within}" if within else ledger))


def _entries(file: AnswerFile, keys: Collection[str] | None) -> Iterator[Entry]:
    index = read_file(file.index_path) if file.has_index and keys is not None else b""
    with open_file(file.path) as stream:
        yield from read_entries(stream, file.size, index, keys)


def _found(listed: Any, keys: Any) -> Iterator[Any]:
    file, is_from_eval = listed
    return ((entry, is_from_eval) for entry in _entries(file, keys))


def _groups_to_merge(files: list[AnswerFile]) -> Iterator[Any]:
    loose = sorted(file for file in files if not file.has_index or file.size < SMALL_BYTES)
    for _, members in groupby(loose, attrgetter("namespace")):
        groups: list[list[AnswerFile]] = [[]]
        size = 0
        for file in members:
            if size and size + file.size > MERGED_BYTES:
                groups.append([])
                size = 0
            groups[-1].append(file)
            size += file.size
        yield from (group for group in groups if not all(file.has_index for file in group))


def _remove(files: list[AnswerFile]) -> None:
    delete([*(file.index_path for file in files if file.has_index), *(file.path for file in files)])
