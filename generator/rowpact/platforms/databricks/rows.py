"""The queries that a row passes through. A rejected row stays, with its `_reject` set."""

from collections.abc import Iterable, Iterator, Sequence

from rowpact.platforms.databricks import contract, prompts
from rowpact.platforms.databricks.ai_query import in_envelope
from rowpact.platforms.databricks.readers import Answered, Stored, marked_json
from rowpact.platforms.databricks.sql import (
    Cte,
    call,
    case,
    literal,
    name,
    names,
    select,
    stop,
    struct,
)
from rowpact.platforms.databricks.tables import DatabricksJob
from rowpact.runtime.core.columns import Column
from rowpact.runtime.core.steps import WHITE_SPACE, Step

REJECT_FIELDS = ("row", "step", "reason", "detail", "response", "request_hash")
NO_TEXT = "CAST(NULL AS STRING)"
VECTOR = "from_json(_answer, 'ARRAY<FLOAT>') AS _vector"
# runtime.steps.FENCE, with no fence inside. `*+` keeps Java's matcher off the stack.
FENCE = r"\A```(?:[A-Za-z0-9_+-]*[ \t\r]*\n)?((?:`{0,2}[^`])*+`{0,2})```\z"


def columns_before(job: DatabricksJob, step: Step) -> list[Column]:
    index = [other.name for other in job.steps].index(step.name)
    return [*job.input, *(column for earlier in job.steps[:index] for column in earlier.output)]


def source_query(job: DatabricksJob, limit: int | None, stream: bool = False) -> str:
    source, columns = job.target.source, names(job.input)
    # A table has no order of its own, so `limit` needs one to take the same rows on every run.
    order = [f"{key} NULLS LAST" for key in names(c for c in job.input if c.key)]
    order.append(f"sha2({_as_json(job.input)}, 256)")
    return select(
        columns,
        f"FROM {'STREAM ' * stream}{name(source.name)}",
        f"WHERE ({source.where})" if source.where else "",
        f"ORDER BY {', '.join(order)}\nLIMIT {limit}" if limit else "",
    )


def checked_input(
    job: DatabricksJob, source: str, *, unique_keys: bool = True, row_id: bool = False
) -> list[Cte]:
    values = {c: contract.value(c, Stored(name(c.name))) for c in job.input}
    checks = [check for c in job.input for check in contract.checks(c, Stored(name(c.name)))]
    if keys := unique_keys and ", ".join(value for c, value in values.items() if c.key):
        checks.append((f"count(*) OVER (PARTITION BY {keys}) > 1", "the key is repeated"))
    checked = [
        *(f"{value} AS {name(column.name)}" for column, value in values.items()),
        f"{_as_json(_shown(job.input))} AS _found",
        f"{_first_problem([], checks)} AS _problem",
    ]
    reject = _reject("_found", NO_TEXT, "'input'", NO_TEXT, NO_TEXT)
    result = [*names(job.input), *[f"{_row_id(job)} AS _row_id"] * row_id, f"{reject} AS _reject"]
    return [
        ("source", source),
        ("typed", select(checked, "FROM source")),
        ("checked", select(result, "FROM typed")),
    ]


def with_request(job: DatabricksJob, step: Step, rows: str) -> str:
    columns = {column.name: column for column in columns_before(job, step)}
    return select(["*", f"{prompts.request(step, columns)} AS _request"], f"FROM {rows}")


