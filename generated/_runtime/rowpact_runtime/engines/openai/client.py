"""One attempt at an HTTP call, and what its failure means."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple
from urllib.parse import urljoin

from urllib3.exceptions import HTTPError, InvalidHeader, ReadTimeoutError, SSLError
from urllib3.util import Retry, Timeout

from ...core.engine import CONTEXT_LIMIT, NO_CREDIT, RunStopped, Unavailable, names_context_limit
from .connections import connections_to
from .credentials import Credentials
from .pacing import Pacer
from .protocol import Server

CONNECT_SECONDS = 5
PROBE_SECONDS = 15
LONGEST_RETRY_AFTER = 600
LARGEST_REPLY_BYTES = 64 * 2**20
ERROR_BYTES_READ, ERROR_CHARACTERS_SHOWN = 4000, 400

WANTS_OTHER_LIMIT = re.compile(
    r"use\W+max_completion_tokens|max_tokens\W[^.,{}]{0,30}(not (supported|allowed)|unsupported)"
    r"|(unsupported|unknown|unrecognized)[\w ]{0,30}\W+max_tokens",
    re.IGNORECASE,
)

# A server may echo a request that it refuses, and no message is to hold part of an image.
BASE64 = re.compile(r"[A-Za-z0-9+/\\]{64,}={0,2}|(?<=base64,)[A-Za-z0-9+/\\=]+")

Kind = Literal[
    "refused",  # The server turned this request down, and would again.
    "too_long",
    "wants_other_limit",  # It takes max_completion_tokens in place of max_tokens.
    "throttled",
    "timeout",
    "transient",
]


class Failure(Exception):
    """A call failed, and it is not yet known whether its row or the server is at fault."""

    def __init__(self, message: str, kind: Kind = "transient") -> None:
        super().__init__(message)
        self.kind = kind


class _Reply(NamedTuple):
    status: int
    body: bytes
    retry_after: str | None = None


class Client:
    def __init__(
        self,
        base_url: str,
        connections: int,
        timeout: float,
        pacer: Pacer,
        credentials: Credentials,
        headers: Mapping[str, str],
    ) -> None:
        self.base_url, self.timeout = base_url.rstrip("/"), timeout
        self.pacer, self.credentials = pacer, credentials
        self.headers = {"Content-Type": "application/json", "Accept-Encoding": "gzip", **headers}
        try:
            self.pool = connections_to(self.base_url, connections + 1)
        except ValueError as error:
            raise RunStopped(f"cannot use `base_url` or the proxy for it: {error}") from None

    def post(self, route: str, payload: str, may_quote: bool) -> Any:
        """The reply's JSON. Without `may_quote`, no error repeats what the server said."""
        try:
            reply = self._send("POST", route, payload.encode(), self.timeout)
        except ReadTimeoutError:
            message = f"no answer within the `timeout` of {self.timeout:g} s"
            raise Failure(message, "timeout") from None
        except SSLError as error:
            raise Failure(f"TLS failed: {error}") from None
        except HTTPError:
            raise Failure("the connection failed") from None
        if reply.status == 200:
            try:
                content = json.loads(reply.body)
            except (ValueError, RecursionError):
                raise Failure("the reply is not JSON") from None
            if not (status := _error_status(content)):
                return content
            reply = reply._replace(status=status)
        raise self._failure(self._url(route), reply, payload, may_quote)

    def probe(self) -> Server | None:
        """The kind of server, or None if it does not respond."""
        try:
            models = self._send("GET", "models", None, PROBE_SECONDS)
            if models.status >= 500:
                return None
            if self.base_url.startswith("https://api.openai.com/"):
                return "openai"
            if self.base_url.endswith("/serving-endpoints"):
                return "other"
            with suppress(ValueError, LookupError, TypeError, RecursionError):
                owner = json.loads(models.body)["data"][0]["owned_by"]
                if owner in ("llamacpp", "vllm"):
                    return owner
            with suppress(ValueError, TypeError, RecursionError):
                version = self._send("GET", "../api/version", None, PROBE_SECONDS)
                if "version" in json.loads(version.body):
                    return "ollama"
        except (HTTPError, Failure):
            return None
        return "other"

    def ollama_capabilities(self, model: str) -> list[str] | None:
        """What Ollama says that a model can do, such as `vision`. Old versions do not say."""
        with suppress(HTTPError, Failure, ValueError, LookupError, TypeError, RecursionError):
            body = json.dumps({"model": model}).encode()
            shown = self._send("POST", "../api/show", body, PROBE_SECONDS)
            return list(json.loads(shown.body)["capabilities"])
        return None

    def _send(self, method: str, route: str, body: bytes | None, seconds: float) -> _Reply:
        secret = self.credentials.headers
        reply = self._exchange(method, route, body, seconds, secret)
        if reply.status == 401 and self.credentials.renew(secret):
            return self._exchange(method, route, body, seconds, self.credentials.headers)
        return reply

    def _exchange(
        self, method: str, route: str, body: bytes | None, seconds: float, secret: dict[str, str]
    ) -> _Reply:
        response = self.pool.urlopen(
            method,
            self._url(route),
            body=body,
            headers=self.headers | secret,
            timeout=Timeout(connect=CONNECT_SECONDS, read=seconds),
            retries=False,
            redirect=False,
            preload_content=False,
        )
        content = bytearray()
        for chunk in response.stream():
            content += chunk
            if len(content) > LARGEST_REPLY_BYTES:
                response.close()
                raise Failure(f"the reply is over {LARGEST_REPLY_BYTES >> 20} MB")
        return _Reply(response.status, bytes(content), response.headers.get("Retry-After"))

    def _url(self, route: str) -> str:
        return urljoin(f"{self.base_url}/", route)

    def _failure(self, url: str, reply: _Reply, payload: str, may_quote: bool) -> Exception:
        status = reply.status
        # The body of a 401 or a 403 is left out: servers quote the ends of the key in it.
        if status in (401, 403):
            has_key = bool(self.credentials.headers)
            cause = "refused the key" if has_key else "wants a key: set the model's `api_key_env`"
            if status == 403:  # Moderation and firewalls give this for one row's text.
                return Failure(f"HTTP 403: the server blocked the prompt, or {cause}", "refused")
            return RunStopped(f"{url} {cause} (HTTP 401)")
        text = " ".join(reply.body[:ERROR_BYTES_READ].decode(errors="replace").split())
        if '"image_url": ' in payload or '"images": ' in payload:
            text = BASE64.sub("...", text)
        message = f"HTTP {status}: withheld, as it may quote a sensitive column"
        if may_quote:
            message = f"HTTP {status}: {self.credentials.masked(text)[:ERROR_CHARACTERS_SHOWN]}"

        def says(phrase: re.Pattern[str]) -> bool:
            """A phrase that the request holds too may be an echo, which proves nothing."""
            return bool(phrase.search(text)) and not phrase.search(payload)

        if status < 400 or status in (404, 405):
            return RunStopped(f"{url} gave {message}; check the model's `base_url` and `name`")
        if status == 402 or says(NO_CREDIT):
            return RunStopped(f"the account is out of credit or quota: {url} gave {message}")
        is_about_length = status == 413 or (status in (400, 422, 500) and says(CONTEXT_LIMIT))
        if is_about_length and names_context_limit(f"HTTP {status}: {text}"):
            if not names_context_limit(message):  # A later run judges it by this text.
                message = f"HTTP {status}: the prompt is too long for the model"
            return Failure(message, "too_long")
        if status in (400, 422) and says(WANTS_OTHER_LIMIT):
            return Failure(message, "wants_other_limit")
        seconds = _seconds(reply.retry_after)
        if seconds > LONGEST_RETRY_AFTER:
            return Unavailable(f"{url} asks for a wait of {seconds:.0f} s: {message}")
        self.pacer.hold(seconds)
        if status == 429:
            return Failure(message, "throttled")
        return Failure(message, "transient" if status >= 500 or status == 408 else "refused")


def _error_status(content: Any) -> int | None:
    """Gateways send 200 before the model has answered, and then report an error in the body."""
    error = content.get("error") if isinstance(content, dict) else None
    if not error:
        return None
    details = error if isinstance(error, dict) else {"type": error}
    for key in ("code", "status", "type"):
        value = details.get(key)
        if isinstance(value, int | str) and re.fullmatch("[45][0-9][0-9]", str(value)):
            return int(value)
        if isinstance(value, str) and re.search("rate.?limit", value, re.IGNORECASE):
            return 429
    return 500


def _seconds(retry_after: str | None) -> float:
    try:
        return Retry().parse_retry_after(retry_after or "0")
    except (InvalidHeader, ValueError, OverflowError):
        return 0
