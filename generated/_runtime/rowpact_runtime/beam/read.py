"""Read files, in parallel where their format allows."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import apache_beam as beam

from ..core.columns import Column
from ..io.naming import data_files
from ..io.source import FileSource, Split
from .storage import files_under, open_file


class ReadFiles(beam.PTransform):
    def __init__(self, source: FileSource, columns: Sequence[Column]) -> None:
        super().__init__()
        self.source, self.columns = source, columns

    def expand(self, pipeline: Any) -> Any:
        # A wrong path or header stops the launch, before any worker starts.
        for split in list(_splits(_files(self.source)[0], self.source))[:1]:
            next(_rows(split, self.source, self.columns), None)
        return (
            pipeline
            | beam.Impulse()
            | "List" >> beam.FlatMap(lambda _, source: _files(source), self.source)
            | "Split" >> beam.FlatMap(_splits, self.source)
            | beam.Reshuffle()
            | "Parse" >> beam.FlatMap(_rows, self.source, self.columns)
        )


def _files(source: FileSource) -> list[tuple[str, int]]:
    sizes: dict[str, int] = {}

    def listing(path: str) -> Iterable[str]:
        sizes.update(found := files_under(path))
        return found

    return [(name, sizes[name]) for name in data_files(source.path, listing)]


def _splits(file: tuple[str, int], source: FileSource) -> Iterator[Any]:
    name, size = file
    for split in source.splits(name, size, open_file):
        yield tuple(split)


def _rows(split: Any, source: FileSource, columns: Sequence[Column]) -> Iterator[Any]:
    with open_file(split[0]) as stream:
        yield from source.read(Split(*split), stream, columns)
