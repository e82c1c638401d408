"""Choose the precision, the machine and the disk that a Dataflow target's models need."""

import re
from typing import NamedTuple

from rowpact.job.job import Job
from rowpact.platforms.base import GpuMemory
from rowpact.platforms.beam.gpus import CPU_MACHINES, GPUS, GpuKind
from rowpact.platforms.beam.models import server_options, step_models
from rowpact.platforms.beam.spec.dataflow import Dataflow
from rowpact.platforms.beam.spec.engines import KerasEngine, VllmEngine
from rowpact.platforms.beam.spec.target import BeamModel, BeamTarget

Weighted = KerasEngine | VllmEngine

# Billions of parameters, where a Gemma has more than its name says.
GEMMA_SIZES = {"2b": 2.62, "4b": 4.3, "7b": 8.54, "9b": 9.25, "12b": 12.2, "27b": 27.5}
# These are named for their "effective" size, which leaves out large tables of embeddings.
GEMMA_3N_SIZES = {"2b": 5.44, "4b": 7.85}
GEMMA_4_SIZES = {"2b": 5.1, "4b": 7.9}
GEMMA_3N = re.compile(r"gemma[-_]?3n")
GEMMA_4 = re.compile(r"gemma[-_]?4(?![0-9b])")
KNOWN = re.compile(r"(gemma|llama|mistral|qwen|smollm).*?[-_]e?(\d+(?:\.\d+)?[bm])(?![a-z])")
QUANTIZED = re.compile(r"int[48]|fp[48]|[48]bit|awq|gptq|gguf|w[48]a|q4")
# The share of a GPU's stated memory that weights can have. The rest is for CUDA and the cache.
WEIGHTS_SHARE = 0.85
HOST_GB = 6  # For the system, Beam and the rows.
UNKNOWN_BILLIONS = 3
IMAGE_DISK_GB = 80


class Worker(NamedTuple):
    machine_type: str | None  # None leaves it to Dataflow, as with `disk_gb`.
    disk_gb: int | None
    max_workers: int


def weighted_models(job: Job[BeamTarget]) -> list[Weighted]:
    """The distinct models whose weights a worker holds."""
    models = [model for model in step_models(job).values() if isinstance(model, Weighted)]
    return [model for index, model in enumerate(models) if model not in models[:index]]


def model_name(model: Weighted) -> str:
    return model.name if isinstance(model, VllmEngine) else model.preset or model.path or ""


def short_name(model: Weighted) -> str:
    """The name without its owner or folder, which say nothing of the model."""
    name = model_name(model).lower()
    return name if "kaggle://" in name else name.rsplit("/", 1)[-1]


def billions(model: Weighted) -> float | None:
    """The count of parameters, where the name tells it."""
    name = short_name(model)
    known = KNOWN.search(name)
    if not known or QUANTIZED.search(model_name(model).lower()):
        return None
    family, size = known.groups()
    stated = float(size[:-1]) / (1000 if size.endswith("m") else 1)
    if GEMMA_3N.search(name):
        return GEMMA_3N_SIZES.get(size, stated)
    if GEMMA_4.search(name):
        return GEMMA_4_SIZES.get(size, stated)
    return GEMMA_SIZES.get(size, stated) if family == "gemma" else stated


def dtype_on(model: Weighted, gpu: GpuKind) -> str:
    # Never float16 by default: Gemma's activations overflow it.
    return model.dtype or ("bfloat16" if gpu.has_bfloat16 else "float32")


def as_run(job: Job[BeamTarget], model: BeamModel) -> BeamModel:
    """The model with the precision that the target's GPU gives it."""
    gpu = job.target.dataflow.gpu if job.target.dataflow else None
    if gpu and isinstance(model, Weighted):
        return model.model_copy(update={"dtype": dtype_on(model, GPUS[gpu.type])})
    return model


def gpu_memory(job: Job[BeamTarget]) -> GpuMemory | None:
    dataflow = job.target.dataflow
    if not dataflow or not dataflow.gpu:
        return None
    gpu, models = GPUS[dataflow.gpu.type], weighted_models(job)
    unknown = [model_name(model) for model in models if not weights_gb([model], gpu)]
    return GpuMemory(
        type=dataflow.gpu.type,
        memory_gb=gpu.memory_gb,
        weights_gb=round(weights_gb(models, gpu), 1),
        unknown_models=unknown,
        fits=None if unknown else fits(models, gpu),
    )


def weights_gb(models: list[Weighted], gpu: GpuKind) -> float:
    """What the models that are known take on each GPU."""
    return sum(_gb_a_gpu(model, gpu) for model in models)


def fits(models: list[Weighted], gpu: GpuKind) -> bool:
    return weights_gb(models, gpu) <= gpu.memory_gb * WEIGHTS_SHARE


def gpus_a_copy(model: Weighted) -> int:
    options = server_options(model) if isinstance(model, VllmEngine) else {}
    size = options.get("tensor-parallel-size") or "1"
    return max(1, int(size)) if size.isdecimal() else 1


def host_gb(models: list[Weighted]) -> float:
    """Keras opens one model at a time in the machine's own memory, perhaps in float32."""
    sizes = [billions(m) or UNKNOWN_BILLIONS for m in models if isinstance(m, KerasEngine)]
    return HOST_GB + 4 * max(sizes, default=UNKNOWN_BILLIONS)


def worker(job: Job[BeamTarget], dataflow: Dataflow) -> Worker:
    models, gpu = weighted_models(job), dataflow.gpu
    max_workers = dataflow.most_workers
    if not models:
        return Worker(dataflow.machine_type, dataflow.disk_gb, max_workers)
    float32_gb = 4 * sum(billions(model) or UNKNOWN_BILLIONS for model in models)
    machines = GPUS[gpu.type].machines[gpu.count] if gpu else CPU_MACHINES
    # On a CPU the engine's own copy of the weights is in the same memory.
    needed = host_gb(models) + (0 if gpu else float32_gb)
    machine = next((m for m in machines if m.memory_gb >= needed), machines[-1])
    # The disk holds the image, the download and what Keras unpacks from it.
    disk = IMAGE_DISK_GB + 10 * round(2 * float32_gb / 10)
    return Worker(dataflow.machine_type or machine.name, dataflow.disk_gb or disk, max_workers)


def _gb_a_gpu(model: Weighted, gpu: GpuKind) -> float:
    if isinstance(model, VllmEngine) and "quantization" in model.options:
        return 0
    width = 4 if dtype_on(model, gpu) == "float32" else 2
    return (billions(model) or 0) * width / gpus_a_copy(model)
