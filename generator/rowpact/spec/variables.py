"""Put constants into each target's text, and find the run variables that it uses."""

import re
from collections.abc import Iterator
from copy import deepcopy
from typing import Any, NamedTuple

from rowpact.runtime.core.engine import RunStopped
from rowpact.runtime.core.variables import REFERENCE, Variable, filled
from rowpact.spec.base import TargetBase, VariableSpec
from rowpact.spec.document import Map, Seq
from rowpact.spec.extends import merged_vars
from rowpact.spec.model import Spec
from rowpact.spec.problems import KeyPath, Problem, suggest

OPENING = re.compile(r"\{\{\s*vars\.")
PATH, WHERE = ("source", "path"), ("source", "where")
SQL_TEXT_OR_COMMENT = re.compile(
    r"""('''|\"\"\"|['"`])(?:\\.|[^\\])*?(?:\1|\Z)|(?:--|\#)[^\n]*|/\*.*?(?:\*/|\Z)""", re.DOTALL
)


class _Text(NamedTuple):
    """A scalar of a target."""

    path: KeyPath  # From the target.
    holder: Any  # The Map or Seq that has it.
    text: str


def run_variables(target: TargetBase) -> tuple[Variable, ...]:
    """The run variables that a target uses, in the order of their declaration."""
    in_path = REFERENCE.findall(getattr(target.source, "path", ""))
    in_path.append(getattr(target.sink, "partition_by", None))
    in_where = REFERENCE.findall(getattr(target.source, "where", None) or "")
    return tuple(
        declared.variable(name, in_path=name in in_path)
        for name, declared in target.vars.items()
        if isinstance(declared, VariableSpec) and (name in in_path or name in in_where)
    )


def check_defaults(spec: Spec) -> Iterator[Problem]:
    """Only a target knows whether a value has to suit a path."""
    for name, target in spec.targets.items():
        for variable in run_variables(target):
            try:
                if variable.default is not None:
                    variable.value(variable.default)
            except RunStopped as error:
                yield Problem(("targets", name, "vars", variable.name, "default"), str(error))


def apply_vars(data: Map) -> Iterator[Problem]:
    """Give each target the spec's `vars` under its own, and replace the constants in its text."""
    targets = data.get("targets")
    if not isinstance(targets, Map):
        return
    sound = {name: target for name, target in targets.items() if isinstance(target, Map)}
    if not any("vars" in holder for holder in (data, *sound.values())):
        yield from _warn_of_references(sound)
        return
    yield from _check_own_names(data, sound)
    for name, target in sound.items():
        if not all(isinstance(holder.get("vars", Map()), Map) for holder in (data, target)):
            continue  # The spec's model says what is wrong.
        targets[name] = target = deepcopy(target)  # Targets that extend one another share values.
        _merge_vars(data, target)
        for scalar in list(_texts(target)):
            if message := _misuse(scalar, target["vars"], name):
                yield Problem(("targets", name, *scalar.path), message)
            else:
                _put_constants(scalar, target["vars"])


def _texts(node: Any, path: KeyPath = ()) -> Iterator[_Text]:
    """Every key or scalar that refers to a variable, or seems meant to."""
    for key, value in node.items() if isinstance(node, Map) else enumerate(node):
        if OPENING.search(str(key)):
            yield _Text((*path, key), None, str(key))
        elif isinstance(value, Map | Seq):
            yield from _texts(value, (*path, key))
        elif value and OPENING.search(value):
            yield _Text((*path, key), node, value)


def _warn_of_references(targets: dict[str, Map]) -> Iterator[Problem]:
    message = "the spec has no `vars`, so {{ vars.… }} stays in this text as it is written"
    for name, target in targets.items():
        for scalar in _texts(target):
            yield Problem(("targets", name, *scalar.path), message, warning=True)


def _check_own_names(data: Map, targets: dict[str, Map]) -> Iterator[Problem]:
    """A misspelled name would leave the target with the spec's value, such as dev's catalog."""
    shared = data["vars"] if isinstance(data.get("vars"), Map) else {}
    known = set(shared)
    for target in targets.values():
        known.update(name for scalar in _texts(target) for name in REFERENCE.findall(scalar.text))
        if isinstance(sink := target.get("sink"), Map) and isinstance(
            sink.get("partition_by"), str
        ):
            known.add(sink["partition_by"])
    for name, target in targets.items():
        own = target["vars"] if isinstance(target.get("vars"), Map) else {}
        for key in (key for key in own if key not in known):
            fix = suggest(key, sorted(known)) if known else "remove it"
            message = f"no target uses `vars.{key}`; {fix}"
            yield Problem(("targets", name, "vars", key), message, at_key=True)


def _merge_vars(data: Map, target: Map) -> None:
    if "vars" not in target and "vars" in data:
        target.positions["vars"] = target.key_positions["vars"] = data.key_positions["vars"]
    target["vars"] = merged_vars(data.get("vars", Map()), target.get("vars", Map()))


def _misuse(scalar: _Text, declared: Map, target: str) -> str | None:
    if scalar.holder is None or scalar.path[0] in ("vars", "extends"):
        return "a variable cannot stand in a key, in `vars` or in `extends`"
    if OPENING.search(REFERENCE.sub("", scalar.text)):
        return "write a variable as {{ vars.NAME }}: it takes no filter or expression"
    for name in REFERENCE.findall(scalar.text):
        if name not in declared:
            return f"target `{target}` has no variable `{name}`; {suggest(name, declared)}"
        if isinstance(declared[name], Map) and scalar.path not in (PATH, WHERE):
            return (
                f"`{name}` is a run variable, which stands only in a source's `path` or `where`: "
                "make it a constant, or give the sink `mode: replace_partitions` or `merge`"
            )
    text = _with_constants(scalar.text, declared)
    if scalar.path == PATH:
        return _path_misuse(text)
    return _where_misuse(text) if scalar.path == WHERE else None


def _path_misuse(path: str) -> str | None:
    if not (first := REFERENCE.search(path)):
        return None
    if re.search("://[^/]*$", path[: first.start()]):
        return "a run variable cannot name the bucket: make it a constant"
    if ".." in re.split(r"[/\\]", path[first.end() :]):
        return "`..` cannot follow a run variable"
    return None


def _where_misuse(where: str) -> str | None:
    for quoted in SQL_TEXT_OR_COMMENT.finditer(where):
        if reference := REFERENCE.search(quoted[0]):
            return (
                f"{reference[0]} is a whole value of its own type, so it cannot stand in quotes or "
                f"a comment: write `column = {reference[0]}`, or join texts with CONCAT"
            )
    return None


def _with_constants(text: str, declared: Map) -> str:
    """A run variable stays, in one spelling."""

    def written(name: str) -> str:
        value = declared[name]
        return value if isinstance(value, str) else f"{{{{ vars.{name} }}}}"

    return filled(text, written)


def _put_constants(scalar: _Text, declared: Map) -> None:
    key = scalar.path[-1]
    scalar.holder[key] = _with_constants(scalar.text, declared)
    whole = REFERENCE.fullmatch(scalar.text)
    if whole and whole[1] not in declared.quoted:
        # YAML needs the quotes around {{ }}, so they do not make a number into text.
        scalar.holder.quoted.discard(key)
