"""Which files a source's path names."""

import os
import re
from collections.abc import Callable, Iterable
from fnmatch import translate

from ..core.engine import RunStopped


def data_files(path: str, files_under: Callable[[str], Iterable[str]], root: str = "") -> list[str]:
    """The files of a file, folder or glob. `files_under` lists one file, or a folder at any depth."""
    folder, pattern = split_glob(path, root)
    found = sorted(
        file
        for file in files_under(folder)
        if (file == folder and not pattern) or matches(file[len(folder) + 1 :], pattern)
    )
    if not found and not (pattern and (found := list(files_under(path)))):
        raise RunStopped(f"the source has no files: nothing matches {path}")
    return found


def local_files(path: str) -> dict[str, int]:
    """The size of one file, or of each file in a folder. Beam's own listing skips links."""

    def fail(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError | NotADirectoryError):
            raise error

    walk = os.walk(path, onerror=fail, followlinks=True)
    paths = [path, *(f"{folder}/{name}" for folder, _, names in walk for name in names)]
    return {path: os.path.getsize(path) for path in paths if os.path.isfile(path)}


def split_glob(path: str, root: str = "") -> tuple[str, str]:
    """The fixed folder, and the pattern within it. The root's own name is never a pattern."""
    path = path.rstrip("/")
    wildcard = re.compile(r"[*?\[]").search(path, len(root) if path.startswith(root) else 0)
    if not wildcard:
        return path, ""
    cut = path.rfind("/", 0, wildcard.start())
    return path[:cut] if cut >= 0 else ".", path[cut + 1 :]


def matches(relative: str, pattern: str) -> bool:
    """`*` stays within a folder and `**` crosses them. Names such as _SUCCESS are not data."""
    parts, wanted = re.split(r"[/\\]", relative), (pattern or "**").split("/")
    return bool(relative) and _matches(parts, wanted)


def _matches(parts: list[str], wanted: list[str]) -> bool:
    if not parts or not wanted:
        return not parts and wanted in ([], ["**"])
    hidden = parts[0].startswith(("_", ".")) and not wanted[0].startswith(("_", "."))
    if wanted[0] == "**":
        return _matches(parts, wanted[1:]) or (not hidden and _matches(parts[1:], wanted))
    return (
        not hidden
        and bool(re.match(translate(wanted[0]), parts[0]))
        and _matches(parts[1:], wanted[1:])
    )
