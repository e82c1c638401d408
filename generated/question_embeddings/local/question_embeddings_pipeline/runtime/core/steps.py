"""One question to the model, and the verdict on its answer."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from .columns import Column, Values, object_schema
from .contract import Violation, conform, without_repeats
from .engine import Answer, Format, Parameters, RunStopped, Task
from .prompts import Prompt

WHITE_SPACE = " \t\r\n"
FENCE = re.compile(r"```(?:[A-Za-z0-9_+-]*[ \t\r]*\n)?(.*)```", re.DOTALL)
# int refuses NaN and Infinity.
ANSWER_JSON = json.JSONDecoder(parse_constant=int, object_pairs_hook=without_repeats)


class Reject(NamedTuple):
    step: str | None
    reason: str
    detail: str
    response: str | None = None


@dataclass(frozen=True, kw_only=True)
class Step:
    name: str
    when: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    system: str = ""
    examples: tuple[tuple[str, str], ...] = ()
    prompt: Prompt
    format: Format
    output: tuple[Column, ...]
    parameters: Parameters = field(default_factory=Parameters)
    allow_truncated: bool = False
    sensitive: bool = False  # The prompt holds a sensitive column, which an answer may echo.

    @cached_property
    def task(self) -> Task:
        if self.format == "json":
            schema = object_schema(self.output)
        else:
            schema = self.output[0].json_schema()
            if self.format == "text":
                schema["type"] = "string"
        return Task(self.format, schema, self.system, self.examples, self.parameters)

    def applies_to(self, row: Values) -> bool:
        return all(row[column] in values for column, values in self.when.items())

    def judge(self, answer: Answer) -> Values | Reject:
        """The step's output columns, or why the row is rejected."""
        if answer.status in ("too_long", "model_error"):
            detail = "withheld: it may quote a sensitive column" if self.sensitive else answer.text
            return Reject(self.name, answer.status, detail)
        response = None if self.sensitive else answer.text
        if answer.status == "truncated" and not self.allow_truncated:
            detail = f"the answer was cut off (max_tokens is {self.parameters.max_tokens})"
            return Reject(self.name, "truncated", detail, response)
        try:
            return self._read(unwrap(answer.text))
        except Violation as violation:
            detail = violation.describe(show_value=not self.sensitive)
            return Reject(self.name, "invalid_output", detail, response)

    def _read(self, text: str) -> Values:
        first = self.output[0]
        if self.format == "text":
            return {first.name: conform(first, text or None)}
        value = _parse_json(text)
        if self.format == "vector":
            if isinstance(value, list) and value and len(value) != first.dimensions:
                raise RunStopped(
                    f"the model gives vectors of {len(value)} dimensions, but step {self.name} "
                    f"declares {first.dimensions}: change `dimensions` or the model"
                )
            return {first.name: conform(first, value)}
        if not isinstance(value, dict):
            raise Violation("is not a JSON object")
        return {column.name: conform(column, value.get(column.name)) for column in self.output}


def output_columns(input_columns: Sequence[Column], steps: Sequence[Step]) -> tuple[Column, ...]:
    """The sink's columns. Those of a step that may be skipped are nullable."""
    added = (replace(c, nullable=c.nullable or bool(s.when)) for s in steps for c in s.output)
    return *(column for column in input_columns if not column.sensitive), *added


def unwrap(answer: str) -> str:
    """Drop outer white space and one code fence."""
    text = answer.strip(WHITE_SPACE)
    fenced = FENCE.fullmatch(text)
    return fenced[1].strip(WHITE_SPACE) if fenced and "```" not in fenced[1] else text


def _parse_json(text: str) -> Any:
    try:
        return ANSWER_JSON.decode(text)
    except (ValueError, RecursionError):
        raise Violation("is not valid JSON") from None
