"""The answers on this machine: those in a target's ledger, and those that `eval` has paid for."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import chdir
from pathlib import Path

from rowpact.job.job import Job
from rowpact.platforms.registry import capabilities_of
from rowpact.runtime.core.engine import Model
from rowpact.runtime.core.executor import Executor, Known, Reply
from rowpact.runtime.core.ledger import RUNS, Entry, LastRun, Namespaces
from rowpact.runtime.core.steps import Step
from rowpact.runtime.io.ledger_files import (
    answer_files,
    encode_entries,
    eval_folders,
    new_file,
    read_entries,
)
from rowpact.runtime.io.naming import local_files


def has_ledger(job: Job) -> bool:
    """Without one, nothing is remembered and equal prompts do not share a call."""
    return capabilities_of(job).ledger is not None


def executor_for(job: Job, step: Step, model: Model, retry_rejects: bool = False) -> Executor:
    with chdir(job.root):
        return Executor(step, model.identity(), retry_rejects)


def known_answers(job: Job, namespaces: Namespaces, keys: Collection[str] | None) -> Known:
    """The entries for `keys`, or for every request, from the job's ledger and from `eval`."""
    ledger = capabilities_of(job).ledger_folder
    recorded = [e for name in namespaces for e in _entries(ledger, name, keys)] if ledger else []
    kept = [
        entry
        for folder, namespace in eval_folders(namespaces)
        for entry in _entries(job.root / folder, namespace, keys)
    ]
    return Known(recorded, kept)


def last_run(job: Job) -> LastRun | None:
    ledger = capabilities_of(job).ledger_folder
    return LastRun.of(job.owner, _entries(ledger, RUNS, None)) if ledger else None


def keeping(job: Job, namespaces: Namespaces, replies: Iterable[Reply]) -> Iterator[Reply]:
    """Pass `eval`'s replies on, writing each first so that an interruption loses none."""
    (folder, namespace), *_ = eval_folders(namespaces)
    path = Path(new_file(str(job.root / folder / namespace)))
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb", buffering=0) as file:
        for reply in replies:
            file.write(encode_entries([reply.entry]))
            yield reply


def _entries(ledger: Path, namespace: str, keys: Collection[str] | None) -> Iterator[Entry]:
    for file in answer_files(str(ledger), local_files(str(ledger / namespace))):
        index = Path(file.index_path).read_bytes() if file.has_index else b""
        with open(file.path, "rb") as stream:
            yield from read_entries(stream, file.size, index, keys)
