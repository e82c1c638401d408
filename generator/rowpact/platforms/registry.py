"""The platforms that a spec can name."""

from pathlib import Path
from typing import Any

from rowpact.job.job import Job
from rowpact.platforms.base import Capabilities, Platform
from rowpact.platforms.beam.platform import Beam
from rowpact.platforms.databricks.platform import Databricks
from rowpact.spec.loader import SpecFile, load_spec
from rowpact.spec.model import Spec, with_targets

PLATFORMS: list[Platform[Any]] = [
    Beam(),
    Databricks(),
]


def platform_of(job: Job) -> Platform[Any]:
    return next(each for each in PLATFORMS if isinstance(job.target, each.target_type))


def capabilities_of(job: Job) -> Capabilities:
    return platform_of(job).capabilities(job)


def spec_model() -> type[Spec]:
    """The spec, with a target of any platform."""
    target_types: list[type] = [platform.target_type for platform in PLATFORMS]
    return with_targets(*target_types)


def read_spec(path: Path) -> SpecFile:
    return load_spec(path, spec_model())
