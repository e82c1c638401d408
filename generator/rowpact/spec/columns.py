"""Columns as a spec declares them."""

from collections.abc import Container, Iterator, Mapping
from decimal import Decimal
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationInfo, WithJsonSchema, model_validator

from rowpact.runtime.core.columns import MOST_DIGITS, Column, Type, fold_enum
from rowpact.runtime.core.contract import INTEGER_RANGE
from rowpact.runtime.io.images import ImageColumn
from rowpact.spec.base import Count, Name, SpecModel, invalid
from rowpact.spec.document import Document
from rowpact.spec.includes import FILE_NAME, included_labels
from rowpact.spec.patterns import portable_pattern
from rowpact.spec.problems import KeyPath, Problem

APPLIES_TO = {
    "enum": ("string", "integer"),
    "minimum": ("integer", "number", "decimal"),
    "maximum": ("integer", "number", "decimal"),
    "max_length": ("string", "array"),
    "pattern": ("string",),
    "items": ("array",),
    "fields": ("object",),
    "dimensions": ("vector",),
    "precision": ("decimal",),
    "scale": ("decimal",),
}
NEEDS = {"array": "items", "object": "fields", "vector": "dimensions"}


def _enum_with_meanings(values: Any, info: ValidationInfo) -> Any:
    if isinstance(values, dict) and values.keys() == {"file"}:
        return _enum_from_file(values["file"], info)
    if not isinstance(values, list | dict):
        return values
    for place, problem in _label_problems(values):
        raise invalid(problem, place, at_key=True)
    return values if isinstance(values, dict) else dict.fromkeys(values)


def _enum_from_file(name: Any, info: ValidationInfo) -> dict[str, str | None]:
    if not isinstance(name, str):
        raise invalid("write one path, as in `{file: labels.yaml}`", "file")
    labels = included_labels(name, info)
    for place, problem in _label_problems(labels):
        located = Document(name, labels).diagnose(Problem((place,), problem, at_key=True))
        raise invalid(str(located), "file")
    return dict(labels) if isinstance(labels, dict) else dict.fromkeys(labels)


def _label_problems(labels: list[Any] | dict[str, Any]) -> Iterator[tuple[Any, str]]:
    """Each problem, with the index or the key of its label."""
    if isinstance(labels, dict):
        has_meanings = any(labels.values())
        for label, meaning in labels.items():
            if isinstance(meaning, list | dict):
                yield (
                    label,
                    f"`{label}` would be a label, and its meaning must be text: list the labels alone",
                )
            elif FILE_NAME.fullmatch(meaning or "") and (len(labels) == 1 or label == "file"):
                yield label, f"`{label}` would be a label: write `{{file: {meaning}}}`, alone"
            elif has_meanings and label in getattr(labels, "bare_keys", ()):
                fix = f"quote a meaning that has a comma, or write `{label}: null`"
                yield label, f"`{label}` would be a label of its own: {fix}"
        return
    if len(labels) == 1 and FILE_NAME.fullmatch(str(labels[0])):
        yield 0, f"this would be the only label: write `{{file: {labels[0]}}}`"
    seen: set[str] = set()
    for index, label in enumerate(labels):
        if label is None:
            yield index, "an enum value is text; to allow null, set `nullable: true`"
        elif not isinstance(label, str):
            yield index, "an enum is a list of text, or a map: for `label: meaning`, drop the `-`"
        elif label in seen:
            yield index, f"the enum value `{label}` is repeated"
        else:
            seen.add(label)


Enum = Annotated[
    dict[str, str | None],
    Field(min_length=1),
    BeforeValidator(_enum_with_meanings),
    WithJsonSchema({"type": ["array", "object"]}),
]


def _number(text: Any) -> Any:
    """Keep a whole number whole: a float cannot hold every 64-bit integer."""
    for kind in (int, float):
        try:
            if abs(number := kind(text)) < 1e308:
                return number
        except (TypeError, ValueError):
            continue
    raise invalid(f"`{text}` is not a finite number")


def _is_rounded(bound: str) -> bool:
    try:
        return Decimal(bound) != Decimal(str(_number(bound)))
    except (ArithmeticError, ValueError):  # It is no number, which has its own error.
        return False


Bound = Annotated[int | float, BeforeValidator(_number)]


