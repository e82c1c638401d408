"""Notice a model whose loading kills the worker's process, as for lack of memory."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ...core.engine import RunStopped

MOST_CRASHES = 4


@contextmanager
def counting_crashes(step: str) -> Iterator[None]:
    """The file gains a byte for each try, and is left only by a process that dies."""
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
