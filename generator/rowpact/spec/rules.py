"""The rules that tie a spec's columns and steps together."""

import re
from collections.abc import Container, Iterator, Mapping
from dataclasses import replace

from rowpact.runtime.core.columns import Column
from rowpact.spec.columns import check_columns, to_columns
from rowpact.spec.model import Spec
from rowpact.spec.problems import KeyPath, Problem, suggest
from rowpact.spec.steps import StepSpec
from rowpact.spec.templates import parse_template, slots
from rowpact.spec.values import check_row, check_value, unknown_column

NOT_FOR_EMBEDDING = ("prompt", "system", "examples", "parameters", "format", "allow_truncated")


def check_spec(spec: Spec) -> Iterator[Problem]:
    problems = list(check_columns(spec.input, ("input",), is_input=True))
    for index, step in enumerate(spec.steps):
        problems += check_columns(step.output, ("steps", index, "output"))
    columns_are_sound = not problems
    yield from problems
    yield from _check_names(spec)
    for index, step in enumerate(spec.steps):
        yield from _check_kind(step, ("steps", index))
        yield from _check_references(spec, index)
        if columns_are_sound:
            yield from _check_values(step, columns_before(spec, index), ("steps", index))


def columns_before(spec: Spec, index: int) -> dict[str, Column]:
    """The columns that a step sees. Those of a step that may have been skipped are nullable."""
    columns = list(to_columns(spec.input))
    for earlier in spec.steps[:index]:
        skipped = not _always_ran(earlier, spec.steps[index])
        columns += [
            replace(column, nullable=True) if skipped else column
            for column in to_columns(earlier.output)
        ]
    return {column.name: column for column in columns}


def _always_ran(earlier: StepSpec, step: StepSpec) -> bool:
    return all(
        name in step.when and set(step.when[name]) <= set(values)
        for name, values in earlier.when.items()
    ) or any(name in earlier.output and None not in values for name, values in step.when.items())


def _check_names(spec: Spec) -> Iterator[Problem]:
    owners = dict.fromkeys(map(str.lower, spec.input), "`input`")
    names: set[str] = set()
    for index, step in enumerate(spec.steps):
        if step.name.lower() in names:
            yield Problem(("steps", index, "name"), f"another step is named `{step.name}`")
        names.add(step.name.lower())
        for name in step.output:
            if name.lower() in owners:
                message = f"{owners[name.lower()]} already has a column `{name}`: rename one"
                yield Problem(("steps", index, "output", name), message, at_key=True)
        owners |= dict.fromkeys(map(str.lower, step.output), f"step `{step.name}`")
    step_names = [step.name for step in spec.steps]
    for target_name, target in spec.targets.items():
        path = ("targets", target_name)
        for name in (name for name in target.models if name not in step_names):
            message = f"no step is named `{name}`; {suggest(name, step_names)}"
            yield Problem((*path, "models", name), message, at_key=True)
        if not target.model and (bare := [n for n in step_names if n not in target.models]):
            yield Problem(path, f"step `{bare[0]}` has no model: add `model`", at_key=True)


def _check_kind(step: StepSpec, path: KeyPath) -> Iterator[Problem]:
    types = [column.type for column in step.output.values()]
    if step.embed:
        for key in (key for key in NOT_FOR_EMBEDDING if key in step.model_fields_set):
            yield Problem((*path, key), f"a step with `embed` takes no `{key}`", at_key=True)
        if types != ["vector"]:
            yield Problem((*path, "output"), "a step with `embed` has one output, of type vector")
        return
    if not step.prompt:
        yield Problem(path, "a step needs `prompt` or `embed`")
    if "vector" in types:
        yield Problem((*path, "output"), "a vector comes from a step with `embed`, not `prompt`")
    if step.format == "text" and types != ["string"]:
        yield Problem((*path, "format"), "`format: text` gives one string column: use json")
    if step.allow_truncated and step.answer_format != "text":
        yield Problem((*path, "allow_truncated"), "JSON that is cut off cannot be kept")
    if slots(parse_template(step.system or "")):
        message = "`system` is the same for every row: move {{ columns }} to `prompt`"
        yield Problem((*path, "system"), message)


def _check_references(spec: Spec, index: int) -> Iterator[Problem]:
    step, path = spec.steps[index], ("steps", index)
    nullable = {name: column.nullable for name, column in spec.input.items()}
    for earlier in spec.steps[:index]:
        skipped = not _always_ran(earlier, step)
        nullable |= {name: skipped or column.nullable for name, column in earlier.output.items()}
    for name, values in step.when.items():
        if name not in nullable:
            yield unknown_column(name, nullable, (*path, "when", name), at_key=True)
        elif None not in values:
            nullable[name] = False
    template_path = (*path, "prompt" if step.prompt else "embed")
    used = slots(parse_template(step.template))
    if step.template and not used:
        message = "the text has no {{ column }}, so every row asks the same question"
        yield Problem(template_path, message, warning=True)
    elif literal := _in_single_braces(step.template, nullable):
        message = (
            f"`{{{literal}}}` reaches the model as typed: for the column, write {{{{ {literal} }}}}"
        )
        yield Problem(template_path, message, warning=True)
    for slot in used:
        if slot.column not in nullable:
            yield unknown_column(slot.column, nullable, template_path)
        elif nullable[slot.column] and slot.default is None:
            fix = f"{{{{ {slot.column} | default('none') }}}}"
            yield Problem(template_path, f"`{slot.column}` can be null: write {fix}")


def _in_single_braces(template: str, columns: Container[str]) -> str | None:
    names = re.findall(r"(?<![{$])\{ ?(\w+) ?\}(?!\})", template)
    return next((name for name in names if name in columns), None)


def _check_values(step: StepSpec, known: Mapping[str, Column], path: KeyPath) -> Iterator[Problem]:
    for name, values in step.when.items():
        if name not in known:
            continue
        if known[name].type in ("array", "object", "vector") and values != (None,):
            yield Problem((*path, "when", name), f"`when` cannot compare the {known[name].type}")
            continue
        for value in values:
            column = replace(known[name], nullable=True)
            yield from check_value(column, value, (*path, "when", name))
    used = [slot.column for slot in slots(parse_template(step.template)) if slot.column in known]
    output = {column.name: column for column in to_columns(step.output)}
    for index, example in enumerate(step.examples):
        yield from check_row(example.input, known, used, (*path, "examples", index, "input"))
        yield from check_row(example.output, output, output, (*path, "examples", index, "output"))
