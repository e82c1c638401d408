"""The `split` step: cut a text into pieces that each fit a size.

semantic-text-splitter fills each piece with whole paragraphs, or else lines, sentences or words.
Filling alone would let one added word move every later cut, and every later piece would be paid for
again. So a long text is first divided into sections, at places that the text there chooses.
"""

import re
import unicodedata
from bisect import bisect, bisect_left
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from typing import Any, ClassVar, Protocol
from zlib import crc32

from ..core.engine import RunStopped
from ..core.rows import Row
from ..core.stages import MOST_PIECES, FanOut, TooManyPieces
from ..engines.keras.files import hub_token_counter

SECTION_PIECES = 12  # The longest section. Each ends in a piece that may be part empty.
CHARACTERS_A_TOKEN = 4  # This sizes the sections alone.
# Where a section may start, the best first: a paragraph, a line, a sentence or a word.
SECTION_STARTS = (
    re.compile(r"\n[^\S\n]*\n\s*"),
    re.compile(r"\n\s*"),
    re.compile(r"[.!?।؟]\s+|[。！？]\s*"),
    re.compile(r"\s+"),
)
HASHED_CHARACTERS = 128
# The end of a full line in the middle of a sentence, as in a PDF. The next line is no list item,
# and starts with no label such as a speaker's name.
LINE_WRAP = re.compile(r"\n(?<=[^\n]{40}[\w,]\n)(?=[^\W\d_]+\b(?!:))")
WRAP_MARK = "\u205f"  # A rare kind of space, which the library sees in place of such a line's end.
WORD_START = re.compile(r"(?<=\s)\S")

Measure = Callable[[str], int]


class CountsTokens(Hashable, Protocol):
    def token_counter(self) -> Measure: ...


@dataclass(frozen=True, kw_only=True)
class Split(FanOut):
    kind: ClassVar[str] = "split"
    characters: int | None = None
    tokens: int | None = None
    overlap: int = 0
    tokenizer: str | None = None  # hf://org/model
    model: CountsTokens | None = None  # Counts the tokens if there is no `tokenizer`.

    @property
    def needs_model(self) -> bool:
        return bool(self.tokens) and not (self.tokenizer or self.model)

    def parts(self, value: str) -> list[str]:
        return [value[start:end] for start, end in self.spans(value)]

    def spans(self, text: str) -> list[tuple[int, int]]:
        """Where each piece starts and ends, its overlap included."""
        room = self._size - self.overlap
        if self.characters and len(text) > MOST_PIECES * room and _ink(text) > MOST_PIECES * room:
            raise TooManyPieces
        seen = text if WRAP_MARK in text else LINE_WRAP.sub(WRAP_MARK, text)
        splitter = _splitter(room, self._measure if self.tokens else None, seen != text)
        width = room * CHARACTERS_A_TOKEN if self.tokens else room
        spans: list[tuple[int, int]] = []
        for start, end in pairwise(_section_bounds(seen, width)):
            for span in _filled(splitter, seen, start, end, SECTION_PIECES * width):
                spans.append(span)
                if len(spans) > MOST_PIECES:
                    raise TooManyPieces
        if not self.overlap:
            return spans
        return spans[:1] + [self._with_overlap(text, *pair) for pair in pairwise(spans)]

    def _with_overlap(
        self, text: str, before: tuple[int, int], span: tuple[int, int]
    ) -> tuple[int, int]:
        """Start the piece at the earliest word of the piece before it that still fits."""
        (earliest, _), (start, end), measure = before, span, self._measure
        if self.characters:
            earliest = max(earliest, start - self.overlap)

        def fits(place: int) -> bool:
            is_short = measure(text[place:start].rstrip()) <= self.overlap
            return is_short and measure(text[place:end]) <= self._size

        words = [word.start() for word in WORD_START.finditer(text, earliest, start)]
        # Some scripts have no spaces. There any letter will do, but not a mark on one.
        letters = (place for place in range(earliest, start) if _is_letter(text[place]))
        for places in (words, letters):
            ordered = list(places)
            first = bisect_left(ordered, True, key=fits)
            if first < len(ordered) and fits(ordered[first]):
                return ordered[first], end
        return span

    @property
    def _size(self) -> int:
        size = self.characters or self.tokens
        assert size
        return size

    @property
    def _measure(self) -> Measure:
        return len if self.characters else _token_counter(self.tokenizer, self.model)

    def _source_sample(self, row: Row) -> str:
        # Without a key the identity is a hash of the whole text, which any edit changes.
        return super()._source_sample(row) if self.key else str(row.copy)


def counted_by(split: Split, model: CountsTokens) -> Split:
    return replace(split, model=model, tokenizer=None)


def _section_bounds(text: str, width: int) -> list[int]:
    """Divide each section that is too long where the hash of the next few characters is lowest.

    An edit elsewhere does not change those characters, so it seldom moves a bound.
    """
    longest, shortest = SECTION_PIECES * width, 2 * width
    bounds = [0, len(text)]
    for pattern in SECTION_STARTS:
        too_long = [(start, end) for start, end in pairwise(bounds) if end - start > longest]
        places = [found.end() for span in too_long for found in pattern.finditer(text, *span)]
        places.sort(key=lambda place: crc32(text[place : place + HASHED_CHARACTERS].encode()))
        for place in places:
            index = bisect(bounds, place, hi=len(bounds) - 1)
            start, end = bounds[index - 1], bounds[index]
            if end - start > longest and start + shortest <= place <= end - shortest:
                bounds.insert(index, place)
    return bounds


def _filled(
    splitter: Any, text: str, start: int, end: int, window: int
) -> Iterator[tuple[int, int]]:
    """The library's pieces. Its time is quadratic in a text with no breaks, so it sees a window."""
    while True:
        stop = min(end, start + window)
        found = splitter.chunk_indices(text[start:stop])
        spans = [(start + offset, start + offset + len(piece)) for offset, piece in found]
        if stop == end:
            yield from spans
            return
        if len(spans) < 2:
            window *= 2
        else:
            *whole, (start, _) = spans  # The last may go on past the window.
            yield from whole


@cache
def _splitter(size: int, measure: Measure | None, has_marks: bool) -> Any:
    try:
        from semantic_text_splitter import TextSplitter
    except ImportError:
        raise RunStopped("`split` needs semantic-text-splitter: install the requirements") from None
    if not measure:
        return TextSplitter(size)
    if not has_marks:
        return TextSplitter.from_callback(measure, size)
    return TextSplitter.from_callback(lambda text: measure(text.replace(WRAP_MARK, "\n")), size)


@cache
def _token_counter(tokenizer: str | None, model: CountsTokens | None) -> Measure:
    if tokenizer:
        return hub_token_counter(tokenizer)
    assert model
    return model.token_counter()


def _ink(text: str) -> int:
    """The characters that are not white space, which some piece must hold."""
    return len(text) - sum(text.count(space) for space in set(text) if space.isspace())


def _is_letter(character: str) -> bool:
    return unicodedata.category(character) == "Lo"
