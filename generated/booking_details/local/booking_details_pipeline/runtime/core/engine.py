"""What a pipeline asks of a language model, whichever engine serves it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

Format = Literal["text", "json", "vector"]
Status = Literal["ok", "truncated", "too_long", "model_error"]


class RunStopped(Exception):
    """The run cannot go on, and no single row is to blame. The message is for the user."""


class Unavailable(RunStopped):
    """The model is down, and may come back."""


@dataclass(frozen=True)
class Parameters:
    max_tokens: int = 256
    temperature: float = 0.0
    top_p: float | None = None
    top_k: int | None = None
    stop: tuple[str, ...] = ()
    seed: int | None = None


@dataclass(frozen=True)
class Task:
    """Everything that the requests of one step have in common."""

    format: Format
    # JSON Schema of the answer: a string for text, an object for json, an array for vector.
    schema: Mapping[str, Any]
    system: str = ""
    examples: tuple[tuple[str, str], ...] = ()
    parameters: Parameters = Parameters()

    def preamble(self) -> str:
        """The shared text as one string, for a model that takes no chat turns."""
        parts = [self.system] if self.system else []
        parts += [f"{prompt}\n{answer}" for prompt, answer in self.examples]
        return "".join(f"{part}\n\n" for part in parts)

    def messages(self, prompt: str) -> list[dict[str, str]]:
        turns = [("system", self.system)] if self.system else []
        for example, answer in self.examples:
            turns += [("user", example), ("assistant", answer)]
        return [{"role": role, "content": text} for role, text in [*turns, ("user", prompt)]]


class Request(NamedTuple):
    key: str  # Unique, and the same on every run: with `seed`, it fixes what is sampled.
    prompt: str


# Asked after a failure, to tell whether the row or the model is to blame.
CANARY = Request("canary", "Hello")


class Answer(NamedTuple):
    text: str  # A vector is a JSON array. For too_long and model_error, what went wrong.
    status: Status = "ok"
    tokens_in: int = 0
    tokens_out: int = 0
    finish_reason: str | None = None  # In the server's own words.


class Engine(Protocol):
    def answer(self, task: Task, requests: Sequence[Request]) -> Iterator[tuple[str, Answer]]:
        """Yield each request's key with its answer, in any order, as soon as it is known."""


class Model(Protocol):
    """A hashable description of a model. It is cheap to import, pickle and compare."""

    def identity(self) -> str:
        """Text that changes whenever the answers might. It does not load the model."""

    def load(self) -> Engine: ...
