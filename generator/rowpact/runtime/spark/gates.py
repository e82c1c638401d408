"""The checks that stop a run. They are the rules of core/gate.py, as aggregates."""

from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

from ..core.gate import CALLS_TO_JUDGE, SHRINK_FROM_ROWS, TRIAL_CALLS, trial_allowance
from .answers import ModelStep, blames_no_row
from .sql import literal, message

DOWN_AFTER_CALLS = 10  # If this many new calls all fail, the endpoint is to blame.


class Gate(NamedTuple):
    passes: str  # A condition that is never NULL.
    why_not: str

    def __str__(self) -> str:
        return f"assert_true({self.passes}, {self.why_not})"


NOT_EMPTY = Gate("_rows > 0", literal("the source has no rows, and allow_empty is not set"))


def check_account(calls: str) -> str:
    """An account that runs dry late in a run fails too few rows for any share to show it."""
    why = "'the account or the endpoint is at fault. One says: ' || _reject.detail"
    is_shut_out = blames_no_row("_reject.detail", "coalesce(_prompt, '')")
    return (
        f"SELECT raise_error({why}) FROM result JOIN {calls} ON _hash = _reject.request_hash "
        f"WHERE _reject.reason = 'model_error' AND {is_shut_out}"
    )


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_calls: int
    max_reject_rate: float
    max_shrink: float
    allow_empty: bool = False
    max_cost: float | None = None

    def budget(self, subject: str, calls: str = "count(*)") -> Gate:
        over = f"' new calls, and max_calls is {self.max_calls}' ': raise it, or set a limit'"
        why = f"'{subject} needs ' || {calls} || {over}"
        return Gate(f"{calls} <= {self.max_calls}", why)

    def source(self, allow_shrink: str | None) -> list[Gate]:
        """On `_rows`, the count of the source, and `_before`. A merge has no shrinking to allow."""
        gates = [] if self.allow_empty else [NOT_EMPTY]
        if allow_shrink is None:
            return gates
        is_enough = f"_rows >= {_rest(self.max_shrink)} * _before OR _before < {SHRINK_FROM_ROWS}"
        why = "the source has shrunk from %s rows to %s, past max_shrink: use --allow-shrink"
        shrink = Gate(
            f"{is_enough} OR _rows = 0 OR {allow_shrink}", message(why, "_before", "_rows")
        )
        return [shrink, *gates]

    def trial(self, step: ModelStep) -> Gate:
        """On the verdicts of the trial's bad answers."""
        passes = f"count(*) <= {trial_allowance(TRIAL_CALLS, self.max_reject_rate)}"
        why = f"step {step.name} rejected %s of its first {TRIAL_CALLS} answers. One says: %s"
        example = "concat_ws(': ', _problem, left(nullif(_answer, _problem), 200))"
        if step.sensitive:
            example = "_problem"
        return Gate(passes, message(why, "count(*)", f"max({example})"))

    def rejects(self) -> Gate:
        """On the `reason` and `detail` of each row or new answer, grouped by `what` they are."""
        rate = self.max_reject_rate
        is_judged = f"(what = 'rows' OR count(*) >= {CALLS_TO_JUDGE})"
        too_many = f"{is_judged} AND count(reason) / count(*) > {literal(rate)}"
        all_failed = "every(reason <=> 'model_error')"
        down = f"what <> 'rows' AND count(*) >= {DOWN_AFTER_CALLS} AND {all_failed}"
        why = f"%s of %s %s were rejected, and max_reject_rate is {rate:g}. One says: %s"
        counts = ("count(reason)", "count(*)", "what", "max(detail)")
        return Gate(f"NOT ({too_many} OR {down})", message(why, *counts))


def _rest(share: float) -> str:
    """As a decimal, so that a count right at the limit is not rounded past it."""
    return f"{1 - Decimal(repr(share)):f}"
