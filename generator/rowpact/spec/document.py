"""YAML as plain data that remembers its positions.

Every scalar but null stays text, and the spec's models decide its type. So `no`, `007` and `1.10`
mean what was typed wherever text is wanted.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import yaml

from rowpact.spec.problems import Diagnostic, Problem, SpecError

MAX_BYTES = 4 * 2**20
MAX_DEPTH = 40
MAX_NODES = 200_000  # With aliases expanded.
TOO_DEEP = f"the spec is nested more than {MAX_DEPTH} levels deep"
NULLS = frozenset(("", "~", "null", "Null", "NULL"))
JSON_SCALAR = re.compile(
    r"true|false|-?(0|[1-9][0-9]{0,30})(\.[0-9]+)?(e[+-]?[0-9]{1,2})?", re.IGNORECASE | re.ASCII
)

Position = tuple[int, int]


class Map(dict[str, Any]):
    def __init__(self) -> None:
        self.key_positions: dict[str, Position] = {}
        self.positions: dict[str, Position] = {}
        self.quoted: set[str] = set()
        self.bare_keys: set[str] = set()  # They have no colon, as `b` in {a: x, b}.

    def adopt(self, other: "Map") -> "Map":
        """Take the other's entries, over those already here."""
        self.update(other)
        self.quoted = (self.quoted - other.keys()) | other.quoted
        self.key_positions.update(other.key_positions)
        self.positions.update(other.positions)
        return self


class Seq(list[Any]):
    def __init__(self) -> None:
        self.positions: dict[int, Position] = {}
        self.quoted: set[int] = set()
        self.file: str | None = None  # Where its items are, if not in the document's own file.


def as_json(node: Any, quoted: bool = False) -> Any:
    """For values that no model types: unquoted numbers, `true` and `false` stop being text."""
    inner = node.quoted if isinstance(node, Map | Seq) else ()
    if isinstance(node, dict):
        return {key: as_json(value, key in inner) for key, value in node.items()}
    if isinstance(node, list):
        return [as_json(item, index in inner) for index, item in enumerate(node)]
    if isinstance(node, str) and not quoted and JSON_SCALAR.fullmatch(node):
        return json.loads(node.lower())
    return node


@dataclass
class Document:
    file: str
    data: Any = None
    errors: list[Diagnostic] = field(default_factory=list)

    def diagnose(self, problem: Problem) -> Diagnostic:
        """Place a problem at its path, or at the nearest key above it that the file has."""
        node, key_position, position = self.data, (1, 1), (1, 1)
        file = self.file
        for part in problem.path:
            if part not in getattr(node, "positions", ()):
                position = key_position
                break
            position = node.positions[part]
            file = getattr(node, "file", None) or file
            key_position = node.key_positions[str(part)] if isinstance(node, Map) else position
            node = node[part]
        line, column = key_position if problem.at_key else position
        return Diagnostic(file, line, column, problem.message, problem.warning)


def read_document(path: Path) -> Document:
    try:
        with path.open("rb") as stream:
            return parse_document(str(path), stream.read(MAX_BYTES + 1))
    except OSError as error:
        _refuse(Document(str(path)), (1, 1), f"cannot read the spec: {error.strerror}")


def parse_document(file: str, content: bytes) -> Document:
    document = Document(file)
    try:
        if len(content) > MAX_BYTES:
            _refuse(document, (1, 1), f"the spec is over {MAX_BYTES // 2**20} MB")
        _Builder(document, yaml.parse(content, yaml.CSafeLoader)).build()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        _refuse(document, _position(mark) if mark else (1, 1), _explain(error))
    except yaml.reader.ReaderError as error:
        line = content.count(b"\n", 0, error.position) + 1
        _refuse(document, (line, 1), f"{error.reason}: save the spec as UTF-8 text")
    return document


def _explain(error: yaml.MarkedYAMLError) -> str:
    problem = error.problem or ""
    if "nesting depth" in problem:
        return TOO_DEEP
    if "tab" in problem or "cannot start any token" in problem:
        fix = "indent with spaces, and quote text that starts with %, @ or `"
    elif "escape" in problem or "hexdecimal" in problem:
        fix = "use single quotes around text that has a backslash"
    else:
        fix = "check the indentation, and quote text that has `: `, `#` or braces"
    if error.context_mark:
        problem += f" ({error.context} from line {error.context_mark.line + 1})"
    return f"invalid YAML: {problem}; {fix}"


