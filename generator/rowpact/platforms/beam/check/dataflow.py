"""What would fail on Dataflow, minutes after the launch."""

import re
from collections.abc import Iterator

from rowpact.job.job import Job
from rowpact.platforms.beam.check.gpu import check_gpu
from rowpact.platforms.beam.models import model_key, step_models
from rowpact.platforms.beam.places import kinds, places
from rowpact.platforms.beam.sizing import model_name, weighted_models
from rowpact.platforms.beam.spec.dataflow import Dataflow
from rowpact.platforms.beam.spec.engines import KerasEngine, OpenAIEngine, VllmEngine
from rowpact.platforms.beam.spec.target import BeamModel, BeamTarget
from rowpact.spec.problems import Problem

# Beam's flags that other keys decide, with those keys.
DECIDED = {
    **{key: key for key in ("project", "region", "job_name", "temp_location", "subnetwork")},
    **dict.fromkeys(("machine_type", "worker_machine_type"), "machine_type"),
    **dict.fromkeys(("use_public_ips", "no_use_public_ips"), "public_ips"),
    "dataflow_kms_key": "kms_key",
    "disk_size_gb": "disk_gb",
    "labels": "labels",
    "max_num_workers": "max_workers",
    "sdk_container_image": "image",
    "service_account_email": "service_account",
}
NOT_THERE = "Dataflow's workers cannot reach this machine"
LOOPBACK = re.compile(r"https?://(localhost|127\.[0-9.]+|0\.0\.0\.0|\[::1\])[:/]")


def check_dataflow(job: Job[BeamTarget], dataflow: Dataflow) -> Iterator[Problem]:
    yield from _check_reach(job)
    yield from _check_settings(job, dataflow)
    for step, model in step_models(job).items():
        for key, message, warning in _model_problems(model, dataflow):
            yield Problem(job.key_path(*model_key(job, step), key), message, warning)
    held = weighted_models(job)
    if len(held) > 1 and any(isinstance(model, VllmEngine) for model in held):
        message = "vLLM takes all of a worker's GPU memory: give the other steps the same model"
        yield Problem(job.key_path("models"), f"{message}, or `engine: openai`", at_key=True)
    yield from check_gpu(job, dataflow)


def _check_reach(job: Job[BeamTarget]) -> Iterator[Problem]:
    if job.target.sink.type == "stdout":
        yield Problem(job.key_path("sink", "type"), f"{NOT_THERE}: write to gs:// or a table")
        return
    paths = {"source": getattr(job.target.source, "path", None)}
    for key, kind in kinds(job).items():
        if kind == "folder" and getattr(job.target, key):
            paths[key] = getattr(places(job), key)
    for key, path in paths.items():
        if path and not path.startswith("gs://"):
            where = (key, "path") if key in ("source", "sink") else (key,)
            yield Problem(job.key_path(*where), f"{NOT_THERE}: use a gs:// path")


def _check_settings(job: Job[BeamTarget], dataflow: Dataflow) -> Iterator[Problem]:
    for key, word in (("subnetwork", "regions"), ("kms_key", "locations")):
        if (name := getattr(dataflow, key)) and f"{word}/{dataflow.region}/" not in name:
            message = f"`{key}` must be in the job's region, {dataflow.region}"
            yield Problem(job.key_path("dataflow", key), message)
    for name, value in dataflow.options.items():
        path = job.key_path("dataflow", "options", name)
        if owner := "gpu" if "worker_accelerator" in str(value) else DECIDED.get(name):
            yield Problem(path, f"set this with the key `{owner}` of `dataflow`", at_key=True)
        elif name in ("runner", "streaming"):
            yield Problem(path, f"the target decides `{name}`", at_key=True)


def _model_problems(model: BeamModel, dataflow: Dataflow) -> Iterator[tuple[str, str, bool]]:
    offline = "with `public_ips: false`, workers can download this only through Cloud NAT"
    if isinstance(model, OpenAIEngine):
        if model.api_key_env:
            message = "workers do not have this machine's environment: use `api_key_secret`"
            yield "api_key_env", message, False
        if LOOPBACK.match(f"{model.base_url}/"):
            yield "base_url", f"{NOT_THERE}: give the server's address on their network", False
    elif isinstance(model, KerasEngine) and model.path:
        if not model.path.startswith("gs://"):
            yield "path", f"{NOT_THERE}: use a gs:// path", False
    else:
        key, name = "preset" if model.engine == "keras" else "name", model_name(model)
        if key == "preset" and "://" not in name and re.search(r"[/\\]|^\.", name):
            yield key, f"{NOT_THERE}: save the preset as a .keras file in gs://", False
        elif not model.token_secret and _is_gated(name):
            yield key, f"`{name}` needs an accepted licence and a token: add `token_secret`", False
        if not dataflow.public_ips:
            yield key, offline, True
    if isinstance(model, VllmEngine) and not dataflow.gpu:
        yield "engine", "vLLM needs a GPU: add `gpu` to `dataflow`", False


def _is_gated(name: str) -> bool:
    """Gemma 1 to 3, from Google's own accounts."""
    return bool(re.match(r"(hf://)?google/gemma-([123]|7b)|gemma[23]?_", name))
