"""The answers that `eval` has paid for, in a ledger's format but apart from every ledger."""

import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

from rowpact.runtime.core.engine import Answer
from rowpact.runtime.core.ledger import ROLE, encode_entries, entry_for
from rowpact.runtime.core.steps import Step

FOLDER = Path("out", "_eval_answers", ROLE)


def keeping(
    shelf: Path, step: Step, answers: Iterable[tuple[str, Answer]]
) -> Iterator[tuple[str, Answer]]:
    """Pass the answers on, writing each first so that an interruption loses none."""
    shelf.mkdir(parents=True, exist_ok=True)
    with (shelf / f"answers-{uuid.uuid4().hex}.jsonl").open("wb", buffering=0) as file:
        for key, answer in answers:
            if entry := entry_for(step, key, answer):
                file.write(encode_entries([entry]))
            yield key, answer
