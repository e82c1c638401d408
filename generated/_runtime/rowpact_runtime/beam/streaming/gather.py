"""Merge the small bundles of a worker's threads into batches.

Beam's own batching across bundles needs a shuffle, and Dataflow acknowledges a message at the first
shuffle. Here each thread waits for its answers, so a message stays in its subscription until then.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager

from ...core.asking import Call, Reply
from ...core.engine import Engine

FULL = 256

Replies = dict[str, Reply]


class _Batch:
    def __init__(self) -> None:
        self.calls: dict[str, Call] = {}
        self.full = threading.Event()
        self.replies: Future[Replies] = Future()


class Gatherer:
    """The first thread to arrive leads the batch. Others join until the engine takes it."""

    def __init__(
        self,
        borrow: Callable[[], AbstractContextManager[Engine]],
        ask: Callable[[Engine, Sequence[Call]], Replies],
        latency: float,
    ) -> None:
        self.borrow, self.ask, self.latency = borrow, ask, latency
        self.lock = threading.Lock()
        self.open: _Batch | None = None

    def replies_to(self, calls: Sequence[Call]) -> list[Reply]:
        with self.lock:
            leads = self.open is None
            batch = self.open = self.open or _Batch()
            batch.calls |= {call.key: call for call in calls}
            if len(batch.calls) >= FULL:
                self.open = None
                batch.full.set()
        if leads:
            self._lead(batch)
        replies = batch.replies.result()
        return [replies[call.key] for call in calls]

    def _lead(self, batch: _Batch) -> None:
        try:
            batch.full.wait(self.latency)
            with self.borrow() as engine:
                self._close(batch)
                batch.replies.set_result(self.ask(engine, list(batch.calls.values())))
        except BaseException as error:
            self._close(batch)
            batch.replies.set_exception(error)

    def _close(self, batch: _Batch) -> None:
        with self.lock:
            if self.open is batch:
                self.open = None
