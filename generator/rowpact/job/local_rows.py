"""Read a job's rows in this process, with the readers that its pipeline uses and no Beam."""

import os
from collections.abc import Iterator, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from rowpact.job.job import Job
from rowpact.runtime.core.columns import Column
from rowpact.runtime.core.engine import RunStopped
from rowpact.runtime.core.rows import Row
from rowpact.runtime.core.spellings import Spelling
from rowpact.runtime.io.inline import InlineSource
from rowpact.runtime.io.naming import data_files, local_files
from rowpact.runtime.io.renames import refuse_renames
from rowpact.runtime.io.source import FileSource, Split
from rowpact.spec import files as declared
from rowpact.spec.values import typed_row

# The runtime's module and class for each type of source.
READERS = {
    "csv": ("io.csv_source", "CsvSource"),
    "jsonl": ("io.jsonl_source", "JsonlSource"),
    "parquet": ("io.parquet_source", "ParquetSource"),
    "text": ("io.lines", "TextSource"),
}
TYPE_BY_SUFFIX = {
    ".csv": "csv",
    ".tsv": "csv",
    ".json": "jsonl",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".parquet": "parquet",
    ".txt": "text",
}


def reader_arguments(source: declared.FileSource) -> dict[str, Any]:
    """The keyword arguments of a source's reader, without those that are defaults."""
    stated = source.model_dump(exclude={"type", "path"}, exclude_defaults=True)
    spelling = {name: stated.pop(name) for name in Spelling.__annotations__ if name in stated}
    return stated | ({"spelling": Spelling(**spelling)} if spelling else {})


def inline_source(job: Job, source: declared.InlineSource) -> InlineSource:
    return InlineSource(tuple(typed_row(job.input, row) for row in source.rows))


def has_local_source(job: Job) -> bool:
    source = job.target.source
    if isinstance(source, declared.FileSource):
        return "://" not in source.path
    return isinstance(source, declared.InlineSource)


def source_rows(job: Job) -> Iterator[Row]:
    """The rows of a local source, in order. Keys and `limit` are not applied."""
    source = job.target.source
    if isinstance(source, declared.InlineSource):
        yield from inline_source(job, source).read(job.input)
        return
    assert isinstance(source, declared.FileSource)
    reader = _reader(job.target.source.type, source.path, **reader_arguments(source))
    yield from _read(reader, source_files(job), job.input)


def source_files(job: Job) -> dict[str, Path]:
    """The files of a local source, by their paths from the project's root."""
    source = job.target.source
    assert isinstance(source, declared.FileSource)
    files = data_files(os.path.join(job.root, source.path), local_files, str(job.root))
    return {os.path.relpath(file, job.root): Path(file) for file in files}


def file_rows(path: Path, columns: Sequence[Column], like: Any = None) -> Iterator[Row]:
    """The rows of a file, by its extension. If `like` is a source of that type, its options apply."""
    kind = file_type(path)
    if kind == "text" and len(columns) > 1:
        kind = "csv"
    options = reader_arguments(like) if getattr(like, "type", None) == kind else {}
    return _read(_reader(kind, str(path), **options), {str(path): path}, columns)


def file_type(path: Path) -> str:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix not in TYPE_BY_SUFFIX:
        raise RunStopped(f"cannot tell the format of {path}: use {', '.join(TYPE_BY_SUFFIX)}")
    return TYPE_BY_SUFFIX[suffix]


def _reader(kind: str, path: str, **options: Any) -> FileSource:
    module, name = READERS[kind]
    return getattr(import_module(f"rowpact.runtime.{module}"), name)(path, **options)


def _read(reader: FileSource, files: dict[str, Path], columns: Sequence[Column]) -> Iterator[Row]:
    """`files` are by the name that messages use."""
    refuse_renames(reader, list(files), lambda name: files[name].open("rb"), columns)
    for name, path in files.items():
        with path.open("rb") as stream:
            yield from reader.read(Split(name), stream, columns)
