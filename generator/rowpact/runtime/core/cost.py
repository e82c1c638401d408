"""What calls cost, and the checks that hold a run to `max_cost`."""

import math
from dataclasses import dataclass

from .engine import RunStopped

CHARACTERS_A_TOKEN = 4
ADVICE = "Raise the target's `max_cost`, or take fewer rows"


@dataclass(frozen=True)
class Price:
    """For a million tokens, in the user's own currency."""

    input: float
    output: float = 0.0

    def cost(self, tokens_in: float, tokens_out: float) -> float:
        return (tokens_in * self.input + tokens_out * self.output) / 1e6


def estimated_tokens(characters: int) -> int:
    return math.ceil(characters / CHARACTERS_A_TOKEN)


def money(amount: float) -> str:
    """Two decimals, or as many as a small amount needs to show three digits."""
    decimals = max(2, 2 - math.floor(math.log10(amount))) if amount else 2
    return f"{amount:,.{decimals}f}"


def check_forecast(step: str, calls: int, forecast: float, spent: float, max_cost: float) -> None:
    """Stop before `calls` more calls if their likely cost would take the run past its limit."""
    if spent + forecast > max_cost:
        so_far = f", on top of {money(spent)} spent so far" if spent else ""
        raise RunStopped(
            f"{calls:,} new calls of step {step} would cost about {money(forecast)}{so_far}, "
            f"and max_cost is {max_cost:g}; it did not make them. {ADVICE}"
        )


def check_spending(step: str, spent: float, allowance: float, max_cost: float) -> None:
    """`allowance` is the part of `max_cost` that these calls were given."""
    if spent > allowance:
        raise RunStopped(
            f"the answers of step {step} have used up their share of max_cost, which is "
            f"{max_cost:g}. A rerun goes on from the answers so far. {ADVICE}"
        )
