"""Fill the project template, and put the result in place without replacing anything."""

import os
import re
import shutil
import tempfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import click
from cookiecutter.main import cookiecutter

from rowpact.job.local_rows import file_type
from rowpact.platforms.rendering import TEMPLATES
from rowpact.runtime.io.documents import may_hold_pdfs
from rowpact.workbench.scaffold.documents import draft_documents, find_documents
from rowpact.workbench.scaffold.draft import draft
from rowpact.workbench.scaffold.names import snake_case
from rowpact.workbench.scaffold.survey import survey_file


@dataclass(frozen=True)
class Data:
    """The user's own file, or folder of documents."""

    path: Path
    encoding: str
    label: str | None
    header: bool | None = None
    quoted: bool | None = None
    sheet: str | None = None


class Drafted(NamedTuple):
    context: dict[str, Any]  # The template's `_draft`.
    notes: list[str]
    files: dict[str, Path]  # The user's, by their paths in the project.


def create_project(
    folder: Path, task: str, platforms: Collection[str], origin: str, data: Data | None
) -> dict[str, Any]:
    """`origin` is the URL that installs rowpact."""
    name = snake_case(folder.resolve().name, "job")
    context: dict[str, Any] = {"name": name, "task": task, "rowpact_url": origin}
    context |= {platform.replace("-", "_"): True for platform in platforms}
    notes: list[str] = []
    own_files: dict[str, Path] = {}
    if data and file_type(data.path) == "files":
        may_split = "databricks-sql" not in platforms
        context["_draft"], notes, own_files = _from_documents(data, folder, task, may_split)
    elif data:
        context["_draft"], notes, own_files = _from_rows(data, folder, task)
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
        for name_there, file in own_files.items():
            if (folder / name_there).resolve() != file.resolve():
                files[Path(name_there)] = file
        if taken := sorted(str(folder / path) for path in files if os.path.lexists(folder / path)):
            raise click.UsageError(f"{taken[0]} exists, so nothing was written: use a new folder")
        for path, original in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(original, folder / path)
            if original.is_relative_to(made):
                shutil.copymode(original, folder / path)
    valid = any(path.parts[0] == "generated" for path in files)
    return {"folder": str(folder), "spec": f"specs/{name}.yaml", "valid": valid, "notes": notes}


def _from_rows(data: Data, folder: Path, task: str) -> Drafted:
    survey = survey_file(data.path, data.encoding, data.header, data.quoted, data.sheet)
    place = _place_for(data.path, folder)
    source = {"type": survey.format, "path": place} | survey.options
    context, notes = draft(survey, source, task, data.label)
    context["extras"] = ["xlsx"] if survey.format == "xlsx" else []
    return Drafted(context, notes, {place: data.path})


def _from_documents(data: Data, folder: Path, task: str, may_split: bool) -> Drafted:
    if data.label:
        raise click.UsageError("--label names a column, and documents have none")
    documents, place = find_documents(data.path), _place_for(data.path, folder)
    source, files = {"type": "files", "path": place}, {place: data.path}
    if data.path.is_dir():
        source["path"] += documents.pattern
        files = {f"{place}/{name}": file for name, file in documents.files.items()}
    if data.encoding != "utf-8":
        source["encoding"] = data.encoding
    context, notes = draft_documents(documents, place, source, task, may_split)
    context["extras"] = ["pdf"] if may_hold_pdfs(source["path"]) else []
    if context["piece_characters"]:
        context["extras"].append("split")
    if documents.others:
        stays = (folder / place).resolve() == data.path.resolve()
        fate = "A run will reject" if stays and not documents.pattern else "Left out:"
        notes.append(f"{fate} {documents.others:,} file(s) that are neither PDF nor text.")
    return Drafted(context, notes, files)


def _place_for(file: Path, folder: Path) -> str:
    """A file that is in the project stays there, if its path reads as neither a pattern nor a comment."""
    file, folder = file.resolve(), folder.resolve()
    inside = file.relative_to(folder).as_posix() if file.is_relative_to(folder) else ""
    if re.fullmatch(r"\w[\w./-]*", inside):
        return inside
    return "data/" + (re.sub(r"[^\w.-]+", "_", file.name).lstrip("_.") or "rows")
