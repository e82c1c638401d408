"""Type the values that a spec writes out: examples, conditions and inline rows."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from rowpact.runtime.core.columns import Column, Values
from rowpact.runtime.core.contract import Violation, conform
from rowpact.runtime.core.spellings import Spelling
from rowpact.spec.problems import KeyPath, Problem, suggest


def typed(column: Column, value: Any) -> Any:
    return conform(column, value, _read)


def typed_row(columns: Iterable[Column], row: Mapping[str, Any]) -> Values:
    return {column.name: typed(column, row.get(column.name)) for column in columns}


def check_value(column: Column, value: Any, path: KeyPath) -> Iterator[Problem]:
    try:
        typed(column, value)
    except Violation as violation:
        yield Problem(path, violation.describe())


def check_row(
    row: Mapping[str, Any], known: Mapping[str, Column], needed: Iterable[str], path: KeyPath
) -> Iterator[Problem]:
    for name in dict.fromkeys([*row, *needed]):
        if name in known:
            yield from check_value(known[name], row.get(name), (*path, name))
        else:
            yield unknown_column(name, known, (*path, name), at_key=True)


def unknown_column(name: str, known: Iterable[str], path: KeyPath, at_key: bool = False) -> Problem:
    return Problem(path, f"unknown column `{name}`; {suggest(name, known)}", at_key=at_key)


def _read(column: Column, value: Any) -> Any:
    if isinstance(value, dict):
        fields = [field.name for field in column.fields]
        if fields and (unknown := [name for name in value if name not in fields]):
            raise Violation(f"has no field `{unknown[0]}`; {suggest(unknown[0], fields)}")
        return dict(value)
    if isinstance(value, list):
        number = Column("", "number")
        return [typed(number, item) for item in value] if column.type == "vector" else list(value)
    return Spelling().read(column, value)
