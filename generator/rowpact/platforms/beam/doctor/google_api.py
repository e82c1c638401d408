"""Read from Google Cloud's REST APIs with the user's default credentials.

Beam installs no client for several of them, and doctor makes only a call or two to each.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import google.auth
from google.api_core import exceptions
from google.auth.exceptions import DefaultCredentialsError, RefreshError, TransportError
from google.auth.transport.requests import AuthorizedSession, Request
from requests import RequestException

from rowpact.platforms.doctor import NETWORK_FIX, Failed, Unchecked

T = TypeVar("T")
Json = dict[str, Any]
SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
SIGN_IN = "run `gcloud auth application-default login`"
CALL_SECONDS = 20
# Where each API is under its host. gcloud's overrides of an endpoint include this part.
BASE_PATHS = {"bigquery": "bigquery/v2/", "compute": "compute/v1/", "storage": "storage/v1/"}


class Google:
    """Several checks may ask for one thing. Each request is sent once, and its outcome kept."""

    def __init__(self) -> None:
        self.default_project: str | None = None
        self._credentials: Any = None
        self._locks: dict[str, threading.Lock] = {}
        self._outcomes: dict[str, Json | exceptions.GoogleAPICallError] = {}

    def sign_in(self) -> str:
        try:
            self._credentials, self.default_project = google.auth.default(scopes=SCOPES)
            if not self._credentials.valid:
                self._credentials.refresh(Request())
        except TransportError as error:
            raise Failed(f"cannot reach Google to sign in: {error}", NETWORK_FIX) from None
        account = getattr(self._credentials, "service_account_email", None)
        return f"signed in as {account}" if account else "signed in with default credentials"

    def get(self, api: str, path: str, **query: Any) -> Json:
        return self._once("GET", api, path, params=query)

    def ask(self, api: str, path: str, **body: Any) -> Json:
        """For the reads that Google takes as a POST, such as getIamPolicy."""
        return self._once("POST", api, path, json=body)

    def _once(self, method: str, api: str, path: str, **arguments: Any) -> Json:
        key = repr((method, api, path, arguments))
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._outcomes:
                with AuthorizedSession(self._credentials) as session:
                    url = _base_url(api) + path
                    reply = session.request(method, url, timeout=CALL_SECONDS, **arguments)
                self._outcomes[key] = (
                    reply.json() if reply.ok else exceptions.from_http_response(reply)
                )
        outcome = self._outcomes[key]
        if isinstance(outcome, exceptions.GoogleAPICallError):
            raise outcome
        return outcome


def _base_url(api: str) -> str:
    if override := os.environ.get(f"CLOUDSDK_API_ENDPOINT_OVERRIDES_{api.upper()}"):
        return f"{override.rstrip('/')}/"
    return f"https://{api}.googleapis.com/{BASE_PATHS.get(api, '')}"


def words(error: Any) -> str:
    """Google's own message, without the address that its client puts before it."""
    message = " ".join(str(error.message).split())
    return message.partition(": ")[2] if message.startswith(("GET http", "POST http")) else message


def found(read: Callable[[], T], missing: str, fix: str) -> T:
    try:
        return read()
    except exceptions.NotFound:
        raise Failed(missing, fix) from None


@contextmanager
def explained() -> Iterator[None]:
    """A lookup that only doctor makes may be refused although the run would work."""
    try:
        yield
    except (DefaultCredentialsError, RefreshError, exceptions.Unauthorized):
        raise Failed("there are no valid Google credentials", SIGN_IN) from None
    except exceptions.Forbidden as error:
        fix = "run doctor as someone who may read this, such as a project's viewer"
        if "quota project" in words(error):
            fix = "run `gcloud auth application-default set-quota-project PROJECT`"
        elif "is disabled" in words(error):
            fix = "enable the API that the message names"
        raise Unchecked(f"Google Cloud refused: {words(error)}", fix) from None
    except exceptions.GoogleAPICallError as error:
        raise Unchecked(f"Google Cloud says: {words(error)}", "try again") from None
    except (exceptions.RetryError, RequestException, TransportError) as error:
        raise Unchecked(
            f"no answer from Google Cloud ({type(error).__name__})", NETWORK_FIX
        ) from None


@contextmanager
def as_the_run_does(fix: str) -> Iterator[None]:
    """The run makes the same calls with the same credentials, so here a refusal is a failure."""
    try:
        yield
    except (exceptions.Forbidden, exceptions.NotFound, exceptions.BadRequest) as error:
        raise Failed(f"Google Cloud refused: {words(error)}", fix) from None
