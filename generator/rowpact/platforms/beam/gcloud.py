"""Where a target's image is built from, and the gcloud commands that build and launch it."""

from typing import NamedTuple

from rowpact.job.job import Job
from rowpact.platforms.beam.flags import job_name, temp_folder
from rowpact.platforms.beam.spec.dataflow import Dataflow
from rowpact.platforms.beam.spec.target import BeamTarget
from rowpact.platforms.runtime_files import SHARED_FOLDER


class BuildPaths(NamedTuple):
    context: str  # The folder that Docker is given, from the target's folder.
    target: str = ""  # What the target's files start with, within the context.
    runtime: str = ""  # The same for the runtime's package.


def build_paths(job: Job[BeamTarget]) -> BuildPaths:
    if job.standalone:
        return BuildPaths(".")
    return BuildPaths("../..", f"{job.name}/{job.target_name}/", f"{SHARED_FOLDER}/")


def commands(job: Job[BeamTarget], dataflow: Dataflow, image: str) -> dict[str, list[str]]:
    """They run in the target's folder."""
    name, build = job_name(job, dataflow), build_paths(job)
    project = f"--project={dataflow.project}"
    template = f"{dataflow.temp_location}/templates/{name}.json"
    # The launcher's own machine needs these too. Everything else is in main.py.
    launcher = {
        "service-account-email": dataflow.service_account,
        "subnetwork": dataflow.subnetwork,
        "dataflow-kms-key": dataflow.kms_key,
    }
    arguments = {
        "find_image": ["artifacts docker images describe", image, project],
        "build_image": [
            "builds submit",
            build.context,
            "--config=cloudbuild.yaml",
            f"--ignore-file={build.target}.gcloudignore",  # gcloud looks for it in the context.
            project,
        ],
        "build_template": [
            "dataflow flex-template build",
            template,
            f"--image={image}",
            "--sdk-language=PYTHON",
            "--metadata-file=metadata.json",
            project,
        ],
        "launch": [
            "dataflow flex-template run",
            name,
            f"--template-file-gcs-location={template}",
            project,
            f"--region={dataflow.region}",
            f"--temp-location={temp_folder(dataflow)}",
            f"--staging-location={temp_folder(dataflow)}",
            # The launch has a time limit, which includes pulling the image.
            "--launcher-machine-type=n1-standard-8",
            *(f"--{flag}={value}" for flag, value in launcher.items() if value),
            *([] if dataflow.public_ips else ["--disable-public-ips"]),
        ],
    }
    return {key: ["gcloud", *words.split(), *rest] for key, (words, *rest) in arguments.items()}
