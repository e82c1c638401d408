"""Launch a generated pipeline on Dataflow, after building its image if this code has none."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import click

from rowpact.console.errors import WrongCall, require
from rowpact.job.job import Job
from rowpact.platforms.base import Launch, RunOptions
from rowpact.platforms.beam.gcloud import commands
from rowpact.platforms.beam.render import image_for
from rowpact.platforms.beam.run.local import main_command
from rowpact.platforms.beam.sizing import model_name, weighted_models
from rowpact.platforms.beam.spec.dataflow import Dataflow
from rowpact.platforms.beam.spec.target import BeamTarget
from rowpact.runtime.core.engine import RunStopped

# With one of these the generated image is not used.
OWN_IMAGE_FLAGS = ("--sdk_container_image", "--runner", "--dry_run")


def run(job: Job[BeamTarget], options: RunOptions) -> Launch | None:
    assert job.target.dataflow
    if options.update and options.drain:
        raise WrongCall("choose --update or --drain")
    # The launcher asks a hub which version of the weights the workers are to load.
    from_hub = [m for m in weighted_models(job) if not model_name(m).startswith("gs://")]
    extras = ("beam", "keras") if from_hub and not options.drain else ("beam",)
    require(*extras)
    switches = [f"--{name}" for name in ("update", "drain", "wait") if getattr(options, name)]
    command = [*main_command(job, options), *switches]
    if not options.drain and not any(f.startswith(OWN_IMAGE_FLAGS) for f in options.beam_flags):
        _ensure_image(job, job.target.dataflow, command)
    launched = _call_main(command)
    if "link" not in launched:
        return None
    return Launch(launched["action"], launched["job"], launched["id"], launched["link"])


def _ensure_image(job: Job[BeamTarget], dataflow: Dataflow, main: list[str]) -> None:
    if not (program := shutil.which("gcloud")):
        raise WrongCall(
            "this needs gcloud, to build the image: install the Google Cloud CLI, or build the "
            "Dockerfile yourself and add `-- --sdk_container_image=IMAGE`"
        )
    image = image_for(job, dataflow)
    gcloud = {key: [program, *words[1:]] for key, words in commands(job, dataflow, image).items()}
    if not subprocess.run([*gcloud["find_image"], "--quiet"], capture_output=True).returncode:
        return
    _call_main([*main, "--dry_run=true"])  # A mistake should not wait for the build.
    click.echo(f"Building {image}", err=True)
    if subprocess.run(gcloud["build_image"], cwd=job.folder, stdout=2).returncode:
        readme = os.path.relpath(job.folder / "README.md")
        raise RunStopped(f"the image did not build; {readme} lists the steps that come first")


def _call_main(command: list[str]) -> dict[str, Any]:
    """Run main.py, and return the last thing that it reported."""
    with tempfile.TemporaryDirectory() as scratch:
        events = Path(scratch, "events")
        events.touch()
        status = subprocess.run([*command, f"--events_file={events}"]).returncode
        last = json.loads((events.read_text("utf-8").splitlines() or ["{}"])[-1])
    if status == 2:
        raise click.exceptions.Exit(2)
    if status:
        raise RunStopped(last.get("error", "the launch failed"))
    return last
