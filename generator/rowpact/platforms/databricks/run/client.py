"""Reach a workspace through databricks-sdk and its usual authentication."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import click
from databricks.sdk import WorkspaceClient
from databricks.sdk.errors.base import DatabricksError
from requests import RequestException

from rowpact.console.progress import progress_display
from rowpact.platforms.databricks.tables import DatabricksJob
from rowpact.runtime.core.engine import RunStopped

T = TypeVar("T")
Say = Callable[[str], None]
OWNER_TAG = "rowpact_job"  # On the jobs and endpoints that rowpact creates.
FIRST_PAUSE, LONGEST_PAUSE = 0.05, 5.0
UNREACHABLE = (TimeoutError, RequestException)  # Raised once the SDK's own retries are spent.


@contextmanager
def connect(job: DatabricksJob) -> Iterator[WorkspaceClient]:
    try:
        client = WorkspaceClient(host=job.target.databricks.host)
    except ValueError as error:
        fix = "Run `databricks auth login`, or try the job with --local --input FILE."
        raise RunStopped(f"cannot sign in to Databricks: {error}\n{fix}") from None
    try:
        yield client
    except DatabricksError as error:
        raise RunStopped(f"Databricks says: {error}") from None
    except UNREACHABLE as error:
        raise RunStopped(
            f"no answer from {client.config.host}: {error.__cause__ or error}"
        ) from None


@contextmanager
def status_line() -> Iterator[Say]:
    """Print each new state, over a clock on a terminal."""
    with progress_display() as display:
        clock = display.add_task("", total=None)

        def say(text: str) -> None:
            if text != display.tasks[0].description:
                display.reset(clock, description=text)
                if display.disable:
                    click.echo(text, err=True)
                else:
                    display.console.print(text, markup=False, highlight=False)

        yield say


def wait_for(what: str, result: Callable[[], T | None], cancel: Callable[[], object]) -> T:
    """Poll with no deadline, where the SDK's waiters give up after 20 minutes."""
    pause = FIRST_PAUSE
    try:
        while (found := result()) is None:
            time.sleep(pause)
            pause = min(pause * 1.5, LONGEST_PAUSE)
    except KeyboardInterrupt:
        cancel()
        raise RunStopped(f"interrupted, and cancelled {what}") from None
    except UNREACHABLE:
        # Cancelling would throw away answers that are paid for.
        warning = "It may still be running: let it end before you start another run."
        raise RunStopped(f"lost contact with {what}. {warning}") from None
    return found
