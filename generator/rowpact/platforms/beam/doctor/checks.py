"""Put together the checks that a Beam target needs."""

from contextlib import chdir
from functools import partial

from rowpact.job.job import Job
from rowpact.platforms.base import Finding
from rowpact.platforms.beam.doctor.google_api import Google, explained
from rowpact.platforms.beam.doctor.models import Models
from rowpact.platforms.beam.doctor.places import place_checks
from rowpact.platforms.beam.doctor.project import Project
from rowpact.platforms.beam.doctor.rights import check_yours
from rowpact.platforms.beam.needs import Need, needs, uses_google_cloud
from rowpact.platforms.beam.spec.target import BeamTarget
from rowpact.platforms.doctor import Check, examine, step_checks, without_sign_in


def doctor(job: Job[BeamTarget], calls: bool) -> list[Finding]:
    google, findings = Google(), []
    if uses_google_cloud(job):
        (sign_in,) = findings = examine([Check("credentials", google.sign_in)], explained)
        if sign_in.status != "ok":
            return without_sign_in(sign_in)
    checks = place_checks(job)
    for need in _your_needs(job, google):
        subject = f"your rights on {need.kind} {need.name}"
        checks.append(Check(subject, partial(check_yours, google, need)))
    if job.target.dataflow:
        checks += Project(google, job, job.target.dataflow).checks()
    checks += Models(google, job, calls).checks()
    checks += step_checks(job, runs_here=not job.target.dataflow)
    with chdir(job.root):
        return findings + examine(checks, explained)


def _your_needs(job: Job[BeamTarget], google: Google) -> list[Need]:
    """What the user must hold, beyond what the checks of the source and the models try out."""
    yours = [need for need in needs(job) if need.kind in ("bucket", "dataset")]
    if job.target.dataflow:
        # A launch marks its folders and creates its tables. The workers do the rest.
        return [Need("project", job.target.dataflow.project, ("dataflow.developer",)), *yours]
    for need in needs(job):
        if need.kind == "project" and google.default_project:
            yours.append(need._replace(name=google.default_project))
    return yours
