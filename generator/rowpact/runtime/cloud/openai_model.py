"""An OpenAI-compatible server whose credentials come from Google Cloud."""

from dataclasses import dataclass

import google.auth
from google.auth.exceptions import GoogleAuthError, TransportError
from google.auth.transport.requests import Request

from ..core.engine import RunStopped, Unavailable
from ..engines.openai.model import OpenAIModel
from .secrets import fetch_secret

SCOPE = "https://www.googleapis.com/auth/cloud-platform"


@dataclass(frozen=True, kw_only=True)
class SecretOpenAIModel(OpenAIModel):
    api_key_secret: str | None = None
    headers_from_secrets: tuple[tuple[str, str], ...] = ()  # Each header with its secret's name.
    google_auth: bool = False

    def _secret_headers(self) -> dict[str, str]:
        """Nothing is cached: the engine asks again when a token has expired or a key has changed."""
        headers = super()._secret_headers()
        headers |= {name: fetch_secret(secret) for name, secret in self.headers_from_secrets}
        if self.api_key_secret:
            headers["Authorization"] = f"Bearer {fetch_secret(self.api_key_secret)}"
        if self.google_auth:
            headers["Authorization"] = f"Bearer {_access_token()}"
        return headers


def _access_token() -> str:
    try:
        credentials, _ = google.auth.default(scopes=[SCOPE])
        credentials.refresh(Request())
    except TransportError as error:
        raise Unavailable(f"cannot reach Google for an access token: {error}") from None
    except GoogleAuthError as error:
        raise RunStopped(
            f"`google_auth` found no working credentials ({error}). Outside Google Cloud, run "
            "`gcloud auth application-default login`"
        ) from None
    return str(credentials.token)
