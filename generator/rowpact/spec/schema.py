"""The spec's JSON Schema, for editors."""

from typing import Any

from rowpact.spec.model import Spec


def spec_schema(model: type[Spec]) -> dict[str, Any]:
    schema = model.model_json_schema()
    definitions = schema["$defs"]
    column = definitions["ColumnSpec"]
    short_form = {"enum": column["properties"]["type"]["enum"]}
    definitions["ColumnSpec"] = {"anyOf": [short_form, column]}
    # A target that extends another may leave out any key.
    targets = schema["properties"]["targets"]
    choices = targets["additionalProperties"]["oneOf"]
    targets["additionalProperties"] = {"anyOf": choices}
    for choice in choices:
        target = definitions[choice["$ref"].rsplit("/", 1)[-1]]
        target["anyOf"] = [{"required": target.pop("required")}, {"required": ["extends"]}]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
