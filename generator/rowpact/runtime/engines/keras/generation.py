"""The engine for text and JSON answers."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

from ...core.engine import Answer, Request, RunStopped, Task
from .choice import Network
from .decoder import Decoder
from .devices import Hardware
from .gpu.network import GpuNetwork
from .grammar import Grammars
from .opening import Opened
from .plain import PlainNetwork
from .prompts import Prompter, not_text, too_long
from .rows import Row, Rules
from .weights import is_packable


class GenerationEngine:
    def __init__(self, opened: Opened, hardware: Hardware, chat: bool) -> None:
        self.context = opened.context
        self.prompter = Prompter(opened, chat)
        self.decoder = Decoder(_network(opened.model, hardware))
        self._grammars = Grammars(self.prompter, self.decoder.network.vocabulary_size)

    def answer(self, task: Task, requests: Sequence[Request]) -> Iterator[tuple[str, Answer]]:
        if task.format == "vector":
            raise RunStopped(
                "This model writes text and cannot embed. Give the step an embedding model, "
                "such as hf://sentence-transformers/all-MiniLM-L6-v2."
            )
        rules = self.rules(task)
        rows = []
        for key, prompt, _ in requests:
            if refusal := not_text(prompt):
                yield key, refusal
                continue
            tokens = self.prompter.encode(task, prompt)
            if len(tokens) >= self.context:
                yield key, too_long(len(tokens), self.context - 1)
            else:
                rows.append(Row(key, tokens, rules))
        for row in self.decoder.run(repr(task), rows):
            assert row.answer
            yield row.key, row.answer

    def rules(self, task: Task) -> Rules:
        return Rules(
            task.parameters,
            self.prompter.answer_pieces,
            self.prompter.end_tokens,
            self.context,
            self._grammars.for_task(task),
        )


def _network(model: Any, hardware: Hardware) -> Network:
    if not is_packable(model.backbone):
        if not hardware.threads:
            kind = type(model).__name__
            logging.warning("This %s runs one row at a time, so the GPU is mostly idle.", kind)
        return PlainNetwork(model, hardware)
    if not hardware.threads:
        return GpuNetwork(model.backbone, hardware)
    from .cpu.network import CpuNetwork  # Importing it compiles its loops.

    return CpuNetwork(model.backbone, hardware)
