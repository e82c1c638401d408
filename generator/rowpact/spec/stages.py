"""The steps that ask no model, as a spec declares them."""

import ast
import posixpath
import re
import sys
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

from pydantic import (
    Discriminator,
    Field,
    PlainValidator,
    Tag,
    ValidationInfo,
    WithJsonSchema,
    model_validator,
)
from pydantic_core import PydanticCustomError

from rowpact.spec.base import Count, Name, SpecModel, Texts, invalid, matching
from rowpact.spec.columns import Columns
from rowpact.spec.conditions import Condition
from rowpact.spec.includes import included_text
from rowpact.spec.problems import closest, suggest
from rowpact.spec.steps import StepSpec

FEWEST_TOKENS = 8  # One character can take several.
FUNCTION = re.compile(r"([\w./-]+\.py):([A-Za-z_]\w*)", re.ASCII)

StepName = Annotated[Name, Field(description="Names the step in rejects and in reports.")]
Requirement = Annotated[
    str, matching(r"[A-Za-z0-9][^\x00-\x1f\x7f\\]*", "a requirement such as `markdown==3.7`")
]


class Function(NamedTuple):
    file: str  # From the project's root.
    name: str
    source: str


def _function(value: Any, info: ValidationInfo) -> Function:
    """Read the file and parse it. Nothing in it runs."""
    if not (named := isinstance(value, str) and FUNCTION.fullmatch(value)):
        raise invalid('write the file and its function, as in "steps/clean.py:strip_html"')
    file, name = posixpath.normpath(named[1]), named[2]
    if file.startswith(("/", "../")):
        raise invalid(f"{file} is not a path within the project, from its root")
    try:
        source = included_text(file, info)
        module = ast.parse(source, file)
    except PydanticCustomError as error:
        raise invalid(error.message()) from None
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise invalid(f"{file} is not valid Python: {error}") from None
    nodes = list(ast.walk(module))
    if any(isinstance(node, ast.AsyncFunctionDef) and node.name == name for node in module.body):
        raise invalid(f"`{name}` is async: a step calls a plain function")
    functions = [node.name for node in nodes if isinstance(node, ast.FunctionDef)]
    if name not in functions and name not in map(_bound_name, nodes):
        raise invalid(f"{file} has no function `{name}`; {suggest(name, functions)}")
    if any(isinstance(node, ast.ImportFrom) and node.level for node in nodes):
        raise invalid(f"{file} ships alone, so it cannot import the files beside it")
    beside = (info.context or {})["root"] / posixpath.dirname(file)
    for package in _imported_packages(nodes):
        if package != Path(file).stem and (beside / f"{package}.py").is_file():
            raise invalid(
                f"{file} ships alone, so it cannot import {package}.py: move that code in"
            )
    return Function(file, name, source)


def _imported_packages(nodes: list[ast.AST]) -> list[str]:
    """The top-level names of what a file imports, apart from the standard library."""
    modules = [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [
        alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names
    ]
    return sorted({module.partition(".")[0] for module in modules} - sys.stdlib_module_names)


def _bound_name(node: ast.AST) -> str | None:
    if isinstance(node, ast.alias):
        return node.asname or node.name
    return node.id if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) else None


class SplitSpec(SpecModel):
    name: StepName
    split: Name = Field(description="The text column to cut. Each piece becomes a row.")
    into: Name = Field(
        description="The column for a piece. The same name with `_index` numbers them."
    )
    characters: Count | None = Field(None, description="The most characters in a piece.")
    tokens: Count | None = Field(None, description="In place of `characters`: the most tokens.")
    overlap: int = Field(
        0, ge=0, description="Up to this much of a piece repeats the text before it."
    )
    tokenizer: Annotated[str, matching(r"hf://[\w.-]+/[\w.-]+", "like hf://org/model")] | None = (
        Field(None, description="Counts the tokens. The default is the next model's, if local.")
    )

    @model_validator(mode="after")
    def _has_one_size(self) -> Self:
        size = self.characters or self.tokens
        if not size or (self.characters and self.tokens):
            raise invalid("give the size of a piece as either `characters` or `tokens`")
        if self.tokenizer and not self.tokens:
            raise invalid("`tokenizer` is for a size in `tokens`", "tokenizer", at_key=True)
        if self.tokens and self.tokens < 2 * FEWEST_TOKENS:
            raise invalid(f"`tokens` must be at least {2 * FEWEST_TOKENS}", "tokens")
        if 2 * self.overlap > size:
            raise invalid(f"`overlap` can be at most half of a piece: {size // 2}", "overlap")
        return self


class ExplodeSpec(SpecModel):
    name: StepName
    explode: Name = Field(description="The array column. Each item becomes a row.")
    into: Name = Field(
        description="The column for an item. The same name with `_index` numbers them."
    )


class KeepSpec(SpecModel):
    name: StepName
    keep: dict[str, Condition] = Field(
        min_length=1, description="Conditions, as in `when`. A row that fails one is dropped."
    )


class CollectSpec(SpecModel):
    name: StepName
    collect: dict[Name, str] = Field(
        min_length=1, description="For each new array, the column or field of the pieces to gather."
    )


class PythonSpec(SpecModel):
    name: StepName
    when: dict[str, Condition] = Field({}, description="Run only where these conditions hold.")
    python: Annotated[Function, PlainValidator(_function), WithJsonSchema({"type": "string"})] = (
        Field(description="A file of the project and its function: `steps/clean.py:strip_html`.")
    )
    uses: Texts = Field((), description="The columns to give the function. The default is all.")
    requirements: tuple[Requirement, ...] = Field(
        (), description="The packages that the file imports, as pip takes them."
    )
    output: Columns = Field(description="The columns that the function returns.")


KINDS: dict[str, type[SpecModel]] = {
    "split": SplitSpec,
    "explode": ExplodeSpec,
    "keep": KeepSpec,
    "collect": CollectSpec,
    "python": PythonSpec,
}


def _kind(step: Any) -> str:
    """The name of a step's model. A misspelt key leads to the kind that was meant."""
    if isinstance(step, SpecModel):
        return type(step).__name__
    if not isinstance(step, dict) or "prompt" in step or "embed" in step:
        return StepSpec.__name__
    kinds = (closest(key, KINDS) for key in step if key not in StepSpec.model_fields)
    return next((KINDS[kind] for kind in kinds if kind), StepSpec).__name__


AnyStepSpec = Annotated[
    Annotated[StepSpec, Tag("StepSpec")]
    | Annotated[SplitSpec, Tag("SplitSpec")]
    | Annotated[ExplodeSpec, Tag("ExplodeSpec")]
    | Annotated[KeepSpec, Tag("KeepSpec")]
    | Annotated[CollectSpec, Tag("CollectSpec")]
    | Annotated[PythonSpec, Tag("PythonSpec")],
    Discriminator(_kind),
]
