"""Read the answers in a target's ledger."""

from collections.abc import Collection
from contextlib import chdir
from pathlib import Path

from rowpact.job.job import Job
from rowpact.platforms.registry import capabilities_of
from rowpact.runtime.core.engine import Model
from rowpact.runtime.core.identity import shelf_for
from rowpact.runtime.core.ledger import Entry, decode_entries, lines_for
from rowpact.runtime.core.steps import Step


def has_ledger(job: Job) -> bool:
    """Without one, nothing is remembered and equal prompts do not share a call."""
    return capabilities_of(job).ledger is not None


def recorded_answers(
    job: Job, step: Step, model: Model | None, keys: Collection[str] | None = None
) -> dict[str, Entry] | None:
    """The newest entry for each request or for `keys`, or None if the ledger is not on this machine."""
    if not has_ledger(job):
        return {}
    if not (where := capabilities_of(job).ledger_folder):
        return None
    if not where.is_dir():
        return {}
    if model is None:
        return None
    return newest_entries(shelf_in(job, where, step, model), keys)


def shelf_in(job: Job, ledger: str | Path, step: Step, model: Model) -> Path:
    with chdir(job.root):
        return job.root / ledger / shelf_for(step.task, model.identity())


def newest_entries(shelf: Path, keys: Collection[str] | None) -> dict[str, Entry]:
    newest: dict[str, Entry] = {}
    files = shelf.rglob("answers-*")
    lines = (line for file in files for line in file.read_bytes().splitlines())
    for entry in decode_entries(lines if keys is None else lines_for(keys, lines)):
        newest[entry[0]] = max(entry, newest.get(entry[0], entry))
    return newest
