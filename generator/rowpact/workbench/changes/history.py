"""Load the specs as they were at a git ref."""

import posixpath
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import click

from rowpact.job.job import Job
from rowpact.job.resolve import resolve
from rowpact.platforms.registry import read_spec
from rowpact.spec.document import read_document
from rowpact.spec.problems import SpecError


def jobs_at(ref: str, root: Path, spec_paths: set[str] | None) -> list[Job]:
    """`spec_paths` are from the root. With None, take every file in specs/."""
    unknown = f"`{ref}` is no commit of a git repository at {root}: commit the specs, or name a ref"
    commit = _git(root, unknown, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}")
    tree = commit.decode().strip()
    listed = _git(root, unknown, "ls-tree", "-r", "-z", "--name-only", tree).decode().split("\0")
    specs = [path for path in listed if (path in spec_paths if spec_paths else _is_spec(path))]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch).resolve()

        def extract(path: str) -> Path:
            (copy := folder / path).parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(_git(root, unknown, "cat-file", "blob", f"{tree}:./{path}"))
            return copy

        jobs = []
        for path in specs:
            try:
                copy = extract(path)
                for named in set(_named_files(read_document(copy).data)).intersection(listed):
                    extract(named)
                file = read_spec(copy)
                if not all(diagnostic.warning for diagnostic in file.diagnostics):
                    raise SpecError(file.diagnostics)
            except SpecError as error:
                raise SpecError(
                    d._replace(file=f"{ref}:{path}") for d in error.diagnostics
                ) from None
            jobs += [replace(job, root=root) for job in resolve(file)]
        return jobs


def _is_spec(path: str) -> bool:
    file = PurePosixPath(path)
    is_yaml = file.suffix.lower() in (".yaml", ".yml") and not file.name.startswith(".")
    return is_yaml and str(file.parent) == "specs"


def _named_files(node: Any) -> Iterator[str]:
    if isinstance(node, dict) and isinstance(node.get("file"), str):
        yield posixpath.normpath(node["file"])
    if isinstance(node, dict) and isinstance(node.get("python"), str):
        yield posixpath.normpath(node["python"].rpartition(":")[0])
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _named_files(child)


def _git(root: Path, failure: str, *arguments: str) -> bytes:
    result = subprocess.run(["git", *arguments], cwd=root, capture_output=True)
    if result.returncode:
        raise click.UsageError(failure)
    return result.stdout
