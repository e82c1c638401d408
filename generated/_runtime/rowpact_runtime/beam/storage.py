"""Beam's file systems, with paths that are never read as patterns."""

import glob
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import IO

from apache_beam.io.filesystem import CompressionTypes
from apache_beam.io.filesystems import FileSystems

from ..core.engine import RunStopped
from ..io.naming import local_files

PLAIN = CompressionTypes.UNCOMPRESSED


def files_under(path: str) -> dict[str, int]:
    """The size of one file, or of each file in a folder at any depth."""
    with explained("list", path):
        if "://" not in path:
            return local_files(path)
        (result,) = FileSystems.match([glob.escape(path) + "/**" * (not FileSystems.exists(path))])
    return {file.path: file.size_in_bytes for file in result.metadata_list if file.path[-1] != "/"}


@contextmanager
def open_file(path: str) -> Iterator[IO[bytes]]:
    with explained("read", path), FileSystems.open(path, compression_type=PLAIN) as stream:
        yield stream


def write_file(path: str, content: bytes) -> None:
    with explained("write", path), FileSystems.create(path, compression_type=PLAIN) as stream:
        stream.write(content)


def move(sources: list[str], destinations: list[str]) -> None:
    if sources:
        with explained("move", sources[0]):
            FileSystems.rename(sources, destinations)


def delete(paths: Iterable[str]) -> None:
    if patterns := [glob.escape(path) for path in paths]:
        with explained("delete", patterns[0]):
            FileSystems.delete(patterns)


def delete_folder(path: str) -> None:
    delete([path] if os.path.isdir(path) else files_under(path))


def delete_empty_folders(path: str) -> None:
    for folder, _, _ in os.walk(path, topdown=False):
        with suppress(OSError):
            os.rmdir(folder)


@contextmanager
def explained(action: str, path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunStopped(f"cannot {action} {path}: {error.strerror or error}") from error
