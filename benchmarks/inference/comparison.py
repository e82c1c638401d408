"""One workload, put to each contender in turn."""

import json
import math
import sys
from argparse import Namespace
from dataclasses import replace
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any

from benchmarks.inference.llama import run_llama
from benchmarks.inference.pipeline import run_pipeline, write_project
from benchmarks.inference.process import Process, Result
from benchmarks.inference.workloads import Workload
from rowpact.runtime.core.engine import Answer
from rowpact.runtime.core.identity import request_for
from rowpact.runtime.core.steps import Reject
from rowpact.runtime.engines.keras.framework import loading
from rowpact.runtime.engines.keras.model import KerasModel

EMBEDDER = "hf://sentence-transformers/all-MiniLM-L6-v2"


class Comparison:
    def __init__(self, workload: Workload, root: Path, options: Namespace) -> None:
        self.workload, self.root, self.options = workload, root, options
        self.preset = EMBEDDER if "embed" in workload.step else options.model
        self._model = {"preset": self.preset, "dtype": options.dtype, "chat": workload.chat}
        self.step = write_project(root / "timed", workload, self._model)

    def pipeline(self) -> Result:
        count = len(self.workload.texts)
        if not self.options.compiled:
            write_project(self.root / "first", self.workload, self._model)
            run_pipeline(self.root / "first", self.step, count)
        return run_pipeline(self.root / "timed", self.step, count)

    def llama(self, count: int, flags: str) -> Result:
        job, options = self._job(count), self.options
        result = run_llama(options.llama_server, options.gguf, job, self.step.task, flags)
        # The token limit may stop the grammar inside a label that is already decided.
        labels = sorted(self.step.task.schema.get("enum", []))
        texts = [next((v for v in labels if v.startswith(t)), t) for t in result.answers]
        return replace(result, answers=[self._judge(text) for text in texts])

    def library(self, name: str, count: int, batch: int) -> Result:
        job = self._job(count) | {"batch": batch}
        job_file, result_file = self.root / "job.json", self.root / "result.json"
        job_file.write_text(json.dumps(job))
        python = sys.executable if name == "generate" else self.options.torch_python
        command = [python, Path(__file__).with_name("peer.py"), name, job_file, result_file]
        measured = Process(command, KERAS_BACKEND="jax").finish()
        outputs, seconds = json.loads(result_file.read_text())
        return Result([self._judge(self._text(output)) for output in outputs], seconds, *measured)

    def accuracy(self, result: Result) -> float | None:
        if not self.workload.right:
            return None
        right = (self.workload.right[text] for text in self.workload.texts)
        rows = (row if isinstance(row, dict) else {"label": row} for row in right)
        return sum(a == b for a, b in zip(result.answers, rows, strict=False)) / len(result.answers)

    def agreement(self, result: Result, ours: Result) -> float:
        def same(a: Any, b: Any) -> bool:
            if a and b and self.step.format == "vector":
                return math.dist(a["embedding"], b["embedding"]) < 0.01
            return a == b

        return sum(map(same, result.answers, ours.answers)) / len(result.answers)

    def _job(self, count: int) -> dict[str, Any]:
        prompts = [request_for(self.step, {"text": t}).prompt for t in self.workload.texts[:count]]
        job = {"folder": KerasModel(self.preset)._location(), "dtype": self.options.dtype}
        if self.step.format == "vector":
            return job | {"tokens": prompts}
        prompter, task = prompter_for(self.preset, self.workload.chat), self.step.task
        labels = [prompter.vocabulary.encode(label) for label in task.schema.get("enum", [])]
        return job | {
            "tokens": [prompter.encode(task, prompt) for prompt in prompts],
            "end_tokens": prompter.end_tokens,
            # A peer need not spend a step on ending a label.
            "max_tokens": max(map(len, labels), default=task.parameters.max_tokens),
        }

    def _text(self, output: list[Any]) -> str:
        if self.step.format == "vector":
            return json.dumps(output)
        prompter = prompter_for(self.preset, self.workload.chat)
        tokens = takewhile(lambda token: token not in prompter.end_tokens, output)
        return b"".join(prompter.vocabulary.pieces[t] for t in tokens).decode(errors="replace")

    def _judge(self, text: str) -> Any:
        verdict = self.step.judge(Answer(text))
        return None if isinstance(verdict, Reject) else verdict


@cache
def prompter_for(preset: str, chat: bool) -> Any:
    with loading(preset):
        import jax

        jax.config.update("jax_platforms", "cpu")  # A GPU is for the contenders alone.
        from rowpact.runtime.engines.keras.opening import open_model
        from rowpact.runtime.engines.keras.prompts import Prompter

        return Prompter(open_model(KerasModel(preset)._location(), None, weights=False), chat)
