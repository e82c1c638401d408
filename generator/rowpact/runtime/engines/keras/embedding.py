"""The engine for vectors: texts sorted by length, in batches of a few fixed shapes."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import jax
import numpy as np

from ...core.engine import Answer, Request, RunStopped, Task
from .devices import Hardware, round_up
from .opening import Opened
from .prompts import not_text, too_long

Batch = list[tuple[str, list[int]]]


def text_encoder(opened: Opened) -> Callable[[Sequence[str]], list[list[int]]]:
    """Tokenize texts whole, between the model's start and end tokens."""
    if own := opened.tokenizer:
        own.encode_special_tokens = True  # "[SEP]" in a row is text.
        return lambda texts: [encoding.ids for encoding in own.encode_batch_fast(list(texts))]
    preprocessor = opened.model.preprocessor
    preprocessor.build(None)
    start, end = (
        np.ravel(value).tolist()
        for value in (preprocessor.packer.start_value, preprocessor.packer.end_value)
    )
    return lambda texts: [[*start, *map(int, preprocessor.tokenizer(t)), *end] for t in texts]


class EmbeddingEngine:
    def __init__(self, opened: Opened, hardware: Hardware) -> None:
        self.context = opened.context
        self._model = model = opened.model
        self._encode = text_encoder(opened)
        self._batch_tokens = max(hardware.step_tokens, 1024)  # XLA is slow on fewer.
        self._values = jax.device_put(
            [
                [v.value for v in part]
                for part in (model.trainable_variables, model.non_trainable_variables)
            ],
            hardware.device,
        )
        self._embed = jax.jit(self._traced_embed)

    def answer(self, task: Task, requests: Sequence[Request]) -> Iterator[tuple[str, Answer]]:
        self._check(task)
        texts = {}
        for key, prompt, _ in requests:
            if refusal := not_text(prompt):
                yield key, refusal
            else:
                texts[key] = prompt
        by_width: dict[int, Batch] = defaultdict(list)
        for key, tokens in zip(texts, self._encode(list(texts.values())), strict=True):
            if len(tokens) > self.context:
                yield key, too_long(len(tokens), self.context)
            else:
                by_width[min(round_up(len(tokens), 8), self.context)].append((key, tokens))
        # The device works on the next batch while this one is written out.
        for (batch, vectors), _ in pairwise(self._start_batches(by_width)):
            numbers = np.asarray(vectors, np.float32)[: len(batch)]
            form = "[" + ",".join(["%.9g"] * numbers.shape[1]) + "]"
            for (key, tokens), vector in zip(batch, numbers.tolist(), strict=True):
                yield key, Answer(form % tuple(vector), tokens_in=len(tokens))

    def _check(self, task: Task) -> None:
        if task.format != "vector":
            raise RunStopped(
                "This model embeds text and cannot write answers. Give the step a language model."
            )
        size, wanted = self._model.output.shape[-1], task.schema.get("minItems")
        if wanted and size != wanted:
            raise RunStopped(
                f"The model's vectors have {size} numbers, not {wanted}. Set `dimensions: {size}`."
            )

    def _start_batches(self, by_width: dict[int, Batch]) -> Iterator[tuple[Batch, Any]]:
        spare: Batch = []
        for width in sorted(by_width):
            rows, height = spare + by_width[width], max(self._batch_tokens // width, 1)
            # A few rows left over ride with the next width, rather than fill a batch of their own.
            over = len(rows) % height
            keep = len(rows) - over if over < height // 2 and width < max(by_width) else len(rows)
            rows, spare = rows[:keep], rows[keep:]
            for start in range(0, len(rows), height):
                batch = rows[start : start + height]
                tokens = np.full((height, width), -1, np.int32)
                for line, (_, text) in zip(tokens, batch, strict=False):
                    line[: len(text)] = text
                yield batch, self._embed(self._values, tokens)
        yield [], None

    def _traced_embed(self, values: Any, tokens: Any) -> Any:
        inputs = {
            "token_ids": tokens.clip(0),
            "padding_mask": tokens >= 0,
            "segment_ids": tokens * 0,
        }
        wanted = {name: inputs[name] for name in self._model.input}
        with jax.default_matmul_precision("highest"):
            return self._model.stateless_call(*values, wanted, training=False)[0]
