"""A row on its way through a job. A rejected row stays in the flow, with its `_reject` set."""

from collections.abc import Sequence

from ..core.columns import Column
from .answers import Columns, ModelStep
from .contract import checks, first_problem, value
from .readers import Stored
from .sql import NO_TEXT, call, literal, name, names, struct

REJECT_FIELDS = ("row", "step", "reason", "detail", "response", "request_hash")
# A source that is not copied is read once for the calls, and again for the output.
CHANGED_ROW = {
    "problem": "IF(_request IS NOT NULL AND _hash IS NULL, 'the row changed during the run', _problem)",
    "status": "coalesce(_status, 'model_error')",
}


def limit_order(columns: Sequence[Column]) -> list[str]:
    """A table has no order of its own, so `limit` needs one to take the same rows on every run."""
    keys = names(column for column in columns if column.key)
    return [*keys, f"sha2({_as_json(names(columns))}, 256)"]


def typed_input(columns: Sequence[Column], *, unique_keys: bool = True) -> Columns:
    """The source's columns in their declared types, the row as it was found, and its problem."""
    values = {column: value(column, Stored(name(column.name))) for column in columns}
    found = [check for column in columns for check in checks(column, Stored(name(column.name)))]
    keys = [sql for column, sql in values.items() if column.key]
    if keys and unique_keys:
        found.append((f"count(*) OVER (PARTITION BY {', '.join(keys)}) > 1", "the key is repeated"))
    return {name(column.name): sql for column, sql in values.items()} | {
        "_found": _as_json(names(column for column in columns if not column.sensitive)),
        "_problem": first_problem(found),
    }


def input_reject() -> str:
    reject = _reject("_found", NO_TEXT, "'input'", "_problem", NO_TEXT, NO_TEXT)
    return f"IF(_problem IS NULL, NULL, {reject})"


def step_reject(
    step: ModelStep, shown: Sequence[Column], problem: str = "_problem", status: str = "_status"
) -> str:
    """A row that is rejected already is asked nothing, so it has no new problem."""
    row = [
        f"try_cast({name(c.name)} AS STRING) AS {name(c.name)}"
        if c.type == "decimal"
        else name(c.name)
        for c in shown
    ]
    reason = f"IF(_status = 'ok', 'invalid_output', {status})"
    response = NO_TEXT if step.sensitive else "IF(_status IN ('ok', 'truncated'), _answer, NULL)"
    reject = _reject(_as_json(row), literal(step.name), reason, problem, response, "_hash")
    return f"IF({problem} IS NULL, _reject, {reject})"


def row_id(columns: Sequence[Column], sampled: bool) -> str:
    """A hash of the key, or of a row that has none. Equal rows are numbered to get a sample each."""
    keys = [column for column in columns if column.key]
    identity = _identity(keys or columns)
    if sampled and not keys:
        identity = (
            f"concat({identity}, row_number() OVER (PARTITION BY {identity} ORDER BY _problem))"
        )
    return f"sha2({identity}, 256)"


def request_identity(step: ModelStep) -> list[str]:
    """The columns that are equal in the rows that share a call."""
    return ["_row_id", "_request"] if step.sampled else ["_request"]


def request_hash(step: ModelStep, salt: str | None = None) -> str:
    salted = call("concat", salt or literal(step.salts[0]), *request_identity(step))
    return f"sha2({salted}, 256)"


def requests(step: ModelStep) -> Columns:
    """What a ledger entry says of a request, from rows grouped by `request_identity`."""
    salts = call("array", *map(literal, step.salts))
    values = _as_json([name(column) for column in step.uses])
    return {
        "_step": literal(step.name),
        "_hash": request_hash(step),
        "_hashes": f"transform({salts}, _salt -> {request_hash(step, '_salt')})",
        "_fingerprint": literal(step.fingerprint),
        "_max_tokens": str(step.max_tokens or 0),
        "_prompt": NO_TEXT if step.sensitive else "_request",
        "_values": f"min(sha2({values}, 256))",
        "_row_ids": "collect_set(_row_id)",
    }


def _reject(*values: str) -> str:
    return struct(**dict(zip(REJECT_FIELDS, values, strict=True)))


def _identity(columns: Sequence[Column]) -> str:
    # In microseconds, because to_json rounds a timestamp and writes it in the session's zone.
    return _as_json(
        [
            f"unix_micros({name(c.name)}) AS {name(c.name)}"
            if c.type == "timestamp"
            else name(c.name)
            for c in columns
        ]
    )


def _as_json(fields: Sequence[str]) -> str:
    return f"to_json({call('struct', *fields)})" if fields else "'{}'"
