"""The RunInference handler of a batch step."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from apache_beam.ml.inference.base import ModelHandler

from ..core.engine import Answer, Model, Request
from ..core.ledger import Entry, entry_for
from ..core.steps import Step
from .batch import Ledger
from .engines import engine_for
from .flags import Flags
from .recorder import recording


class RecordingHandler(ModelHandler):
    """Answers one lot of (lot, key, prompt) with (key, answer), recording answers as they arrive."""

    def __init__(self, step: Step, model: Model, ledger: Ledger, shelf: str, flags: Flags) -> None:
        super().__init__()
        self.step, self.model, self.flags = step, model, flags
        self.ledger, self.shelf = ledger, shelf

    def load_model(self) -> Model:
        # Loading waits for the first request, which a rerun never makes.
        return self.model

    def get_num_bytes(self, batch: Sequence[Any]) -> int:
        return sum(len(prompt) for *_, prompt in batch)

    def run_inference(self, batch: Sequence[Any], model: Model, inference_args: Any = None) -> Any:
        lot = f"{self.flags.run_id}-{batch[0][0]:06}"
        # A runner that lost a worker repeats its lots, whose answers may be recorded already.
        recalled = {entry[0]: Answer(*entry[2:]) for entry in self.ledger.recall(self.shelf, lot)}
        answers = {key: recalled[key] for _, key, _ in batch if key in recalled}
        if requests := [Request(key, prompt) for _, key, prompt in batch if key not in answers]:
            answers |= self._ask(model, requests, lot)
        return [(key, answer[:]) for key, answer in answers.items()]

    def _ask(self, model: Model, requests: list[Request], lot: str) -> dict[str, Answer]:
        answers: dict[str, Answer] = {}
        with engine_for(model) as engine, recording(partial(self._record, lot)) as record:
            self.flags.report(step=self.step.name, done=0)
            for key, answer in engine.answer(self.step.task, requests):
                if self.step.format == "vector" and not answers:
                    self.step.judge(answer)  # Vectors of another length stop the run here.
                record(entry_for(self.step, key, answer))
                answers[key] = answer
        return answers

    def _record(self, lot: str, entries: list[Entry | None]) -> None:
        if answered := [entry for entry in entries if entry]:
            self.ledger.record(self.shelf, answered, lot)
        self.flags.report(step=self.step.name, done=len(entries))
