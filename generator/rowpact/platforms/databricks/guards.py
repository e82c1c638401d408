"""Statements that stop a run. Each is a SELECT that raises an error or does nothing."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from rowpact.platforms.databricks.script import Statement
from rowpact.platforms.databricks.sql import call, case, indent, literal, name, select, stop
from rowpact.platforms.databricks.tables import DatabricksJob, owner_mark
from rowpact.runtime.core.engine import CANARY
from rowpact.runtime.core.gate import CALLS_TO_JUDGE

DOWN_AFTER_CALLS = 10
KEPT = "The last good output is unchanged."


def own_tables(job: DatabricksJob, tables: Iterable[str]) -> Iterator[Statement]:
    mark = owner_mark(job)
    why = literal(f' is not ours to write: its comment lacks "{mark}"')
    foreign = f"NOT contains(coalesce(comment, ''), {literal(mark)})"
    verdict = case([(foreign, stop("'the table '", "table_name", why))])
    for schema, group in groupby(sorted(tables), key=lambda table: table.split(".")[:2]):
        among = call("AND table_name IN ", *(literal(table.split(".")[2]) for table in group))
        yield Statement(
            select(
                [verdict],
                f"FROM {name(schema[0])}.information_schema.tables",
                f"WHERE table_schema = {literal(schema[1])}\n{indent(among)}",
            ),
            "Check that this job created the tables that it writes to.",
        )


def budget(job: DatabricksJob, subject: str, calls: str, clauses: str) -> Iterator[Statement]:
    """`calls` is an aggregate. A `limit` within max_calls needs no check."""
    most = job.target.max_calls
    if job.target.limit and job.target.limit <= most:
        return
    fix = f" new calls, and max_calls is {most}: raise it, or set a limit"
    too_many = stop(literal(f"{subject} needs "), calls, literal(fix))
    verdict = case([(f"{calls} > {most}", too_many)])
    yield Statement(select([verdict], clauses), "Check the calls against max_calls.")


def endpoints_answer(job: DatabricksJob) -> Statement:
    endpoints = dict.fromkeys(job.target.endpoint_for(step.name).endpoint for step in job.steps)
    return Statement(
        select([call("ai_query", literal(e), literal(CANARY.prompt)) for e in endpoints]),
        "A stream asks about a row only once, so stop here if an endpoint is down.",
    )


def step_gate(job: DatabricksJob, calls: str, rejects: str) -> Statement:
    rate = job.spec.quality.max_reject_rate
    down = f"count(*) >= {DOWN_AFTER_CALLS} AND count_if(reason = 'model_error') = count(*)"
    poor = f"count(*) >= {CALLS_TO_JUDGE} AND count(reason) / count(*) > {literal(rate)}"
    over = literal(f" new answers, over max_reject_rate {rate}. One says: ")
    errors = ["' got only errors from its endpoint. One says: '"]
    share = ["' rejected '", "count(reason)", "' of '", "count(*)", over]
    verdict = case(
        (condition, stop("'step '", "step", *what, "max(detail)", literal(f". {KEPT}")))
        for condition, what in ((down, errors), (poor, share))
    )
    rejected = "SELECT request_hash, max(reason) AS reason, max(detail) AS detail"
    return Statement(
        select(
            [verdict],
            f"FROM {calls} LEFT JOIN (\n  {rejected}\n  FROM {rejects} GROUP BY request_hash",
            ") AS rejected ON request_hash = _hash",
            "WHERE NOT (failed_before AND coalesce(reason, '') = 'model_error') GROUP BY step",
        ),
        "Check the new answers of each step. A request that keeps failing counts once.",
    )


def row_gate(job: DatabricksJob, rows: str) -> Statement:
    rate = job.spec.quality.max_reject_rate
    over = literal(f" rows were rejected, over max_reject_rate {rate}. One says: ")
    example = ("max(_reject.detail)", literal(f". {KEPT}"))
    branches = [
        (
            f"try_divide(count(_reject), count(*)) > {literal(rate)}",
            stop("count(_reject)", "' of '", "count(*)", over, *example),
        )
    ]
    if not job.spec.quality.allow_empty:
        why = literal(f" rows: set quality.allow_empty to publish that. {KEPT}")
        branches.append(("count(*) = 0", stop("'the source gave '", "count(*)", why)))
    return Statement(select([case(branches)], f"FROM {rows}"), "Check the share of rejected rows.")
