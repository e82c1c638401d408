"""What Dataflow needs of a project: its APIs, the account, the image, a network and GPU quota."""

import re
from dataclasses import dataclass
from functools import partial
from urllib.parse import quote

from google.api_core.exceptions import BadRequest, NotFound

from rowpact.job.job import Job
from rowpact.platforms.beam.doctor import rights
from rowpact.platforms.beam.doctor.google_api import Google, Json, found
from rowpact.platforms.beam.needs import Need, needs, services
from rowpact.platforms.beam.render import image_for
from rowpact.platforms.beam.spec.dataflow import Dataflow, Gpu
from rowpact.platforms.beam.spec.target import BeamTarget
from rowpact.platforms.doctor import Check, Failed, Unchecked, Warned

GLOBAL_GPU_QUOTA = "GPUS_ALL_REGIONS"


@dataclass(frozen=True)
class Project:
    google: Google
    job: Job[BeamTarget]
    dataflow: Dataflow

    def checks(self) -> list[Check]:
        checks = [
            Check("services", self.check_services),
            Check("image", self.check_image),
            Check("network", self.check_network),
            Check("service account", self.check_account),
        ]
        for need in needs(self.job):
            subject = f"workers' rights on {need.kind} {need.name}"
            checks.append(Check(subject, partial(self.check_workers_rights, need)))
        if self.dataflow.gpu:
            checks.append(Check("GPUs", partial(self.check_gpus, self.dataflow.gpu)))
        return checks

    def check_services(self) -> str:
        project, needed = self.dataflow.project, services(self.job)
        names = [f"projects/{project}/services/{name}" for name in needed]
        path = f"v1/projects/{project}/services:batchGet"
        listed = found(
            lambda: self.google.get("serviceusage", path, names=names),
            f"there is no project {project}",
            "correct `dataflow.project`",
        )
        enabled = {s["name"].split("/")[-1] for s in listed["services"] if s["state"] == "ENABLED"}
        if disabled := [name for name in needed if name not in enabled]:
            fix = f"run `gcloud services enable {' '.join(disabled)} --project={project}`"
            raise Failed(f"the project has not enabled {', '.join(disabled)}", fix)
        return f"the {len(needed)} APIs that the job uses are enabled"

    def check_image(self) -> str:
        image = image_for(self.job, self.dataflow)
        repository = rights.Repository.of(image)
        create = (
            f"run `gcloud artifacts repositories create {repository.name} --repository-format=docker"
            f" --location={repository.location} --project={repository.project}`"
        )
        described = found(
            lambda: self.google.get("artifactregistry", repository.path),
            f"there is no repository {repository.name} in {repository.location}",
            create,
        )
        if described.get("format") != "DOCKER":
            fix = "name a Docker repository in `dataflow.image`"
            raise Failed(f"the repository {repository.name} does not hold images", fix)
        path, tag = image.rsplit(":", 1)
        package = quote(path.split("/", 2 if "gcr.io" in repository.name else 3)[-1], safe="")
        try:
            self.google.get("artifactregistry", f"{repository.path}/packages/{package}/tags/{tag}")
        except NotFound:
            self._check_can_build(image)
            fix = "`rowpact run` and launch.sh build it first, which needs gcloud"
            raise Warned(f"{image} is not built yet", fix) from None
        return f"{image} is built"

    def _check_can_build(self, image: str) -> None:
        project = self.dataflow.project
        to_build = Need("project", project, ("cloudbuild.builds.editor",))
        if lacking := rights.your_missing_roles(self.google, to_build):
            fix = rights.grant(to_build, "user:YOU", lacking)
            raise Failed(f"{image} is not built, and you may not start a build", fix)
        default = f"v1/projects/{project}/locations/global/defaultServiceAccount"
        builder = self.google.get("cloudbuild", default).get("serviceAccountEmail", "")
        if not builder:
            fix = "enable the Compute Engine API, whose default account Cloud Build uses"
            raise Failed(f"{image} is not built, and Cloud Build has no default account", fix)
        to_run = Need("project", project, ("cloudbuild.builds.builder",))
        to_push = Need("repository", self.dataflow.image, ("artifactregistry.writer",))
        try:
            for need in (to_run, to_push):
                rights.check_account(self.google, builder.split("/")[-1], need)
        except (Failed, Unchecked) as error:
            detail = f"{image} is not built, and Cloud Build's account {error}"
            raise type(error)(detail, error.fix) from None

    def check_network(self) -> str:
        dataflow = self.dataflow
        if not dataflow.subnetwork and "network" in dataflow.options:
            raise Unchecked("`options` names the network", "set `dataflow.subnetwork` instead")
        named = dataflow.subnetwork or f"regions/{dataflow.region}/subnetworks/default"
        path = named.partition("/compute/v1/")[2] or f"projects/{dataflow.project}/{named}"
        subnetwork = found(
            lambda: self.google.get("compute", path),
            f"there is no subnetwork {path}",
            "set `dataflow.subnetwork` to one that `gcloud compute networks subnets list` shows",
        )
        if not dataflow.public_ips and not subnetwork.get("privateIpGoogleAccess"):
            raise Warned(
                "the workers have no public address, and Private Google Access is off",
                f"unless it has Cloud NAT, run `gcloud compute networks subnets update {path} "
                "--enable-private-ip-google-access`",
            )
        return f"the workers use {path}"

    def check_account(self) -> str:
        account = self._account()
        # With a wildcard for the project, Google would call a missing account forbidden.
        home = re.fullmatch(r".+@([\w-]+)\.iam\.gserviceaccount\.com", account)
        path = f"v1/projects/{home[1] if home else self.dataflow.project}/serviceAccounts/{account}"
        act_as = ["iam.serviceAccounts.actAs"]
        held = found(
            lambda: self.google.ask("iam", f"{path}:testIamPermissions", permissions=act_as),
            f"there is no service account {account}",
            "create one, and name it in `dataflow.service_account`",
        )
        if not held.get("permissions"):
            raise Failed(
                f"you may not start a job as {account}, or there is no such account",
                f"run `gcloud iam service-accounts add-iam-policy-binding {account} "
                "--member=user:YOU --role=roles/iam.serviceAccountUser`",
            )
        if self.google.get("iam", path).get("disabled"):
            fix = f"run `gcloud iam service-accounts enable {account}`"
            raise Failed(f"{account} is disabled", fix)
        return f"you may start a job as {account}"

    def check_workers_rights(self, need: Need) -> str:
        return rights.check_account(self.google, self._account(), need)

    def check_gpus(self, gpu: Gpu) -> str:
        region, most = self.dataflow.region, self.dataflow.most_workers
        quotas = [*self._region().get("quotas", ())]
        self._check_region_offers(gpu)
        metric = f"{gpu.type.replace('-tesla', '')}-gpus".upper().replace("-", "_")
        quotas += self._compute_project().get("quotas", [])
        free = {
            quota["metric"]: int(quota["limit"] - quota["usage"])
            for quota in quotas
            if quota["metric"] in (metric, GLOBAL_GPU_QUOTA) and quota["limit"] >= 0
        }
        page = f"https://console.cloud.google.com/iam-admin/quotas?project={self.dataflow.project}"
        needed = most * gpu.count
        for name, left in sorted(free.items(), key=lambda item: item[1]):
            if left < gpu.count:
                detail = f"the quota {name} has {left} left, and one worker needs {gpu.count}"
                raise Failed(detail, f"ask for {needed} at {page}")
            if left < needed:
                detail = f"the quota {name} has {left} left, and {most} workers need {needed}"
                raise Warned(detail, f"lower `max_workers`, or ask for more at {page}")
        if metric not in free:  # The newest GPUs share a quota for each family of GPUs.
            raise Unchecked(f"{region} lists no quota {metric}", f"look for {gpu.type} at {page}")
        return f"{region} has {gpu.type}, and quota for {free[metric]}"

    def _check_region_offers(self, gpu: Gpu) -> None:
        path = f"projects/{self.dataflow.project}/aggregated/acceleratorTypes"
        listed = self.google.get("compute", path, filter=f'name = "{gpu.type}"')
        zones = [zone for zone, held in listed["items"].items() if held.get("acceleratorTypes")]
        regions = sorted({zone.removeprefix("zones/").rsplit("-", 1)[0] for zone in zones})
        if self.dataflow.region not in regions:
            fix = f"choose another GPU, or one of these regions: {', '.join(regions) or 'none'}"
            raise Failed(f"{self.dataflow.region} has no {gpu.type}", fix)

    def _region(self) -> Json:
        project, region = self.dataflow.project, self.dataflow.region
        try:
            return self.google.get("compute", f"projects/{project}/regions/{region}")
        except (NotFound, BadRequest):
            raise Failed(f"there is no region {region}", "correct `dataflow.region`") from None

    def _account(self) -> str:
        return self.dataflow.service_account or self._compute_project()["defaultServiceAccount"]

    def _compute_project(self) -> Json:
        return self.google.get("compute", f"projects/{self.dataflow.project}")
