"""The files of a Databricks job."""

from collections.abc import Iterator

from rowpact.platforms.databricks import declarative
from rowpact.platforms.databricks.batch import Batch
from rowpact.platforms.databricks.bundle import bundle_yaml, script_name
from rowpact.platforms.databricks.layout import Layout
from rowpact.platforms.databricks.script import Statement
from rowpact.platforms.databricks.tables import DatabricksJob, Tables
from rowpact.platforms.rendering import fill


def render(job: DatabricksJob) -> dict[str, str]:
    context = {"job": job, "tables": Tables.of(job), "chunk_size": Layout(job).chunk_size}
    text = script(job)
    return {
        script_name(job): text,
        "databricks.yml": bundle_yaml(job, text),
        "README.md": fill("databricks/README.md.j2", script=script_name(job), **context),
    }


def script(job: DatabricksJob) -> str:
    tables = Tables.of(job)
    if not job.target.is_sql:
        return fill("databricks/job.py.j2", job=job, tables=tables, batch=Batch(job))
    flow = _batch_flow(job) if job.target.sink.type == "table" else declarative.statements(job)
    return fill("databricks/job.sql.j2", job=job, tables=tables, statements=flow)


def _batch_flow(job: DatabricksJob) -> Iterator[Statement]:
    batch = Batch(job)
    yield from batch.prepare()
    yield batch.forget_rejected(" AND :retry_rejects = 'true'")
    yield batch.read()
    for index in range(len(job.steps)):
        before, ask, after = batch.step(index)
        yield from before + ask + after
    yield from batch.publish()
    yield batch.prune(" AND :prune = 'true'")
    yield from batch.clean_up()
