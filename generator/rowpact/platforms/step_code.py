"""How generated Python states a job's steps."""

from dataclasses import replace
from typing import Any

from rowpact.job.stages import AnyStep
from rowpact.platforms.python_code import Call, Name
from rowpact.runtime.core.python_step import PythonStep


def step_constant(name: str) -> Name:
    return Name(f"{name.upper()}_STEP")


def step_value(step: AnyStep, beside: str = "__file__") -> AnyStep:
    """A Python step reads its function from the copy of the file that ships beside the module."""
    if not isinstance(step, PythonStep):
        return step
    source: Any = Call("core.python_step", "shipped_text", (Name(beside), step.file))
    return replace(step, source=source)
