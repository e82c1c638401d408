"""Fill the project template, and put the result in place without replacing anything."""

import os
import re
import shutil
import tempfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
from cookiecutter.main import cookiecutter

from rowpact.platforms.rendering import TEMPLATES
from rowpact.workbench.scaffold.draft import draft
from rowpact.workbench.scaffold.names import snake_case
from rowpact.workbench.scaffold.survey import survey_file


@dataclass(frozen=True)
class Data:
    """The user's own file."""

    path: Path
    encoding: str
    label: str | None
    header: bool | None = None
    quoted: bool | None = None


def create_project(
    folder: Path, task: str, platforms: Collection[str], origin: str, data: Data | None
) -> dict[str, Any]:
    """`origin` is the URL that installs rowpact."""
    name = snake_case(folder.resolve().name, "job")
    context: dict[str, Any] = {"name": name, "task": task, "rowpact_url": origin}
    context |= {platform.replace("-", "_"): True for platform in platforms}
    notes: list[str] = []
    if data:
        survey = survey_file(data.path, data.encoding, data.header, data.quoted)
        source = {"type": survey.format, "path": _place_for(data.path, folder)} | survey.options
        context["_draft"], notes = draft(survey, source, task, data.label)
    with tempfile.TemporaryDirectory() as scratch:
        made = Path(
            cookiecutter(
                str(TEMPLATES / "project"),
                no_input=True,
                extra_context=context,
                output_dir=f"{scratch}/made",
                default_config={"replay_dir": f"{scratch}/replay"},
            )
        )
        files = {path.relative_to(made): path for path in made.rglob("*") if path.is_file()}
        if data and (folder / source["path"]).resolve() != data.path.resolve():
            files[Path(source["path"])] = data.path
        if taken := sorted(str(folder / path) for path in files if os.path.lexists(folder / path)):
            raise click.UsageError(f"{taken[0]} exists, so nothing was written: use a new folder")
        for path, original in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(original, folder / path)
            if original.is_relative_to(made):
                shutil.copymode(original, folder / path)
    valid = any(path.parts[0] == "generated" for path in files)
    return {"folder": str(folder), "spec": f"specs/{name}.yaml", "valid": valid, "notes": notes}


def _place_for(file: Path, folder: Path) -> str:
    """A file that is in the project stays there, if its path reads as neither a pattern nor a comment."""
    file, folder = file.resolve(), folder.resolve()
    inside = file.relative_to(folder).as_posix() if file.is_relative_to(folder) else ""
    if re.fullmatch(r"\w[\w./-]*", inside):
        return inside
    return "data/" + (re.sub(r"[^\w.-]+", "_", file.name).lstrip("_.") or "rows")
