"""When the next call may start, under the model's limits and the server's own."""

import threading
import time
from bisect import insort
from dataclasses import dataclass, field

from ...core.engine import RunStopped

FIRST_PAUSE_SECONDS = 0.5
LONGEST_PAUSE_SECONDS = 20
NEGLIGIBLE_PAUSE_SECONDS = 0.001
CANCEL_CHECK_SECONDS = 1
UNUSED_TOKEN_SECONDS = 1  # The allowance of an idle time is saved up for no longer than this.


@dataclass(order=True)
class _Waiter:
    since: float
    wake: threading.Event = field(default_factory=threading.Event, compare=False)


class Pacer:
    """Spaces the calls of one process.

    Each 429 doubles a pause between calls, and each success halves it. The request that has waited
    longest goes first, so a limit slows every row and starves none.
    """

    def __init__(
        self, requests_per_minute: float | None = None, tokens_per_minute: float | None = None
    ) -> None:
        self._interval = 60 / requests_per_minute if requests_per_minute else 0.0
        self._seconds_per_token = 60 / tokens_per_minute if tokens_per_minute else 0.0
        self._lock = threading.Lock()
        self._waiting: list[_Waiter] = []
        self._pause = 0.0
        self._last_start = self._slowed_at = self._held_until = float("-inf")
        self._tokens_covered_at = float("-inf")  # When the allowance has covered all calls so far.

    def wait_for_turn(self, since: float, tokens: int, cancelled: threading.Event) -> None:
        """`since` is when the request was first tried, and `tokens` is the most it may use."""
        with self._lock:
            if not self._waiting and not cancelled.is_set() and self._start(tokens) <= 0:
                return
            insort(self._waiting, waiter := _Waiter(since))
        try:
            while not cancelled.is_set():
                with self._lock:
                    is_first = self._waiting[0] is waiter
                    wait = self._start(tokens) if is_first else CANCEL_CHECK_SECONDS
                if wait <= 0:
                    return
                waiter.wake.wait(min(wait, CANCEL_CHECK_SECONDS))
                waiter.wake.clear()
            raise RunStopped("cancelled")
        finally:
            with self._lock:
                self._waiting = [other for other in self._waiting if other is not waiter]
                self._wake_first()

    def succeeded(self, unused_tokens: int) -> None:
        with self._lock:
            self._pause = self._pause / 2 if self._pause > NEGLIGIBLE_PAUSE_SECONDS else 0.0
            self._tokens_covered_at -= unused_tokens * self._seconds_per_token
            self._wake_first()

    def throttled(self, started: float, unused_tokens: int) -> None:
        with self._lock:
            self._tokens_covered_at -= unused_tokens * self._seconds_per_token
            # The calls that were in flight together meet one limit, and count once.
            if started >= self._slowed_at:
                self._pause = min(max(2 * self._pause, FIRST_PAUSE_SECONDS), LONGEST_PAUSE_SECONDS)
                self._slowed_at = self._last_start = time.monotonic()

    def hold(self, seconds: float) -> None:
        with self._lock:
            self._held_until = max(self._held_until, time.monotonic() + seconds)

    def _start(self, tokens: int) -> float:
        """Count a call as started and give 0, or give the seconds until one may start."""
        now = time.monotonic()
        spaced = self._last_start + max(self._interval, self._pause)
        if (wait := max(spaced, self._held_until, self._tokens_covered_at) - now) > 0:
            return wait
        self._last_start = now
        covered = max(self._tokens_covered_at, now - UNUSED_TOKEN_SECONDS)
        self._tokens_covered_at = covered + tokens * self._seconds_per_token
        return 0

    def _wake_first(self) -> None:
        if self._waiting:
            self._waiting[0].wake.set()
