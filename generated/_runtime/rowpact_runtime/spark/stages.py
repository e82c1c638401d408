"""`explode`, `keep` and `collect` in SQL, and what `split` shares. They are those of core/stages.py.

A row that is dropped stays in the flow with `_dropped` set, so that it can be counted. Where a
`collect` follows, the first piece of each source row carries that row in `_held`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ..core.columns import Column
from ..core.stages import MOST_PIECES, Collect, FanOut
from .answers import Columns
from .gates import Gate
from .rows import HELD, row_reject
from .sql import call, literal, message, name, names, path_name

IS_LIVE = "_reject IS NULL AND NOT _dropped"
REJECTED = {"_rejected": "count(*)", "_example": "max(_reject.detail)"}


@dataclass(frozen=True)
class Share:
    """Rejects that `max_reject_rate` judges apart from the others, as core/gate.py does."""

    feeder: str | None  # The step whose rows they are among, or None for the source's.
    steps: tuple[str, ...]  # The steps that rejected them.

    @property
    def is_reject(self) -> str:
        tests = [call("_reject.step IN ", *map(literal, self.steps))] if self.steps else []
        return " OR ".join(tests if self.feeder else ["_reject.reason = 'input'", *tests])

    @property
    def is_passed(self) -> str:
        """Of a row as the feeder left it. What `collect` rejects is among the rows that it gives."""
        if not self.feeder:
            return "TRUE"
        if self.feeder in self.steps:
            return f"{IS_LIVE} OR _reject.step = {literal(self.feeder)}"
        return IS_LIVE

    def gate(self, rate: float) -> Gate:
        """On `_passed`, the count of those rows, and on REJECTED of its rejects."""
        what = f"rows that came of step {self.feeder}" if self.feeder else "rows"
        why = f"%s of %s {what} were rejected, and max_reject_rate is {rate:g}. One says: %s"
        passes = f"_rejected / greatest(_passed, 1) <= {literal(rate)}"
        return Gate(passes, message(why, "_rejected", "_passed", "_example"))


def items(step: FanOut) -> Columns:
    """What `each_part` takes, for `explode`."""
    size = f"array_size({name(step.column)})"
    return {
        "_parts": f"IF({IS_LIVE} AND {size} <= {MOST_PIECES}, {name(step.column)}, NULL)",
        "_has_too_many": f"{IS_LIVE} AND coalesce({size}, 0) > {MOST_PIECES}",
    }


def each_part() -> str:
    """A row with no `_parts` gives one row, whose `_index` is NULL."""
    return "posexplode_outer(_parts) AS (_index, _part)"


def pieces(
    step: FanOut, columns: Sequence[Column], shown: Sequence[Column], is_held: bool
) -> Columns:
    """From `each_part`. `is_held` says that the rows are pieces already, which are to be collected."""
    gone = (step.column, *step.leaves_behind)
    found = {name(c.name): name(c.name) for c in columns if c.name not in gone}
    found |= {name(step.into): "_part", name(step.index): "bigint(_index)", "_row_id": "_row_id"}
    found["_dropped"] = "_dropped OR (_reject IS NULL AND _index IS NULL AND NOT _has_too_many)"
    is_first = "coalesce(_index, 0) = 0"
    if is_held:
        found[HELD] = f"IF({is_first}, {HELD}, NULL)"
    elif step.holds_without is not None:
        held = names(column for column in columns if column.name not in step.holds_without)
        row = call("struct", *held, "_row_id")
        found[HELD] = f"IF({IS_LIVE} AND NOT _has_too_many AND {is_first}, {row}, NULL)"
    detail = literal(f"{step.column} has more than {MOST_PIECES:,} pieces, the most for one row")
    reject = row_reject(step.name, shown, "'too_many_pieces'", detail)
    return found | {"_reject": f"IF(_has_too_many, {reject}, _reject)"}


def is_dropped(condition: str) -> str:
    """`_dropped` after `keep`."""
    return f"_dropped OR (_reject IS NULL AND NOT coalesce({condition}, FALSE))"


def is_gathered(indexes: Sequence[str]) -> str:
    """Whether a row belongs to a source row that is held. `indexes` are the pieces' index columns."""
    return f"{name(indexes[0])} IS NOT NULL OR {HELD} IS NOT NULL"


def gathered(step: Collect, indexes: Sequence[str]) -> Columns:
    """Aggregates of those rows, grouped by `_row_id`."""
    order = call("struct", *(f"coalesce({name(index)}, 0) AS {name(index)}" for index in indexes))
    fields = (f"{path_name(path)} AS {name(column)}" for column, path in step.arrays.items())
    piece = call("struct", f"{order} AS _order", *fields)
    return {
        "_whole": f"first({HELD}, TRUE)",
        "_pieces": f"sort_array(collect_list({piece}) FILTER (WHERE {IS_LIVE}))",
        "_lost": "count(_reject)",
        "_first_lost": f"min_by(_reject, {order}) FILTER (WHERE _reject IS NOT NULL)",
    }


def collected(step: Collect, held: Sequence[Column], shown: Sequence[Column]) -> Columns:
    """From `gathered`, the source row with its arrays. It is rejected if a piece was."""
    found = {name(column.name): f"_whole.{name(column.name)}" for column in held}
    for column in map(name, step.arrays):
        found[column] = f"transform(_pieces, _piece -> _piece.{column})"
    why = "%s of its pieces were rejected, the first by step %s as %s"
    detail = message(why, "_lost", "_first_lost.step", "_first_lost.reason")
    reject = row_reject(step.name, shown, "'incomplete'", detail, within="_whole")
    return found | {
        "_row_id": "_row_id",
        "_dropped": "FALSE",
        "_reject": f"IF(_lost = 0, NULL, {reject})",
    }


def is_set_aside(indexes: Sequence[str]) -> str:
    """The rejected and dropped rows, which pass a `collect`. A held row with no pieces is neither."""
    return f"NOT ({IS_LIVE}) AND ({name(indexes[0])} IS NOT NULL OR {HELD} IS NULL)"


def set_aside(step: Collect, held: Sequence[Column]) -> Columns:
    """Those rows in the columns of `collected`. They keep only their key."""
    found = {name(column.name): name(column.name) if column.key else "NULL" for column in held}
    found |= dict.fromkeys(map(name, step.arrays), "NULL")
    return found | {mark: mark for mark in ("_row_id", "_dropped", "_reject")}
