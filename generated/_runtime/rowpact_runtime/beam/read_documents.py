"""Read files that are one row each."""

from collections.abc import Iterator, Sequence
from typing import Any

import apache_beam as beam

from ..core.columns import Column
from ..io.documents import FIELDS, DocumentSource, usable_cores
from ..io.naming import printable
from ..io.renames import refuse_renames
from .storage import files_under, open_file

FILES_A_THREAD = 32


class ReadDocuments(beam.PTransform):
    """Files travel in groups, since a local runner has one thread and a group can use many."""

    def __init__(self, source: DocumentSource, columns: Sequence[Column]) -> None:
        super().__init__()
        self.source, self.columns = source, columns

    def expand(self, pipeline: Any) -> Any:
        # A wrong path or column stops the launch, before any worker starts.
        source, columns = self.source, self.columns
        files = source.files(files_under)
        given = source.from_folders(files[0], columns)
        source.require_columns(printable(files[0]), FIELDS, columns, given)
        refuse_renames(source, files, open_file, columns)
        return (
            pipeline
            | beam.Impulse()
            | "List" >> beam.FlatMap(_groups, source)
            | beam.Reshuffle()
            | "Parse" >> beam.FlatMap(_rows, source, columns)
        )


def _groups(_: Any, source: DocumentSource) -> Iterator[Any]:
    # Beam cannot encode text that is not UTF-8, and a file's name need not be.
    names = [file.encode(errors="surrogateescape") for file in source.files(files_under)]
    size = FILES_A_THREAD * (source.threads or usable_cores())
    return (names[start : start + size] for start in range(0, len(names), size))


def _rows(names: Any, source: DocumentSource, columns: Sequence[Column]) -> Iterator[Any]:
    files = [name.decode(errors="surrogateescape") for name in names]
    return source.read_all(files, open_file, columns)
