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


@dataclass(frozen=True)
class Budget:
    """What is left of `max_cost` for one step's calls."""

    step: str
    price: Price
    max_cost: float
    spent: float
    shared_characters: int  # Of the text that is sent with every prompt.
    tokens_out_a_call: float = 0.0  # Known after the trial.

    @property
    def left(self) -> float:
        return self.max_cost - self.spent

    def estimate(self, calls: int, prompt_characters: int) -> float:
        characters = calls * self.shared_characters + prompt_characters
        return self.price.cost(characters / CHARACTERS_A_TOKEN, calls * self.tokens_out_a_call)

    def check(self, calls: int, forecast: float) -> None:
        """Stop before these calls if their likely cost would take the run past its limit."""
        if calls and forecast > self.left:
            so_far = f", on top of {money(self.spent)} spent so far" if self.spent else ""
            raise RunStopped(
                f"{calls:,} new calls of step {self.step} would cost about {money(forecast)}"
                f"{so_far}, and max_cost is {self.max_cost:g}; it did not make them. {ADVICE}"
            )


def check_spending(step: str, spent: float, allowance: float) -> None:
    """`allowance` is the share of `max_cost` that some calls were given."""
    if spent > allowance:
        raise RunStopped(
            f"the answers of step {step} have used up their share of max_cost. "
            f"A rerun goes on from the answers so far. {ADVICE}"
        )
