"""One copy of a KerasHub model for each GPU of the worker."""

from collections.abc import Callable
from dataclasses import dataclass

from ..core.engine import Engine, RunStopped
from ..engines.keras.framework import loading
from ..engines.keras.model import KerasModel


@dataclass(frozen=True)
class OnGpus:
    model: KerasModel
    count: int = 1

    def __str__(self) -> str:
        return str(self.model)

    def identity(self) -> str:
        return self.model.identity()

    def load(self) -> Engine:
        self._require_gpus()
        return self.model.load()

    def token_counter(self) -> Callable[[str], int]:
        return self.model.token_counter()

    def load_copies(self) -> list[Engine]:
        return [self.load(), *map(self.model.load, range(1, self.count))]

    def _require_gpus(self) -> None:
        """JAX would fall back to the CPU, and the job would crawl while its GPUs are billed."""
        with loading("JAX"):
            import jax

            found = sum(device.platform == "gpu" for device in jax.local_devices())
        if found < self.count:
            raise RunStopped(
                f"this worker should have {self.count} GPU(s), and JAX sees {found}: check that "
                "the job runs the generated image, and the driver's lines in the worker's log"
            )
