"""Concurrent calls with retries, and the judgement of whether a row or the server is at fault."""

import random
import threading
import time
from collections.abc import Iterator, Sequence
from multiprocessing import TimeoutError as Silence
from multiprocessing.pool import ThreadPool

from ...core.engine import CANARY, Answer, Request, RunStopped, Task, Unavailable
from .client import Client, Failure
from .ollama import ollama_body, ollama_route, read_ollama_reply
from .protocol import read_reply, request_body, route

OPENAI = route, request_body, read_reply
OLLAMA = ollama_route, ollama_body, read_ollama_reply
TEXTS_AN_EMBEDDING_CALL = 32
FIRST_BACKOFF_SECONDS = 0.5
LONGEST_BACKOFF_SECONDS = 30
SILENCE_SECONDS = 20  # After this long with no answer, ask whether the server is there.


class OpenAIEngine:
    thread_safe = True

    def __init__(self, client: Client, name: str, concurrency: int) -> None:
        self.client, self.name = client, name
        # Its threads are daemons, so a hung call cannot keep a failed run alive.
        self.pool = ThreadPool(concurrency)
        self.server: str | None = None

    def answer(self, task: Task, requests: Sequence[Request]) -> Iterator[tuple[str, Answer]]:
        if self.server is None:
            self.server = self.client.probe()
        size = TEXTS_AN_EMBEDDING_CALL if task.format == "vector" else 1
        groups = [requests[start : start + size] for start in range(0, len(requests), size)]
        calls = _Calls(self, task)
        results = self.pool.imap_unordered(calls.settle, groups)
        try:
            while True:
                try:
                    yield from results.next(SILENCE_SECONDS)
                except Silence:
                    if self.client.probe() is None:
                        raise Unavailable(f"{self.client.base_url} does not respond") from None
                except StopIteration:
                    return
        finally:
            calls.cancelled.set()


class _Calls:
    """The calls for one batch of requests."""

    def __init__(self, engine: OpenAIEngine, task: Task) -> None:
        self.engine, self.task = engine, task
        self.cancelled = threading.Event()
        self.canary_lock = threading.Lock()
        self.last_success = 0.0

    def settle(self, group: Sequence[Request]) -> list[tuple[str, Answer]]:
        try:
            answers = self._persist(group)
        except Failure as failure:
            if len(group) > 1:
                return [result for request in group for result in self.settle([request])]
            answers = [self._after_failure(group, failure)]
        return [(request.key, answer) for request, answer in zip(group, answers, strict=True)]

    def _after_failure(self, group: Sequence[Request], failure: Failure) -> Answer:
        if failure.too_long:
            return Answer(str(failure), "too_long")
        refused = failure.attempts == 1
        # A refusal is the row's fault if the server has ever taken this task, and an error only if
        # the server works now.
        self._require_success(since=0 if refused else time.monotonic())
        try:
            # The earlier tries may all have met an outage.
            return Answer(str(failure), "model_error") if refused else self._attempt(group)[0]
        except Failure as last:
            return Answer(str(last), "model_error")

    def _require_success(self, since: float) -> None:
        with self.canary_lock:
            if self.last_success > since:
                return
            try:
                self._persist([CANARY], most_attempts=4)
            except Failure as failure:
                url = self.engine.client.base_url
                if failure.attempts == 1:
                    raise RunStopped(f"{url} refuses this step's requests: {failure}") from None
                raise Unavailable(f"{url} is down: {failure}") from None

    def _persist(self, group: Sequence[Request], most_attempts: int = 100) -> list[Answer]:
        attempt = 1
        while True:
            try:
                return self._attempt(group)
            except Failure as failure:
                if attempt >= min(failure.attempts, most_attempts):
                    raise
            backoff = min(FIRST_BACKOFF_SECONDS * 2 ** (attempt - 1), LONGEST_BACKOFF_SECONDS)
            self.cancelled.wait(backoff * random.uniform(0.7, 1.0))
            attempt += 1

    def _attempt(self, group: Sequence[Request]) -> list[Answer]:
        engine, server = self.engine, self.engine.server
        route_of, body_of, read = OLLAMA if server == "ollama" else OPENAI
        body = {"model": engine.name} | body_of(self.task, group, server or "")
        reply = engine.client.post(route_of(self.task), body, self.cancelled)
        if server is None:  # It was down when it was asked what it is.
            engine.server = engine.server or engine.client.probe() or ""
            if engine.server == "ollama":
                return self._attempt(group)
        try:
            answers = read(self.task, len(group), reply)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Failure("the reply does not follow the protocol") from None
        self.last_success = time.monotonic()
        return answers
