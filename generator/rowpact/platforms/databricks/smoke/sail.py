"""A Spark session on Sail, a Spark-compatible engine that runs in this process with no Java."""

import os
import signal
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any


@contextmanager
def sail_session(warehouse: Path, verbose: bool = False) -> Iterator[Any]:
    os.environ.setdefault("RUST_LOG", "info" if verbose else "off")
    # With statistics, Sail calls ai_query once for a whole file whose requests are all equal.
    os.environ["SAIL_PARQUET__STATISTICS_ENABLED"] = "none"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas")
        from pysail.spark import SparkConnectServer
        from pyspark.sql.connect.session import SparkSession

        server = SparkConnectServer("127.0.0.1")
        server.start()
        try:
            assert server.listening_address
            builder = SparkSession.builder.remote(f"sc://127.0.0.1:{server.listening_address[1]}")
            builder = builder.config("spark.sql.warehouse.dir", str(warehouse))
            spark = builder.config("spark.sql.session.timeZone", "UTC").create()
            # The client would wait ten minutes for a server that has gone.
            spark.client.set_retry_policies([])
            # Sail takes over Ctrl-C to stop its server. Take it back, to cancel the statement.
            with suppress(ValueError):  # Only the main thread may.
                signal.signal(signal.SIGINT, signal.getsignal(signal.SIGINT))
            try:
                yield spark
            finally:
                spark.stop()
        finally:
            server.stop()
