"""Read the files that a spec names with `{file: PATH}`."""

import re
from pathlib import Path
from typing import Any

from pydantic import ValidationInfo

from rowpact.spec.base import invalid
from rowpact.spec.document import MAX_BYTES, Map, Seq, parse_document
from rowpact.spec.problems import SpecError

YAML_SUFFIXES = (".yaml", ".yml", ".json")
FILE_NAME = re.compile(r"[\w./\\-]{1,500}\.(ya?ml|jsonl?|txt|csv|tsv|md|j2|jinja)", re.IGNORECASE)


def included_text(name: str, info: ValidationInfo) -> str:
    if not info.context:
        raise invalid("only a spec in a project can name a file", "file")
    return project_text(name, info.context["root"])


def project_text(name: str, root: Path) -> str:
    if "\0" in name:
        raise invalid("a path cannot hold a null character", "file")
    try:
        path = (root / name).resolve()
        if not path.is_relative_to(root):
            raise invalid(f"{name} is outside the project", "file")
        if path.stat().st_size > MAX_BYTES:
            raise invalid(f"{name} is over {MAX_BYTES // 2**20} MB", "file")
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise invalid(f"{name} is not UTF-8: save it as UTF-8 text", "file") from None
    except OSError as error:
        message = f"cannot read {name}: {error.strerror}; paths start at the project root"
        raise invalid(message, "file") from None


def included_labels(name: str, info: ValidationInfo) -> Map | Seq:
    """A list of labels or a map to their meanings, with the position of each in its file."""
    suffix = Path(name).suffix.lower()
    if suffix not in (*YAML_SUFFIXES, ".txt"):
        raise invalid(
            "labels are in a .yaml or .json file, or one a line in a .txt file; "
            "for the label `file`, write `enum: [file]`",
            "file",
        )
    text = included_text(name, info)
    labels = _lines(text) if suffix == ".txt" else _yaml(name, text)
    if not labels:
        raise invalid(f"{name} has no labels", "file")
    if suffix == ".txt" and all(label.startswith("- ") for label in labels):
        raise invalid(f"{name} is a YAML list: name it .yaml", "file")
    if not isinstance(labels, Map | Seq):
        fix = "start each line with `- `, or name the file .txt"
        raise invalid(
            f"{name} is neither a list of labels nor a map to their meanings: {fix}", "file"
        )
    return labels


def _lines(text: str) -> Seq:
    labels = Seq()
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            labels.positions[len(labels)] = number, 1
            labels.append(line.strip())
    return labels


def _yaml(name: str, text: str) -> Any:
    try:
        document = parse_document(name, text.encode())
    except SpecError as error:
        raise invalid(str(error.diagnostics[0]), "file") from None
    if document.errors:
        raise invalid(str(document.errors[0]), "file")
    return document.data
