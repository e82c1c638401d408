"""One run at a time on a ledger. The system frees a lock when its process dies."""

import os
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ..core.engine import RunStopped
from ..core.identity import digest
from .storage import explained

# Tells the worker processes of a local run where its lock is.
LOCK_VARIABLE = "ROWPACT_LOCK"


@contextmanager
def locked(ledger: str, owner: str) -> Iterator[None]:
    if os.path.isdir(ledger):
        path = os.path.abspath(f"{ledger}/.lock")
    else:
        # One user cannot open another's file, so each has their own.
        name = digest(ascii([os.path.expanduser("~"), ledger]))
        path = f"{tempfile.gettempdir()}/rowpact-{name}.lock"
    lock, holder = FileLock(path, blocking=False, is_singleton=True), Path(f"{path}.holder")
    with explained("write", ledger):
        try:
            lock.acquire()
        except Timeout:
            who = holder.read_text("utf-8") if holder.exists() else "just started"
            raise RunStopped(f"another run is using {ledger} ({who}): wait for it to end") from None
        started = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime())
        process = f"process {os.getpid()} on {socket.gethostname()}"
        holder.write_text(f"{owner}, {process}, since {started}", "utf-8")
    os.environ[LOCK_VARIABLE] = path
    try:
        yield
    finally:
        os.environ.pop(LOCK_VARIABLE, None)
        holder.unlink(missing_ok=True)
        lock.release()


def exit_if_orphaned() -> None:
    """Beam's worker processes outlive a run that was killed, and would go on spending."""
    if path := os.environ.get(LOCK_VARIABLE):
        with suppress(Timeout), FileLock(path, blocking=False):
            os._exit(1)
