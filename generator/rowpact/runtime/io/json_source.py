"""Read one JSON array, an item at a time.

The standard library finds each item, and the reader of JSON Lines does the rest. ijson would turn
half of a surrogate pair into other text without a word, and give up the whole file at one NaN.
"""

import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, ClassVar

from ..core.engine import RunStopped
from ..core.rows import Place
from .jsonl_source import JsonlSource
from .source import MAX_ROW_CHARACTERS, Opener, Split

CHUNK_CHARACTERS = 2**20
LOOKAHEAD = 16  # A value that ends this near the end of a chunk may be a number that goes on.
NOT_SPACE = re.compile(r"[^ \t\r\n]")
# It only finds where a value ends, so it takes whatever one row's reject can report.
LENIENT_JSON = json.JSONDecoder(parse_float=len, parse_int=len, strict=False)


@dataclass(frozen=True)
class JsonSource(JsonlSource):
    array: str | None = None  # The keys that lead to the array, with dots between them.

    no_objects: ClassVar[str] = "is an array, but not of objects: make each row an object"

    def splits(self, name: str, size: int, open_file: Opener) -> Iterable[Split]:
        return [Split(name)]

    def _lines(self, split: Split, stream: IO[bytes]) -> Iterator[tuple[Place, str]]:
        scanner = Scanner(split.name, self.text_of(split.name, stream))
        if not scanner.peek():
            return
        items = _items(scanner, self.array.split(".") if self.array else [])
        for number, text in enumerate(items, 1):
            yield Place(split.name, 0, "item", number), text
        if scanner.peek():
            raise scanner.invalid("more follows the end of the document")


def _items(scanner: "Scanner", keys: Sequence[str]) -> Iterator[str]:
    if not keys:
        if scanner.peek() == "{":
            raise RunStopped(
                f"{scanner.file} has an object where an array should be: name the key that holds "
                "the rows, as in `array: results`, or for one object a line set `type: jsonl`"
            )
        for _ in scanner.members("[", "]"):
            yield scanner.value()
        return
    found = False
    for key in scanner.each_key() if scanner.peek() == "{" else ():
        if key == keys[0]:
            found = True
            yield from _items(scanner, keys[1:])
        else:
            scanner.value()
    if not found:
        raise RunStopped(f"{scanner.file} has no key {keys[0]!r}: correct the source's `array`")


class Scanner:
    """Steps through a JSON document, and holds little more than the value that it is at."""

    def __init__(self, file: str, text: io.TextIOWrapper) -> None:
        self.file, self.text = file, text
        self.held, self.position, self.lines_before = "", 0, 0

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while not (found := NOT_SPACE.search(self.held, self.position)):
            self.position = len(self.held)
            if not self._read_more():
                return ""
        self.position = found.start()
        return found[0]

    def members(self, opening: str, closing: str) -> Iterator[None]:
        """Stop at each member of an array or an object. The caller takes it."""
        self._take(opening)
        if self.peek() == closing:
            self._take(closing)
            return
        yield
        while self._take("," + closing) == ",":
            yield

    def each_key(self) -> Iterator[str]:
        """An object's keys. The caller takes each one's value."""
        for _ in self.members("{", "}"):
            if self.peek() != '"':
                raise self.invalid("expecting a key in double quotes")
            key = LENIENT_JSON.decode(self.value())
            self._take(":")
            yield key

    def value(self) -> str:
        """The text of the next value."""
        self.peek()
        while True:
            try:
                _, end = LENIENT_JSON.raw_decode(self.held, self.position)
            except json.JSONDecodeError as error:
                is_open = error.msg.startswith("Unterminated")
                if (is_open or self._is_near_end(error.pos)) and self._read_more():
                    continue
                self.position = len(self.held) if is_open else error.pos
                raise self.invalid(error.msg.lower().removesuffix(" at")) from None
            except RecursionError:
                raise self.invalid("it is nested too deeply") from None
            if not (self._is_near_end(end) and self._read_more()):
                start, self.position = self.position, end
                return self.held[start:end]

    def invalid(self, problem: str) -> RunStopped:
        line = self.lines_before + self.held.count("\n", 0, self.position) + 1
        if not self.peek():
            problem = "it is cut short"
        return RunStopped(f"{self.file} is not a valid JSON array at line {line}: {problem}")

    def _take(self, allowed: str) -> str:
        found = self.peek()
        if not found or found not in allowed:
            raise self.invalid(f"expecting {' or '.join(map(repr, allowed))}")
        self.position += 1
        return found

    def _is_near_end(self, position: int) -> bool:
        return len(self.held) - position < LOOKAHEAD

    def _read_more(self) -> bool:
        unread = len(self.held) - self.position
        if unread >= MAX_ROW_CHARACTERS:
            limit = MAX_ROW_CHARACTERS // 2**20
            raise RunStopped(f"{self.file} has a value over the limit of {limit} MB")
        if not (more := self.text.read(max(CHUNK_CHARACTERS, unread))):
            return False
        if "\0" in more[:2] and not self.held:  # UTF-16 with no mark is valid UTF-8.
            raise UnicodeError
        self.lines_before += self.held.count("\n", 0, self.position)
        self.held, self.position = self.held[self.position :] + more, 0
        return True
