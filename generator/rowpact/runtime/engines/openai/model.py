"""A model behind an OpenAI-compatible server."""

import os
from dataclasses import dataclass

from ...core.engine import RunStopped
from .client import Client
from .credentials import Credentials
from .engine import OpenAIEngine
from .pacing import Pacer
from .protocol import RequestSettings


@dataclass(frozen=True, kw_only=True)
class OpenAIModel(RequestSettings):
    base_url: str
    name: str
    api_key_env: str | None = None
    headers: tuple[tuple[str, str], ...] = ()
    headers_from_env: tuple[tuple[str, str], ...] = ()  # Each header with its variable's name.
    revision: str | None = None
    concurrency: int = 16
    requests_per_minute: float | None = None
    tokens_per_minute: float | None = None
    timeout: float = 120.0

    def __str__(self) -> str:
        return self.name

    def identity(self) -> str:
        address = self.base_url.rstrip("/")
        return f"openai {address} {self.name} {self.revision}{self.identity_suffix()}"

    def load(self) -> OpenAIEngine:
        client = Client(
            self.base_url,
            self.concurrency,
            self.timeout,
            Pacer(self.requests_per_minute, self.tokens_per_minute),
            Credentials(self._secret_headers),
            dict(self.headers),
        )
        return OpenAIEngine(client, self.name, self, self.concurrency)

    def _secret_headers(self) -> dict[str, str]:
        headers = {
            name: _variable(variable, f"the value of the {name} header")
            for name, variable in self.headers_from_env
        }
        if self.api_key_env:
            headers["Authorization"] = f"Bearer {_variable(self.api_key_env, 'the API key')}"
        return headers


def _variable(name: str, meaning: str) -> str:
    if not (value := os.environ.get(name, "").strip()):
        raise RunStopped(f"set the environment variable {name} to {meaning}")
    return value
