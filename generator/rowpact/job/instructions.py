"""Tell the model the fields, their descriptions and the allowed values."""

import json
from collections.abc import Iterator, Mapping

from rowpact.spec.columns import ColumnSpec
from rowpact.spec.steps import StepSpec

TYPE_WORDS = {
    "boolean": "true or false",
    "date": "date as YYYY-MM-DD",
    "timestamp": "timestamp as YYYY-MM-DDTHH:MM:SSZ",
}


def instructions(step: StepSpec) -> str:
    if step.answer_format == "json":
        return "\n".join(
            ["Answer with one JSON object that has these fields:", *_fields(step.output)]
        )
    if step.answer_format == "text":
        (column,) = step.output.values()
        return "\n".join(_text_answer(column))
    return ""


def _text_answer(column: ColumnSpec) -> Iterator[str]:
    if column.description:
        yield f"Answer with: {column.description}"
    if column.enum and any(column.enum.values()):
        yield "Answer with exactly one of:"
        yield from (
            f"- {v}: {meaning}" if meaning else f"- {v}" for v, meaning in column.enum.items()
        )
    elif column.enum:
        # Quotes would invite a quoted answer, so only a value that needs a boundary gets its line.
        separator = "\n- " if any("," in value for value in column.enum) else ", "
        yield "Answer with exactly one of:" + separator.lstrip(",") + separator.join(column.enum)
    if limits := _limits(column):
        yield f"The answer is text {' and '.join(limits)}."


def _fields(fields: Mapping[str, ColumnSpec], indent: str = "") -> Iterator[str]:
    for name, column in fields.items():
        chain = [column]
        while chain[-1].items:
            chain.append(chain[-1].items)
        described = " ".join(filter(None, (link.description for link in chain)))
        line = f"{indent}- {name} ({_kind(column)})"
        yield f"{line}: {described}" if described else line
        for value, meaning in (chain[-1].enum or {}).items():
            if meaning:
                yield f"{indent}  - {_literal(chain[-1], value)} means: {meaning}"
        yield from _fields(chain[-1].fields or {}, indent + "  ")


def _kind(column: ColumnSpec) -> str:
    kind = TYPE_WORDS.get(column.type, column.type)
    if column.type == "decimal":
        digits = column.column("")
        example = min(1234, 10 ** (digits.precision - digits.scale) - 1)
        kind = f'decimal in quotes like "{example:.{digits.scale}f}"'
    elif column.enum:
        kind = "one of " + ", ".join(_literal(column, value) for value in column.enum)
    elif column.items:
        kind = f"array of [{_kind(column.items)}]"
    described = ", ".join([kind, *_limits(column)])
    return f"{described}, or null" if column.nullable else described


def _literal(column: ColumnSpec, value: str) -> str:
    return value if column.type == "integer" else json.dumps(value, ensure_ascii=False)


def _limits(column: ColumnSpec) -> list[str]:
    unit = "items" if column.items else "characters"
    limits = [
        (column.minimum, f"at least {column.minimum}"),
        (column.maximum, f"at most {column.maximum}"),
        (column.max_length, f"of at most {column.max_length} {unit}"),
        (column.pattern, f"matching {column.pattern}"),
    ]
    return [words for limit, words in limits if limit is not None]
