"""The conditions of `when` and `keep`, as a spec writes them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, WithJsonSchema, WrapValidator

from rowpact.runtime.core.columns import Column
from rowpact.runtime.core.conditions import Comparison, Conditions
from rowpact.runtime.core.contract import Violation
from rowpact.spec.base import invalid, one_or_many
from rowpact.spec.problems import KeyPath, Problem, suggest
from rowpact.spec.values import typed

BOUNDS = ("at_least", "at_most", "above", "below")
TESTS = (*BOUNDS, "not", "is_null")
ORDERED_TYPES = ("integer", "number", "decimal", "date", "timestamp")
FLAG = Column("is_null", "boolean")


def _values_or_tests(condition: Any, as_values: Any) -> Any:
    if not isinstance(condition, dict):
        return as_values(condition)
    if not condition:
        raise invalid(f"a comparison needs one of {', '.join(TESTS)}")
    for test, value in condition.items():
        if test not in TESTS:
            raise invalid(f"unknown key `{test[:80]}`; {suggest(test, TESTS)}", test, at_key=True)
        if test != "not" and not isinstance(value, str):
            raise invalid(f"`{test}` takes one value", test)
    tests = dict(condition)
    if "not" in tests:
        tests["not"] = tuple(one_or_many(tests["not"]))
        if not tests["not"] or any(isinstance(value, list | dict) for value in tests["not"]):
            raise invalid("`not` takes a value, or a list of values", "not")
    return tests


# The values as text or, for a comparison, a dict of its tests.
Condition = Annotated[
    tuple[str | None, ...],
    Field(min_length=1),
    BeforeValidator(one_or_many),
    WrapValidator(_values_or_tests),
    WithJsonSchema(
        {"properties": {test: {} for test in TESTS}, "additionalProperties": False},
    ),
]
Written = Mapping[str, Any]  # Conditions by path.


def column_at(known: Mapping[str, Column], path: str) -> Column:
    """The column or field that a dotted path names. It raises LookupError with the fix."""
    name, *fields = path.split(".")
    if name not in known:
        raise LookupError(f"unknown column `{name}`; {suggest(name, known)}")
    column = known[name]
    for field in fields:
        by_name = {each.name: each for each in column.fields}
        if column.type == "array":
            raise LookupError(f"`{column.name}` is an array: `explode` it to reach its items")
        if not by_name:
            raise LookupError(f"`{column.name}` is not an object, so it has no field `{field}`")
        if field not in by_name:
            raise LookupError(f"`{column.name}` has no field `{field}`; {suggest(field, by_name)}")
        inner = by_name[field]
        column = replace(inner, nullable=column.nullable or inner.nullable)
    return replace(column, sensitive=known[name].sensitive)


def allows_null(condition: Any) -> bool:
    if not isinstance(condition, dict):
        return None in condition
    if None in condition.get("not", ()) or any(bound in condition for bound in BOUNDS):
        return False
    try:
        return "is_null" not in condition or typed(FLAG, condition["is_null"])
    except Violation:  # This has an error of its own.
        return False


def narrowed(known: Mapping[str, Column], conditions: Written) -> dict[str, Column]:
    """The columns of a row that meets the conditions: some can no longer be null."""
    columns = dict(known)
    for path, condition in conditions.items():
        name, *fields = path.split(".")
        if name in columns and not allows_null(condition):
            columns[name] = _not_null(columns[name], fields)
    return columns


def _not_null(column: Column, names: list[str]) -> Column:
    fields = (_not_null(f, names[1:]) if [f.name] == names[:1] else f for f in column.fields)
    return replace(column, nullable=False, fields=tuple(fields))


def check_conditions(
    conditions: Written, known: Mapping[str, Column], path: KeyPath
) -> Iterator[Problem]:
    for name, condition in conditions.items():
        try:
            column = column_at(known, name)
        except LookupError as error:
            yield Problem((*path, name), str(error), at_key=True)
            continue
        is_comparison = isinstance(condition, dict)
        bounds = [bound for bound in BOUNDS if is_comparison and bound in condition]
        values = condition.get("not", ()) if is_comparison else condition
        if column.type in ("array", "object", "vector", "image") and (
            bounds or set(values) - {None}
        ):
            yield Problem((*path, name), f"`{path[-1]}` cannot compare the {column.type}")
        elif bounds and column.type not in ORDERED_TYPES:
            message = f"`{bounds[0]}` is for numbers, dates and timestamps: list the values instead"
            yield Problem((*path, name, bounds[0]), message, at_key=True)
        else:
            try:
                _typed_condition(column, condition)
            except Violation as violation:
                yield Problem((*path, name), violation.describe())


def typed_conditions(conditions: Written, known: Mapping[str, Column]) -> Conditions:
    return {
        path: _typed_condition(column_at(known, path), condition)
        for path, condition in conditions.items()
    }


def _typed_condition(column: Column, condition: Any) -> tuple[Any, ...] | Comparison:
    member = replace(column, nullable=True)
    if not isinstance(condition, dict):
        return tuple(typed(member, value) for value in condition)
    # A bound need not be a value that the column may have.
    limit = replace(column, nullable=False, enum=(), minimum=None, maximum=None)
    return Comparison(
        type=column.type,
        excluded=tuple(typed(member, value) for value in condition.get("not", ())),
        is_null=typed(FLAG, condition["is_null"]) if "is_null" in condition else None,
        **{bound: typed(limit, condition[bound]) for bound in BOUNDS if bound in condition},
    )
