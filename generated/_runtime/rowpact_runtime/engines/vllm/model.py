"""A Hugging Face model that Beam serves with vLLM, asked through the OpenAI protocol."""

import os
from dataclasses import dataclass
from functools import cached_property

from ...cloud.secrets import read_secret
from ...core.engine import Engine, RunStopped
from ..keras.files import hub_commit
from .engine import VllmEngine

OLDEST_DRIVER = 580


@dataclass(frozen=True, kw_only=True)
class VllmModel:
    name: str
    dtype: str | None = None
    context: int | None = None
    token_secret: str | None = None
    options: tuple[tuple[str, str | None], ...] = ()  # The server's flags. None is a switch.
    revision: str | None = None
    gpus: int = 1

    def identity(self) -> str:
        settings = [self.dtype, self.context, self.options, self.revision]
        return f"vllm {self.name} {self._commit} {settings}"

    def load(self) -> Engine:
        self._require_gpus()
        self._sign_in()
        return VllmEngine(self.name, self._server_flags(), self.gpus)

    def _server_flags(self) -> dict[str, str | None]:
        options = dict(self.options)
        copies = self.gpus // int(options.get("tensor-parallel-size") or 1)
        chosen = {
            "revision": self._commit,
            "dtype": self.dtype,
            # Left out, vLLM refuses to start unless the model's whole context fits in the GPU.
            "max-model-len": self.context or "auto",
            "data-parallel-size": copies if copies > 1 else None,
            # Otherwise the model's own sampling settings would fill in for the step's.
            "generation-config": "vllm",
        }
        return {name: str(value) for name, value in chosen.items() if value} | options

    # Cached on the instance, so that a pickled copy loads the same commit on every worker.
    @cached_property
    def _commit(self) -> str:
        self._sign_in()
        try:
            return hub_commit(self.name)
        except OSError as error:
            raise RunStopped(
                f"cannot find {self.name} on Hugging Face ({type(error).__name__}): check the name; "
                "a gated model needs its licence accepted, and `token_secret`"
            ) from error

    def _sign_in(self) -> None:
        if self.token_secret:
            os.environ["HF_TOKEN"] = read_secret(self.token_secret)

    def _require_gpus(self) -> None:
        """Beam would try four times to start a server that cannot run."""
        try:
            import torch
        except ImportError:
            raise RunStopped("vLLM is not installed: install the pipeline's requirements") from None
        if (found := torch.cuda.device_count()) < self.gpus:
            raise RunStopped(f"vLLM needs {self.gpus} GPU(s) here, and this machine has {found}")
        if not torch.cuda.is_available():  # The count above does not ask CUDA.
            raise RunStopped(
                f"vLLM is built for CUDA {torch.version.cuda}, which this NVIDIA driver cannot run: "
                f"it needs version {OLDEST_DRIVER} or newer"
            )
