"""Lay out the prompts and answers of a few rows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from rich.text import Text

from rowpact.console.terminal import plain, shorten, show, table
from rowpact.job.job import Job
from rowpact.platforms.registry import capabilities_of
from rowpact.runtime.core.columns import Image
from rowpact.runtime.core.prompts import Slot, render, text_form
from rowpact.runtime.core.rows import Row
from rowpact.runtime.core.steps import Reject, Step, withheld_columns
from rowpact.workbench.trial.ask import Trial

VALUE_CHARACTERS = 120
WITHHELD = "<withheld: it may quote a sensitive column>"


def preview_report(job: Job, rows: Sequence[Row], trial: Trial | None) -> dict[str, Any]:
    """Without a trial, the report has the prompts alone."""
    rows = trial.rows if trial else rows
    return {
        "spec": job.name,
        "target": job.target_name,
        "rejected_input": [row.reject.detail for row in rows if row.reject and not row.reject.step],
        "steps": [
            {
                "name": step.name,
                "shared": _shared(job, step),
                "rows": list(_exchanges(job, step, rows, trial)),
            }
            for step in job.steps
        ],
        **(trial.counts if trial else {}),
    }


def _shared(job: Job, step: Step) -> list[dict[str, str]]:
    """What comes before each prompt: chat turns, or else the start of the same string."""
    capabilities = capabilities_of(job)
    if not capabilities.one_message and step.name not in capabilities.raw_steps:
        return step.task.messages("")[:-1]
    return [{"role": "prefix", "content": text} for text in [step.task.preamble()] if text]


def _exchanges(
    job: Job, step: Step, rows: Sequence[Row], trial: Trial | None
) -> Iterator[dict[str, Any]]:
    hidden = withheld_columns(job.input, job.steps)
    for index, row in enumerate(rows):
        values = row.values
        if trial and index not in trial.answers[step.name]:
            continue
        if not trial and (row.reject or not _may_apply(step, values)):
            continue
        prompt = tuple(_masked(part, hidden - set(step.images), values) for part in step.prompt)
        exchange: dict[str, Any] = {"place": str(row.place), "prompt": render(prompt, values)}
        if trial:
            answer = trial.answers[step.name][index]
            verdict = step.judge(answer)
            exchange["answer"] = None if step.sensitive else answer.text
            if isinstance(verdict, Reject):
                exchange["reject"] = {"reason": verdict.reason, "detail": verdict.detail}
            else:
                exchange["output"] = {k: WITHHELD if k in hidden else v for k, v in verdict.items()}
        yield exchange


def _may_apply(step: Step, values: dict[str, Any]) -> bool:
    known = {name: wanted for name, wanted in step.when.items() if name in values}
    return replace(step, when=known).applies_to(values)


def _masked(part: str | Slot, hidden: frozenset[str], values: dict[str, Any]) -> str | Slot:
    if isinstance(part, Slot) and part.column not in values:
        return f"<{part.column}, not yet answered>"
    if isinstance(part, Slot) and isinstance(image := values[part.column], Image):
        return f"<image {part.column}, {image.width} by {image.height} pixels>"
    if isinstance(part, Slot) and part.column in hidden:
        return f"<sensitive {part.column}>"
    return part


def show_preview(report: dict[str, Any]) -> None:
    for step in report["steps"]:
        show(plain(f"Step {step['name']}", "bold"))
        if step["shared"]:
            turns = [(turn["role"], turn["content"]) for turn in step["shared"]]
            show(table(("role", "sent before each prompt"), turns), "")
        if not step["rows"]:
            show("None of these rows reaches this step.", "")
            continue
        headings = ["row", "prompt"]
        if "answer" in step["rows"][0]:
            headings += ["answer", "result"]
        show(table(headings, [_cells(row) for row in step["rows"]]), "")
    for detail in report["rejected_input"]:
        show(plain(f"Rejected as input: {detail}", "red"))
    if "calls" in report:
        show(f"{report['calls']:,} call(s) made, {report['reused']:,} found in the ledger.")


def _cells(row: dict[str, Any]) -> tuple[str | Text, ...]:
    place = row["place"].rpartition(", ")[2]
    return (place, row["prompt"], *_result(row)) if "answer" in row else (place, row["prompt"])


def _result(row: dict[str, Any]) -> tuple[str, Text]:
    answer = WITHHELD if row["answer"] is None else row["answer"]
    if "reject" in row:
        return answer, plain("rejected, {reason}: {detail}".format(**row["reject"]), "red")
    name, value = next(iter(row["output"].items()))
    if isinstance(value, list) and answer.startswith("["):
        return shorten(answer, 40), plain(f"{name}: {len(value):,} numbers", "green")
    lines = (f"{k}: {shorten(text_form(v), VALUE_CHARACTERS)}" for k, v in row["output"].items())
    return answer, plain("\n".join(lines), "green")
