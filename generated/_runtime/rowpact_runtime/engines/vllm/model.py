"""A Hugging Face model that Beam serves with vLLM, asked through the OpenAI protocol."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ...core.engine import Engine, RunStopped
from ..keras.files import hub_commit, hub_token_counter
from ..openai.protocol import RequestSettings
from .engine import VllmEngine

OLDEST_DRIVER = 580
WEIGHT_FILES = ("*.safetensors", "*.bin")  # In vLLM's order of preference.
OTHER_COPIES = ["*/*"]  # Folders such as original/ hold the weights again, for other runtimes.


@dataclass(frozen=True, kw_only=True)
class VllmModel(RequestSettings):
    name: str
    dtype: str | None = None
    context: int | None = None
    options: tuple[tuple[str, str | None], ...] = ()  # The server's flags. None is a switch.
    revision: str | None = None
    gpus: int = 1
    timeout: float = 900.0

    def __str__(self) -> str:
        return self.name

    def identity(self) -> str:
        settings = [self.dtype, self.context, self.options, self.revision]
        return f"vllm {self.name} {self._commit} {settings}{self.identity_suffix()}"

    def load(self) -> Engine:
        self._require_gpus()
        self._sign_in()
        self._download()
        return VllmEngine(self.name, self._server_flags(), self, self.gpus, self.timeout)

    def token_counter(self) -> Callable[[str], int]:
        self._sign_in()
        return hub_token_counter(self.name, dict(self.options).get("revision") or self._commit)

    def _download(self) -> None:
        """Beam gives the server 600 seconds to start, which a large download would use up."""
        from huggingface_hub import snapshot_download

        options = dict(self.options)
        if options.get("load-format", "auto") not in ("auto", "safetensors"):
            return
        try:
            for weights in WEIGHT_FILES:
                folder = snapshot_download(
                    self.name,
                    revision=options.get("revision") or self._commit,
                    cache_dir=options.get("download-dir"),
                    allow_patterns=weights,
                    ignore_patterns=OTHER_COPIES,
                )
                if any(Path(folder).glob(weights)):
                    return
        except OSError as error:
            raise RunStopped(f"cannot download {self.name} from Hugging Face: {error}") from error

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
        """A gated model sets its token here."""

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
