"""Count a step's requests against max_calls, then deal them into lots for the workers."""

import math
from typing import Any

import apache_beam as beam

from ..core.engine import RunStopped
from .flags import Flags

# An engine sorts and batches within one call, so it gets many requests at once.
REQUESTS_A_LOT = 2048
CHARACTERS_A_LOT = 32 * 2**20


class IntoLots(beam.PTransform):
    """Turns (key, prompt) into lists of (lot, key, prompt). A key's lot is the same on a retry."""

    def __init__(self, step: str, max_calls: int, flags: Flags) -> None:
        super().__init__()
        self.step, self.max_calls, self.flags = step, max_calls, flags

    def expand(self, requests: Any) -> Any:
        lots = (
            requests
            | beam.Map(lambda request: (1, len(request[1])))
            | beam.CombineGlobally(beam.combiners.TupleCombineFn(sum, sum))
            | beam.Map(_count_lots, self.step, self.max_calls, self.flags)
        )
        return (
            requests
            | beam.Map(_deal, beam.pvalue.AsSingleton(lots))
            | beam.GroupByKey()
            | beam.Map(_lot)
        )


def _count_lots(totals: Any, step: str, max_calls: int, flags: Flags) -> int:
    calls, characters = totals
    if calls > max_calls:
        raise RunStopped(
            f"step {step} needs {calls:,} new calls, and max_calls is {max_calls:,}; it made none. "
            "Raise the target's `max_calls`, or set a `limit`"
        )
    flags.report(f"{step}: {calls:,} new calls", step=step, total=calls)
    return math.ceil(max(calls / REQUESTS_A_LOT, characters / CHARACTERS_A_LOT))


def _deal(request: Any, lots: int) -> tuple[int, Any]:
    return int(request[0], 16) % lots, request


def _lot(group: Any) -> Any:
    return [(group[0], *request) for request in group[1]]
