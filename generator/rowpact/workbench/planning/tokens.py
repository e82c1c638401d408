"""Count the tokens of many prompts, which arrive in chunks."""

from collections.abc import Sequence
from functools import cached_property

from rowpact.runtime.core.engine import Task
from rowpact.runtime.engines.keras.model import KerasModel

BYTES_A_TOKEN = 4
TOKENS_A_TURN = 4  # What a chat format adds.
SAMPLE = 20_000


class Estimate:
    method = "estimated"
    context: int | None = None

    def __init__(self, task: Task) -> None:
        turns = task.messages("")
        self.shared = sum(_size(turn["content"]) for turn in turns) / BYTES_A_TOKEN
        self.shared += TOKENS_A_TURN * len(turns) * (task.format != "vector")
        self.tokens = 0.0

    def add(self, prompts: Sequence[str]) -> list[int]:
        self.tokens += self.shared * len(prompts) + sum(map(_size, prompts)) / BYTES_A_TOKEN
        return []

    def total(self) -> int:
        return round(self.tokens)


class Count:
    """Past the first prompts, it counts each that might not fit and a sample of the others."""

    def __init__(self, model: KerasModel, task: Task) -> None:
        self.model, self.task = model, task
        self.method = "counted"
        self.context: int | None = None
        self.prompts = self.exact = self.short = self.short_bytes = 0
        self.sample: list[str] = []
        self.stride = 1

    def add(self, prompts: Sequence[str]) -> list[int]:
        """Return the indexes of the prompts that do not fit."""
        self.context = self.context or self.model.context_length()
        room = self.context - (self.task.format != "vector")  # An answer needs a token of its own.
        self.prompts += len(prompts)
        # No token is shorter than a byte.
        safe = room - self._shared - TOKENS_A_TURN if self.prompts > SAMPLE else 0
        doubtful = [index for index, prompt in enumerate(prompts) if _size(prompt) >= safe]
        self._add_short([prompt for prompt in prompts if _size(prompt) < safe])
        counts = self._count([prompts[index] for index in doubtful])
        self.exact += sum(count for count in counts if count <= room)
        return [index for index, count in zip(doubtful, counts, strict=True) if count > room]

    def total(self) -> int:
        """Of the prompts that fit."""
        if not self.short:
            return self.exact
        own = sum(self._count(self.sample)) - self._shared * len(self.sample)
        scale = self.short_bytes / (sum(map(_size, self.sample)) or 1)
        return self.exact + self._shared * self.short + round(own * scale)

    def _add_short(self, prompts: list[str]) -> None:
        self.short += len(prompts)
        self.short_bytes += sum(map(_size, prompts))
        self.sample += sorted(prompts, key=len)[:: self.stride]
        while len(self.sample) > SAMPLE:
            self.sample, self.stride = self.sample[::2], 2 * self.stride
            self.method = "sampled"

    @cached_property
    def _shared(self) -> int:
        return self._count([""])[0]

    def _count(self, prompts: list[str]) -> list[int]:
        return self.model.count_tokens(self.task, prompts) if prompts else []


def _size(text: str) -> int:
    return len(text.encode())
