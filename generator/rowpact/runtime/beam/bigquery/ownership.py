"""A pipeline replaces only the tables that it created. A label says whose each one is."""

import re
from contextlib import suppress
from typing import Any

from google.api_core.exceptions import NotFound
from google.cloud import bigquery

from ...core.engine import RunStopped
from ...core.identity import digest
from ...io.marks import refuse_other_layout
from .clients import client_for

LABEL = "rowpact"


def mark(owner: str, role: str) -> str:
    """A label's value has at most 63 characters, all lower case."""
    readable = re.sub("[^a-z0-9_-]", "-", owner.lower())[: min(40, 53 - len(role))]
    return f"{role}_{readable}_{digest(owner)[:8]}"


def find(name: str) -> Any:
    """The table, or None if it can be created."""
    client = client_for(name)
    with suppress(NotFound):
        return client.get_table(name)
    try:
        client.get_dataset(name.rsplit(".", 1)[0])
    except NotFound:
        raise RunStopped(f"cannot create {name}: create its dataset first") from None
    return None


def create(name: str, label: str, kms_key: str | None, **properties: Any) -> Any:
    table = bigquery.Table(name)
    for key, value in {"labels": {LABEL: label}, **properties}.items():
        setattr(table, key, value)
    if kms_key:
        table.encryption_configuration = bigquery.EncryptionConfiguration(kms_key)
    return client_for(name).create_table(table)


def require_own(name: str, table: Any, label: str) -> None:
    found = table.labels.get(LABEL)
    if not found:
        raise RunStopped(f"this pipeline did not create {name}: drop it, or choose another table")
    if found != label:
        refuse_other_layout(name, found.partition("_")[0], label.partition("_")[0])
        raise RunStopped(
            f"{name} belongs to {found}: choose another table, or set its label `{LABEL}` to "
            f"{label} to hand it to this pipeline"
        )
