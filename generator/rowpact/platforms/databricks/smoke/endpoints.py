"""Models on this machine that stand in for a job's serving endpoints."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rowpact.platforms.databricks.ai_query import max_tokens, response_format
from rowpact.platforms.databricks.tables import DatabricksJob
from rowpact.runtime.core.engine import Answer, Engine, Model, Request
from rowpact.runtime.core.steps import Step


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
        self.calls = 0
        self.stopped = False

    def __call__(
        self, endpoint: str, parameters: Mapping[str, Any], schema: str | None, texts: Sequence[str]
    ) -> list[Answer]:
        step = self._step(endpoint, parameters, schema, texts)
        # A small model follows examples only as chat turns, so the request is taken apart again.
        task = step.task
        prompts = [text.removeprefix(task.preamble()) for text in texts]
        with self.lock:
            if (model := self.models[step.name]) not in self.engines:
                self.engines[model] = model.load()
            requests = [Request(str(self.calls + n), text) for n, text in enumerate(prompts)]
            self.calls += len(requests)
            answers = {}
            for key, answer in self.engines[model].answer(task, requests):
                if self.stopped:
                    raise InterruptedError
                if answer.status == "too_long":
                    answer = answer._replace(text=f"the prompt is too long: {answer.text}")
                answers[key] = answer
                self.answered(step)
        return [answers[request.key] for request in requests]

    def _step(
        self, endpoint: str, parameters: Mapping[str, Any], schema: str | None, texts: Sequence[str]
    ) -> Step:
        """ai_query is not told the step, so take the one whose fixed text fits best."""
        served = [
            s for s in self.job.steps if self.job.target.endpoint_for(s.name).endpoint == endpoint
        ]
        fitting = [
            step
            for step in served
            if parameters.get("max_tokens", max_tokens(step)) == max_tokens(step)
            and response_format(step) == schema
            and texts[0].startswith(_opening(step))
        ]
        # None fits the call that only checks that the endpoint is up.
        return max(fitting or served, key=lambda step: len(_opening(step)))


def _opening(step: Step) -> str:
    first = step.prompt[0] if step.prompt else ""
    return step.task.preamble() + (first if isinstance(first, str) else "")
