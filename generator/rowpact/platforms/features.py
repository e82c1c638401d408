"""What steps can do beyond asking a model about whole columns. A platform may lack some of it."""

from collections.abc import Iterator

from rowpact.job.job import Job
from rowpact.platforms.base import Capabilities
from rowpact.spec.flow import conditions_of
from rowpact.spec.problems import KeyPath, Problem
from rowpact.spec.templates import slots

IN_PYTHON = "a beam or a databricks-pyspark target"
IN_A_TABLE = "a beam target, or a Databricks one whose sink is a `table`"
BUILT_IN = "a beam or a Databricks target"
# Each feature in the words of a message, with the targets to name there.
FEATURES = {
    "split": ("`split`", IN_PYTHON),
    "explode": ("`explode`", IN_A_TABLE),
    "keep": ("`keep`", IN_A_TABLE),
    "collect": ("`collect`", IN_A_TABLE),
    "python": ("a `python` step", IN_PYTHON),
    "comparison": ("a comparison", BUILT_IN),
    "field": ("a field of an object", BUILT_IN),
    "join": ("`join`", BUILT_IN),
    "drop": ("`drop`", BUILT_IN),
    "image": ("an image", IN_A_TABLE),
}
ALL = frozenset(FEATURES)


def lacking(job: Job, capabilities: Capabilities) -> Iterator[Problem]:
    for split in job.splits:
        if split.needs_model and job.model_step_after(split.name) not in capabilities.token_steps:
            message = (
                f"on target `{job.target_name}` no local model follows, to count the tokens: "
                "add `tokenizer: hf://org/model`, or use `characters`"
            )
            yield Problem(job.step_path(split.name, "tokens"), message, at_key=True)
    for feature, path in _used(job):
        if feature not in capabilities.step_features:
            words, targets = FEATURES[feature]
            message = f"target `{job.target_name}` cannot do {words}: use {targets}"
            yield Problem(path, message, at_key=True)


def _used(job: Job) -> Iterator[tuple[str, KeyPath]]:
    if job.target.dropped_columns:
        yield "drop", job.key_path("sink", "drop")
    for column in (column for column in job.input if column.type == "image"):
        yield "image", ("input", column.name)
    for stage, declared in zip(job.stages, job.spec.steps, strict=True):
        if stage.kind != "model":
            yield stage.kind, job.step_path(stage.name, stage.kind)
        for name, condition in conditions_of(declared).items():
            path = job.step_path(stage.name, "keep" if stage.kind == "keep" else "when", name)
            if isinstance(condition, dict):
                yield "comparison", path
            if "." in name:
                yield "field", path
    for step in job.steps:
        path = job.step_path(step.name, "embed" if step.format == "vector" else "prompt")
        for slot in slots(step.prompt):
            if slot.fields:
                yield "field", path
            if slot.join is not None:
                yield "join", path
