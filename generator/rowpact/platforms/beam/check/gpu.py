"""Whether a Dataflow target's GPU, machine and models go together."""

import re
from collections.abc import Iterator

from rowpact.job.job import Job
from rowpact.platforms.beam.gpus import GPUS, GpuKind
from rowpact.platforms.beam.models import engines, model_key, step_models
from rowpact.platforms.beam.sizing import (
    Weighted,
    fits,
    gpus_a_copy,
    model_name,
    weighted_models,
    weights_gb,
)
from rowpact.platforms.beam.spec.dataflow import Dataflow, Gpu
from rowpact.platforms.beam.spec.target import BeamTarget
from rowpact.spec.problems import Problem

LEAST_DISK_GB = 50
OLDEST_FOR_VLLM = 7.5


def check_gpu(job: Job[BeamTarget], dataflow: Dataflow) -> Iterator[Problem]:
    gpu, machine = dataflow.gpu, dataflow.machine_type
    if not gpu:
        if re.match("(a[234]|g[24])-", machine or ""):
            yield Problem(job.key_path("dataflow", "machine_type"), f"{machine} needs a `gpu`")
        return
    kind, path = GPUS[gpu.type], job.key_path("dataflow", "gpu")
    if not weighted_models(job):
        message = "every model is on a server, so the GPU would be billed and idle: remove it"
        yield Problem(path, message, at_key=True)
    if kind.end_of_life:
        message = f"Google retires {gpu.type} on {kind.end_of_life}: move to nvidia-l4"
        yield Problem((*path, "type"), message, warning=True)
    if gpu.count not in kind.machines:
        counts = ", ".join(map(str, kind.machines))
        yield Problem((*path, "count"), f"the `count` of {gpu.type} is one of {counts}")
    elif machine and not kind.carries(machine, gpu.count):
        names = ", ".join(choice.name for choice in kind.machines[gpu.count])
        message = f"{machine} cannot carry {gpu.count} {gpu.type}: leave it out, or use {names}"
        yield Problem(job.key_path("dataflow", "machine_type"), message)
    if dataflow.disk_gb and dataflow.disk_gb < LEAST_DISK_GB:
        message = f"a worker with a GPU needs a disk of {LEAST_DISK_GB} GB or more"
        yield Problem(job.key_path("dataflow", "disk_gb"), message)
    yield from _check_models(job, gpu, kind)


def _check_models(job: Job[BeamTarget], gpu: Gpu, kind: GpuKind) -> Iterator[Problem]:
    path = job.key_path("dataflow", "gpu", "type")
    for step, model in step_models(job).items():
        if not isinstance(model, Weighted):
            continue
        where = job.key_path(*model_key(job, step))
        if model.dtype == "bfloat16" and not kind.has_bfloat16:
            yield Problem((*where, "dtype"), f"{gpu.type} has no bfloat16: leave `dtype` out")
        if model.dtype == "float16" and model.engine == "vllm" and _overflows(model):
            yield Problem((*where, "dtype"), "vLLM refuses float16 for this Gemma: leave it out")
        if gpu.count % gpus_a_copy(model):
            message = f"`tensor-parallel-size` must divide the count of GPUs, {gpu.count}"
            yield Problem((*where, "options"), message, at_key=True)
    if "vllm" in engines(job) and kind.capability < OLDEST_FOR_VLLM:
        yield Problem(path, f"{gpu.type} is too old for vLLM: use nvidia-l4")
    if not fits(models := weighted_models(job), kind):
        names = " and ".join(map(model_name, models))
        current = [name for name, other in GPUS.items() if other.has_bfloat16]
        smallest = next((name for name in current if fits(models, GPUS[name])), None)
        fix = f"the smallest GPU that fits is {smallest}" if smallest else "no single GPU fits"
        size = f"{weights_gb(models, kind):.0f} GB for the weights alone"
        yield Problem(path, f"{names}: {size}, and {gpu.type} has {kind.memory_gb} GB; {fix}")


def _overflows(model: Weighted) -> bool:
    return bool(re.search(r"gemma-[23]-", model_name(model).lower()))
