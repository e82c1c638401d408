"""Start Keras on JAX, quietly, and turn its failures to load into one line."""

import os
import sys
import threading
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ...core.engine import RunStopped

# Loading changes process-wide state for a moment, so one thread does it at a time.
_ONE_LOADER = threading.RLock()


@contextmanager
def loading(name: str) -> Iterator[None]:
    os.environ["KERAS_BACKEND"] = "jax"
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_prefer_vector_width=512")
    try:
        with _ONE_LOADER, _without_tensorflow():
            yield
    except RunStopped:
        raise
    except Exception as error:
        raise RunStopped(f"The model {name} did not load: {_explain(name, error)}") from error


@contextmanager
def _without_tensorflow() -> Iterator[None]:
    """KerasHub imports TensorFlow if it can. That takes seconds, and nothing here uses it."""
    hidden = [] if "tensorflow" in sys.modules else ["tensorflow", "tensorflow_text"]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for module in hidden:
            sys.modules.pop(module, None)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rowpact"


def _explain(name: str, error: Exception) -> str:
    cause = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
    if isinstance(error, ImportError):
        return f"{cause}. Install the pipeline's requirements.txt, or rowpact's keras extra."
    if isinstance(error, zipfile.BadZipFile):
        return "it is not a complete .keras file. Save it again with model.save(), or copy it anew."
    if "RESOURCE_EXHAUSTED" in cause or isinstance(error, MemoryError):
        return "it does not fit in memory. Use a smaller model, dtype bfloat16 or a larger machine."
    # A failure to fetch is an OSError or comes from the hub's own libraries.
    library = type(error).__module__.partition(".")[0]
    is_fetching = isinstance(error, OSError) or library.startswith(("huggingface_hub", "http"))
    if name.startswith("hf://") and not is_fetching:
        return f"KerasHub cannot read its files ({type(error).__name__}: {cause}). Try a KerasHub preset of the same model."
    if name.startswith("hf://"):
        return f"{cause}. Check the name and the network; a gated model needs HF_TOKEN."
    if name.endswith(".keras") and isinstance(error, FileNotFoundError):
        return "there is no such file. Check the model's `path`."
    if cause.startswith("Unknown preset identifier"):
        return "there is no preset or folder of that name. A Hugging Face name begins with hf://."
    if name.endswith(".keras") or Path(name).is_dir():
        return f"{cause}. It must be a KerasHub CausalLM or TextEmbedder, saved whole."
    return f"{cause}. Check the name; Kaggle needs KAGGLE_USERNAME, KAGGLE_KEY and an accepted licence."
