"""The typed columns of a contract."""

import re
import unicodedata
from base64 import b64encode
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

Type = Literal[
    "string",
    "integer",
    "number",
    "decimal",
    "boolean",
    "date",
    "timestamp",
    "array",
    "object",
    "vector",
    "image",
]
# A row holds JSON values and images. Dates and timestamps are ISO 8601 text, timestamps in UTC.
# A decimal is text too, with as many digits after the point as its column's scale.
Values = dict[str, Any]
MOST_DIGITS = 38  # Of a decimal, as in Spark and in Parquet's 128 bits.
DECIMAL_PATTERN = r"-?[0-9]+(\.[0-9]+)?"
# The schema keywords that go beyond shape and enum. Databricks refuses them.
VALUE_KEYWORDS = (
    "format",
    "maximum",
    "maxItems",
    "maxLength",
    "minimum",
    "minItems",
    "pattern",
    "precision",
    "scale",
)


@dataclass(frozen=True, repr=False)
class Image:
    """A picture that is ready for a model."""

    digest: str  # Of the source's bytes, so a new way of preparing them buys no answer again.
    content: bytes  # JPEG or PNG.
    width: int
    height: int

    def __repr__(self) -> str:
        """This stands for the picture in a prompt's text, and so in every hash."""
        return f"<image {self.digest}>"

    @property
    def media_type(self) -> str:
        return "image/png" if self.content.startswith(b"\x89PNG") else "image/jpeg"

    @property
    def estimated_tokens(self) -> int:
        """Some models count 256 for any image, and others one for about 750 pixels up to a limit."""
        return min(max(self.width * self.height // 750, 256), 1600)

    def base64(self) -> str:
        return b64encode(self.content).decode()


@dataclass(frozen=True)
class Column:
    name: str
    type: Type
    nullable: bool = False
    key: bool = False
    sensitive: bool = False
    description: str = ""
    enum: tuple[str | int, ...] = ()
    minimum: float | None = None
    maximum: float | None = None
    max_length: int | None = None  # Code points of a string, or items of an array.
    pattern: str | None = None  # Must match the whole value.
    items: "Column | None" = None
    fields: tuple["Column", ...] = ()
    dimensions: int | None = None
    precision: int = 0  # All the digits of a decimal.
    scale: int = 0  # Those after its point.

    @property
    def type_name(self) -> str:
        return f"decimal({self.precision},{self.scale})" if self.type == "decimal" else self.type

    @property
    def is_private(self) -> bool:
        """Whether it stays out of the output and the rejects."""
        return self.sensitive or self.type == "image"

    @cached_property
    def enum_by_folded_text(self) -> dict[str, str | int]:
        return {fold_enum(str(value)): value for value in self.enum}

    @cached_property
    def has_constraints(self) -> bool:
        bounds = (self.minimum, self.maximum, self.max_length)
        return bool(self.enum or self.pattern) or bounds != (None, None, None)

    def image_from(self, content: bytes) -> Image:
        """That takes Pillow, so an image column is an `ImageColumn` of io/images.py."""
        raise NotImplementedError

    def json_schema(self) -> dict[str, Any]:
        schema: dict[str, Any] = {"type": self.type}
        if self.type in ("date", "timestamp"):
            schema = {"type": "string", "format": "date" if self.type == "date" else "date-time"}
        elif self.type == "decimal":
            # It is text, since a server may pass a JSON number through a float.
            schema = {"type": "string", "pattern": f"^{DECIMAL_PATTERN}$"}
            schema |= {"precision": self.precision, "scale": self.scale}
        elif self.type == "vector":
            size = {"minItems": self.dimensions, "maxItems": self.dimensions}
            schema = {"type": "array", "items": {"type": "number"}, **size}
        elif self.items:
            schema["items"] = self.items.json_schema()
        elif self.fields:
            schema = object_schema(self.fields)
        if self.enum:
            schema["enum"] = [*self.enum, None] if self.nullable else [*self.enum]
        constraints = {
            "minimum": self.minimum,
            "maximum": self.maximum,
            "maxItems" if self.items else "maxLength": self.max_length,
            "pattern": f"^(?:{self.pattern})$" if self.pattern else None,
        }
        schema |= {name: value for name, value in constraints.items() if value is not None}
        if self.nullable:
            schema["type"] = [schema["type"], "null"]
        return schema


def object_schema(fields: tuple[Column, ...]) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": {field.name: field.json_schema() for field in fields},
        "required": [field.name for field in fields],
        "additionalProperties": False,
    }


def without(schema: Mapping[str, Any], keywords: tuple[str, ...]) -> dict[str, Any]:
    """A JSON Schema without these keywords, at any depth."""
    kept = {keyword: value for keyword, value in schema.items() if keyword not in keywords}
    if "items" in kept:
        kept["items"] = without(kept["items"], keywords)
    if "properties" in kept:
        kept["properties"] = {name: without(f, keywords) for name, f in kept["properties"].items()}
    return kept


def fold_name(name: str) -> str:
    """Names match whatever their case, spacing or punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold()) or name


def fold_enum(text: str) -> str:
    """An enum value matches whatever its case or closing full stop."""
    return text.lower().removesuffix(".")
