"""Read Parquet, a row group at a time."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from ..core.columns import Column
from ..core.engine import RunStopped
from ..core.rows import Place, Row, checked_row
from .source import FileSource, Opener, Split


@dataclass(frozen=True)
class ParquetSource(FileSource):
    def splits(self, name: str, size: int, open_file: Opener) -> Iterable[Split]:
        with open_file(name) as stream, _opened(name, stream) as file:
            return [Split(name, group, group + 1) for group in range(file.num_row_groups)]

    def _rows(self, split: Split, stream: IO[bytes], columns: Sequence[Column]) -> Iterator[Row]:
        with _opened(split.name, stream) as file:
            names = file.schema_arrow.names
            found = self._find_columns(split.name, names, columns)
            if missing := [column.name for column in columns if column.name not in found]:
                raise self._missing(split.name, missing, names)
            groups = range(split.start, split.end or file.num_row_groups)
            number = sum(file.metadata.row_group(group).num_rows for group in range(split.start))
            wanted = sorted({names[position] for position in found.values()})
            for batch in file.iter_batches(2048, groups, wanted):
                for record in batch.to_pylist():
                    number += 1
                    values = {name: record[names[position]] for name, position in found.items()}
                    place = Place(split.name, 0, "row", number)
                    yield checked_row(columns, values, place, self.spelling)


@contextmanager
def _opened(name: str, stream: IO[bytes]) -> Iterator[Any]:
    try:
        yield pq.ParquetFile(stream)
    except pa.ArrowException as error:
        raise RunStopped(f"{name} is damaged or is not Parquet: {error}") from None
