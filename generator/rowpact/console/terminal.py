"""Print tables in which users' text stays text."""

import re
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
PIPE_WIDTH = 120


def plain(value: object, style: str = "") -> Text:
    """Neither markup nor an escape sequence in the value has any effect."""
    return Text(CONTROL.sub(lambda found: ascii(found[0])[1:-1], str(value)), style)


def table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], *, figures_from: int | None = None
) -> Table:
    """Columns from `figures_from` on are aligned to the right."""
    drawn = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, heading in enumerate(headings):
        figure = figures_from is not None and index >= figures_from
        drawn.add_column(plain(heading), justify="right" if figure else "left", overflow="fold")
    for row in rows:
        drawn.add_row(*(cell if isinstance(cell, Text) else plain(cell) for cell in row))
    return drawn


def show(*parts: str | Text | Table) -> None:
    console = Console()
    if not console.is_terminal:
        console.width = PIPE_WIDTH
    for part in parts:
        console.print(
            plain(part) if isinstance(part, str) else part, soft_wrap=not isinstance(part, Table)
        )


def shorten(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}… ({len(text) - most:,} more characters)"
