"""Which steps of a target will call the model again, by the rules that key its ledger."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from rowpact.job.job import Job
from rowpact.platforms.registry import capabilities_of, platform_of
from rowpact.runtime.core.fingerprint import PART_NAMES, Fingerprint
from rowpact.runtime.core.steps import Step
from rowpact.spec.templates import slots
from rowpact.workbench.trial.recorded import has_ledger


class Asking(NamedTuple):
    step: str
    rows: Literal["all", "some"]
    reasons: list[str]


def asked_again(old: Job, new: Job) -> list[Asking]:
    """Steps that are not listed keep every recorded answer."""
    if not has_ledger(new):
        return []
    found: list[Asking] = []
    unsettled: dict[str, str] = {}  # Columns whose values may change, with their step.
    for step in new.steps:
        # A ledger knows nothing of a step's name, so a renamed step keeps its answers.
        by_name = sorted(old.steps, key=lambda other: other.name != step.name)
        twin = next((s for s in by_name if not any(_every_row(old, s, new, step))), None)
        if twin:
            asking = Asking(step.name, "some", list(_some_rows(old, twin, new, step, unsettled)))
        elif by_name[0].name == step.name:
            asking = Asking(step.name, "all", list(_every_row(old, by_name[0], new, step)))
        else:
            asking = Asking(step.name, "all", ["the step is new"])
        if asking.reasons:
            found.append(asking)
        if asking.reasons or (twin and twin.when != step.when):
            unsettled |= {column.name: step.name for column in step.output}
    return found


def same_model(old: Job, was: Step, new: Job, now: Step) -> bool:
    return _fingerprint(old, was).model == _fingerprint(new, now).model


def _fingerprint(job: Job, step: Step) -> Fingerprint:
    return platform_of(job).fingerprint(job, step)


def _every_row(old: Job, was: Step, new: Job, now: Step) -> Iterator[str]:
    for part in _fingerprint(new, now).changed_parts(_fingerprint(old, was)):
        # A change within {{ }} alone leaves the prompts of some rows as they were.
        if part != "prompt" or _fixed_text(was) != _fixed_text(now):
            yield f"{PART_NAMES[part]} changed"
    if capabilities_of(old).ledger != capabilities_of(new).ledger:
        yield "the ledger is in another place"
    if now.parameters.temperature and _row_identity(old) != _row_identity(new):
        yield "rows are told apart by other columns, and each has its own sample"


def _some_rows(
    old: Job, was: Step, new: Job, now: Step, unsettled: dict[str, str]
) -> Iterator[str]:
    used = [slot.column for slot in slots(now.prompt)]
    forms = {c.name: (c.type, c.scale) for c in old.input if c.name in used}
    retyped = [c for c in new.input if c.name in forms and forms[c.name] != (c.type, c.scale)]
    if slots(was.prompt) != slots(now.prompt) or retyped:
        yield "where a column of the prompt now gives other text"
    if was.parameters.max_tokens != now.parameters.max_tokens:
        yield "where the answer was cut off or did not fit, since max_tokens changed"
    for step in dict.fromkeys(unsettled[name] for name in [*used, *now.when] if name in unsettled):
        yield f"where the answer of {step} changes"
    if any(not set(now.when.get(name, [...])) <= set(values) for name, values in was.when.items()):
        yield "where `when` now lets a row in"
    limit = old.target.limit
    if old.target.source != new.target.source or (
        limit and (new.target.limit or limit + 1) > limit
    ):
        yield "where the source or `limit` brings new rows"


def _fixed_text(step: Step) -> list[str | None]:
    return [step.system, *(part if isinstance(part, str) else None for part in step.prompt)]


def _row_identity(job: Job) -> list[tuple[str, str, int]]:
    keys = [column for column in job.input if column.key] or job.input
    return [(column.name, column.type, column.scale) for column in keys]
