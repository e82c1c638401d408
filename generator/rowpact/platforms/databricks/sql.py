"""Quote and lay out SQL that means the same on Databricks, Apache Spark and Sail."""

import re
from collections.abc import Iterable, Sequence

from rowpact.runtime.core.columns import Column

WIDTH = 84  # Leaves room for indentation.
# Spark substitutes ${x}, a SQL task substitutes {{x}}, and three quotes would end job.py's string.
RISKY = re.compile(r"""[\\']|(?<=[${])\{|(?<=")"|[^ -~]""")
ESCAPES = {"\n": r"\n", "\r": r"\r", "\t": r"\t"}
PIECE = re.compile(
    rf"[^\n]{{0,{WIDTH - 8}}}(?:\n+|\Z)|[^\n]{{1,{WIDTH - 8}}}[ ,]|[^\n]{{1,{WIDTH}}}"
)
TYPES = {"integer": "BIGINT", "number": "DOUBLE", "vector": "ARRAY<FLOAT>"}

Cte = tuple[str, str]  # A name and its query.


def literal(value: str | float | bool) -> str:
    """A literal on one line. No literal holds a raw line break, so SQL is safe to indent."""
    if isinstance(value, str):
        return "'" + RISKY.sub(_escape, value) + "'"
    if isinstance(value, float) or abs(value) >= 2**63:
        return f"{float(value)!r}D"
    return str(value).upper()


def long_literal(text: str) -> str:
    """Adjacent literals, a line each, which the parser joins."""
    return "\n".join(literal(piece) for piece in PIECE.findall(text) if piece) or "''"


def name(identifier: str) -> str:
    """A column, or a dotted table name."""
    return ".".join("`" + part.replace("`", "``") + "`" for part in identifier.split("."))


def names(columns: Iterable[Column]) -> list[str]:
    return [name(column.name) for column in columns]


def type_of(column: Column) -> str:
    if column.items:
        return f"ARRAY<{type_of(column.items)}>"
    if column.fields:
        return "STRUCT<" + ", ".join(f"{name(f.name)}: {type_of(f)}" for f in column.fields) + ">"
    return TYPES.get(column.type, column.type.upper())


def definition(column: Column) -> str:
    comment = f" COMMENT {literal(column.description)}" if column.description else ""
    return f"{name(column.name)} {type_of(column)}{comment}"


def indent(text: str) -> str:
    return "  " + text.replace("\n", "\n  ")


def listed(items: Sequence[str]) -> str:
    """Items with commas between. Short ones share a line."""
    lines: list[str] = []
    sharing = False
    for item in items:
        short = len(item) <= WIDTH // 2 and "\n" not in item
        if sharing and short and len(lines[-1]) + len(item) < WIDTH:
            lines[-1] += ", " + item
        else:
            lines.append(item)
        sharing = short
    return ",\n".join(lines)


def call(function: str, *arguments: str) -> str:
    line = f"{function}({', '.join(arguments)})"
    fits = len(line) <= WIDTH and "\n" not in line
    return line if fits else f"{function}(\n{indent(listed(arguments))}\n)"


def struct(**fields: str) -> str:
    return call("named_struct", *(f"{literal(key)}, {value}" for key, value in fields.items()))


def case(branches: Iterable[tuple[str, str]], otherwise: str = "") -> str:
    lines = []
    for condition, value in branches:
        line = f"WHEN {condition} THEN {value}"
        fits = len(line.partition("\n")[0]) <= WIDTH and "\n" not in condition
        lines.append(line if fits else f"WHEN {condition}\n{indent('THEN ' + value)}")
    # A lone branch that opens a bracket on its first line needs no lines of its own.
    hugs = (
        not lines[1:] and lines[0].partition("\n")[0].endswith("(") and "\n  THEN" not in lines[0]
    )
    lines += [f"ELSE {otherwise}"] if otherwise else []
    line = f"CASE {' '.join(lines)} END"
    if hugs or (len(line) <= WIDTH and "\n" not in line):
        return line
    return "CASE\n" + indent("\n".join(lines)) + "\nEND"


def select(columns: Sequence[str], *clauses: str) -> str:
    head = f"SELECT {', '.join(columns)}"
    if columns[1:] and ("\n" in head or len(head) > WIDTH):
        star = columns[0] == "*"
        head = f"SELECT{' *,' * star}\n{indent(listed(columns[star:]))}"
    query = "\n".join([head, *filter(None, clauses)])
    one_line = query.count("\n") == 1 and len(query) <= WIDTH
    return query.replace("\n", " ") if one_line else query


def one_query(ctes: Sequence[Cte]) -> str:
    """The last of these queries, with the others before it."""
    *earlier, (_, query) = ctes
    named = ", ".join(f"{cte} AS (\n{indent(body)}\n)" for cte, body in earlier)
    return f"WITH {named}\n{query}"


def stop(*message: str) -> str:
    """An expression that fails the statement. It is only safe in a branch of a CASE."""
    return f"raise_error({call('concat', *message)})"


def _escape(match: re.Match[str]) -> str:
    character = match[0]
    if character.isprintable():
        return "\\" + character if character.isascii() else character
    code = ord(character)
    return ESCAPES.get(character) or (f"\\u{code:04x}" if code < 0x10000 else f"\\U{code:08x}")
