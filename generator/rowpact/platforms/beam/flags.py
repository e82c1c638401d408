"""The flags that send a pipeline to Dataflow."""

from collections.abc import Iterator
from typing import Any

from rowpact.job.job import Job
from rowpact.platforms.beam import versions
from rowpact.platforms.beam.gpus import GPUS
from rowpact.platforms.beam.models import engines
from rowpact.platforms.beam.places import same_sink, sink_sharers
from rowpact.platforms.beam.sizing import weighted_models, worker
from rowpact.platforms.beam.spec.dataflow import Dataflow, Gpu
from rowpact.platforms.beam.spec.target import BeamTarget
from rowpact.runtime.core.identity import digest

# A stream's bundles are small, so its batches are gathered from many threads.
STREAM_THREADS = 128
NEWEST_ON_DEFAULT_DRIVER = 9.0


def job_name(job: Job[BeamTarget], dataflow: Dataflow) -> str:
    """It never changes, so Dataflow runs one job at a time for a target, and --update finds it.

    Targets that share a sink have one name, which is their lock.
    """
    sharers = same_sink(job) if sink_sharers(job) else []
    target = min(each.target_name for each in (job, *sharers) if each.target.dataflow)
    name = f"{job.name}-{target}".lower().replace("_", "-")
    is_valid = len(name) <= 63 and not name.endswith("-")
    return dataflow.job_name or (name if is_valid else f"{name[:54]}-{digest(name)[:8]}")


def temp_folder(dataflow: Dataflow) -> str:
    """Beam refuses a bucket's name that has no slash after it, and makes a bucket of its own."""
    is_bucket = "/" not in dataflow.temp_location.removeprefix("gs://")
    return f"{dataflow.temp_location}/" if is_bucket else dataflow.temp_location


def dataflow_flags(job: Job[BeamTarget], dataflow: Dataflow, image: str) -> list[str]:
    sized, streams = worker(job, dataflow), job.target.streams
    chosen = {
        "runner": "DataflowRunner",
        "project": dataflow.project,
        "region": dataflow.region,
        "job_name": job_name(job, dataflow),
        "temp_location": temp_folder(dataflow),
        "sdk_container_image": image,
        "sdk_location": "container",
        "image_python": dataflow.python or versions.PYTHON,
        "image_beam": versions.BEAM,
        "no_save_main_session": True,
        "streaming": streams,
        "machine_type": sized.machine_type,
        "disk_size_gb": sized.disk_gb,
        "num_workers": dataflow.min_workers,
        "max_num_workers": sized.max_workers,
        "number_of_worker_harness_threads": _threads(job, dataflow),
        "dataflow_service_options": tuple(_service_options(job, dataflow)),
        "experiments": tuple(_experiments(job)),
        "service_account_email": dataflow.service_account,
        "subnetwork": dataflow.subnetwork,
        "no_use_public_ips": not dataflow.public_ips,
        "dataflow_kms_key": dataflow.kms_key,
        "labels": tuple(f"{key}={value}" for key, value in dataflow.labels.items()),
    }
    settings = [*chosen.items(), *dataflow.options.items()]
    return [flag for name, value in settings for flag in _flags(name, value)]


def _experiments(job: Job[BeamTarget]) -> Iterator[str]:
    yield "use_runner_v2"
    if weighted_models(job) or job.target.streams:
        # By default a worker starts a process for each vCPU. Each would load the model, and spend
        # the worker's share of a stream's calls.
        yield "no_use_multiple_sdk_containers"
    yield "disable_logging_submission_environment"


def _service_options(job: Job[BeamTarget], dataflow: Dataflow) -> Iterator[str]:
    if dataflow.gpu:
        yield _accelerator(dataflow.gpu, engines(job))
    if dataflow.min_workers:
        yield f"min_num_workers={dataflow.min_workers}"


def _threads(job: Job[BeamTarget], dataflow: Dataflow) -> int | None:
    if "number_of_worker_harness_threads" in dataflow.options or not job.target.streams:
        return None
    return STREAM_THREADS


def _accelerator(gpu: Gpu, used: set[str]) -> str:
    # vLLM is built for CUDA 13, which the default driver cannot run.
    needs_latest = "vllm" in used or GPUS[gpu.type].capability > NEWEST_ON_DEFAULT_DRIVER
    driver = "install-nvidia-driver:latest" if needs_latest else "install-nvidia-driver"
    return f"worker_accelerator=type:{gpu.type};count:{gpu.count};{driver}"


def _flags(name: str, value: Any) -> Iterator[str]:
    if value is True:
        yield f"--{name}"
    elif value is not None and value is not False:
        yield from (f"--{name}={item}" for item in (value if isinstance(value, tuple) else [value]))
