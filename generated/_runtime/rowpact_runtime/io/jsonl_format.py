"""Write JSON Lines."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from ..core.columns import Column, Values

_encode = json.JSONEncoder(ensure_ascii=False).encode


@dataclass(frozen=True)
class Jsonl:
    extension = ".jsonl"

    def encode(self, records: Sequence[Values], columns: Sequence[Column]) -> bytes:
        text = "".join([_encode(record) + "\n" for record in records])
        # Some readers break lines at these too.
        for separator in "\x85\u2028\u2029":
            text = text.replace(separator, f"\\u{ord(separator):04x}")
        return text.encode(errors="backslashreplace")
