"""What the platforms' doctors share: running checks side by side, and each step's trial call."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import ClassVar, NamedTuple

from rowpact.job.job import Job
from rowpact.platforms.base import Finding, Status
from rowpact.platforms.samples import sample
from rowpact.runtime.core.columns import Values, object_schema
from rowpact.runtime.core.engine import RunStopped
from rowpact.runtime.core.python_step import PythonStep
from rowpact.runtime.core.steps import Reject, Step
from rowpact.runtime.text.split import Split

LOOKUP_SECONDS = 60.0  # Some clients retry for many minutes.
NETWORK_FIX = "check the network and any proxy, and try again"


class NotOk(Exception):
    status: ClassVar[Status]

    def __init__(self, detail: str, fix: str) -> None:
        super().__init__(detail)
        self.fix = fix


class Failed(NotOk):
    """A run would stop here."""

    status = "failed"


class Warned(NotOk):
    """A run can go ahead, but perhaps not as the user expects."""

    status = "warning"


class Unchecked(NotOk):
    """There is no telling from this machine, or with these credentials."""

    status = "unchecked"


class Check(NamedTuple):
    subject: str
    run: Callable[[], str]  # It returns what it saw, or raises NotOk or RunStopped.
    fix: str = "mend what the message names"  # For a RunStopped, which has no field for one.
    slow: bool = False  # It may wait for a download or a model, so it has no time limit.


# Turns a platform's own errors into NotOk.
Explainer = Callable[[], AbstractContextManager[None]]


def examine(checks: Sequence[Check], explained: Explainer = nullcontext) -> list[Finding]:
    """Run the checks at the same time, and return their findings in order."""
    deadline = time.monotonic() + LOOKUP_SECONDS
    started = [(check, _start(check, explained)) for check in checks]
    findings = []
    for check, future in started:
        try:
            findings.append(future.result(None if check.slow else deadline - time.monotonic()))
        except TimeoutError:
            silence = f"no answer within {LOOKUP_SECONDS:g} seconds"
            findings.append(Finding(check.subject, "unchecked", silence, NETWORK_FIX))
    return findings


def _start(check: Check, explained: Explainer) -> Future[Finding]:
    future = Future[Finding]()

    def work() -> None:
        try:
            future.set_result(_finding(check, explained))
        except BaseException as error:
            future.set_exception(error)

    # An executor's threads would hold up the exit until a hung call returned.
    threading.Thread(target=work, daemon=True).start()
    return future


def _finding(check: Check, explained: Explainer) -> Finding:
    try:
        with explained():
            return Finding(check.subject, "ok", check.run())
    except NotOk as error:
        return Finding(check.subject, error.status, str(error), error.fix)
    except RunStopped as error:
        return Finding(check.subject, "failed", str(error), check.fix)


def not_tried(subject: str, why: str, fix: str) -> Check:
    def run() -> str:
        raise Unchecked(why, fix)

    return Check(subject, run)


def not_called(subject: str) -> Check:
    return not_tried(subject, "it was not tried", "leave out --no-calls")


def without_sign_in(sign_in: Finding) -> list[Finding]:
    rest = Finding("everything else", "unchecked", "it needs credentials", "sign in, and try again")
    return [sign_in, rest]


def step_checks(job: Job, runs_here: bool) -> list[Check]:
    """Load what the steps that ask no model need."""
    checks = []
    for step in (stage.step for stage in job.stages):
        subject = f"step {step.name}"
        if isinstance(step, PythonStep) and not runs_here:
            fix = "install its `requirements` here, and run `rowpact smoke`"
            checks.append(not_tried(subject, "its packages are installed where it runs", fix))
        elif isinstance(step, PythonStep):
            checks.append(Check(subject, partial(_load_function, step), slow=True))
        elif isinstance(step, Split) and runs_here and not step.needs_model:
            checks.append(Check(subject, partial(_cut_a_text, step), slow=True))
    return checks


def _load_function(step: PythonStep) -> str:
    step.load()
    return f"{step.file} loads, and has {step.function}"


def _cut_a_text(step: Split) -> str:
    step.parts("One sentence.")
    return "it cuts a text" + (f", with the tokens of {step.tokenizer}" if step.tokenizer else "")


def trial(job: Job, step: Step) -> tuple[Step, Values]:
    """The step and the row for its one call.

    The row is made up from the contract, so neither it nor the model's reply has to be withheld.
    """
    earlier = list(takewhile(lambda stage: stage.name != step.name, job.stages))
    columns = earlier[-1].columns if earlier else job.input
    return replace(step, sensitive=False), sample(object_schema(columns), 0)


def trial_result(reject: Reject | None) -> str:
    """What the verdict on a trial call says about the set-up."""
    if not reject:
        return "the model answered a made-up row, and the answer meets the contract"
    if reject.reason == "model_error":
        fix = "change the parameter or output that the message names, or the model"
        raise Failed(f"the model refused the step's request: {reject.detail}", fix)
    if reject.reason == "too_long":
        fix = "shorten the system text and examples, lower `max_tokens`, or change the model"
        raise Failed(f"even a short row does not fit: {reject.detail}", fix)
    raise Warned(
        f"the model answered a made-up row, but that is rejected as {reject.reason}: "
        f"{reject.detail}",
        "see whether real rows fare better, with `rowpact preview` or a run with a `limit`",
    )
