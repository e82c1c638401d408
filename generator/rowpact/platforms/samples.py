"""Make values that meet a contract."""

import math
import re
from collections.abc import Mapping
from datetime import date, timedelta
from decimal import Decimal
from fractions import Fraction
from random import Random
from typing import Any

from rowpact.job.job import Job
from rowpact.runtime.core.columns import Image, Values, object_schema
from rowpact.runtime.core.engine import RED_SQUARE
from rowpact.spec.patterns import TOKEN

SMOKE_ROWS = 12
PRINTABLE = [chr(code) for code in (*range(33, 127), 32, 9, 10, *range(161, 0x2000))]


def made_rows(job: Job, count: int = SMOKE_ROWS) -> list[Values]:
    """Rows as a source has them. Keys are distinct wherever the contract leaves room for that."""
    schema = object_schema(job.input)
    partition = getattr(job.target.sink, "partition_by", None)
    shared = {name: value for name, value in job.vars.items() if name == partition}
    rows = (sample(schema, number) | shared for number in range(count))
    return [{k: v.content if isinstance(v, Image) else v for k, v in row.items()} for row in rows]


def sample(schema: Mapping[str, Any], number: int) -> Any:
    """A value for one of the runtime's JSON Schemas. Each number gives another, if there is one."""
    kind = schema["type"]
    if isinstance(kind, list):
        return None if number % 4 == 3 else sample({**schema, "type": kind[0]}, number)
    if "enum" in schema:
        members = [member for member in schema["enum"] if member is not None]
        return members[number % len(members)]
    if kind == "object":
        return {name: sample(field, number) for name, field in schema["properties"].items()}
    if kind == "array":
        length = schema.get("minItems", min(2, schema.get("maxItems", 2)))
        return [sample(schema["items"], number + index) for index in range(length)]
    if kind == "image":
        return RED_SQUARE
    if kind == "boolean":
        return number % 2 == 0
    if "scale" in schema:
        return _decimal(schema, number)
    return _string(schema, number) if kind == "string" else _number(schema, number)


def _number(schema: Mapping[str, Any], number: int) -> float:
    low = schema.get("minimum", min(1, schema.get("maximum", 1) - 100))
    high = schema.get("maximum", low + 10_000)
    if schema["type"] == "number":
        return min(high, max(low, low + (high - low) * (number % 16) / 16))
    return math.ceil(low) + number % max(1, math.floor(high) - math.ceil(low) + 1)


def _decimal(schema: Mapping[str, Any], number: int) -> str:
    """Counts in units of the last digit, from the allowed value that is nearest to zero."""
    scale, most = schema["scale"], 10 ** schema["precision"] - 1
    low, high = -most, most
    if "minimum" in schema:
        low = max(low, math.ceil(Fraction(str(schema["minimum"])) * 10**scale))
    if "maximum" in schema:
        high = min(high, math.floor(Fraction(str(schema["maximum"])) * 10**scale))
    count = max(1, high - low + 1)
    units = low + (min(max(low, 0), high) - low + number) % count
    return f"{Decimal(f'{units}e-{scale}'):f}"


def _string(schema: Mapping[str, Any], number: int) -> str:
    day = date(2026, 1, 1) + timedelta(number % 10_000)
    if "format" in schema:
        return f"{day}T09:30:00Z" if schema["format"] == "date-time" else str(day)
    if "pattern" not in schema:
        return f'{number}: it\'s a "sample", café'[: schema.get("maxLength")].strip()
    tries = (
        _matching(TOKEN.findall(schema["pattern"])[-2:0:-1], Random(number + n)) for n in range(50)
    )
    return next((text for text in tries if 0 < len(text) <= schema.get("maxLength", math.inf)), "")


def _matching(tokens: list[str], random: Random) -> str:
    """Text for a portable pattern, whose tokens are given last first, up to its closing bracket."""
    branches: list[list[str]] = [[]]
    while tokens and (token := tokens.pop()) != ")":
        if token == "|":
            branches.append([])
        elif token in ("(", "(?:"):
            branches[-1].append(_matching(tokens, random))
        elif token[0] in "*+?{":
            least = re.search("[0-9]+", token)
            branches[-1][-1] *= int(least[0]) if least else 1
        elif token[0] in "[\\":
            members = [c for c in PRINTABLE[:97] if re.fullmatch(token, c)]
            members = members or [c for c in PRINTABLE if re.fullmatch(token, c)] or [token[1]]
            branches[-1].append(random.choice([c for c in members if c.isalnum()] or members))
        else:
            branches[-1].append(token)
    return "".join(random.choice(branches))
