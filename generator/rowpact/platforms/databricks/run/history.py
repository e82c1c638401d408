"""`rowpact runs` and `rowpact forget`, through a SQL warehouse."""

from collections.abc import Sequence
from contextlib import suppress

from databricks.sdk import WorkspaceClient
from databricks.sdk.errors.base import DatabricksError

from rowpact.platforms.base import Forgotten
from rowpact.platforms.databricks.forgetting import forget
from rowpact.platforms.databricks.records import Records
from rowpact.platforms.databricks.run.client import connect
from rowpact.platforms.databricks.run.jobs import failure, has_ended, refuse_active_runs
from rowpact.platforms.databricks.run.warehouse import Warehouse, warehouse_id
from rowpact.platforms.databricks.tables import DatabricksJob, Tables
from rowpact.runtime.core.columns import Values
from rowpact.runtime.core.engine import RunStopped
from rowpact.runtime.core.summary import Summary
from rowpact.runtime.spark.sql import table_name


def runs(job: DatabricksJob, most: int) -> list[Summary]:
    _require_table(job, "keeps no record of its runs")
    with connect(job) as client:
        warehouse, table = Warehouse(client, warehouse_id(client, job)), Tables.of(job).runs
        if table not in _tables_in(warehouse, table.rpartition(".")[0]):
            return []
        records = Records(job, warehouse.execute)
        return [_settled(client, records, record) for record in records.latest(most)]


def forget_in_workspace(job: DatabricksJob, keys: Sequence[Values]) -> Forgotten:
    _require_table(
        job, "cannot erase single rows: delete them from the source, and refresh in full"
    )
    with connect(job) as client:
        refuse_active_runs(client, job, (job.target_name, *Tables.of(job).sharers))
        warehouse = Warehouse(client, warehouse_id(client, job))
        return forget(job, keys, warehouse.execute, lambda schema: _tables_in(warehouse, schema))


def _settled(client: WorkspaceClient, records: Records, record: Summary) -> Summary:
    """Close the record of a run that Databricks says has ended."""
    if record.status != "started" or not record.id.isdecimal():
        return record
    # Databricks forgets a run after 60 days, and a reader may have no right to close a record.
    with suppress(DatabricksError, RunStopped):
        run = client.jobs.get_run(int(record.id))
        if has_ended(run) and (error := failure(client, run)):
            return records.close(record.id, error, run.end_time) or record
    return record


def _tables_in(warehouse: Warehouse, schema: str) -> list[str]:
    listed = warehouse.execute(f"SHOW TABLES IN {table_name(schema)}")
    return [f"{schema}.{row['tableName']}" for row in listed]


def _require_table(job: DatabricksJob, problem: str) -> None:
    if (kind := job.target.sink.type) != "table":
        raise RunStopped(f"a {kind.replace('_', ' ')} {problem}")
