"""The runtime's object for each place that a Beam target writes."""

from dataclasses import replace
from typing import Any

from rowpact.job.job import Job
from rowpact.platforms.beam.places import kinds, places
from rowpact.platforms.beam.spec.target import BeamTarget
from rowpact.platforms.python_code import Call

FORMATS = {
    "csv": Call("io.csv_format", "Csv"),
    "jsonl": Call("io.jsonl_format", "Jsonl"),
    "parquet": Call("io.parquet_format", "Parquet"),
}


def destinations(job: Job[BeamTarget]) -> dict[str, Call]:
    """By key: `sink`, `rejects` and, for a batch, `ledger`."""
    choose = _outlet if job.target.streams else _destination
    where = places(job)
    chosen = {key: choose(job, key, kind, getattr(where, key)) for key, kind in kinds(job).items()}
    return {"sink": Call("beam.stdout", "Stdout")} | chosen


def _destination(job: Job[BeamTarget], key: str, kind: str, name: str) -> Call:
    if (key, kind) == ("ledger", "table"):
        return Call("beam.bigquery.ledger", "TableLedger", (name,), _encryption(job))
    if key == "ledger":
        return Call("beam.ledger", "FileLedger", (name,))
    if kind == "table":
        dataflow = job.target.dataflow
        staging = {"staging": f"{dataflow.temp_location if dataflow else 'out'}/_bigquery"}
        return Call("beam.bigquery.table", "Table", (name,), staging | _encryption(job))
    return Call("beam.folder", "Folder", (name, _format(job, key)))


def _outlet(job: Job[BeamTarget], key: str, kind: str, name: str) -> Call:
    if kind == "table":
        return Call("beam.bigquery.outlet", "TableOutlet", (name,), _encryption(job))
    if kind == "topic":
        return Call("beam.streaming.topic", "Topic", (name,))
    window = getattr(job.target.sink, "window", None)
    timing = {"window": window} if window else {}
    return Call("beam.streaming.files", "RollingFolder", (name, _format(job, key)), timing)


def _format(job: Job[BeamTarget], key: str) -> Call:
    if key != "sink":
        return FORMATS["jsonl"]
    if not getattr(job.target.sink, "escape_formulas", True):
        return replace(FORMATS["csv"], keywords={"escape_formulas": False})
    return FORMATS[job.target.sink.type]


def _encryption(job: Job[BeamTarget]) -> dict[str, Any]:
    dataflow = job.target.dataflow
    return {"kms_key": dataflow.kms_key} if dataflow and dataflow.kms_key else {}
