"""The statements of one step of a batch job.

Only one of them calls the model, and it is a plain INSERT ... SELECT from a stored
list of calls. A filter, a join or a MERGE on top of ai_query can call it several times a row.
"""

from collections.abc import Iterator
from typing import NamedTuple

from rowpact.platforms.databricks import ai_query, guards, rows
from rowpact.platforms.databricks.layout import Layout, requests_view
from rowpact.platforms.databricks.script import CHUNK_VARIABLE, Statement
from rowpact.platforms.databricks.sql import (
    call,
    definition,
    literal,
    name,
    names,
    one_query,
    select,
)
from rowpact.runtime.core.steps import Step


class StepStatements(NamedTuple):
    before: list[Statement]
    ask: list[Statement]  # In job.py there is one, which reads the view `chunk`.
    after: list[Statement]


def step_statements(layout: Layout, index: int) -> StepStatements:
    job, step = layout.job, layout.job.steps[index]
    hashed = f"{ai_query.request_hash(step, job.target.endpoint_for(step.name))} AS _hash"
    prompted = ("prompted", rows.with_request(job, step, layout.stage(index)))
    requests = one_query([prompted, ("hashed", select(["*", hashed], "FROM prompted"))])
    view = f"CREATE OR REPLACE TEMPORARY VIEW {requests_view(step)} AS\n{requests}"
    of_step = f"{layout.calls} WHERE step = {literal(step.name)}"
    before = [
        Statement(view, f"Step {step.name}: the request for each row."),
        _list_calls(layout, step),
        *guards.budget(job, f"step {step.name}", "count(*)", f"FROM {of_step}"),
    ]
    return StepStatements(before, list(_ask(layout, step, of_step)), list(_judge(layout, index)))


def _list_calls(layout: Layout, step: Step) -> Statement:
    request = rows.NO_TEXT if step.sensitive else "any_value(_request)"
    columns = ["_hash", request, "count(ledger.status) > 0", literal(step.name)]
    query = select(
        columns + [layout.chunk_number()] * layout.chunked,
        f"FROM {requests_view(step)}",
        f"LEFT JOIN {layout.ledger} AS ledger ON ledger.request_hash = _hash",
        "GROUP BY _hash HAVING count(_hash) > 0 AND count_if(ledger.status <> 'model_error') = 0",
    )
    comment = "List the distinct requests that the ledger has no answer to."
    return Statement(f"INSERT INTO {layout.calls}\n{query}", comment)


def _ask(layout: Layout, step: Step, calls: str) -> Iterator[Statement]:
    insert, is_sql = f"INSERT INTO {layout.ledger}", layout.job.target.is_sql
    if not is_sql or not layout.chunked:
        entries = _ledger_entries(layout, step, calls if is_sql else "chunk")
        yield Statement(f"{insert}\n{entries}", "Ask the model, and record its answers.")
        return
    # A filter on the view would come after the calls, so the view picks the chunk itself.
    view = f"answers_{step.name}"
    entries = _ledger_entries(layout, step, f"{calls} AND chunk = {CHUNK_VARIABLE}")
    yield Statement(
        f"CREATE OR REPLACE TEMPORARY VIEW {view} AS\n{entries}",
        "Ask the model. Reading this view pays for one chunk of the calls.",
    )
    for chunk in range(layout.chunks):
        yield Statement(
            f"SET VAR {CHUNK_VARIABLE} = {chunk}; {insert} SELECT * FROM {view}",
            "" if chunk else "Record the answers a chunk at a time, so that a crash loses little.",
        )


def _ledger_entries(layout: Layout, step: Step, calls: str) -> str:
    if step.sensitive:
        calls = (
            f"(\n  SELECT DISTINCT _hash, _request FROM {requests_view(step)}\n"
            f"  WHERE _hash IN (SELECT _hash FROM {calls})\n) AS pending"
        )
    ctes = ai_query.replies(step, layout.job.target.endpoint_for(step.name), calls, ["_hash"])
    entry = [f"{ai_query.LEDGER_VERSION} AS version", f"{literal(step.name)} AS step", "_hash"]
    entry += [*ai_query.outcome(step), "current_timestamp() AS asked_at"]
    return one_query([*ctes, ("entries", select(entry, f"FROM {ctes[-1][0]}"))])


def _judge(layout: Layout, index: int) -> Iterator[Statement]:
    job, step = layout.job, layout.job.steps[index]
    latest = [f"max_by({field}, asked_at) AS _{field}" for field in ("status", "answer")]
    recorded = select(["request_hash AS _hash", *latest], f"FROM {layout.ledger} GROUP BY 1")
    answered = select(
        ["requests.*", "coalesce(_status, 'model_error') AS _status", "_answer"],
        f"FROM {requests_view(step)} AS requests",
        "LEFT JOIN recorded ON recorded._hash = requests._hash",
    )
    last = index == len(job.steps) - 1
    known = [*rows.columns_before(job, step), *step.output]
    kept = names(c for c in known if not c.sensitive or index + 1 < layout.first_stored)
    kept += ["_row_id"] * (layout.samples and not last)
    ctes = [("recorded", recorded), ("answered", answered)]
    query = one_query(ctes + rows.judged(job, step, "answered", kept))
    comment = f"Step {step.name}: check each answer against the contract."
    if not last:
        yield layout.create_stage(index + 1, query, comment)
    elif not any(column.description for column in job.output):
        yield Statement(f"CREATE OR REPLACE TABLE {layout.result} AS\n{query}", comment)
    else:
        reject = ", ".join(f"{name(field)}: STRING" for field in rows.REJECT_FIELDS)
        columns = [*map(definition, job.output), f"_reject STRUCT<{reject}>"]
        yield Statement(
            call(f"CREATE OR REPLACE TABLE {layout.result} ", *columns),
            "Declare the columns, so that the output takes over their comments.",
        )
        yield Statement(f"INSERT INTO {layout.result}\n{query}", comment)
