"""Run Python on the executors: `python` and `split` steps, and the reading of images.

They call the code that Beam runs, on rows in the same form.
"""

import hashlib
import pickle
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from ..core.columns import Column, Image, Values
from ..core.contract import Violation, conform
from ..core.python_step import PythonStep
from ..core.spellings import Spelling
from ..core.stages import FanOut, TooManyPieces
from ..core.steps import Reject
from ..io.parquet_format import arrow_array, json_value
from .rows import row_reject
from .sql import name, type_of
from .stages import IS_LIVE

Batches = Iterable[pa.RecordBatch]
PARTS = (
    Column("_parts", "array", items=Column("", "string")),
    Column("_has_too_many", "boolean"),
)
FAILURE = (Column("_reason", "string"), Column("_problem", "string"))
IMAGE_FIELDS = (Column("digest", "string"), Column("content", "image"))
UNREAD = Column("_unread", "string")  # Why a row's file or image could not be read.


def python_step(
    rows: DataFrame, step: PythonStep, is_asked: str, shown: Sequence[Column]
) -> DataFrame:
    """The rows with the function's columns, or with their `_reject` set."""
    called = _mapped(rows, is_asked, step.uses, partial(_call, step), (*step.output, *FAILURE))
    reject = row_reject(step.name, shown, "_reason", "_problem")
    judged = called.withColumn("_reject", F.expr(f"IF(_reason IS NULL, _reject, {reject})"))
    return judged.drop(*(column.name for column in FAILURE))


def with_parts(rows: DataFrame, step: FanOut) -> DataFrame:
    """The rows with the `_parts` that a `split` cuts their text into."""
    has_text = f"{IS_LIVE} AND {name(step.column)} IS NOT NULL"
    cut = _mapped(rows, has_text, [step.column], partial(_parts, step), PARTS)
    return cut.withColumn("_has_too_many", F.expr("coalesce(_has_too_many, FALSE)"))


def with_images(source: DataFrame, columns: Sequence[Column]) -> DataFrame:
    """The source's `columns`, with each image checked and made ready for a model."""
    images = [column for column in columns if column.type == "image"]
    given = {column.name: f"_given_{column.name}" for column in images}
    rows = source.select(*(F.col(name(c.name)).alias(given.get(c.name, c.name)) for c in columns))
    read = partial(_prepared, images)
    return _mapped(rows, "TRUE", list(given.values()), read, (*images, UNREAD))


def on_executors(rows: DataFrame, function: Callable[[Batches], Batches], schema: Any) -> DataFrame:
    """`rows.mapInArrow`, for a function of the runtime, which no executor has installed.

    The runtime travels in the closure, since each kind of compute has its own way to ship a file.
    """
    package = sys.modules[__name__.rpartition(".spark.")[0]]
    folder, package_name = Path(package.__path__[0]), package.__name__
    files = {p.relative_to(folder.parent): p.read_bytes() for p in sorted(folder.rglob("*.py"))}
    version = hashlib.sha256(b"".join(files.values())).hexdigest()
    vars(package)["shipped_version"] = version  # A local engine may call in this very process.
    modules = {path.as_posix(): text for path, text in files.items()}
    pickled = pickle.dumps(function)

    # This is pickled by value, so it may use only the standard library.
    def install_and_call(batches: Batches) -> Iterator[pa.RecordBatch]:
        if getattr(sys.modules.get(package_name), "shipped_version", None) != version:
            home = Path(tempfile.mkdtemp(prefix="rowpact"))
            for path, text in modules.items():
                (home / path).parent.mkdir(parents=True, exist_ok=True)
                (home / path).write_bytes(text)
            # A cluster keeps its Python workers, and an earlier job may have used another runtime.
            for stale in [each for each in sys.modules if each.split(".")[0] == package_name]:
                del sys.modules[stale]
            sys.path.insert(0, str(home))
            vars(__import__(package_name))["shipped_version"] = version
        yield from pickle.loads(pickled)(batches)

    return rows.mapInArrow(install_and_call, schema)


def arrays(columns: Sequence[Column], rows: Sequence[Values]) -> list[pa.Array]:
    """The rows by column. A column that a row lacks is null."""
    return [arrow_array(_in_spark(c), [_stored(row.get(c.name)) for row in rows]) for c in columns]


def _in_spark(column: Column) -> Column:
    return Column(column.name, "object", fields=IMAGE_FIELDS) if column.type == "image" else column


def _stored(value: Any) -> Any:
    return {"digest": value.digest, "content": value.content} if isinstance(value, Image) else value


def with_nulls(rows: DataFrame, columns: Sequence[Column]) -> DataFrame:
    return rows.selectExpr(
        "*", *(f"CAST(NULL AS {type_of(_in_spark(c))}) AS {name(c.name)}" for c in columns)
    )


def _mapped(
    rows: DataFrame,
    condition: str,
    reads: Sequence[str],
    function: Callable[[Values], Values],
    adds: Sequence[Column],
) -> DataFrame:
    """Add the columns that the function gives. They are null for a row that fails the condition."""
    marked = rows.withColumn("_is_mapped", F.expr(condition))
    mapping = partial(_map_batches, reads, function, adds)
    return on_executors(marked, mapping, with_nulls(marked, adds).schema).drop("_is_mapped")


def _map_batches(
    reads: Sequence[str],
    function: Callable[[Values], Values],
    adds: Sequence[Column],
    batches: Batches,
) -> Batches:
    for batch in batches:
        found = batch.select([*reads, "_is_mapped"]).to_pylist()
        results = [function(json_value(row)) if row.pop("_is_mapped") else {} for row in found]
        names = [*batch.schema.names, *(column.name for column in adds)]
        yield pa.RecordBatch.from_arrays([*batch.columns, *arrays(adds, results)], names)


def _call(step: PythonStep, values: Values) -> Values:
    verdict = step.call({column: _argument(value) for column, value in values.items()})
    if isinstance(verdict, Reject):
        return {"_reason": verdict.reason, "_problem": verdict.detail}
    return verdict


def _argument(value: Any) -> Any:
    is_image = isinstance(value, dict) and isinstance(value.get("content"), bytes)
    return value["content"] if is_image else value


def _parts(step: FanOut, values: Values) -> Values:
    try:
        return {"_parts": step.parts(values[step.column])}
    except TooManyPieces:
        return {"_has_too_many": True}


def _prepared(columns: Sequence[Column], values: Values) -> Values:
    found: Values = {}
    for column in columns:
        given = values[f"_given_{column.name}"]
        try:
            found[column.name] = conform(column, given, Spelling().read)
        except Violation as violation:
            return {UNREAD.name: violation.describe(show_value=False)}
    return found
