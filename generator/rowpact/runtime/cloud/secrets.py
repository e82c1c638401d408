"""Secrets are read where they are used, so that none is ever in the job's graph or image."""

from functools import cache

from google.api_core.exceptions import NotFound, PermissionDenied
from google.auth.exceptions import DefaultCredentialsError
from google.cloud import secretmanager

from ..core.engine import RunStopped


@cache
def read_secret(version: str) -> str:
    """The secret as this process first read it."""
    return fetch_secret(version)


def fetch_secret(version: str) -> str:
    try:
        reply = secretmanager.SecretManagerServiceClient().access_secret_version(name=version)
    except (NotFound, PermissionDenied, DefaultCredentialsError):
        raise RunStopped(
            f"cannot read the secret {version}: check its name, and that this account has "
            "roles/secretmanager.secretAccessor on it"
        ) from None
    return reply.payload.data.decode("utf-8-sig").strip()
