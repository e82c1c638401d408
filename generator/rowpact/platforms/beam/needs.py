"""What a Beam target uses in Google Cloud, and the roles that its workers need there."""

from collections.abc import Iterator
from typing import NamedTuple

from rowpact.job.job import Job
from rowpact.platforms.beam.models import step_models
from rowpact.platforms.beam.places import kinds, places
from rowpact.platforms.beam.spec.cloud import BigQuerySource, PubSubSource
from rowpact.platforms.beam.spec.target import BeamTarget


class Need(NamedTuple):
    resource: str
    roles: str


def uses_google_cloud(job: Job[BeamTarget]) -> bool:
    return any(_needs(job))


def needs(job: Job[BeamTarget]) -> list[Need]:
    roles: dict[str, set[str]] = {}
    for resource, names in _needs(job):
        roles.setdefault(resource, set()).update(names.split())
        if "storage.objectAdmin" in roles[resource]:
            roles[resource].discard("storage.objectViewer")
    return [Need(resource, ", ".join(sorted(names))) for resource, names in roles.items()]


def services(job: Job[BeamTarget]) -> list[str]:
    """The APIs that a Dataflow target needs."""
    used = {role.split(".")[0] for need in _needs(job) for role in need.roles.split()}
    used |= {"cloudbuild", "compute"} | ({"bigquerystorage"} if "bigquery" in used else set())
    return [f"{name}.googleapis.com" for name in sorted(used)]


def _needs(job: Job[BeamTarget]) -> Iterator[Need]:
    source, dataflow = job.target.source, job.target.dataflow
    project = f"project {dataflow.project}" if dataflow else "the project"
    if dataflow:
        yield Need(project, "dataflow.worker")
        yield Need(
            f"repository {'/'.join(dataflow.image.split('/')[:3])}", "artifactregistry.reader"
        )
        yield from _bucket(dataflow.temp_location, "objectAdmin")
    if isinstance(source, PubSubSource):
        yield Need(project, "dataflow.developer")  # A broken stream cancels its own job.
        yield Need(source.subscription, "pubsub.subscriber pubsub.viewer")
    if isinstance(source, BigQuerySource):
        yield Need(f"table {source.table}", "bigquery.dataViewer")
        yield Need(project, "bigquery.jobUser bigquery.readSessionUser")
    yield from _bucket(getattr(source, "path", None), "objectViewer")
    for key, kind in kinds(job).items():
        name = getattr(places(job), key)
        if kind == "table":
            yield Need(f"dataset {name.rsplit('.', 1)[0]}", "bigquery.dataEditor")
        if kind == "table" and not job.target.streams:
            yield Need(project, "bigquery.jobUser bigquery.readSessionUser")
        if kind == "topic":
            yield Need(name, "pubsub.publisher pubsub.viewer")
        yield from _bucket(name, "objectAdmin")
    for model in step_models(job).values():
        yield from _bucket(getattr(model, "path", None), "objectViewer")
        for key in ("token_secret", "api_key_secret"):
            if secret := getattr(model, key, None):
                yield Need(secret.split("/versions/")[0], "secretmanager.secretAccessor")


def _bucket(path: str | None, role: str) -> Iterator[Need]:
    if path and path.startswith("gs://"):
        yield Need(f"gs://{path.split('/')[2]}", f"storage.{role}")
