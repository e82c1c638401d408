"""The engine for text and JSON answers."""

import gc
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ...core.engine import Answer, Request, RunStopped, Task
from .choice import Network
from .decoder import Decoder
from .devices import Hardware
from .framework import loading
from .gpu.network import GpuNetwork
from .grammar import Grammars
from .opening import Opened
from .plain import PlainNetwork
from .prompts import Prompter, not_text, too_long
from .rows import Row, Rules
from .weights import is_packable


class GenerationEngine:
    def __init__(
        self,
        opened: Opened,
        hardware: Hardware,
        chat: bool,
        reopen: Callable[[], Opened] | None = None,
    ) -> None:
        self._hardware, self._reopen = hardware, reopen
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
        if task.images:
            self._prepare_for_images()
        rules = self.rules(task)
        rows = []
        for key, prompt, images in requests:
            if refusal := not_text(prompt):
                yield key, refusal
                continue
            tokens = self.prompter.encode(task, prompt, images)
            if len(tokens) >= self.context:
                yield key, too_long(len(tokens), self.context - 1)
            else:
                rows.append(Row(key, tokens, rules, images))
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

    def _prepare_for_images(self) -> None:
        """The batching networks hold only the text model, so images need KerasHub's own."""
        if not self.prompter.image_tokens:
            raise RunStopped(
                "This model cannot take the step's images. The keras engine gives them only to "
                "Gemma 3's vision models, such as gemma3_instruct_4b."
            )
        if not isinstance(self.decoder.network, PlainNetwork):
            assert self._reopen
            del self.decoder
            gc.collect()  # Memory may not hold the weights twice.
            with loading("for images"):
                self.decoder = Decoder(_plain_network(self._reopen().model, self._hardware))


def _plain_network(model: Any, hardware: Hardware) -> Network:
    if not hardware.threads:
        kind = type(model).__name__
        logging.warning("This %s runs one row at a time, so the GPU is mostly idle.", kind)
    return PlainNetwork(model, hardware)


def _network(model: Any, hardware: Hardware) -> Network:
    if not is_packable(model.backbone):
        return _plain_network(model, hardware)
    if not hardware.threads:
        return GpuNetwork(model.backbone, hardware)
    from .cpu.network import CpuNetwork  # Importing it compiles its loops.

    return CpuNetwork(model.backbone, hardware)
