"""Check at launch that a topic or subscription is there."""

from collections.abc import Iterator
from contextlib import contextmanager

from google.api_core.exceptions import NotFound, PermissionDenied

from ...core.engine import RunStopped


@contextmanager
def looking_up(name: str) -> Iterator[None]:
    try:
        yield
    except NotFound:
        raise RunStopped(f"{name} does not exist: create it first") from None
    except PermissionDenied:
        raise RunStopped(f"cannot look at {name}: this account needs roles/pubsub.viewer") from None
