"""A reject must always be writable, or its row would block the others."""

import json

from ..core.columns import Values
from ..core.identity import digest

ENVELOPE_BYTES = 10_000


def json_size(record: Values) -> int:
    return len(json.dumps(record))


def reject_parts(reject: Values, limit: int) -> list[Values]:
    """The reject as it is or, if it is over the limit, its JSON in parts that each fit."""
    whole = json.dumps(reject)
    # A row may be stored as JSON within JSON, and each level can double its size.
    if 2 * len(whole) <= limit or json_size(reject | {"row": json.dumps(reject["row"])}) <= limit:
        return [reject]
    size = (limit - ENVELOPE_BYTES) // 4
    texts = [whole[start : start + size] for start in range(0, len(whole), size)]
    shared = {"_reject": digest(whole), "_parts": len(texts)}
    return [
        reject
        | {
            "row": shared | {"_part": number, "_json": text},
            "detail": f"part {number} of {len(texts)} of a reject over {limit:,} bytes: "
            "join the parts' `_json` in order",
            "response": None,
        }
        for number, text in enumerate(texts, 1)
    ]
