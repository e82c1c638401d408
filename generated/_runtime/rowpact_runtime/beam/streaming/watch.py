"""Wait out a failure that passes, and end the job for one that lasts.

Dataflow never fails a stream: it repeats a bundle for ever, and bills for it. Waiting here instead
keeps the bundle's messages unacknowledged, and does not pay for their answers again.
"""

import logging
import os
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from google.api_core.exceptions import BadRequest, Conflict, RetryError

from ...core.engine import RunStopped, TooSlow, Unavailable
from ..dataflow_jobs import CANCELLED, DRAINING, Jobs

FAULT_SECONDS = 30 * 60.0
OUTAGE_SECONDS = 6 * 3600.0
FIRST_PAUSE_SECONDS = 1.0
LONGEST_PAUSE_SECONDS = 60.0
MOST_CRASHES = 4
OUTAGES = (Unavailable, TooSlow, ConnectionError, TimeoutError, socket.gaierror, RetryError)

T = TypeVar("T")


@dataclass(frozen=True)
class Watch:
    jobs: Jobs
    # One for each sink that holds acknowledged rows. It returns when they are written.
    flushes: Sequence[Callable[[], None]] = ()

    def persist(self, action: Callable[[], T]) -> T:
        """Repeat the action until it works."""
        pause, failing_since, faulty_since = FIRST_PAUSE_SECONDS, 0.0, 0.0
        while True:
            try:
                return action()
            except Exception as error:
                now, job_id, outage = time.monotonic(), _own_job(), is_outage(error)
                failing_since = failing_since or now
                faulty_since = now if outage else faulty_since or now
                lasts = now - faulty_since >= FAULT_SECONDS or now - failing_since >= OUTAGE_SECONDS
                if not job_id and (lasts or not outage):
                    raise
                logging.error("The stream waits, and will try again: %s", error, exc_info=True)
                if lasts and job_id and self._end(job_id, error):
                    raise RunStopped(f"the stream cancelled itself: {error}") from error
            time.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE_SECONDS)

    def _end(self, job_id: str, cause: Exception) -> bool:
        """A drain never ends while a bundle fails, and a cancel drops the rows that sinks hold."""
        logging.critical("The stream is stopping, and its messages stay in Pub/Sub: %s", cause)
        try:
            if self.flushes:
                with suppress(BadRequest, Conflict):  # Another thread has asked already.
                    self.jobs.request_state(job_id, DRAINING)
            for flush in self.flushes:
                flush()
            self.jobs.request_state(job_id, CANCELLED)
        except Exception as error:
            logging.critical("The stream cannot stop itself, and is still billed: %s", error)
            return False
        return True


def is_outage(error: BaseException | None) -> bool:
    """Whether a service is down or busy, as against refusing."""
    while error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        status = status or getattr(error, "code", None)
        if isinstance(error, OUTAGES) or status in (408, 429, *range(500, 600)):
            return True
        error = error.__cause__ or error.__context__
    return False


def _own_job() -> str | None:
    """Beam's boot program sets both variables on a Dataflow worker."""
    return os.environ.get("WORKER_ID") and os.environ.get("JOB_ID")


@contextmanager
def counting_crashes(step: str) -> Iterator[None]:
    """Notice a model whose loading kills the worker's process, as for lack of memory.

    The file gains a byte for each try, and is left only by a process that dies.
    """
    # Beam's boot program names a folder that outlives the worker's container.
    folder = os.environ.get("SEMI_PERSISTENT_DIRECTORY", "")
    if not os.access(folder, os.W_OK):
        yield
        return
    file = Path(folder, f"loading-{os.environ.get('WORKER_ID')}-{step}")
    crashes = file.stat().st_size if file.exists() else 0
    if crashes >= MOST_CRASHES:
        raise RunStopped(
            f"the worker died {crashes} times while it loaded the model of step {step}: "
            "choose a `machine_type` with more memory"
        )
    file.write_bytes(b"." * (crashes + 1))
    try:
        yield
    finally:
        file.unlink(missing_ok=True)
