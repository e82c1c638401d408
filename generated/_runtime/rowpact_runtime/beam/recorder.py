"""Hand answers to the ledger every few seconds, however slowly they arrive."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

FLUSH_SECONDS = 2.0

T = TypeVar("T")


@contextmanager
def recording(write: Callable[[list[T]], None]) -> Iterator[Callable[[T], None]]:
    """Yield a function that takes one item. All are written by the end, even after an error."""
    waiting: deque[T] = deque()
    finished = threading.Event()

    def flush_until_finished() -> None:
        last = False
        while not last:
            last = finished.wait(FLUSH_SECONDS)
            if items := [waiting.popleft() for _ in range(len(waiting))]:
                write(items)

    def add(item: T) -> None:
        if flusher.done():
            flusher.result()  # Stop paying for answers that cannot be kept.
        waiting.append(item)

    with ThreadPoolExecutor(1) as thread:
        flusher = thread.submit(flush_until_finished)
        try:
            yield add
        finally:
            finished.set()
    flusher.result()
