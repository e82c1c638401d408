"""What a Delta source and a Delta sink share: opening a table, and its dialect of SQL."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import date
from typing import Any

import pyarrow as pa
from deltalake import DeltaTable
from deltalake.exceptions import DeltaError

from ..core.engine import RunStopped


def address(path: str) -> str:
    return path if "://" in path else os.path.abspath(path)


def find(path: str) -> DeltaTable | None:
    """The table's newest version, or None if nothing has been committed there."""
    if "://" not in path and not os.path.isdir(f"{path}/_delta_log"):
        return None
    return DeltaTable(address(path)) if DeltaTable.is_deltatable(address(path)) else None


def arrow_schema(table: DeltaTable) -> Any:
    return pa.schema(table.schema().to_arrow())


def batches(
    table: DeltaTable, names: Sequence[str], where: str | None = None, size: int = 8192
) -> Iterator[Any]:
    """Some columns of the rows that match, from only the files whose statistics allow a match."""
    schema = pa.schema([arrow_schema(table).field(name) for name in names])
    # One thread gives the same order every time, and holds few batches.
    settings = {
        "datafusion.execution.target_partitions": 1,
        "datafusion.execution.batch_size": size,
    }
    for batch in table.scan(list(names), where, settings):
        # A scan gives text as views, for which Arrow has no joins.
        yield pa.record_batch(batch).cast(schema)


def quoted(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def literal(value: str | int | date) -> str:
    """In this dialect a backslash is an ordinary character."""
    if isinstance(value, int):
        return f"({value})" if value < 0 else str(value)
    if isinstance(value, date):
        return f"DATE '{value.isoformat()}'"
    return "'" + value.replace("'", "''") + "'"


@contextmanager
def explained(action: str, path: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # deltalake raises a bare Exception for some failures.
        from_library = isinstance(error, DeltaError | OSError | pa.ArrowException)
        if not from_library and type(error) is not Exception:
            raise
        cause = " ".join(str(error).split())[:500]
        raise RunStopped(f"cannot {action} the Delta table {path}: {cause}") from error
