"""Break SQL into lines of ordinary width, and indent them by their brackets."""

import re
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from rowpact.platforms.databricks.script import QUOTED

WIDTH = 120
INDENT = "  "
DEEPEST = 3
TOKEN = re.compile(rf"{QUOTED}|\bCASE\b|\bEND\b|[() ]")
CLAUSE = re.compile(
    r"(?:SELECT|FROM|WHERE|GROUP|ORDER|UNION|EXCEPT|LEFT JOIN|(?<!LEFT )JOIN|WHEN|PARTITIONED) "
    r"|\w+ AS \(|\)"
)
CONNECTIVE = re.compile(r"(?:AND|OR(?! REPLACE)|ON|USING|SET|COMMENT|ELSE|THEN|\|\|) ")
# The layout with the least cost wins. A break costs more for each bracket that it is inside.
LINE_COST, BRACKET_COST = 24, 3
CLAUSE_COST, ITEM_COST, WORD_COST, LAST_RESORT_COST, OVERFLOW_COST = 0, 4, 7, 40, 1000


class Break(NamedTuple):
    """A place where a line may end, and the next begin."""

    end: int
    start: int
    indent: str
    cost: int


def lay_out(sql: str) -> str:
    """Line breaks in `sql` stay. Its indentation does not."""
    lines: list[str] = []
    depth, in_statement = 0, False
    for line in map(str.strip, sql.split("\n")):
        if not line or line.startswith("--"):
            lines.append(line)
            continue
        broken, depth = _broken(line, depth, in_statement)
        lines += broken
        in_statement = not line.endswith(";")
    return "\n".join(lines)


@lru_cache(maxsize=4096)  # Most lines are the same in every job.
def _broken(line: str, depth: int, in_statement: bool) -> tuple[list[str], int]:
    """The lines, and how many brackets are open after them."""
    first = Break(0, 0, _indent(line, 0, depth) if in_statement else "", 0)
    fits = len(first.indent + line) <= WIDTH
    breaks = [first]
    for token in TOKEN.finditer(line):
        if token[0] in ("(", "CASE"):
            depth += 1
        elif token[0] in (")", "END"):
            depth -= 1
        if not fits and token[0] in ("(", " "):
            end, start = token.start() if token[0] == " " else token.end(), token.end()
            cost = LINE_COST + BRACKET_COST * depth + _cost(line, end, start)
            indent = "" if line[end - 1] == ";" else _indent(line, start, depth)
            breaks.append(Break(end, start, indent, cost))
    chosen = _cheapest([*breaks, Break(len(line), len(line), "", 0)])
    return [a.indent + line[a.start : b.end] for a, b in pairwise(chosen)], depth


def _cheapest(breaks: list[Break]) -> list[Break]:
    costs, previous = [0], [0]
    for index, here in enumerate(breaks[1:], 1):
        best, best_cost = index - 1, costs[index - 1] + OVERFLOW_COST
        for earlier in range(index - 1, -1, -1):
            length = here.end - breaks[earlier].start
            if length > WIDTH:
                break
            if costs[earlier] < best_cost and length + len(breaks[earlier].indent) <= WIDTH:
                best, best_cost = earlier, costs[earlier]
        costs.append(best_cost + here.cost)
        previous.append(best)
    path = [len(breaks) - 1]
    while path[-1]:
        path.append(previous[path[-1]])
    return [breaks[index] for index in reversed(path)]


def _indent(line: str, start: int, depth: int) -> str:
    if line.startswith(")", start):
        return INDENT * min(max(depth - 2, 0), DEEPEST)
    return INDENT * min(depth if CLAUSE.match(line, start) else max(depth, 1), DEEPEST)


def _cost(line: str, end: int, start: int) -> int:
    before, after = line[end - 1], line[start : start + 1]
    if after in "*)":
        return LAST_RESORT_COST
    if CLAUSE.match(line, start) or before == ";":
        return CLAUSE_COST
    if line.endswith("',", 0, end):  # It may part a field's name from its value.
        return WORD_COST
    if before == "," or before == after == "'":
        return ITEM_COST
    if CONNECTIVE.match(line, start) or before == "(":
        return WORD_COST
    return LAST_RESORT_COST
