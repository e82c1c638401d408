"""Write Parquet with the contract's schema, never an inferred one."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ..core.columns import Column, Values

TYPES = {
    "string": pa.string(),
    "integer": pa.int64(),
    "number": pa.float64(),
    "boolean": pa.bool_(),
    "date": pa.date32(),
    "timestamp": pa.timestamp("us", "UTC"),
    "vector": pa.list_(pa.float32()),
}


@dataclass(frozen=True)
class Parquet:
    extension = ".parquet"

    def encode(self, records: Sequence[Values], columns: Sequence[Column]) -> bytes:
        data = {c.name: [_native(c, record[c.name]) for record in records] for c in columns}
        file = pa.BufferOutputStream()
        pq.write_table(pa.table(data, pa.schema(map(_field, columns))), file)
        return file.getvalue().to_pybytes()


def _field(column: Column) -> Any:
    if column.items:
        kind = pa.list_(_field(column.items))
    elif column.type == "decimal":
        kind = pa.decimal128(column.precision, column.scale)
    else:
        kind = TYPES.get(column.type) or pa.struct(map(_field, column.fields))
    comment = {"comment": column.description} if column.description else None
    return pa.field(column.name or "element", kind, column.nullable, comment)


def _native(column: Column, value: Any) -> Any:
    if value is None:
        return None
    if column.items:
        return [_native(column.items, item) for item in value]
    if column.fields:
        return {field.name: _native(field, value[field.name]) for field in column.fields}
    if column.type in ("date", "timestamp"):
        return (date if column.type == "date" else datetime).fromisoformat(value)
    return Decimal(value) if column.type == "decimal" else value
