"""One attempt at an HTTP call, paced, with its failure classified."""

import json
import threading
import time
from contextlib import suppress
from typing import Any
from urllib.parse import urljoin

from urllib3.exceptions import HTTPError, InvalidHeader, ReadTimeoutError, SSLError
from urllib3.util import Retry, Timeout

from ...core.engine import RunStopped, Unavailable, names_context_limit
from .connections import connections_to

CONNECT_SECONDS = 5
PROBE_SECONDS = 15
LONGEST_RETRY_AFTER = 600


class Failure(Exception):
    def __init__(self, message: str, attempts: int = 6, too_long: bool = False) -> None:
        """`attempts` is how many tries a call that fails this way deserves."""
        super().__init__(message)
        self.attempts, self.too_long = attempts, too_long


class Client:
    def __init__(
        self, base_url: str, key: str, connections: int, per_minute: float | None, timeout: float
    ) -> None:
        self.base_url, self.key, self.timeout = base_url.rstrip("/"), key, timeout
        self.pool = connections_to(self.base_url, connections + 1)
        self.headers = {"Content-Type": "application/json", "Accept-Encoding": "gzip"}
        if key:
            self.headers["Authorization"] = f"Bearer {key}"
        self.interval = 60 / per_minute if per_minute else 0
        self.lock = threading.Lock()
        self.next_turn = 0.0

    def post(self, route: str, body: dict[str, Any], cancelled: threading.Event) -> Any:
        self._wait_for_turn(cancelled)
        try:
            reply = self._send("POST", route, json.dumps(body).encode(), self.timeout)
        except ReadTimeoutError:
            raise Failure(f"no answer within the `timeout` of {self.timeout:g} s", 3) from None
        except SSLError as error:
            raise Failure(f"TLS failed: {error}") from None
        except HTTPError:
            raise Failure("the connection failed") from None
        if reply.status != 200:
            raise self._failure(route, reply)
        try:
            return json.loads(reply.data)
        except (ValueError, RecursionError):
            raise Failure("the reply is not JSON") from None

    def probe(self) -> str | None:
        """The kind of server, or "" if it does not say. None if it does not respond."""
        try:
            models = self._get("models")
            if models.status >= 500:
                return None
            if self.base_url.startswith("https://api.openai.com/"):
                return "openai"
            if self.base_url.endswith("/serving-endpoints"):
                return "databricks"
            with suppress(ValueError, LookupError, TypeError):
                if (owner := json.loads(models.data)["data"][0]["owned_by"]) in (
                    "llamacpp",
                    "vllm",
                ):
                    return owner
            with suppress(ValueError, TypeError):
                if "version" in json.loads(self._get("../api/version").data):
                    return "ollama"
        except HTTPError:
            return None
        return ""

    def _get(self, route: str) -> Any:
        return self._send("GET", route, None, PROBE_SECONDS)

    def _send(self, method: str, route: str, body: bytes | None, seconds: float) -> Any:
        return self.pool.urlopen(
            method,
            self._url(route),
            body=body,
            headers=self.headers,
            timeout=Timeout(connect=CONNECT_SECONDS, read=seconds),
            retries=False,
            redirect=False,
        )

    def _url(self, route: str) -> str:
        return urljoin(f"{self.base_url}/", route)

    def _wait_for_turn(self, cancelled: threading.Event) -> None:
        while not cancelled.is_set():
            with self.lock:
                if (wait := self.next_turn - time.monotonic()) <= 0:
                    self.next_turn = time.monotonic() + self.interval
                    return
            cancelled.wait(wait)
        raise RunStopped("cancelled")

    def _failure(self, route: str, reply: Any) -> Exception:
        status, url = reply.status, self._url(route)
        if status in (401, 403):
            # The body is left out: servers quote parts of the key in it.
            fix = "refused the key" if self.key else "wants a key: set the model's `api_key_env`"
            return RunStopped(f"{url} {fix} (HTTP {status})")
        text = reply.data.decode(errors="replace")
        text = text.replace(self.key, "[key]") if self.key else text
        message = f"HTTP {status}: {' '.join(text.split())[:300]}"
        if status < 400 or status in (404, 405):
            return RunStopped(f"{url} gave {message}; check the model's `base_url` and `name`")
        if status == 402 or "insufficient_quota" in text:
            return RunStopped(f"{url} gave {message}")
        if status in (400, 413, 422, 500) and names_context_limit(message):
            return Failure(message, 1, too_long=True)
        with suppress(KeyError, InvalidHeader):
            seconds = Retry().parse_retry_after(reply.headers["Retry-After"])
            if seconds > LONGEST_RETRY_AFTER:
                return Unavailable(f"{url} asks for a wait of {seconds:.0f} s: {message}")
            with self.lock:
                self.next_turn = max(self.next_turn, time.monotonic() + seconds)
        return Failure(message, 10 if status == 429 else 6 if status >= 500 or status == 408 else 1)
