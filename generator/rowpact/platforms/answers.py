"""What `on_change`, `provenance`, `price` and `max_cost` need of a job, on any platform."""

from collections.abc import Iterator

from rowpact.job.job import Job
from rowpact.platforms.registry import capabilities_of
from rowpact.spec.base import PricedModel
from rowpact.spec.modes import SinkWithMode
from rowpact.spec.problems import Problem

INSTEAD = "a beam target that reads files or a table has"


def check_answers(job: Job) -> Iterator[Problem]:
    can, target = capabilities_of(job), job.target
    if not can.keeps_answers:
        for step in (step for step in job.steps if step.keeps):
            message = f"target `{job.target_name}` has no `on_change: keep`: {INSTEAD}"
            yield Problem(job.step_path(step.name, "on_change"), message)
    if isinstance(target.sink, SinkWithMode) and target.sink.provenance and not can.has_provenance:
        message = f"this target has no `provenance`: {INSTEAD}"
        yield Problem(job.key_path("sink", "provenance"), message, at_key=True)
    if target.max_cost is not None and not can.limits_cost:
        message = f"this target has no `max_cost`: {INSTEAD}"
        yield Problem(job.key_path("max_cost"), message, at_key=True)
    else:
        yield from _check_prices(job)


def _check_prices(job: Job) -> Iterator[Problem]:
    for step in job.steps:
        model = job.target.model_for(step.name)
        price = model.price if isinstance(model, PricedModel) else None
        keys = ("models", step.name) if step.name in job.target.models else ("model",)
        if not price and job.target.max_cost is not None:
            message = f"`max_cost` needs a `price` for the model of step `{step.name}`"
            yield Problem(job.key_path(*keys), message, at_key=True)
        elif price and price.output is None and step.format != "vector":
            message = f"step `{step.name}` generates text: give its price an `output` too"
            yield Problem(job.key_path(*keys, "price"), message, at_key=True)
