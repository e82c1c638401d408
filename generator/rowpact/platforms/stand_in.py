"""Models that answer on this machine in place of a target's own."""

import json
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rowpact.platforms.samples import sample
from rowpact.runtime.core.engine import Answer, Request, Task
from rowpact.runtime.engines.keras.model import KerasModel


@dataclass(frozen=True)
class StandInModel:
    """It costs nothing, and always meets the contract."""

    def identity(self) -> str:
        return "stand-in"

    def load(self) -> "StandInModel":
        return self

    def answer(self, task: Task, requests: Sequence[Request]) -> Iterator[tuple[str, Answer]]:
        for key, prompt, _ in requests:
            value = sample(task.schema, zlib.crc32(prompt.encode()))
            yield key, Answer(value if task.format == "text" else json.dumps(value))


def keras_model(name: str) -> KerasModel:
    """Paths on the command line start here, and those of a spec at its project's root."""
    if name.endswith(".keras"):
        return KerasModel(path=str(Path(name).absolute()))
    return KerasModel(preset=str(Path(name).absolute()) if Path(name).is_dir() else name)
