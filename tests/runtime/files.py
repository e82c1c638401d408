"""Files in memory, and what the readers make of them."""

import io
from contextlib import nullcontext

import pyarrow as pa
import pyarrow.parquet as pq

from rowpact.runtime.core.columns import Column
from rowpact.runtime.io.renames import refuse_renames

COLUMNS = (Column("id", "string"), Column("review_text", "string"))


def read(source, content, columns=COLUMNS, name="f"):
    """Each row's values, or its reject's detail."""
    return read_all(source, {name: content}, columns)


def read_all(source, files, columns):
    def open_file(name):
        content = files[name]
        return nullcontext(io.BytesIO(content.encode() if isinstance(content, str) else content))

    refuse_renames(source, list(files), open_file, columns)
    rows = []
    for name, content in files.items():
        for split in source.splits(
            name, len(content.encode() if isinstance(content, str) else content), open_file
        ):
            with open_file(name) as stream:
                rows += source.read(split, stream, columns)
    return [row.reject.detail if row.reject else tuple(row.values.values()) for row in rows]


def as_parquet(options=None, **arrays):
    file = io.BytesIO()
    pq.write_table(pa.table(arrays), file, **options or {})
    return file.getvalue()
