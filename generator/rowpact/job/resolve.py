"""From a valid spec to its jobs."""

import json
from collections.abc import Mapping
from dataclasses import replace

from rowpact.job.instructions import instructions
from rowpact.job.job import Job
from rowpact.runtime.core.columns import Column
from rowpact.runtime.core.engine import Parameters
from rowpact.runtime.core.prompts import render
from rowpact.runtime.core.steps import Step, output_columns, withheld_columns
from rowpact.spec.columns import to_columns
from rowpact.spec.loader import SpecFile
from rowpact.spec.rules import columns_before
from rowpact.spec.steps import StepSpec
from rowpact.spec.templates import parse_template, slots
from rowpact.spec.values import typed, typed_row


def resolve(file: SpecFile) -> list[Job]:
    """One job for each target."""
    spec = file.spec
    path = (file.path.absolute().parent.resolve() / file.path.name).relative_to(file.root)
    columns = to_columns(spec.input)
    steps: tuple[Step, ...] = ()
    for index, step in enumerate(spec.steps):
        steps += (_step(step, columns_before(spec, index), withheld_columns(columns, steps)),)
    output = output_columns(columns, steps)
    return [
        Job(spec, file.root, path.as_posix(), name, target, columns, steps, output)
        for name, target in spec.targets.items()
    ]


def _step(step: StepSpec, known: Mapping[str, Column], withheld: frozenset[str]) -> Step:
    prompt, output = parse_template(step.template), to_columns(step.output)
    used = [known[slot.column] for slot in slots(prompt)]
    system = render(parse_template(step.system or ""), {})
    told = instructions(step)
    examples = []
    for example in step.examples:
        answer = typed_row(output, example.output)
        text = answer[output[0].name] if step.answer_format == "text" else _json(answer)
        examples.append((render(prompt, typed_row(used, example.input)), text or ""))
    return Step(
        name=step.name,
        when={
            name: tuple(typed(replace(known[name], nullable=True), value) for value in values)
            for name, values in step.when.items()
        },
        system=system + ("\n" if system and told and not system.endswith("\n") else "") + told,
        examples=tuple(examples),
        prompt=prompt,
        format=step.answer_format,
        output=output,
        parameters=Parameters(**dict(step.parameters)),
        allow_truncated=step.allow_truncated,
        sensitive=any(column.name in withheld for column in used),
    )


def _json(answer: object) -> str:
    return json.dumps(answer, ensure_ascii=False)
