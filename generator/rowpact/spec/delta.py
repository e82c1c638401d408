"""Delta tables that a pipeline reads and writes by their path."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from rowpact.runtime.core.variables import REFERENCE
from rowpact.spec.base import invalid
from rowpact.spec.files import Folder, RecordSource
from rowpact.spec.modes import Properties, SinkWithMode


class DeltaSource(RecordSource):
    type: Literal["delta"] = Field(description="The newest version of a Delta table.")
    path: Folder = Field(description="The table's folder, local or gs://.")
    where: Annotated[str, Field(min_length=1)] | None = Field(
        None, description="A SQL condition that chooses the rows."
    )

    @model_validator(mode="after")
    def _check_variables(self) -> Self:
        if REFERENCE.search(self.path):
            raise invalid("a table is the same every night: put the variable in `where`", "path")
        # Other dialects escape a quote in this way, and here the quoted text would end instead.
        if REFERENCE.search(self.where or "") and re.search(r"""\\['"`]""", self.where or ""):
            raise invalid("a backslash does not escape a quote here: double the quote", "where")
        return self


class DeltaSink(SinkWithMode):
    type: Literal["delta"] = Field(description="A Delta table with the contract's schema.")
    path: Folder = Field(description="The table's folder, local or gs://.")
    properties: Properties = Field({})
