"""Whose a folder is. An empty file's name says it all, so that it cannot be half written."""

import os
from collections.abc import Collection, Sequence

from ..core.engine import RunStopped

MARK = "_rowpact."


def mark_name(owner: str, role: str) -> str:
    return f"{MARK}{owner}.{role}"


def own_mark(
    folder: str, files: Collection[str], owners: Sequence[str], roles: Sequence[str]
) -> str | None:
    """Which of the owners has marked the folder, or None if it is free. Stop if it is another's."""
    names = {os.path.relpath(path, folder) for path in files}
    for owner in owners:
        if any(mark_name(owner, role) in names for role in roles):
            return owner
    if folder in files:
        raise RunStopped(f"{folder} is a file, and this pipeline writes a folder there")
    if others := sorted(name for name in names if name.startswith(MARK)):
        if others[0].startswith(mark_name(owners[0], f"{roles[0].split('-v')[0]}-v")):
            raise RunStopped(f"{folder} has a newer format: generate with a newer rowpact")
        kept_role = next((role for role in roles if others[0].endswith(f".{role}")), roles[0])
        raise RunStopped(
            f"{folder} belongs to {others[0].removeprefix(MARK)}: choose another path, or rename "
            f"its file {others[0]} to {mark_name(owners[0], kept_role)} to hand it to this pipeline"
        )
    if foreign := sorted(name for name in names if not name.startswith(".")):
        raise RunStopped(
            f"{folder} holds files that this pipeline did not write, such as {foreign[0]}: "
            "move them, or choose another path"
        )
    return None