def judged(
    job: DatabricksJob, step: Step, answered: str, kept: Sequence[str], prefix: str = ""
) -> list[Cte]:
    """From rows with _hash, _status and _answer, to the `kept` columns and the verdict."""
    cte, text = ("parsed", VECTOR) if step.format == "vector" else ("unwrapped", _unwrapped())
    ctes = [(prefix + cte, select(["*", text], f"FROM {answered}"))]
    branches = list(_unanswered(job, step))
    checks: list[contract.Check] = []
    readers: list[Stored | Answered] = [Stored("_text", is_text=True)]
    if step.format == "json":
        ctes.append((f"{prefix}parsed", select(["*", _json_object()], f"FROM {ctes[-1][0]}")))
        readers = [Answered("_json").field(column.name) for column in step.output]
        checks.append(("_json IS NULL", "the answer is not one valid JSON object"))
    elif step.format == "vector":
        readers = [Stored("_vector")]
        branches.append(_other_dimensions(step))
        checks.append(("_vector IS NULL", "the answer is not a vector"))
    columns = ["*"]
    for column, reader in zip(step.output, readers, strict=True):
        columns.append(f"{contract.value(column, reader)} AS {name(column.name)}")
        checks += contract.checks(column, reader)
    columns.append(f"{_first_problem(branches, checks)} AS _problem")
    ctes.append((f"{prefix}typed_answers", select(columns, f"FROM {ctes[-1][0]}")))
    has_text = "_status IN ('ok', 'truncated')" if in_envelope(step) else "_status = 'ok'"
    reject = _reject(
        _as_json(_shown(columns_before(job, step))),
        literal(step.name),
        "IF(_status = 'ok', 'invalid_output', _status)",
        NO_TEXT if step.sensitive else f"IF({has_text}, _answer, NULL)",
        "_hash",
    )
    verdict = [*kept, f"{reject} AS _reject"]
    return [*ctes, (f"{prefix}judged", select(verdict, f"FROM {ctes[-1][0]}"))]


def _unanswered(job: DatabricksJob, step: Step) -> Iterator[tuple[str, str]]:
    yield "_hash IS NULL", NO_TEXT
    if in_envelope(step):
        cut_off = f"the answer was cut off (max_tokens is {step.parameters.max_tokens})"
        yield "_status = 'truncated'", literal(cut_off)
    silent = "the endpoint gave no answer"
    if any(column.sensitive for column in job.input):  # The source is then read more than once.
        silent += ", or the row changed during the run"
    yield "_status <> 'ok'", call("coalesce", "_answer", literal(silent))


def _unwrapped() -> str:
    space = literal(WHITE_SPACE)
    unfenced = call("regexp_replace", f"btrim(_answer, {space})", literal(FENCE), "'$1'")
    return f"nullif(btrim({unfenced}, {space}), '') AS _text"


def _json_object() -> str:
    # The parser ignores text after a value, so the answer goes in an array, before a known end.
    parsed = """try_parse_json(concat('[', _text, ', "', _hash, '"]'))"""
    whole = (
        f"""startswith(_text, '{{') AND {call("try_variant_get", parsed, "'$[1]'", "'string'")}"""
    )
    return case([(f"{whole} = _hash", marked_json("_text"))]) + " AS _json"


def _other_dimensions(step: Step) -> tuple[str, str]:
    declared = step.output[0].dimensions
    fix = f" dimensions, but step {step.name} declares {declared}: change dimensions or the model"
    message = stop("'the model gives vectors of '", "array_size(_vector)", literal(fix))
    return f"array_size(_vector) NOT IN (0, {declared})", message


def _first_problem(first: list[tuple[str, str]], checks: Iterable[contract.Check]) -> str:
    branches = dict(first)
    for condition, problem in checks:
        branches.setdefault(condition, literal(problem))
    return case(branches.items()) if branches else NO_TEXT


def _reject(row: str, step: str, reason: str, response: str, request_hash: str) -> str:
    fields = zip(
        REJECT_FIELDS, (row, step, reason, "_problem", response, request_hash), strict=True
    )
    # A row that is rejected already is asked nothing, so it has no new problem.
    earlier = "" if step == NO_TEXT else "_reject"
    return case([("_problem IS NOT NULL", struct(**dict(fields)))], earlier)


def _row_id(job: DatabricksJob) -> str:
    """What gives each row its own sample. Equal rows with no key are numbered."""
    if keys := [column for column in job.input if column.key]:
        return f"sha2({_identity(keys)}, 256)"
    row = _identity(job.input)
    copy = f"row_number() OVER (PARTITION BY {row} ORDER BY _problem)"
    return f"sha2({call('concat', row, copy)}, 256)"


def _identity(columns: Sequence[Column]) -> str:
    # In microseconds, because to_json rounds a timestamp and writes it in the session's zone.
    parts = (
        f"unix_micros({name(c.name)})" if c.type == "timestamp" else name(c.name) for c in columns
    )
    pairs = (f"{literal(c.name)}, {part}" for c, part in zip(columns, parts, strict=True))
    return f"to_json({call('named_struct', *pairs)})"


def _shown(columns: Iterable[Column]) -> list[Column]:
    return [column for column in columns if not column.sensitive]


def _as_json(columns: Sequence[Column]) -> str:
    return f"to_json({call('struct', *names(columns))})" if columns else "'{}'"
