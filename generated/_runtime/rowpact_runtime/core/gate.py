"""Whether a batch run may publish."""

import math
from collections.abc import Mapping

# Fewer new calls than this say little about a step.
CALLS_TO_JUDGE = 100
# A step asks this many new requests first, and pays for the rest only if enough answers are good.
TRIAL_CALLS = 256
# An output of fewer source rows than this may shrink freely.
SHRINK_FROM_ROWS = 100


def trial_allowance(calls: int, max_reject_rate: float) -> int:
    """The most bad answers that a trial may have: three standard deviations over the rate."""
    expected = calls * max_reject_rate
    return math.floor(expected + 3 * math.sqrt(expected * (1 - max_reject_rate)))


def refusal(counts: Mapping[str, int], max_reject_rate: float, allow_empty: bool) -> str | None:
    rows = counts.get("rows_in", 0)
    if not rows:
        return None if allow_empty else "the source has no rows, and `allow_empty` is not set"
    shares = [(rows - counts.get("rows_out", 0), rows, "rows")]
    shares += [
        (counts[f"bad_calls.{step}"], calls, f"new answers of step {step}")
        for step, calls in by_prefix(counts, "calls.").items()
        if calls >= CALLS_TO_JUDGE
    ]
    for bad, total, what in shares:
        if bad / total > max_reject_rate:
            return (
                f"{bad:,} of {total:,} {what} were rejected, "
                f"and max_reject_rate is {max_reject_rate:g}"
            )
    return None


def by_prefix(counts: Mapping[str, int], prefix: str) -> dict[str, int]:
    return {name.removeprefix(prefix): n for name, n in counts.items() if name.startswith(prefix)}
