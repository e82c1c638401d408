"""Follow the rows through the steps as far as the ledger allows, and count the calls."""

from collections.abc import Iterable, Iterator
from contextlib import chdir
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from typing import Any

from rowpact.job.job import Job
from rowpact.runtime.core.columns import Values
from rowpact.runtime.core.engine import Model
from rowpact.runtime.core.identity import request_for
from rowpact.runtime.core.ledger import recorded_verdict
from rowpact.runtime.core.rows import Row
from rowpact.runtime.core.steps import Reject, Step
from rowpact.runtime.engines.keras.model import KerasModel
from rowpact.spec.templates import slots
from rowpact.workbench.planning.tokens import Count, Estimate
from rowpact.workbench.trial.models import as_sent, own_models
from rowpact.workbench.trial.recorded import has_ledger, recorded_answers

ROWS_A_CHUNK = 20_000

# A row's values so far, and for each column that awaits an answer, the key of that request.
Pending = tuple[Values, dict[str, str]]
Asking = tuple[str, str, Pending]  # A request's key and prompt, and its row.


@dataclass(frozen=True)
class StepPlan:
    name: str
    exact: bool  # False: the rows depend on answers still to come, and each figure is a ceiling.
    rows: int
    distinct: int
    in_ledger: int | None  # None: the ledger is not on this machine.
    calls: int
    tokens_in: int
    tokens_method: str
    tokens_out_at_most: int
    context: int | None
    rows_too_long: int | None


@dataclass
class Plan:
    steps: list[StepPlan]
    rows: int = 0
    rejected: int = 0
    first_rejected: str | None = None


@dataclass
class Planner:
    job: Job
    tokenizer: KerasModel | None  # Counts for the steps whose own model cannot.
    retry_rejects: bool

    def plan(self, rows: Iterator[Row]) -> Plan:
        """Only a chunk of rows is in memory, beside the hash of each request."""
        models, plan = own_models(self.job), Plan([])
        tallies = [_Tally(self, as_sent(self.job, s), models.get(s.name)) for s in self.job.steps]
        while chunk := list(islice(rows, ROWS_A_CHUNK)):
            rejects = [row.reject.detail for row in chunk if row.reject]
            plan.rows += len(chunk)
            plan.rejected += len(rejects)
            plan.first_rejected = plan.first_rejected or next(iter(rejects), None)
            pending: Iterable[Pending] = ((row.values, {}) for row in chunk if not row.reject)
            with chdir(self.job.root):
                for tally in tallies:
                    pending = tally.add(pending)
        with chdir(self.job.root):
            plan.steps = [tally.plan() for tally in tallies]
        return plan


class _Tally:
    """The figures of one step so far."""

    def __init__(self, planner: Planner, step: Step, model: Model | None) -> None:
        self.step, self.retry_rejects = step, planner.retry_rejects
        self.recorded = recorded_answers(planner.job, step, model)
        self.shares_calls = has_ledger(planner.job)
        self.tokenizer = model if isinstance(model, KerasModel) else planner.tokenizer
        self.tokens = Count(self.tokenizer, step.task) if self.tokenizer else Estimate(step.task)
        self.seen: set[str] = set()
        self.too_long: set[str] = set()
        self.rows = self.calls = self.calls_too_long = self.rows_too_long = 0
        self.exact = True

    def add(self, rows: Iterable[Pending]) -> Iterator[Pending]:
        """Count the rows. Return those that may go on, which are made only if a step reads them."""
        passed, asking = _route(self.step, rows)
        prompts = {key: prompt for key, prompt, _ in asking}
        verdicts = {
            key: recorded_verdict(self.step, self.recorded[key], self.retry_rejects)
            for key in prompts.keys() & (self.recorded or {}).keys()
            if self.recorded
        }
        if self.shares_calls:
            new = [key for key in prompts if key not in self.seen and verdicts.get(key) is None]
        else:
            new = [key for key, _, _ in asking]
        too_long = self.tokens.add([prompts[key] for key in new]) if new else []
        self.seen.update(prompts)
        self.too_long.update(new[index] for index in too_long)
        self.rows += len(asking)
        self.calls += len(new)
        self.calls_too_long += len(too_long)
        if self.too_long:
            self.rows_too_long += sum(key in self.too_long for key, _, _ in asking)
        self.exact = self.exact and not any(row[1] for _, _, row in asking)
        return self._onward(passed, asking, verdicts)

    def _onward(
        self, passed: list[Pending], asking: list[Asking], verdicts: dict[str, Any]
    ) -> Iterator[Pending]:
        names = [column.name for column in self.step.output]
        nulls, blanks = dict.fromkeys(names), dict.fromkeys(names, "")
        yield from ((values | nulls, awaited) for values, awaited in passed)
        for key, _, (values, awaited) in asking:
            if (verdict := verdicts.get(key)) is None and key not in self.too_long:
                yield values | blanks, awaited | dict.fromkeys(names, key)
            elif verdict is not None and not isinstance(verdict, Reject):
                yield values | verdict, awaited

    def plan(self) -> StepPlan:
        most = 0 if self.step.format == "vector" else self.step.parameters.max_tokens
        answered = (len(self.seen) - self.calls) * self.shares_calls
        return StepPlan(
            name=self.step.name,
            exact=self.exact,
            rows=self.rows,
            distinct=len(self.seen),
            in_ledger=None if self.recorded is None else answered,
            calls=self.calls,
            tokens_in=self.tokens.total(),
            tokens_method=self.tokens.method if self.calls else "counted",
            tokens_out_at_most=most * (self.calls - self.calls_too_long),
            context=self.tokens.context,
            rows_too_long=self.rows_too_long if self.tokenizer or not self.calls else None,
        )


def _route(step: Step, rows: Iterable[Pending]) -> tuple[list[Pending], list[Asking]]:
    """The rows that `when` skips for certain, and the request of each other row."""

    @cache
    def decidable(awaited: tuple[str, ...]) -> Step:
        return replace(step, when={k: v for k, v in step.when.items() if k not in awaited})

    used = [slot.column for slot in slots(step.prompt)]
    passed, asking = [], []
    for row in rows:
        values, awaited = row
        if step.when and not decidable(tuple(awaited)).applies_to(values):
            passed.append(row)
            continue
        key, prompt = request_for(step, values)
        if awaited:  # Prompts that await different answers may come to differ.
            key += "".join([awaited.get(name, "") for name in used])
        asking.append((key, prompt, row))
    return passed, asking
