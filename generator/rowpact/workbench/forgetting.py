"""Erase source rows: from the target's own places, and from what `eval` kept on this machine."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from rowpact.console.errors import WrongCall
from rowpact.job.job import Job
from rowpact.job.local_rows import has_local_source, source_rows
from rowpact.platforms.base import Forgotten
from rowpact.platforms.registry import platform_of
from rowpact.runtime.core.columns import Values
from rowpact.runtime.core.engine import RunStopped
from rowpact.runtime.core.forgetting import Traces, plan_erasure
from rowpact.runtime.core.identity import row_identity
from rowpact.runtime.core.keys import key_columns, key_identity, usable_key
from rowpact.runtime.core.ledger import ROLES, Entry
from rowpact.runtime.core.summary import spec_of
from rowpact.runtime.io.ledger_files import EVAL_ANSWERS, encode_entries
from rowpact.spec.problems import suggest
from rowpact.workbench.evaluation.page import SIGNATURE
from rowpact.workbench.trial.recorded import entries_in, local_answer_files

REPORTS = "evaluation reports"


def parse_keys(job: Job, parts: Sequence[str]) -> list[Values]:
    """A column that is named again begins the next row's key."""
    columns = key_columns(job.input)
    names = [column.name for column in columns]
    if not names:
        raise WrongCall(f"{job.name} has no `key` column, so its rows cannot be told apart")
    stated: list[Values] = [{}]
    for name, equals, text in (part.partition("=") for part in parts):
        if not equals:
            raise WrongCall(f"write --key as COLUMN=VALUE, such as {names[0]}=42")
        if name not in names:
            raise WrongCall(f"`{name}` is not a column of the key; {suggest(name, names)}")
        if name in stated[-1]:
            stated.append({})
        stated[-1][name] = text
    keys = []
    for texts in stated:
        for column in columns:
            if column.name not in texts:
                raise WrongCall(f"each row needs its whole key: add --key {column.name}=VALUE")
            if not usable_key([column], texts):
                raise WrongCall(f"--key {column.name} must be of type {column.type}")
        keys.append(usable_key(columns, texts) or {})
    return keys


def forget(job: Job, keys: Sequence[Values]) -> Forgotten:
    identities = {key_identity(key_columns(job.input), key) for key in keys}
    stored = platform_of(job).forget(job, keys)
    answers, left = _forget_eval_answers(job, identities, stored.requests)
    erased = stored.erased | {EVAL_ANSWERS: answers, REPORTS: _delete_reports(job)}
    left += _elsewhere(job, identities)
    return Forgotten(erased, [*stored.left, *left])


def _forget_eval_answers(
    job: Job, identities: set[str], requests: Collection[str]
) -> tuple[int, list[str]]:
    """Every spec's evaluations write to these folders. Each file stands in for a namespace."""
    files = [f for role in ROLES for f in local_answer_files(job.root / EVAL_ANSWERS / role)]

    def is_ours(entry: Entry) -> bool:
        return spec_of(entry.target) in ("", job.name)

    def answers() -> Iterator[tuple[str, Entry]]:
        return ((f.path, entry) for f in files for entry in entries_in([f], None) if is_ours(entry))

    traces = Traces.find(answers, identities, requests)
    outcome = plan_erasure(traces, identities, keys_of_others=())
    for file in (file for file in files if file.path in outcome.erasure.keys):
        keys = outcome.erasure.keys[file.path]
        rest = [e for e in entries_in([file], None) if not (e.key in keys and is_ours(e))]
        draft = Path(f"{file.path}.draft")
        draft.write_bytes(encode_entries([*rest, *outcome.erasure.survivors.get(file.path, ())]))
        os.replace(draft, file.path)
    return outcome.erased, outcome.left(EVAL_ANSWERS, traces, "delete that folder")


def _delete_reports(job: Job) -> int:
    """A report shows rows and answers. `eval` makes it again from the answers that it kept."""
    deleted = 0
    for path in filter(Path.is_file, (job.root / "out").glob("*.html")):
        page = path.read_bytes()
        names = f"{job.name}/".encode(), Path(job.spec_path).name.encode()
        is_ours = path.name == f"{job.name}.eval.html" or any(name in page for name in names)
        if SIGNATURE in page and is_ours:
            path.unlink()
            deleted += 1
    return deleted


def _elsewhere(job: Job, identities: set[str]) -> Iterator[str]:
    in_source = None
    if has_local_source(job) and not job.variables:
        with suppress(RunStopped):
            in_source = any(row_identity(row, job.input) in identities for row in source_rows(job))
    if in_source is not False:
        has = "still has" if in_source else "was not read. It may still have"
        yield f"The source {has} such a row, which the next run would ask about and publish again."
    if others := [name for name in job.spec.targets if name != job.target_name]:
        yield f"Other targets may have copies of their own: {', '.join(others)}."
    yield "Label files, reports outside out/, backups and the model server's logs are not touched."
