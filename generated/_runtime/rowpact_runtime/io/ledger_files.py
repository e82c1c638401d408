"""The files of a ledger in a folder: <ledger>/<namespace>/<any folders>/answers-*.jsonl.

A file is never changed once it is written. Beside a large one lies an index, so that a run reads
only the lines that it needs. An index is only an aid: without a sound one, its file is read whole.
"""

import json
import os
import re
import struct
import uuid
from collections.abc import Collection, Iterable, Iterator
from itertools import accumulate, compress
from typing import IO, NamedTuple

from ..core.ledger import ROLES, RUNS, Entry, Namespaces

ANSWERS = re.compile(rf"([0-9a-f]{{32}}|{RUNS})/(?:[^/]+/)?answers-[^/]*\.jsonl")
# Where `rowpact eval` keeps the answers that it paid for, in a folder for each format.
EVAL_ANSWERS = "out/_eval_answers"
KEY = re.compile(rb'"key": ?"([0-9a-f]{32})"')
DEFAULTS = Entry._field_defaults
LINE_JSON = json.JSONEncoder(check_circular=False)


class AnswerFile(NamedTuple):
    namespace: str
    path: str
    size: int
    has_index: bool

    @property
    def index_path(self) -> str:
        return index_path(self.path)


def answer_files(ledger: str, sizes: dict[str, int]) -> list[AnswerFile]:
    """The ledger's own files in a listing of its folder, or of one of its namespaces."""
    found = []
    for path, size in sizes.items():
        if named := ANSWERS.fullmatch(path[len(ledger) :].replace(os.sep, "/").lstrip("/")):
            found.append(AnswerFile(named[1], path, size, index_path(path) in sizes))
    return found


def eval_folders(namespaces: Namespaces) -> list[tuple[str, str]]:
    """The ledgers in which `eval` may have kept a task's answers, each with its namespace."""
    return [(f"{EVAL_ANSWERS}/{role}", n) for role, n in zip(ROLES, namespaces, strict=True)]


def new_file(folder: str) -> str:
    return f"{folder}/answers-{uuid.uuid4().hex}.jsonl"


def index_path(path: str) -> str:
    return path.removesuffix(".jsonl") + ".index"


def encode_entries(entries: Iterable[Entry]) -> bytes:
    """One line for each, without the fields that hold their default."""
    lines = [
        LINE_JSON.encode(
            {
                name: v
                for name, v in zip(Entry._fields, entry, strict=True)
                if v != DEFAULTS.get(name)
            }
        )
        for entry in entries
    ]
    return "\n".join([*lines, ""]).encode()


def decode_entries(lines: Iterable[bytes]) -> Iterator[Entry]:
    for line in lines:
        try:
            fields = json.loads(line.decode())
            fields["source_rows"] = tuple(fields.get("source_rows", ()))
            yield Entry(**fields)
        except (ValueError, TypeError, AttributeError):
            continue  # A crash cut this line short, so its answer was never recorded.


def read_entries(
    stream: IO[bytes], size: int, index: bytes, keys: Collection[str] | None
) -> Iterator[Entry]:
    """The entries of one file: those of `keys`, or all of them."""
    if keys is None:
        return decode_entries(stream.read().splitlines())
    offsets = _offsets(index, size, keys)
    if offsets is None:
        lines: Iterable[bytes] = stream.read().splitlines()
    else:
        lines = (_line_at(stream, offset) for offset in offsets)
    return decode_entries(line for line in lines if _key_in(line) in keys)


def indexed(contents: Iterable[bytes]) -> tuple[bytes, bytes]:
    """The lines of these files as one file, each line once, and the index of that file.

    An index is 64-bit little-endian numbers: the first 64 bits of each line's key, then each
    line's offset, then the file's size.
    """
    keys = {line + b"\n": _key_in(line) for content in contents for line in content.splitlines()}
    lines = [line for line, key in keys.items() if key]
    numbers = [_key_number(key) for key in keys.values() if key]
    numbers += accumulate(map(len, lines), initial=0)
    return b"".join(lines), struct.pack(f"<{len(numbers)}Q", *numbers)


def _offsets(index: bytes, size: int, keys: Collection[str]) -> list[int] | None:
    """Where the lines of these keys start, or None if the file had better be read whole."""
    count, rest = divmod(len(index), 16)
    if rest != 8 or int.from_bytes(index[-8:], "little") != size or len(keys) > count:
        return None
    numbers = memoryview(index).cast("Q")
    wanted = set(map(_key_number, keys))
    return list(compress(numbers[count:-1], map(wanted.__contains__, numbers[:count])))


def _key_in(line: bytes) -> str:
    found = KEY.search(line)
    return found[1].decode() if found else ""


def _key_number(key: str) -> int:
    return int(key[:16], 16)


def _line_at(stream: IO[bytes], offset: int) -> bytes:
    stream.seek(offset)
    return stream.readline()
