"""The columns of a local file that only a source's `where` reads."""

import re
from collections.abc import Iterator
from pathlib import Path

from rowpact.job.local_rows import file_rows
from rowpact.platforms.databricks.script import QUOTED
from rowpact.platforms.databricks.tables import DatabricksJob
from rowpact.runtime.core.columns import Column, Type
from rowpact.runtime.core.engine import RunStopped
from rowpact.runtime.core.variables import REFERENCE

NAME = re.compile(rf"`([^`]+)`|{QUOTED}|\b([A-Za-z_]\w*)\b(?!\s*\()")
# The contract gives them no type, so each gets the first that holds the most of its values.
TYPES: tuple[Type, ...] = ("integer", "number", "boolean", "date", "timestamp", "string")


def where_columns(job: DatabricksJob, path: Path) -> Iterator[tuple[Column, list[object]]]:
    """Each such column, with its value in every row of the file."""
    where = REFERENCE.sub("", job.target.where or "")
    declared = {column.name.lower() for column in job.input}
    words = {(quoted or plain).lower(): quoted or plain for quoted, plain in NAME.findall(where)}
    for word in (word for folded, word in words.items() if folded and folded not in declared):
        try:
            readings = [_read(path, Column(word, kind, nullable=True)) for kind in TYPES]
        except RunStopped:  # The file has no such column, so it may be a keyword.
            continue
        column, values = max(readings, key=lambda reading: _held(reading[1]))
        if _held(values):
            yield column, values


def _read(path: Path, column: Column) -> tuple[Column, list[object]]:
    rows = file_rows(path, [column])
    return column, [None if row.reject else row.values[column.name] for row in rows]


def _held(values: list[object]) -> int:
    return sum(value is not None for value in values)
