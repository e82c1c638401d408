"""Models on this machine that stand in for a job's serving endpoints."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rowpact.platforms.databricks.ai_query import (
    ENVELOPE_REQUEST,
    model_parameters,
    response_format,
)
from rowpact.platforms.databricks.smoke.ai_query import WithFile
from rowpact.platforms.databricks.tables import DatabricksJob
from rowpact.runtime.core.engine import Answer, Engine, Model, Request
from rowpact.runtime.core.steps import Step
from rowpact.runtime.io.images import prepared


class ModelEndpoints:
    """`models` is by step name. `answered` is called once for each answer."""

    def __init__(
        self,
        job: DatabricksJob,
        models: Mapping[str, Model],
        answered: Callable[[Step], None] = lambda step: None,
    ) -> None:
        self.job, self.models, self.answered = job, models, answered
        self.engines: dict[Model, Engine] = {}
        self.lock = threading.Lock()  # Sail calls from several threads.
        self.calls = self.tokens_in = self.tokens_out = 0
        self.stopped = False

    def __call__(
        self, endpoint: str, parameters: Mapping[str, Any], schema: str | None, texts: Sequence[str]
    ) -> list[Answer]:
        step = self._step(endpoint, parameters, schema, texts)
        # A small model follows examples only as chat turns, so the request is taken apart again.
        task = step.task
        prompts = [
            text.removeprefix(task.preamble()).removesuffix(ENVELOPE_REQUEST) for text in texts
        ]
        with self.lock:
            if (model := self.models[step.name]) not in self.engines:
                self.engines[model] = model.load()
            requests = [Request(str(self.calls + n), text) for n, text in enumerate(prompts)]
            if step.images:
                requests = list(map(_with_image, requests, texts))
            self.calls += len(requests)
            answers = {}
            for key, answer in self.engines[model].answer(task, requests):
                if self.stopped:
                    raise InterruptedError
                if answer.status == "too_long":
                    answer = answer._replace(text=f"the prompt is too long: {answer.text}")
                answers[key] = answer
                self.tokens_in += answer.tokens_in
                self.tokens_out += answer.tokens_out
                self.answered(step)
        return [answers[request.key] for request in requests]

    def _step(
        self, endpoint: str, parameters: Mapping[str, Any], schema: str | None, texts: Sequence[str]
    ) -> Step:
        """ai_query is not told the step, so take the one whose fixed text fits best."""
        fitting = []
        for step in self.job.steps:
            model = self.job.target.endpoint_for(step.name)
            call = model.endpoint, model_parameters(step, model), response_format(step, model)
            if call == (endpoint, parameters, schema) and texts[0].startswith(step.task.preamble()):
                fitting.append(step)
        return max(fitting, key=lambda step: len(_opening(step, texts[0])))


def _with_image(request: Request, text: str) -> Request:
    """The text does not say where its image stood, so the image comes first."""
    assert isinstance(text, WithFile)
    image = prepared(text.file)
    return Request(request.key, f"{image!r}{request.prompt}", (image,))


def _opening(step: Step, request: str) -> str:
    """As much of the step's fixed text as the request starts with."""
    first = step.prompt[0] if step.prompt else ""
    opening = step.task.preamble() + (first if isinstance(first, str) else "")
    return opening if request.startswith(opening) else step.task.preamble()
