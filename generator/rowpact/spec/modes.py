"""The keys that say how a batch run changes its sink, on any platform."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from rowpact.spec.base import Count, Name, SinkSpec, invalid, matching

Mode = Literal["replace", "merge", "replace_partitions"]


def _not_ours(name: str) -> str:
    if name.lower().startswith("rowpact"):
        raise invalid("a property that starts with `rowpact` is kept for rowpact's own use")
    return name


PropertyName = Annotated[
    str,
    matching(r"[A-Za-z][\w.-]{0,254}", "a property's name, such as delta.enableChangeDataFeed"),
    AfterValidator(_not_ours),
]
PropertyValue = Annotated[str, matching(r"[^\x00-\x1f\x7f]{0,4000}", "one line of text")]
Properties = Annotated[
    dict[PropertyName, PropertyValue],
    Field(
        description="Table properties that the output keeps, such as delta.enableChangeDataFeed."
    ),
]


class SinkWithMode(SinkSpec):
    mode: Mode = Field(
        "replace",
        description="What a batch run replaces: the whole output, the rows that it read (`merge`, "
        "for tables), or one partition (`replace_partitions`, for folders).",
    )
    partition_by: Name | None = Field(
        None, description="For `replace_partitions`: an input column, and a run variable alike."
    )
    contract_version: Count = Field(
        1, description="Raise it to let a sink that keeps earlier rows take a breaking change."
    )
    provenance: bool = Field(
        False, description="Add `_<step>_model`, `_<step>_version` and `_<step>_at` to each row."
    )

    @model_validator(mode="after")
    def _check_mode(self) -> Self:
        has_partitions = self.mode == "replace_partitions"
        if has_partitions and not self.partition_by:
            raise invalid("`replace_partitions` needs `partition_by`, such as `day`", "mode")
        if self.partition_by and not has_partitions:
            message = "`partition_by` is for `mode: replace_partitions`"
            raise invalid(message, "partition_by", at_key=True)
        if self.mode == "replace" and "contract_version" in self.model_fields_set:
            message = "a sink that is replaced whole takes any contract, and has no version"
            raise invalid(message, "contract_version", at_key=True)
        return self
