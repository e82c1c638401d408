"""The files of a Databricks job."""

from typing import Any

from rowpact.platforms.databricks import ai_query, declarative, prompts
from rowpact.platforms.databricks.batch import Batch, Stage, limits, source_clauses
from rowpact.platforms.databricks.bundle import bundle_yaml, script_name
from rowpact.platforms.databricks.layout import lay_out
from rowpact.platforms.databricks.tables import DatabricksJob, Tables, why_not_prune
from rowpact.platforms.python_code import Call, Name, runtime_imports
from rowpact.platforms.rendering import fill
from rowpact.platforms.runtime_files import runtime_folder
from rowpact.runtime.core.engine import CANARY
from rowpact.runtime.core.gate import TRIAL_CALLS
from rowpact.runtime.core.steps import withheld_columns
from rowpact.runtime.spark import answers, gates, rows, sql, tables
from rowpact.runtime.spark.sql import name

# The modules whose functions the SQL templates call.
RULES = {
    "ai_query": ai_query,
    "answers": answers,
    "gates": gates,
    "rows": rows,
    "sql": sql,
    "stored": tables,
}


def render(job: DatabricksJob) -> dict[str, str]:
    context = {"job": job, "tables": Tables.of(job), "chunk_size": Batch(job).chunk_size}
    text = script(job)
    return {
        script_name(job): text,
        "databricks.yml": bundle_yaml(job, text),
        "README.md": fill("databricks/README.md.j2", script=script_name(job), **context),
    }


def script(job: DatabricksJob) -> str:
    if not job.target.is_sql:
        return _python(job)
    context: dict[str, Any] = {"job": job, "tables": Tables.of(job), "limits": limits(job), **RULES}
    context["source"] = source_clauses(job, job.target.limit)
    if job.target.sink.type != "table":
        context |= {"declarative": declarative, "canary": CANARY.prompt}
        return lay_out(fill("databricks/refresh.sql.j2", **context))
    context |= {
        "batch": Batch(job),
        "trial_calls": TRIAL_CALLS,
        "why_not_prune": why_not_prune(job),
    }
    return lay_out(fill("databricks/job.sql.j2", **context))


def _python(job: DatabricksJob) -> str:
    batch = Batch(job)
    optional = {
        "description": job.spec.description,
        "withheld": tuple(sorted(withheld_columns(job.input, job.steps))),
        "sampled": batch.sampled,
        "why_not_prune": why_not_prune(job),
    }
    settings = {"tables": batch.tables, "input": job.input, "limits": batch.limits}
    settings |= {"chunk_size": batch.chunk_size} | {k: v for k, v in optional.items() if v}
    declared = Call("spark.session", "Job", keywords=settings)
    calls = [_ai_query(stage) for stage in batch.stages]
    helpers = [Call("spark.run", "Run")]
    if job.target.limit:
        helpers.append(Call("spark.run", "lowest"))
    return fill(
        "databricks/job.py.j2",
        job=job,
        batch=batch,
        declared=declared,
        requests=[_request(stage) for stage in batch.stages],
        calls=calls,
        functions=[f"step_{n}_{step.name[:60].lower()}" for n, step in enumerate(job.steps, 1)],
        source=sql.table_name(batch.tables.source),
        call=_call,
        named=Name,
        runtime_folder=runtime_folder(job),
        imports=runtime_imports(declared, calls, helpers, [s.asking for s in batch.stages]),
    )


def _call(function: str, *arguments: object) -> Call:
    """A call that needs no import from the runtime."""
    return Call("", function, arguments)


def _request(stage: Stage) -> Call:
    parts = []
    for part in prompts.request_parts(stage.step, ai_query.request_ending(stage.step, stage.model)):
        if isinstance(part, str):
            parts.append(_call("F.lit", part))
        elif (text := prompts.slot_text(part, stage.before[part.column])) == name(part.column):
            parts.append(_call("F.col", part.column))
        else:
            parts.append(_call("F.expr", text))
    return _call("F.concat", *parts)


def _ai_query(stage: Stage) -> Call:
    settings = {
        "model_parameters": ai_query.model_parameters(stage.step, stage.model),
        "response_format": ai_query.response_format(stage.step, stage.model),
    }
    given = {key: value for key, value in settings.items() if value}
    return Call("spark.run", "ai_query", (stage.model.endpoint, "_request"), given)
