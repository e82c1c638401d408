"""Give each target the keys of the target that it extends."""

from collections.abc import Iterator
from typing import Any

from rowpact.spec.document import Map
from rowpact.spec.problems import KeyPath, Problem, suggest

INHERIT = "inherit"


def apply_extends(targets: Any) -> Iterator[Problem]:
    if not isinstance(targets, Map):
        return
    if not targets:
        yield Problem(("targets",), "`targets` is empty")
    declared = {name: target for name, target in targets.items() if isinstance(target, Map)}
    for name in declared:
        chain = [name]
        while isinstance(parent := declared[chain[-1]].get("extends"), str):
            if parent not in declared or parent in chain:
                others = (other for other in declared if other != chain[-1])
                fix = "it leads back here" if parent in chain else suggest(parent, others)
                yield Problem(("targets", chain[-1], "extends"), f"cannot extend `{parent}`; {fix}")
                break
            chain.append(parent)
        targets[name] = Map()
        for ancestor in reversed(chain):
            problems: list[Problem] = []
            targets[name] = _merged(targets[name], declared[ancestor], ("targets", name), problems)
        yield from problems  # Those of the last in the chain, which is this target.


def merged_vars(inherited: Map, own: Map) -> Map:
    """A plain value for a run variable is its default. As a constant it would be pasted into SQL."""
    merged = Map().adopt(inherited).adopt(own)
    for name, value in own.items():
        if isinstance(value, str) and isinstance(inherited.get(name), Map):
            merged[name] = variable = Map().adopt(inherited[name])
            variable["default"] = value
            variable.positions["default"] = variable.key_positions["default"] = own.positions[name]
    return merged


def _merged(base: Map, own: Map, path: KeyPath, problems: list[Problem]) -> Map:
    """The base with the other's keys over it. A block that inherits is merged in the same way."""
    merged = Map().adopt(base).adopt(own)
    for key, block in own.items():
        if not isinstance(block, Map):
            continue
        inherited = base.get(key)
        if path[2:] == () and key == "vars":
            if isinstance(inherited, Map):
                merged[key] = merged_vars(inherited, block)
        elif isinstance(flag := block.get(INHERIT), str) and flag.lower() in ("true", "false"):
            if flag.lower() == "false":
                inherited = Map()
            elif not isinstance(inherited, Map):
                message = f"there is no `{key}` to inherit: `extends` must name a target with one"
                problems.append(Problem((*path, key), message, at_key=True))
                inherited = Map()
            merged[key] = _merged(inherited, block, (*path, key), problems)
            del merged[key][INHERIT], merged[key].positions[INHERIT]
    return merged
