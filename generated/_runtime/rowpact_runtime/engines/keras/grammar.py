"""Compile a task's schema into a matcher that says which tokens may come next."""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import llguidance

from ...core.engine import RunStopped, Task
from .prompts import Prompter

# As json.dumps writes it. With fixed spacing, keys and punctuation are forced, so cost no step.
JSON_STYLE = {
    "item_separator": ", ",
    "key_separator": ": ",
    "whitespace_flexible": False,
    "json_allow_general_unicode_escapes": True,
}


class Grammars:
    def __init__(self, prompter: Prompter, vocabulary_size: int) -> None:
        self._prompter = prompter
        self._size = vocabulary_size
        self._matchers: dict[str, llguidance.LLMatcher] = {}

    def matcher(self, task: Task) -> llguidance.LLMatcher | None:
        """A matcher to copy for each row, or None if any text will do."""
        rule = _answer_rule(task)
        if rule is None:
            return None
        if rule not in self._matchers:
            lead = "/[ \\n]/? " if self._prompter.loose_start else ""
            grammar = llguidance.LLMatcher.grammar_from_lark(f"start: {lead}answer\nanswer: {rule}")
            matcher = llguidance.LLMatcher(self._tokenizer, grammar, log_level=0)
            if matcher.is_error():
                cause = " ".join(matcher.get_error().split())[:300]
                raise RunStopped(f"The model cannot be held to the output. Simplify it: {cause}")
            self._matchers[rule] = matcher
        return self._matchers[rule]

    @cached_property
    def _tokenizer(self) -> llguidance.LLTokenizer:
        wrapper = llguidance.TokenizerWrapper(_Tokens(self._prompter, self._size))
        return llguidance.LLTokenizer(wrapper, eos_token=self._prompter.end_tokens)


class _Tokens:
    """A vocabulary, in the form that llguidance reads."""

    bos_token_id = None

    def __init__(self, prompter: Prompter, size: int) -> None:
        self._vocabulary = prompter.vocabulary
        pieces = (self._vocabulary.pieces + [b""] * size)[:size]
        # A first byte of 0xFF marks a token that no grammar's text can contain.
        self.tokens = [piece or b"\xff<%d>" % token for token, piece in enumerate(pieces)]
        self.eos_token_id = prompter.end_tokens[0]

    def __call__(self, data: bytes) -> list[int]:
        tokens = self._vocabulary.encode(data.decode())
        if b"".join(self.tokens[token] for token in tokens) == data:
            return tokens
        # The tokenizer normalized the text, but the contract wants these very bytes.
        return [self.tokens.index(bytes([byte])) for byte in data]


def _answer_rule(task: Task) -> str | None:
    if task.format == "json":
        return "%json " + json.dumps({**_unbounded(task.schema), "x-guidance": JSON_STYLE})
    if "enum" in task.schema:
        values = [value for value in task.schema["enum"] if value is not None]
        return "VALUE\nVALUE: " + " | ".join(json.dumps(v, ensure_ascii=False) for v in values)
    if "pattern" in task.schema:
        pattern = task.schema["pattern"].removeprefix("^").removesuffix("$")
        return f"/{llguidance.regex_to_lark(pattern, 'dw')}/"
    return None


def _unbounded(schema: Mapping[str, Any]) -> dict[str, Any]:
    """Drop maxLength: a grammar would end a long text mid-word, and the row would then pass."""
    result = {key: value for key, value in schema.items() if key != "maxLength"}
    if "properties" in schema:
        result["properties"] = {key: _unbounded(v) for key, v in schema["properties"].items()}
    if "items" in schema:
        result["items"] = _unbounded(schema["items"])
    return result
