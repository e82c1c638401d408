"""What a step may do with an image column: put it whole into a prompt, or give it to Python."""

from collections.abc import Iterator, Mapping

from rowpact.runtime.core.columns import Column
from rowpact.spec.problems import KeyPath, Problem
from rowpact.spec.stages import AnyStepSpec, CollectSpec
from rowpact.spec.steps import StepSpec
from rowpact.spec.templates import parse_template, slots


def check_images(
    step: AnyStepSpec, known: Mapping[str, Column], path: KeyPath
) -> Iterator[Problem]:
    images = {name for name, column in known.items() if column.type == "image"}
    if isinstance(step, CollectSpec):
        for name in (name for name, item in step.collect.items() if item in images):
            yield Problem((*path, "collect", name), "an image cannot be collected")
    if not isinstance(step, StepSpec):
        return
    used = [slot for slot in slots(parse_template(step.template)) if slot.column in images]
    if used and step.embed:
        message = "`embed` takes text: have a step with `prompt` describe the image, and embed that"
        yield Problem((*path, "embed"), message)
    elif any(slot.truncate for slot in used):
        yield Problem((*path, "prompt"), "`truncate` is for text: a large image is scaled down")
    if used and step.examples:
        message = "an example cannot hold an image: describe such cases in `system`"
        yield Problem((*path, "examples"), message, at_key=True)
