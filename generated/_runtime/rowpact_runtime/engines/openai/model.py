"""A model behind an OpenAI-compatible server."""

import os
from dataclasses import dataclass

from ...core.engine import Engine, RunStopped
from .client import Client
from .engine import OpenAIEngine


@dataclass(frozen=True, kw_only=True)
class OpenAIModel:
    base_url: str
    name: str
    api_key_env: str | None = None
    revision: str | None = None
    concurrency: int = 16
    requests_per_minute: float | None = None
    timeout: float = 120.0

    def identity(self) -> str:
        return f"openai {self.base_url.rstrip('/')} {self.name} {self.revision}"

    def load(self) -> Engine:
        key = self._key().strip()
        if not (key.isascii() and key.isprintable()):
            raise RunStopped("the API key holds a character that no key has")
        client = Client(
            self.base_url, key, self.concurrency, self.requests_per_minute, self.timeout
        )
        return OpenAIEngine(client, self.name, self.concurrency)

    def _key(self) -> str:
        if self.api_key_env and not os.environ.get(self.api_key_env):
            raise RunStopped(f"set the environment variable {self.api_key_env} to the API key")
        return os.environ[self.api_key_env] if self.api_key_env else ""
