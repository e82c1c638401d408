"""BigQuery's clients, and the quoting of names."""

import os
from functools import cache
from typing import Any

import google.auth
import grpc
from google.cloud import bigquery, bigquery_storage_v1
from google.cloud.bigquery_storage_v1.services.big_query_read.transports import (
    BigQueryReadGrpcTransport,
)


@cache
def client_for(table: str) -> Any:
    """Jobs are billed to the project that runs the pipeline, or else to the table's own."""
    credentials, project = google.auth.default(scopes=bigquery.Client.SCOPE)
    return bigquery.Client(project or table.rsplit(".", 2)[0], credentials)


@cache
def read_client() -> Any:
    # The library honours BIGQUERY_EMULATOR_HOST, but has no such setting for the Storage API.
    if emulator := os.environ.get("BIGQUERY_STORAGE_EMULATOR_HOST"):
        channel = grpc.insecure_channel(emulator, [("grpc.max_receive_message_length", -1)])
        transport = BigQueryReadGrpcTransport(channel=channel)
        return bigquery_storage_v1.BigQueryReadClient(transport=transport)
    return bigquery_storage_v1.BigQueryReadClient()


def quoted(name: str) -> str:
    return "`" + name.replace("\\", "\\\\").replace("`", "\\`") + "`"
