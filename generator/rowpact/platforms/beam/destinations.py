"""The runtime's object for each place that a Beam target writes."""

from dataclasses import replace
from typing import Any

from rowpact.job.job import Job
from rowpact.platforms.beam.places import kinds, ledger_sharers, places
from rowpact.platforms.beam.spec.target import BeamTarget
from rowpact.platforms.python_code import Call

FORMATS = {
    "csv": Call("io.csv_format", "Csv"),
    "jsonl": Call("io.jsonl_format", "Jsonl"),
    "parquet": Call("io.parquet_format", "Parquet"),
}


def destinations(job: Job[BeamTarget]) -> dict[str, Call]:
    """By key: `sink`, `rejects` and, for a batch, `ledger` and `runs`."""
    choose = _stream_sink if job.target.streams else _batch_sink
    where = places(job)
    chosen = {key: choose(job, key, kind, getattr(where, key)) for key, kind in kinds(job).items()}
    return {"sink": Call("beam.stdout", "Stdout")} | chosen


def _batch_sink(job: Job[BeamTarget], key: str, kind: str, name: str) -> Call:
    if (key, kind) == ("ledger", "table"):
        return Call(
            "beam.bigquery.ledger", "TableLedger", (name,), _encryption(job) | _sharing(job)
        )
    if key == "ledger":
        return Call("beam.ledger", "FileLedger", (name,), _sharing(job))
    if (key, kind) == ("runs", "table"):
        return Call("beam.bigquery.records", "RunTable", (name,), _encryption(job))
    if key == "runs":
        return Call("beam.records", "RunFolder", (name,))
    if kind == "table":
        dataflow = job.target.dataflow
        staging = {"staging": f"{dataflow.temp_location if dataflow else 'out'}/_bigquery"}
        return Call("beam.bigquery.table", "Table", (name,), staging | _encryption(job))
    return Call("beam.folder", "Folder", (name, _format(job, key)))


def _stream_sink(job: Job[BeamTarget], key: str, kind: str, name: str) -> Call:
    if kind == "table":
        return Call("beam.bigquery.stream_table", "StreamTable", (name,), _encryption(job))
    if kind == "topic":
        return Call("beam.streaming.topic", "Topic", (name,))
    window = getattr(job.target.sink, "window", None)
    timing = {"window": window} if window else {}
    return Call("beam.streaming.files", "RollingFolder", (name, _format(job, key)), timing)


def _sharing(job: Job[BeamTarget]) -> dict[str, Any]:
    others = ledger_sharers(job)
    return {"shared_with": others} if others else {}


def _format(job: Job[BeamTarget], key: str) -> Call:
    if key != "sink":
        return FORMATS["jsonl"]
    if not getattr(job.target.sink, "escape_formulas", True):
        return replace(FORMATS["csv"], keywords={"escape_formulas": False})
    return FORMATS[job.target.sink.type]


def _encryption(job: Job[BeamTarget]) -> dict[str, Any]:
    dataflow = job.target.dataflow
    return {"kms_key": dataflow.kms_key} if dataflow and dataflow.kms_key else {}
