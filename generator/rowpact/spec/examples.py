"""Read `examples: {file: PATH}` into the spec, keeping the file and line of each example."""

import csv
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from pydantic_core import PydanticCustomError

from rowpact.runtime.core.contract import EXACT_JSON, Violation
from rowpact.spec.base import invalid
from rowpact.spec.document import Document, Map, Seq, parse_document
from rowpact.spec.includes import FILE_NAME, project_text
from rowpact.spec.problems import Diagnostic, Problem, SpecError


def include_examples(document: Document, root: Path) -> None:
    """Put each file's examples in place of its name, and note any error in the document."""
    steps = document.data.get("steps")
    for index, step in enumerate(steps if isinstance(steps, Seq) else ()):
        stated = step.get("examples") if isinstance(step, Map) else None
        if not isinstance(stated, Map) and not FILE_NAME.fullmatch(str(stated)):
            continue
        examples = Seq()
        try:
            examples = _examples(stated, step.get("output"), root)
        except PydanticCustomError as error:
            problem = Problem(("steps", index, "examples"), error.message())
            document.errors.append(document.diagnose(problem))
        except SpecError as error:
            document.errors += error.diagnostics
        step["examples"] = examples


def _examples(stated: Any, output: Any, root: Path) -> Seq:
    if not isinstance(stated, Map) or stated.keys() != {"file"}:
        raise invalid("`examples` is a list, or `{file: prompts/examples.jsonl}`")
    name = stated["file"]
    if not isinstance(name, str) or not (read := READERS.get(Path(name).suffix.lower())):
        raise invalid(f"examples are in a file whose name ends with one of {', '.join(READERS)}")
    file = os.path.relpath(root / name)
    examples = Seq()
    examples.file = file
    for line, row in read(file, project_text(name, root)):
        if not isinstance(row, dict):
            _refuse(file, line, "an example maps columns to values, or has `input` and `output`")
        examples.positions[len(examples)] = line, 1
        examples.append(_example(row, output if isinstance(output, Map) else Map()))
    if not examples:
        raise invalid(f"{name} has no examples")
    return examples


def _example(row: dict[str, Any], output: Map) -> dict[str, Any]:
    """A row is written as in a spec, or has the input and output columns side by side."""
    answer = row.get("output")
    if isinstance(answer, dict) and ("output" not in output or "output" in answer):
        return row
    return {
        "input": {name: value for name, value in row.items() if name not in output},
        "output": {name: value for name, value in row.items() if name in output},
    }


def _jsonl(file: str, text: str) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            yield number, EXACT_JSON.decode(line)
        except Violation as violation:
            _refuse(file, number, f"this example {violation.problem}")
        except (ValueError, ArithmeticError, RecursionError) as error:
            why = getattr(error, "msg", "too large")
            _refuse(file, number, f"invalid JSON ({why}): each line holds one whole example")


def _yaml(file: str, text: str) -> Iterator[tuple[int, Any]]:
    document = parse_document(file, text.encode())
    if document.errors:
        raise SpecError(document.errors)
    if document.data is None:
        return
    if not isinstance(document.data, Seq):
        _refuse(file, 1, "the file must be a list: start each example with `- `")
    for index, row in enumerate(document.data):
        line, _ = document.data.positions[index]
        yield line, row


def _csv(file: str, text: str) -> Iterator[tuple[int, Any]]:
    header = text.lstrip("\n").partition("\n")[0]
    delimiter = max(",;\t", key=header.count)  # A column's name has none of them.
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True)
    names: list[str] = []
    line = 1
    try:
        for cells in reader:
            if any(cells) and not names:
                names = [cell.strip() for cell in cells]
                if len(set(names)) < len(names):
                    _refuse(file, line, "the header repeats a column")
            elif any(cells) and len(cells) != len(names):
                counts = f"{len(cells)} fields, and the header has {len(names)}"
                _refuse(file, line, f"this row has {counts}: quote text that has a {delimiter!r}")
            elif any(cells):
                yield line, {name: cell or None for name, cell in zip(names, cells, strict=True)}
            line = reader.line_num + 1
    except csv.Error as error:
        _refuse(file, line, f"invalid CSV: {error}")


def _refuse(file: str, line: int, message: str) -> NoReturn:
    raise SpecError([Diagnostic(file, line, 1, message)])


READERS = {".jsonl": _jsonl, ".yaml": _yaml, ".yml": _yaml, ".csv": _csv, ".tsv": _csv}
