"""Recorded answers, format 1: one JSON object a line, in <ledger>/<shelf>/<lot>/answers-*.jsonl."""

import json
import time
from collections.abc import Iterable, Iterator
from typing import Any

from .engine import Answer
from .steps import Reject, Step

ROLE = "ledger-v1"

# The request's key, the time in seconds since 1970, the answer's text and its status.
Entry = tuple[str, float, str, Any]


def entry_for(step: Step, key: str, answer: Answer) -> Entry | None:
    """What to record of an answer. A model's error is not an answer."""
    if answer.status == "model_error":
        return None
    may_quote_secret = step.sensitive and answer.status == "too_long"
    return key, round(time.time(), 3), "" if may_quote_secret else answer.text, answer.status


def encode_entries(entries: Iterable[Entry]) -> bytes:
    lines = (
        json.dumps({"key": key, "at": at, "text": text, "status": status}) + "\n"
        for key, at, text, status in entries
    )
    return "".join(lines).encode()


def decode_entries(lines: Iterable[bytes]) -> Iterator[Entry]:
    for line in lines:
        try:
            entry = json.loads(line)
            yield entry["key"], entry["at"], entry["text"], entry["status"]
        except (ValueError, KeyError, TypeError):
            continue  # A crash cut this line short, so its answer was never recorded.


def lines_for(keys: Iterable[str], lines: Iterable[bytes]) -> Iterator[bytes]:
    """The lines of these requests, found without decoding the others."""
    openings = {f'{{"key": "{key}'.encode() for key in keys}
    return (line for line in lines if line.partition(b'",')[0] in openings)


def recorded_verdict(step: Step, entry: Entry | None, retry_rejects: bool) -> Any:
    """The verdict on a request's newest entry, or None if the model must be asked."""
    if entry is None:
        return None
    verdict = step.judge(Answer(entry[2], entry[3]))
    return None if retry_rejects and isinstance(verdict, Reject) else verdict
