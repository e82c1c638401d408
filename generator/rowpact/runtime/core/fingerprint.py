"""What decides a step's answers, in named parts. The ledger and `diff` both read it."""

import json
from dataclasses import asdict
from hashlib import sha256
from typing import Any, NamedTuple

from .engine import Task
from .steps import Step

# How a message names each part.
PART_NAMES = {
    "prompt": "the prompt",
    "examples": "the examples",
    "form": "the form of the answer",
    "parameters": "the parameters",
    "model": "the model",
}


class Fingerprint(NamedTuple):
    """Each part is a short hash. `str()` gives the form that a ledger stores."""

    prompt: str  # The system text, which includes the description of the answer, and the template.
    examples: str
    form: str
    parameters: str  # Without max_tokens, which cannot change a complete answer.
    model: str

    @classmethod
    def of(cls, step: Step, model_identity: str) -> "Fingerprint":
        template = [part if isinstance(part, str) else stated(part) for part in step.prompt]
        return cls(
            prompt=part_hash([step.system, template]),
            examples=part_hash(step.examples),
            form=part_hash([step.format, step.task.schema]),
            parameters=part_hash(answer_parameters(step.task)),
            model=part_hash(model_identity),
        )

    @classmethod
    def parse(cls, text: str) -> "Fingerprint":
        return cls(*text.split("."))

    def __str__(self) -> str:
        return ".".join(self)

    @property
    def version(self) -> str:
        """One short name for all of the parts, which provenance shows."""
        return sha256(str(self).encode()).hexdigest()[:12]

    def changed_parts(self, before: "Fingerprint") -> list[str]:
        return [name for name in self._fields if getattr(self, name) != getattr(before, name)]


def answer_parameters(task: Task) -> dict[str, Any]:
    """The parameters that can change a complete answer."""
    parameters = stated(task.parameters)
    del parameters["max_tokens"]
    return parameters


def part_hash(value: Any) -> str:
    return sha256(json.dumps(value).encode()).hexdigest()[:8]


def stated(settings: Any) -> dict[str, Any]:
    """Fields that are not set are left out, so that adding one changes no stored hash."""
    return {name: value for name, value in asdict(settings).items() if value not in (None, ())}
