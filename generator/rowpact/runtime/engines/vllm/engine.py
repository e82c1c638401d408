"""Beam starts the server and restarts it. The openai engine does the asking."""

import atexit
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...core.engine import Answer, Request, RunStopped, Task, Unavailable
from ..openai.client import Client
from ..openai.credentials import Credentials
from ..openai.engine import OpenAIEngine
from ..openai.pacing import Pacer
from ..openai.protocol import RequestSettings

CALLS_PER_GPU = 256  # As many as vLLM runs at once.


class VllmEngine:
    thread_safe = True

    def __init__(
        self,
        name: str,
        flags: dict[str, str | None],
        settings: RequestSettings,
        gpus: int,
        timeout: float,
    ) -> None:
        from apache_beam.ml.inference.vllm_inference import VLLMCompletionsModelHandler

        try:
            self.server = VLLMCompletionsModelHandler(name, flags).load_model()
        except Exception as error:
            raise RunStopped(f"vLLM did not start for {name}; the worker's log says why") from error
        atexit.register(self.server._stop_processes)  # Or it would keep the GPU after a local run.
        self.calls, self.timeout = CALLS_PER_GPU * gpus, timeout
        self.engine = OpenAIEngine(self._client(), name, settings, self.calls)
        self.restarting = threading.Lock()
        self.has_system_role = True

    def answer(self, task: Task, requests: Sequence[Request]) -> Iterator[tuple[str, Answer]]:
        left = {request.key: request for request in requests}
        restarted = False
        while left:
            shaped, asked = task, list(left.values())
            if task.system and not self.has_system_role:
                shaped, asked = _without_system_role(task, asked)
            try:
                for key, answer in self.engine.answer(shaped, asked):
                    del left[key]
                    yield key, answer
            except Unavailable:
                if restarted:
                    raise
                restarted = True
                self._restart()
            except RunStopped as refusal:
                if not (shaped.system and "system role not supported" in str(refusal).lower()):
                    raise
                self.has_system_role = False

    def _restart(self) -> None:
        with self.restarting:
            try:
                self.server.get_server_port()  # This starts it, if the last restart failed.
                self.server.check_connectivity()  # A server that died comes back on another port.
            except Exception as error:
                raise RunStopped("vLLM did not restart; the worker's log says why") from error
            self.engine.client = self._client()

    def _client(self) -> Client:
        url = f"http://127.0.0.1:{self.server.get_server_port()}/v1"
        return Client(url, self.calls, self.timeout, Pacer(), Credentials(), {})


def _without_system_role(task: Task, requests: list[Request]) -> tuple[Task, list[Request]]:
    """The chat formats of Gemma 1 and 2 have none, so its text opens the first turn."""
    opening, task = f"{task.system}\n\n", replace(task, system="")
    if not task.examples:
        return task, [r._replace(prompt=opening + r.prompt) for r in requests]
    (prompt, answer), *others = task.examples
    return replace(task, examples=((opening + prompt, answer), *others)), requests
