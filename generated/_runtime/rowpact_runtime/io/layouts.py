"""The names and rules of a folder that holds partitions or a Delta table."""

from ..core.rows import Row, rejected
from ..core.steps import Reject

CONTRACT = "_contract"  # In the sink's folder, if it keeps earlier rows.
SOURCE_ROWS = "_source_rows"  # In a partition: how many it was made from.


def delta_role(role: str, merges: bool) -> str:
    return f"{role}-delta-merge" if merges else f"{role}-delta"


def partitioned_role(role: str, column: str, file_type: str) -> str:
    """Readers open the partitions as one data set, so the mark fixes their format too."""
    return f"{role}-by-{column}-as-{file_type}"


def partition_folder(column: str, value: str | int) -> str:
    return f"{column}={str(value).replace('=', '%3D')}"


def within_partition(row: Row, column: str, value: str | int) -> Row:
    """Reject the row if it belongs to another partition."""
    if row.reject or row.values[column] == value:
        return row
    found = "null" if row.values[column] is None else str(row.values[column])[:80]
    detail = f"{row.place}: {column} is {found}, and this run replaces {column}={value}"
    return rejected(row, Reject(None, "sink", detail))
