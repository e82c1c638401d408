"""Run a generated Beam pipeline on this machine."""

import json
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
from rich.progress import Progress, TaskID

from rowpact.console.errors import require
from rowpact.console.progress import PlainLines, progress_display
from rowpact.job.job import Job
from rowpact.job.local_rows import source_extras
from rowpact.platforms.base import RunOptions
from rowpact.platforms.beam.models import step_models
from rowpact.platforms.beam.places import sink_extras
from rowpact.platforms.beam.spec.target import BeamTarget
from rowpact.runtime.core.summary import RunFailed, Summary

INTERRUPTED = "interrupted; a rerun goes on from the answers so far"
POLL_SECONDS = 0.1
SWITCHES = ("retry_rejects", "prune", "allow_shrink", "verbose")


def run(job: Job[BeamTarget], options: RunOptions) -> Summary | None:
    engines = {model.engine for model in step_models(job).values()}
    require("beam", *{"keras"} & engines, *source_extras(job), *sink_extras(job), *job.step_extras)
    with tempfile.TemporaryDirectory() as scratch:
        events, log = Path(scratch, "events"), Path(scratch, "log")
        events.touch()
        with log.open("wb") as noise, progress_display() as display:
            command = [*main_command(job, options), f"--events_file={events}", "--stop_with_stdin"]
            stderr = None if options.verbose else noise
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=stderr)
            watcher = _Watcher(display)
            watcher.follow(process, events)
        if process.returncode == 2:
            raise click.UsageError(log.read_text(errors="replace").rpartition("error: ")[2].strip())
        if process.returncode:
            raise RunFailed(watcher.error or _crash(process.returncode, log), watcher.figures())
    return watcher.summary


def main_command(job: Job[BeamTarget], options: RunOptions) -> list[str]:
    switches = [f"--{name}=true" for name in SWITCHES if getattr(options, name)]
    switches += [f"--ask_again={step}" for step in options.ask_again]
    switches += [f"--var={name}={value}" for name, value in options.vars.items()]
    return [sys.executable, str(job.folder / "main.py"), *switches, *options.beam_flags]


def _crash(status: int, log: Path) -> str:
    if status in (128 + signal.SIGINT, -signal.SIGINT):
        return INTERRUPTED
    if status < 0:
        return f"the pipeline was killed by signal {-status}; it may have run out of memory"
    if lines := log.read_text(errors="replace").strip().splitlines():
        return f"the pipeline failed: {lines[-1]}\nRun with --verbose for more."
    return "the pipeline failed"


class _Watcher:
    def __init__(self, display: Progress) -> None:
        self.display = display
        self.starting = display.add_task("Reading the source", total=None)
        self.tasks: dict[str, TaskID] = {}
        self.summary: Summary | None = None
        self.error: str | None = None
        self.lines = PlainLines(display)

    def follow(self, process: "subprocess.Popen[bytes]", events: Path) -> None:
        # A scheduler stops only this process, and the pipeline must not go on spending.
        before = signal.signal(signal.SIGTERM, lambda *_: process.terminate())
        try:
            with events.open(encoding="utf-8") as stream:
                unfinished, running = "", True
                while running:
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(POLL_SECONDS)
                        running = False
                    *lines, unfinished = (unfinished + stream.read()).split("\n")
                    for line in lines:
                        self._take(json.loads(line))
        except KeyboardInterrupt:
            # The terminal interrupted the pipeline too: give it time to record its answers.
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            raise RunFailed(INTERRUPTED, self.figures()) from None
        finally:
            process.kill()
            signal.signal(signal.SIGTERM, before)

    def figures(self) -> dict[str, Any]:
        """What is known of a run that failed."""
        if self.summary:
            return self.summary.figures()
        steps = [task for task in self.display.tasks if task.id != self.starting]
        return {"calls": int(sum(task.completed for task in steps))}

    def _take(self, event: dict[str, Any]) -> None:
        if "summary" in event:
            self.summary = Summary.of_figures(event["summary"])
        elif "error" in event:
            self.error = event["error"]
        elif event.get("total"):
            self.display.update(self.starting, visible=False)
            label = f"{event['step']}: loading the model"
            self.tasks[event["step"]] = self.display.add_task(label, total=event["total"])
            self.display.console.print(
                event["message"], markup=False, highlight=False, soft_wrap=True
            )
        elif "done" in event:
            self._advance(event["step"], event["done"])

    def _advance(self, step: str, done: int) -> None:
        self.display.update(self.tasks[step], description=step)
        self.display.advance(self.tasks[step], done)
        task = next(task for task in self.display.tasks if task.id == self.tasks[step])
        if task.speed and self.lines.due:
            rate = f"{task.speed:,.1f}/s, {task.time_remaining:,.0f} s left"
            self.lines.echo(f"{step}: {task.completed:,.0f} of {task.total:,.0f} rows, {rate}")
