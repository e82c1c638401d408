"""A pipeline replaces only the folders that it created."""

import os

from ..core.engine import RunStopped
from .storage import files_under, write_file

# An empty file whose name says it all, so that it cannot be half written.
MARK = "_rowpact."


def claim_folder(folder: str, owner: str, role: str) -> None:
    mark = f"{MARK}{owner}.{role}"
    files = files_under(folder)
    names = {os.path.relpath(path, folder) for path in files}
    if mark in names:
        return
    if folder in files:
        raise RunStopped(f"{folder} is a file, and this pipeline writes a folder there")
    if others := sorted(name for name in names if name.startswith(MARK)):
        if others[0].startswith(f"{MARK}{owner}.{role.split('-v')[0]}-v"):
            raise RunStopped(f"{folder} has a newer format: generate with a newer rowpact")
        raise RunStopped(
            f"{folder} belongs to {others[0].removeprefix(MARK)}: choose another path, or "
            f"rename its file {others[0]} to {mark} to hand it to this pipeline"
        )
    if foreign := sorted(name for name in names if not name.startswith(".")):
        raise RunStopped(
            f"{folder} holds files that this pipeline did not write, such as {foreign[0]}: "
            "move them, or choose another path"
        )
    write_file(f"{folder}/{mark}", b"")
