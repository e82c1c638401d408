"""The contract in SQL. It gives the verdicts of core/contract.py."""

from collections.abc import Iterable, Iterator, Mapping
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal

from ..core.columns import Column, fold_enum
from .readers import Reader, inexact, matches
from .sql import NO_TEXT, call, case, literal, type_of

Check = tuple[str, str]  # A condition that is true of a bad value, and what is wrong with it.
MOST_MEMBERS_SHOWN = 8


def value(column: Column, reader: Reader, depth: int = 1) -> str:
    """The value in its canonical form. It never fails, but is right only if no check is true."""
    if column.items:
        item = type(reader)(f"_item{depth}")
        body = value(column.items, item, depth + 1)
        return call("transform", reader.items(), f"{item.sql} -> {body}")
    if column.fields:
        pairs = (
            f"{literal(f.name)}, {value(f, reader.field(f.name), depth)}" for f in column.fields
        )
        return case([(f"{reader.sql} IS NOT NULL", call("named_struct", *pairs))])
    scalar = reader.scalar(column)
    if not column.enum or column.type != "string":
        return scalar
    members = column.enum_by_folded_text
    if all(folded == member for folded, member in members.items()):
        return _folded(scalar)
    pairs = (f"{literal(folded)}, {literal(member)}" for folded, member in members.items())
    return call("try_element_at", call("map", *pairs), _folded(scalar))


def checks(column: Column, reader: Reader, path: str = "", depth: int = 1) -> Iterator[Check]:
    """In the order to try them. None is true of a null that the column allows."""
    path = path or column.name
    if not column.nullable:
        yield reader.missing(column), f"{path} is missing"
    if mistyped := reader.mistyped(column):
        yield mistyped, f"{path} must be of type {column.type_name}"
    if column.items:
        item = type(reader)(f"_item{depth}")
        for condition, problem in checks(column.items, item, f"{path}[]", depth + 1):
            yield call("exists", reader.items(), f"{item.sql} -> {condition}"), problem
    for field in column.fields:
        inner = checks(field, reader.field(field.name), f"{path}.{field.name}", depth)
        for condition, problem in inner:
            if column.nullable:
                condition = f"{reader.sql} IS NOT NULL AND ({condition})"
            yield condition, problem
    for condition, problem in _constraints(column, reader):
        yield condition, f"{path} {problem}"


def first_problem(found: Iterable[Check], before: Mapping[str, str] | None = None) -> str:
    """What is wrong with a row, or NULL. `before` has conditions to try first, with their SQL."""
    branches = dict(before or {})
    for condition, problem in found:
        branches.setdefault(condition, literal(problem))
    return case(branches.items()) if branches else NO_TEXT


def _constraints(column: Column, reader: Reader) -> Iterator[Check]:
    found = reader.items() if column.items else reader.scalar(column)
    if column.type == "number":
        yield f"abs({found}) > 1.7976931348623157e308D", "must be a finite number"
        yield inexact(column, reader), "has more digits than a number holds"
    if column.type == "decimal":
        yield inexact(column, reader), f"has more digits than {column.type_name} holds"
    if column.type == "vector":
        yield (
            f"{_length(found)} <> {column.dimensions}",
            f"must have {column.dimensions} dimensions",
        )
        infinite = "_number -> NOT coalesce(abs(_number) <= 3.4028235e38D, FALSE)"
        yield call("exists", found, infinite), "must hold finite numbers only"
    if column.enum:
        text = column.type == "string"
        members = (literal(fold_enum(str(m)) if text else m) for m in column.enum)
        shown = ", ".join(map(str, column.enum[:MOST_MEMBERS_SHOWN]))
        if len(column.enum) > MOST_MEMBERS_SHOWN:
            shown += ", ..."
        yield (
            call(f"{_folded(found) if text else found} NOT IN ", *members),
            f"must be one of {shown}",
        )
        found = value(column, reader)
    if column.minimum is not None:
        least = _bound(column, column.minimum, ROUND_CEILING)
        yield f"{found} < {least}", f"must be at least {column.minimum}"
    if column.maximum is not None:
        most = _bound(column, column.maximum, ROUND_FLOOR)
        yield f"{found} > {most}", f"must be at most {column.maximum}"
    if column.max_length is not None:
        length = _length(found) if column.items else f"length({found})"
        yield f"{length} > {column.max_length}", f"is longer than {column.max_length}"
    if column.pattern:
        yield f"NOT {matches(found, column.pattern)}", f"must match {column.pattern}"


def _bound(column: Column, bound: float, inwards: str) -> str:
    """A decimal is compared within its own type, since a double would round it."""
    if column.type != "decimal":
        return literal(bound)
    unit, any_double = Decimal(1).scaleb(-column.scale), Context(prec=400)
    nearest = Decimal(repr(bound)).quantize(unit, inwards, any_double)
    return f"try_cast('{nearest:f}' AS {type_of(column)})"


def _folded(text: str) -> str:
    return rf"regexp_replace(lower({text}), '\\.\\z', '')"


def _length(array: str) -> str:
    return f"array_size({array})"  # size(NULL) is -1 on a cluster and NULL on a warehouse.
