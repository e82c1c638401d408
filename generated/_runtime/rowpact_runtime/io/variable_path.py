"""The files that a path with run variables names in one run."""

import os
from collections.abc import Callable, Iterable

from ..core.columns import Values
from ..core.engine import RunStopped
from ..core.variables import REFERENCE, filled_path
from .naming import matching_files, split_glob


def path_for_run(
    path: str,
    values: Values,
    allow_empty: bool,
    files_under: Callable[[str], Iterable[str]],
    root: str = "",
) -> str | None:
    """The path with the run's values. None means an empty source, which is allowed."""
    actual = filled_path(path, values)
    # A file whose name differs only in case is a mistake, which the source's reader reports.
    if matching_files(os.path.join(root, actual), files_under, root, any_case=True):
        return actual
    # Otherwise a misspelled folder, or a disk that is not mounted, would pass for a quiet night.
    fixed, _ = split_glob(REFERENCE.sub("*", path))
    if "://" not in path and not os.path.isdir(os.path.join(root, fixed)):
        raise RunStopped(f"the source's folder {fixed} does not exist, so nothing matches {actual}")
    if not allow_empty:
        raise RunStopped(
            f"the source has no rows: nothing matches {actual}, and `allow_empty` is not set"
        )
    return None
