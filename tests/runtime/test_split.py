"""Pieces cover their text, in order and within their size, and an edit moves few of them."""

import re
from dataclasses import dataclass
from itertools import pairwise
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rowpact.runtime.core import stages
from rowpact.runtime.text import split
from rowpact.runtime.text.split import Split

FRAGMENTS = [
    *("word", "Long" * 9, "a line that goes on for more than forty characters,\nand on"),
    *("漢字かな", "。", "ภาษาไทย", "مرحبا", "नमस्ते।", "Привет", "e\u0301\u0302", "👩‍👩‍👧", "🇫🇷"),
    *(" ", " ", ". ", "? ", "\n", "\r\n", "\n\n", "\n \n\n", "\t", "\u00a0", "\u3000", "\u205f"),
]
TEXTS = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=4), max_size=150).map("".join)


@dataclass(frozen=True)
class ByteTokens:
    """As with a real tokenizer, a character can be several tokens, and a newline is one of its own."""

    def token_counter(self):
        return lambda text: len(re.findall(rb" ?[a-z]{1,4}|.", text.encode(), re.DOTALL))


def splitter(**size):
    return Split(name="s", column="text", into="piece", **size)


def assert_covers(text, spans, measure, size, overlap):
    pieces = [text[start:end] for start, end in spans]
    assert all(0 < measure(piece) <= size for piece in pieces)
    covered = 0
    for start, end in spans:
        assert not text[covered:start].strip()
        assert end > covered and measure(text[start:covered]) <= overlap
        covered = end
    assert not text[covered:].strip()
    assert all(one <= other for (one, _), (other, _) in pairwise(spans))


@settings(max_examples=300)
@given(TEXTS, st.integers(1, 80), st.floats(0, 0.5))
def test_pieces_cover_any_text_in_order_and_within_their_characters(text, size, share):
    overlap = int(size * share)
    spans = splitter(characters=size, overlap=overlap).spans(text)
    assert_covers(text, spans, len, size, overlap)


@settings(max_examples=150)
@given(TEXTS, st.integers(16, 60), st.floats(0, 0.5))
def test_pieces_cover_any_text_in_order_and_within_their_tokens(text, size, share):
    overlap, model = int(size * share), ByteTokens()
    spans = splitter(tokens=size, overlap=overlap, model=model).spans(text)
    assert_covers(text, spans, model.token_counter(), size, overlap)


def test_a_cut_goes_between_paragraphs_then_sentences_then_words():
    text = "One. Two.\n\nThree is here. Four is here too. Five has far too many words to fit."
    assert splitter(characters=32).parts(text) == [
        "One. Two.",
        "Three is here. Four is here too.",
        "Five has far too many words to",
        "fit.",
    ]
    assert splitter(characters=24, overlap=10).parts("Alpha beta. Gamma delta. Epsilon.") == [
        "Alpha beta.",
        "beta. Gamma delta.",
        "delta. Epsilon.",
    ]
    assert splitter(characters=8, overlap=2).parts("春夏秋冬。東西南北。") == [
        "春夏秋冬。",
        "冬。東西南北。",
    ]


def test_the_end_of_a_wrapped_line_is_no_place_to_cut_but_a_speakers_turn_is():
    first = "The fee is due within thirty days of delivery."
    second = "Late payment by the\nBuyer bears interest."
    assert splitter(characters=75).parts(f"{first} {second}") == [first, second]
    turns = ["Host: so that was the first of the things we tried", "Guest: and then what came next"]
    assert splitter(characters=70).parts("\n".join(turns)) == turns


def sentences(count):
    random = Random(count)
    words = ["".join(random.choices("abcdefgh", k=5)) for _ in range(500)]
    return [" ".join(random.choices(words, k=8)).capitalize() + "." for _ in range(count)]


@pytest.mark.parametrize("between", [" ", "\n", "\n\n"])
@pytest.mark.parametrize("overlap", [0, 100])
def test_an_early_edit_leaves_most_pieces_as_they_were(between, overlap):
    """Sentences of one length are the worst case: filling alone would move every later cut."""
    cut, (added, *text) = splitter(characters=500, overlap=overlap).parts, sentences(2001)
    before, after = cut(between.join(text)), cut(between.join([text[0], added, *text[1:]]))
    assert len(set(after) - set(before)) <= split.SECTION_PIECES + 2 < len(before) / 10
    assert len(before) < 1.2 * len(between.join(text)) / (500 - overlap)


def test_a_text_with_no_breaks_is_shown_to_the_library_a_window_at_a_time(monkeypatch):
    seen, real = [], split._splitter(100, None, False)

    class Watched:
        def chunk_indices(self, text):
            seen.append(len(text))
            return real.chunk_indices(text)

    monkeypatch.setattr(split, "_splitter", lambda *_: Watched())
    text = "漢字かな" * 5000
    assert "".join(splitter(characters=100).parts(text)) == text
    assert max(seen) == 100 * split.SECTION_PIECES


def test_too_many_pieces_are_refused_before_the_text_is_cut(monkeypatch):
    assert splitter(characters=2).parts("a" + " " * 300_000 + "b") == ["a", "b"]
    monkeypatch.setattr(split, "MOST_PIECES", 3)
    with pytest.raises(stages.TooManyPieces):
        splitter(characters=3).parts("ab cd ef gh")
    monkeypatch.setattr(split, "_splitter", None)
    with pytest.raises(stages.TooManyPieces):
        splitter(characters=3).parts("abcdefghij")
