"""Show a run's progress."""

import time

import click
from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    ProgressColumn,
    Task,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)
from rich.text import Text

LINE_SECONDS = 10


class RowsColumn(ProgressColumn):
    def render(self, task: Task) -> Text:
        if task.total is None:
            return Text("")
        speed = task.finished_speed or task.speed
        rate = f", {speed:,.1f}/s" if speed else ""
        return Text(f"{task.completed:,.0f} of {task.total:,.0f} rows{rate}")


def progress_display() -> Progress:
    """Live bars on a terminal's stderr. Elsewhere it shows nothing."""
    console = Console(stderr=True)
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        RowsColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
        console=console,
        disable=not console.is_terminal,
        transient=True,
        redirect_stdout=False,
    )


class PlainLines:
    """Progress as lines of text, where there is no terminal to draw bars on."""

    def __init__(self, display: Progress) -> None:
        self.wanted = display.disable
        self.last = time.monotonic()

    @property
    def due(self) -> bool:
        return time.monotonic() - self.last > LINE_SECONDS

    def echo(self, text: str) -> None:
        if self.wanted:
            click.echo(text, err=True)
        self.last = time.monotonic()
