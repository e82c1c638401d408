"""What a sink's `mode` needs of its job, on any platform."""

from collections.abc import Iterator

from rowpact.job.job import Job
from rowpact.runtime.core.compatibility import Contract
from rowpact.runtime.core.variables import resolve
from rowpact.spec.files import FileSink
from rowpact.spec.modes import Mode, SinkWithMode
from rowpact.spec.problems import Problem
from rowpact.spec.values import unknown_column

PARTITION_TYPES = ("date", "string", "integer")


def mode_of(job: Job) -> Mode:
    sink = job.target.sink
    return sink.mode if isinstance(sink, SinkWithMode) else "replace"


def contract_of(job: Job) -> Contract | None:
    """What the sink stores with its rows, if it keeps those of earlier runs."""
    sink = job.target.sink
    if isinstance(sink, SinkWithMode) and sink.mode != "replace":
        return Contract(job.output, sink.contract_version)
    return None


def partition_of(job: Job) -> tuple[str, str | int] | None:
    """The column and the value of the partition that the job's next run replaces."""
    name = getattr(job.target.sink, "partition_by", None)
    if not name:
        return None
    variable = next(variable for variable in job.variables if variable.name == name)
    given = {name: str(job.vars[name])} if name in job.vars else {}
    return name, resolve([variable], given)[name]


def check_mode(job: Job) -> Iterator[Problem]:
    mode, path = mode_of(job), job.key_path("sink", "mode")
    is_folder = isinstance(job.target.sink, FileSink)
    if mode == "merge" and is_folder:
        message = "a folder cannot merge: use `type: delta`, or `mode: replace_partitions`"
        yield Problem(path, message)
    elif mode == "merge":
        yield from _check_merge(job)
    elif mode == "replace_partitions" and is_folder:
        yield from _check_partitions(job)
    elif mode == "replace_partitions":
        message = "`replace_partitions` is for the folders of a beam target: a table takes `merge`"
        yield Problem(path, message)


def _check_merge(job: Job) -> Iterator[Problem]:
    path, keys = job.key_path("sink", "mode"), [column for column in job.input if column.key]
    if not keys:
        yield Problem(path, "a merge finds rows by their key: give an input column `key: true`")
    written = {column.name for column in job.output}
    for key in (key for key in keys if key.name not in written):
        why = "sensitive" if key.sensitive else "not in the output"
        yield Problem(path, f"a merge finds rows by their key, and `{key.name}` is {why}")


def _check_partitions(job: Job) -> Iterator[Problem]:
    sink = job.target.sink
    assert isinstance(sink, FileSink) and sink.partition_by
    name, path = sink.partition_by, job.key_path("sink", "partition_by")
    columns = {column.name: column for column in job.input}
    if job.target.limit:
        message = "`limit` would replace a whole partition with a few of its rows: remove it"
        yield Problem(job.key_path("limit"), message, at_key=True)
    if name not in columns:
        yield unknown_column(name, columns, path)
    elif name not in {column.name for column in job.output}:
        why = "sensitive" if columns[name].sensitive else "not in the output"
        yield Problem(path, f"folders cannot be named after `{name}`, which is {why}")
    elif columns[name].type not in PARTITION_TYPES:
        message = f"`{name}` is a {columns[name].type}: partition by a date, string or integer"
        yield Problem(path, message)
