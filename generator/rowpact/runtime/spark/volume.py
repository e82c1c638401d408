"""Read the files of a volume as rows, with the reader that Beam uses.

Spark's own reader of whole files would skip an empty one in silence.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from ..core.columns import Column, Values
from ..core.rows import Row
from ..io.documents import DocumentSource
from ..io.naming import local_files
from ..io.parquet_format import arrow_array
from .executors import UNREAD, Batches, on_executors, with_nulls

FILES_A_TASK = 8
MOST_TASKS = 4096


def read_files(spark: SparkSession, source: DocumentSource, columns: Sequence[Column]) -> DataFrame:
    """One row for each file. `_unread` says what is wrong with a file that gives no good row."""
    files = source.files(local_files)
    tasks = min(1 + len(files) // FILES_A_TASK, MOST_TASKS)
    listed = spark.createDataFrame([(file,) for file in files], "_file STRING").repartition(tasks)
    # Spark already runs a task on each core.
    read = partial(_read, replace(source, threads=1), columns)
    return on_executors(listed, read, with_nulls(listed, (*columns, UNREAD)).drop("_file").schema)


def _read(source: DocumentSource, columns: Sequence[Column], batches: Batches) -> Batches:
    every = (*columns, UNREAD)
    for batch in batches:
        for row in source.read_all(batch["_file"].to_pylist(), partial(open, mode="rb"), columns):
            values = _values(row, columns)
            arrays = [arrow_array(column, [values.get(column.name)]) for column in every]
            yield pa.RecordBatch.from_arrays(arrays, [column.name for column in every])


def _values(row: Row, columns: Sequence[Column]) -> Values:
    if not row.reject:
        return row.values
    # A rejected row holds its values as they were found, which only a string column can store.
    texts = {c.name: row.values.get(c.name) for c in columns if c.type == "string"}
    return texts | {UNREAD.name: row.reject.detail}
