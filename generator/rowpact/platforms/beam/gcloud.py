"""The gcloud commands that build a Dataflow target's image and launch its Flex Template.

They run in the target's folder.
"""

from rowpact.job.job import Job
from rowpact.platforms.beam.flags import job_name
from rowpact.platforms.beam.spec.dataflow import Dataflow
from rowpact.platforms.beam.spec.target import BeamTarget


def commands(job: Job[BeamTarget], dataflow: Dataflow, image: str) -> dict[str, list[str]]:
    name = job_name(job, dataflow)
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
        "build_image": ["builds submit", ".", "--config=cloudbuild.yaml", project],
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
            f"--temp-location={dataflow.temp_location}",
            f"--staging-location={dataflow.temp_location}",
            # The launch has a time limit, which includes pulling the image.
            "--launcher-machine-type=n1-standard-8",
            *(f"--{flag}={value}" for flag, value in launcher.items() if value),
            *["--disable-public-ips"] * (not dataflow.public_ips),
        ],
    }
    return {key: ["gcloud", *words.split(), *rest] for key, (words, *rest) in arguments.items()}