def _position(mark: Any) -> Position:
    return mark.line + 1, mark.column + 1


def _refuse(document: Document, position: Position, message: str) -> NoReturn:
    raise SpecError([*document.errors, Diagnostic(document.file, *position, message)])


class _Builder:
    def __init__(self, document: Document, events: Iterator[Any]) -> None:
        self.document, self.events = document, events
        self.anchors: dict[str, list[Any]] = {}
        self.recording: list[list[Any]] = []
        self.replaying: list[Iterator[Any]] = []
        self.nodes = self.characters = 0

    def build(self) -> None:
        for event in self.events:
            if isinstance(event, yaml.NodeEvent):
                value = self._node(event, 0)
                if self.document.data is None:
                    self.document.data = value
                elif value is not None:
                    self._refuse(event, "a file holds one spec: move this one to its own file")

    def _next(self) -> Any:
        event = next(self.replaying[-1] if self.replaying else self.events)
        if not self.replaying:
            for recording in self.recording:
                recording.append(event)
        return event

    def _node(self, event: Any, depth: int) -> Any:
        self.nodes += 1
        self.characters += len(getattr(event, "value", ""))
        if depth > MAX_DEPTH:
            self._refuse(event, TOO_DEEP)
        if self.nodes > MAX_NODES or self.characters > 4 * MAX_BYTES:
            self._refuse(
                event, f"the spec is too large: over {MAX_NODES:,} values or 16 MB expanded"
            )
        if isinstance(event, yaml.AliasEvent):
            return self._replay(event, depth)
        if not event.anchor or self.replaying:
            return self._content(event, depth)
        self.recording.append([event])
        value = self._content(event, depth)
        self.anchors[event.anchor] = self.recording.pop()
        return value

    def _replay(self, alias: Any, depth: int) -> Any:
        """Build an alias afresh from its anchor's events, so that the limits count all of it."""
        if alias.anchor not in self.anchors:
            self._refuse(
                alias, f"no anchor `&{alias.anchor}` ends above; quote text that starts with *"
            )
        self.replaying.append(iter(self.anchors[alias.anchor]))
        value = self._node(self._next(), depth + 1)
        self.replaying.pop()
        return value

    def _content(self, event: Any, depth: int) -> Any:
        if event.tag and not event.tag.startswith("tag:yaml.org,2002:"):
            self._refuse(event, f"unknown tag `{event.tag}`: quote text that starts with !")
        if isinstance(event, yaml.ScalarEvent):
            return None if event.implicit[0] and event.value in NULLS else event.value
        if isinstance(event, yaml.MappingStartEvent):
            return self._map(depth + 1)
        items = Seq()
        while not isinstance(item := self._next(), yaml.SequenceEndEvent):
            items.positions[len(items)] = _position(item.start_mark)
            if getattr(item, "style", None):
                items.quoted.add(len(items))
            items.append(self._node(item, depth + 1))
        return items

    def _map(self, depth: int) -> Map:
        entries = Map()
        while not isinstance(key_event := self._next(), yaml.MappingEndEvent):
            key = self._node(key_event, depth)
            if isinstance(key, Map | Seq):
                self._refuse(key_event, 'text that starts with {{ needs quotes: "{{ text }}"')
            key = getattr(key_event, "value", "") if key is None else key
            position, value_event = _position(key_event.start_mark), self._next()
            value = self._node(value_event, depth)
            if key in entries:
                message = f"`{key}` is repeated; it is also on line {entries.key_positions[key][0]}"
                self.document.errors.append(Diagnostic(self.document.file, *position, message))
                continue
            entries[key] = value
            if getattr(value_event, "style", None):
                entries.quoted.add(key)
            entries.key_positions[key] = position
            if value is None and value_event.start_mark.index == key_event.end_mark.index:
                entries.bare_keys.add(key)
            entries.positions[key] = _position(value_event.start_mark)
        if isinstance(merged := entries.get("<<"), Map):
            del entries["<<"], entries.positions["<<"]
            return merged.adopt(entries)
        return entries

    def _refuse(self, event: Any, message: str) -> NoReturn:
        _refuse(self.document, _position(event.start_mark), message)