class ColumnSpec(SpecModel):
    type: Type = Field(description="The column's type. `name: string` is short for this key alone.")
    description: str = Field("", description="Told to the model, and the table column's comment.")
    nullable: bool = Field(False, description="Whether the value may be null.")
    key: bool = Field(False, description="Input only: a null or repeated key rejects those rows.")
    sensitive: bool = Field(
        False,
        description="For input and Python steps: reaches prompts, but not the output, the rejects or a log.",
    )
    enum: Enum | None = Field(
        None,
        description="The allowed values, a map to their meanings, or `{file: PATH}` for either.",
    )
    minimum: Bound | None = Field(None, description="The smallest allowed number.")
    maximum: Bound | None = Field(None, description="The largest allowed number.")
    max_length: Count | None = Field(None, description="The most characters, or array items.")
    pattern: str | None = Field(None, description="A regular expression for the whole value.")
    items: "ColumnSpec | None" = Field(None, description="The type of an array's items.")
    fields: "Columns | None" = Field(None, description="An object's fields, by name.")
    dimensions: Count | None = Field(None, description="The length of a vector.")
    precision: int | None = Field(
        None, ge=1, le=MOST_DIGITS, description="All the digits of a decimal."
    )
    scale: int | None = Field(None, ge=0, le=MOST_DIGITS, description="Its digits after the point.")

    @model_validator(mode="before")
    @classmethod
    def _expand_short_form(cls, data: Any) -> Any:
        return {"type": data} if isinstance(data, str) else data

    @model_validator(mode="before")
    @classmethod
    def _refuse_rounded_bounds(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("type") == "decimal":
            for key in ("minimum", "maximum"):
                if _is_rounded(str(data.get(key))):
                    raise invalid(f"write `{key}` as a whole number, or in 15 digits", key)
        return data

    def column(self, name: str) -> Column:
        kind = ImageColumn if self.type == "image" else Column
        return kind(
            name,
            self.type,
            nullable=self.nullable,
            key=self.key,
            sensitive=self.sensitive,
            description=self.description,
            enum=tuple(int(v) if self.type == "integer" else v for v in self.enum or ()),
            minimum=self.minimum,
            maximum=self.maximum,
            max_length=self.max_length,
            pattern=self.pattern and portable_pattern(self.pattern),
            items=self.items.column("") if self.items else None,
            fields=to_columns(self.fields or {}),
            dimensions=self.dimensions,
            precision=self.precision or 0,
            scale=self.scale or 0,
        )


Columns = Annotated[dict[Name, ColumnSpec], Field(min_length=1)]


def to_columns(specs: Mapping[str, ColumnSpec]) -> tuple[Column, ...]:
    return tuple(spec.column(name) for name, spec in specs.items())


def check_columns(
    specs: Mapping[str, ColumnSpec], path: KeyPath, *, allowed: Container[str] = ()
) -> Iterator[Problem]:
    """`allowed` says which of `key` and `sensitive` these columns may have."""
    seen: dict[str, str] = {}
    for name, spec in specs.items():
        if (other := seen.setdefault(name.lower(), name)) != name:
            message = f"`{name}` and `{other}` differ only in case, which tables ignore"
            yield Problem((*path, name), message, at_key=True)
        yield from _check_column(spec, (*path, name), allowed)


def _check_column(
    spec: ColumnSpec, path: KeyPath, allowed: Container[str] = ()
) -> Iterator[Problem]:
    for key, types in APPLIES_TO.items():
        if getattr(spec, key) is not None and spec.type not in types:
            message = f"`{key}` is not for {spec.type} columns, only for: {', '.join(types)}"
            yield Problem((*path, key), message, at_key=True)
    if (needed := NEEDS.get(spec.type)) and getattr(spec, needed) is None:
        yield Problem(path, f"a column of type {spec.type} needs `{needed}`")
    if spec.type == "decimal":
        if spec.precision is None or spec.scale is None:
            example = "{type: decimal, precision: 12, scale: 2}"
            yield Problem(path, f"a decimal needs `precision` and `scale`, as in {example}")
        elif spec.scale > spec.precision:
            yield Problem((*path, "scale"), "`scale` is above `precision`, which counts all digits")
    for key in ("key", "sensitive"):
        if getattr(spec, key) and key not in allowed:
            yield Problem((*path, key), f"only a column of `input` can have `{key}`", at_key=True)
    if spec.key and (spec.nullable or spec.type in NEEDS):
        yield Problem((*path, "key"), "a key cannot be nullable, an array, an object or a vector")
    if spec.type == "image" and "key" not in allowed:
        yield Problem(path, "only a column of `input` can be an image")
    elif spec.type == "image" and spec.key:
        yield Problem((*path, "key"), "an image cannot be a key: use its file's `path`, or an id")
    if spec.minimum is not None and spec.maximum is not None and spec.minimum > spec.maximum:
        yield Problem((*path, "minimum"), "`minimum` is above `maximum`")
    if spec.pattern is not None:
        try:
            portable_pattern(spec.pattern)
        except ValueError as error:
            yield Problem((*path, "pattern"), f"cannot use this pattern: {error}")
    yield from _check_enum(spec, (*path, "enum"))
    if spec.items:
        yield from _check_column(spec.items, (*path, "items"))
    yield from check_columns(spec.fields or {}, (*path, "fields"))


def _check_enum(spec: ColumnSpec, path: KeyPath) -> Iterator[Problem]:
    seen: dict[str, str] = {}
    for value in spec.enum or ():
        digits = value.removeprefix("-")
        if spec.type == "integer" and not (
            digits.isdecimal() and len(digits) < 20 and int(value) in INTEGER_RANGE
        ):
            yield Problem(path, f"the enum value `{value}` is not an integer")
        if not value or value != value.strip():
            yield Problem(path, f"the enum value `{value}` is empty or has outer white space")
        if (other := seen.setdefault(fold_enum(value), value)) != value:
            yield Problem(path, f"`{value}` and `{other}` differ only in case or a full stop")
