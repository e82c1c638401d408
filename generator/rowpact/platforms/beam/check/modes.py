"""What a Beam target's `mode`, and a sink that it shares, need beyond every platform's rules."""

from collections.abc import Iterator

from rowpact.job.job import Job
from rowpact.platforms.beam.places import kinds, places, same_sink
from rowpact.platforms.beam.spec.target import BeamTarget
from rowpact.platforms.modes import mode_of
from rowpact.spec.problems import Problem


def check_modes(job: Job[BeamTarget]) -> Iterator[Problem]:
    target = job.target
    if target.streams:
        if mode_of(job) != "replace":
            message = "a stream only appends: `mode` is for a batch, whose source is not pubsub"
            yield Problem(job.key_path("sink", "mode"), message, at_key=True)
        if target.sink.type == "delta":
            message = "a stream cannot write a Delta table: use bigquery, or files"
            yield Problem(job.key_path("sink", "type"), message)
        return
    if column := getattr(target.sink, "partition_by", None):
        yield from _check_partitions(job, column)
    yield from _check_sharing(job)


def _check_partitions(job: Job[BeamTarget], name: str) -> Iterator[Problem]:
    path = job.key_path("sink", "partition_by")
    column = next((column for column in job.input if column.name == name), None)
    variable = next((variable for variable in job.variables if variable.name == name), None)
    if column and not variable:
        declared = f"`vars: {{{name}: {{type: {column.type}}}}}`"
        yield Problem(path, f"a run variable says which partition to replace: add {declared}")
    elif column and variable and variable.type != column.type:
        message = f"the column `{name}` is of type {column.type}, and the variable {variable.type}"
        yield Problem(path, message)
    if kinds(job)["rejects"] != "folder":
        yield Problem(job.key_path("rejects"), "the rejects have partitions too: name a folder")


def _check_sharing(job: Job[BeamTarget]) -> Iterator[Problem]:
    """The ledger's lock is what keeps two targets' runs apart."""
    for other in same_sink(job):
        if mode_of(job) == mode_of(other) == "replace":
            continue
        differing = [
            key
            for key in ("rejects", "ledger")
            if job.resolved(getattr(places(job), key)) != job.resolved(getattr(places(other), key))
        ]
        if (own := job.target.dataflow) and (theirs := other.target.dataflow):
            # There the lock is the job's name, which is unique within a region of a project.
            keys = ("project", "region", "job_name")
            differing += [f"dataflow.{k}" for k in keys if getattr(own, k) != getattr(theirs, k)]
        if _settings(job) != _settings(other):
            differing.insert(0, "sink")
        if differing:
            message = (
                f"`{other.target_name}` also writes {places(job).sink}: give the two the same "
                f"`{differing[0]}`, or each a sink of its own"
            )
            yield Problem(job.key_path(*differing[0].split(".")), message, at_key=True)
            return


def _settings(job: Job[BeamTarget]) -> dict[str, object]:
    return job.target.sink.model_dump(exclude={"path"})
