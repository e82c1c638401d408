"""From a valid spec to its jobs."""

from rowpact.job.job import Job
from rowpact.job.stages import Stages
from rowpact.spec.columns import to_columns
from rowpact.spec.loader import SpecFile


def resolve(file: SpecFile) -> list[Job]:
    """One job for each target."""
    spec = file.spec
    path = (file.path.absolute().parent.resolve() / file.path.name).relative_to(file.root)
    columns, stages = to_columns(spec.input), Stages(spec)
    jobs: list[Job] = []
    for name, target in spec.targets.items():
        output = stages.output(target.dropped_columns)
        job = Job(
            spec,
            file.root,
            path.as_posix(),
            name,
            target,
            columns,
            stages=tuple(stages.towards(output)),
            output=output,
            withheld=stages.withheld,
        )
        jobs.append(job)
    return jobs
