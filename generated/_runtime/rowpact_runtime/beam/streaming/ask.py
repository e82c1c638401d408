"""Answer one step for the rows of a stream."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import apache_beam as beam
from apache_beam.ml.inference.base import ModelHandler, RunInference

from ...core.engine import Engine, Model, Request
from ...core.identity import request_for
from ...core.rows import answered, skipped
from ...core.steps import Step
from ..engines import engine_for
from .crashes import counting_crashes
from .culprits import answer_rest
from .gather import FULL, Answers, Gatherer
from .stream import Stream
from .watch import Watch


class AskStream(beam.PTransform):
    def __init__(self, step: Step, model: Model, stream: Stream, latency: float) -> None:
        """`latency` is the most seconds that a row waits for its batch to fill."""
        super().__init__()
        self.step, self.model, self.stream, self.latency = step, model, stream, latency

    def expand(self, rows: Any) -> Any:
        self.model.identity()  # A missing model stops the launch, and all workers get one version.
        watch = self.stream.watch(rows.pipeline)
        return rows | RunInference(_Handler(self.step, self.model, watch, self.latency))


class _Handler(ModelHandler):
    def __init__(self, step: Step, model: Model, watch: Watch, latency: float) -> None:
        super().__init__(min_batch_size=FULL, max_batch_size=FULL)
        self.step, self.model, self.watch, self.latency = step, model, watch, latency

    def load_model(self) -> Gatherer:
        """RunInference shares what this returns among a worker's threads."""
        return self.watch.persist(self._load)

    def _load(self) -> Gatherer:
        with counting_crashes(self.step.name), engine_for(self.model):
            return Gatherer(partial(engine_for, self.model), self._ask, self.latency)

    def _ask(self, engine: Engine, requests: Sequence[Request]) -> Answers:
        answers: Answers = {}
        self.watch.persist(partial(answer_rest, self.step.task, engine, requests, answers))
        return answers

    def get_num_bytes(self, batch: Sequence[Any]) -> int:
        return 0  # The default pickles every row.

    def run_inference(
        self, batch: Sequence[Any], model: Gatherer, inference_args: Any = None
    ) -> Any:
        step = self.step
        requests = {
            index: request_for(step, row.values)
            for index, row in enumerate(batch)
            if not row.reject and step.applies_to(row.values)
        }
        answers = model.answer(list(requests.values())) if requests else {}
        rows = [row if row.reject else skipped(row, step) for row in batch]
        for index, request in requests.items():
            # Vectors of another length are a broken set-up.
            verdict = self.watch.persist(partial(step.judge, answers[request.key]))
            rows[index] = answered(batch[index], verdict)
        return rows
