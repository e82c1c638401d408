"""The `split` step: cut a text into pieces that each fit a size."""

from dataclasses import dataclass
from typing import ClassVar

from ..core.stages import FanOut


@dataclass(frozen=True, kw_only=True)
class Split(FanOut):
    kind: ClassVar[str] = "split"
    characters: int | None = None
    tokens: int | None = None
    overlap: int = 0
    tokenizer: str | None = None
