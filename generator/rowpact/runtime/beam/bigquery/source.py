"""A table or view as the source."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import apache_beam as beam

from ...core.columns import Column, Values
from ...core.identity import digest
from ...core.rows import Place, Row, checked_row
from ...io.source import FileSource
from .clients import client_for
from .reading import ReadRecords, Selection
from .schema import unwrapped


@dataclass(frozen=True)
class TableSource(FileSource):
    """`path` is the table. Its names and spellings are matched as a file's are."""

    where: str | None = None
    limit: int | None = None

    def fields_for(self, columns: Sequence[Column]) -> dict[str, str]:
        names = [field.name for field in client_for(self.path).get_table(self.path).schema]
        found = self.find_columns(self.path, names, columns)
        if missing := [
            column
            for column in columns
            if column.name not in found and column.name not in self.may_lack
        ]:
            raise self.no_column(self.path, missing, names, columns)
        return {name: names[position] for name, position in found.items()}

    def row(self, record: Values, fields: dict[str, str], columns: Sequence[Column]) -> Row:
        found = {c.name: unwrapped(c, record[fields[c.name]]) for c in columns if c.name in fields}
        # A table has no order, so a hash stands in for the row's number.
        telling = [found[column.name] for column in columns if column.key] or [*found.values()]
        place = Place(self.path, 0, "row with hash", int(digest(ascii(telling))[:15], 16))
        return checked_row(columns, found, place, self.spelling)


class ReadTable(beam.PTransform):
    def __init__(self, source: TableSource, columns: Sequence[Column]) -> None:
        super().__init__()
        self.source, self.columns = source, columns

    def expand(self, pipeline: Any) -> Any:
        source, fields = self.source, self.source.fields_for(self.columns)
        keys = [fields[column.name] for column in self.columns if column.key]
        selection = Selection(
            source.path, sorted({*fields.values()}), source.where, source.limit, keys
        )
        selection.streams(dry_run=True)  # A wrong `where` stops the launch.
        records = pipeline | ReadRecords(selection)
        return records | "Check" >> beam.Map(_row, source, fields, self.columns)


def _row(record: Any, source: TableSource, fields: Any, columns: Any) -> Any:
    return source.row(record, fields, columns)
