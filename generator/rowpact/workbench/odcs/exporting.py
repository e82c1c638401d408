"""A job's output, as a data contract."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

from open_data_contract_standard.model import OpenDataContractStandard

from rowpact.job.job import Job
from rowpact.platforms.registry import platform_of
from rowpact.runtime.core.columns import Column
from rowpact.spec.columns import ColumnSpec

API_VERSION = "v3.2.0"
# The standard assumes 32 bits.
FORMATS = {"integer": "i64", "number": "f64"}


def export_contract(jobs: Sequence[Job], version: str) -> OpenDataContractStandard:
    """`jobs` are targets of one spec. Each whose sink the standard knows becomes a server."""
    job = jobs[0]
    declared = dict(job.spec.input)
    makers: dict[str, str] = {}
    for step in job.spec.steps:
        declared |= getattr(step, "output", {})
    for stage in job.stages:
        maker = "A model's answer in" if stage.kind == "model" else f"Made by the {stage.kind}"
        makers |= dict.fromkeys(stage.adds, f"{maker} step {stage.name}.")
    properties = [_property(column, declared.get(column.name)) for column in job.output]
    keys = [column.name for column in job.stages[-1].columns if column.key]
    # Part of a key tells no rows apart.
    published = {column.name for column in job.output}.issuperset(keys)
    for each in properties:
        if each["name"] in makers:
            each["transformDescription"] = makers[each["name"]]
        if each["name"] in keys and published:
            each |= {"primaryKey": True, "primaryKeyPosition": keys.index(each["name"]) + 1}
    addresses = {each.target_name: platform_of(each).sink_address(each) for each in jobs}
    servers = [{"server": name} | at.server for name, at in addresses.items() if at.server]
    tables = {address.table for address in addresses.values() if address.table}
    table = {"name": job.name, "logicalType": "object", "physicalType": "table"}
    return OpenDataContractStandard.model_validate(
        {
            "apiVersion": API_VERSION,
            "kind": "DataContract",
            "id": job.name,
            "name": job.name,
            "version": version,
            "status": "active",
            "description": {"purpose": job.spec.description} if job.spec.description else None,
            "servers": servers or None,
            "schema": [
                table
                | {"physicalName": tables.pop() if len(tables) == 1 else None}
                | {"properties": properties}
            ],
        }
    )


def _property(column: Column, declared: ColumnSpec | None) -> dict[str, Any]:
    """A column that is made of others has no declaration, and so no meanings for its enum."""
    declared = declared or ColumnSpec(type=column.type)
    options = {
        "format": FORMATS.get(column.type),
        "minimum": column.minimum,
        "maximum": column.maximum,
        "maxItems" if column.items else "maxLength": column.max_length,
        "pattern": column.json_schema()["pattern"] if column.pattern else None,
        "dimensions": column.dimensions,
    }
    meanings = (declared.enum or {}).values()
    fields: Mapping[str, ColumnSpec] = declared.fields or {}
    return {
        "name": column.name or None,
        "logicalType": "number" if column.type == "decimal" else column.type,
        "physicalType": column.type_name if column.type == "decimal" else None,
        "logicalTypeOptions": {k: v for k, v in options.items() if v is not None} or None,
        "description": column.description or None,
        "required": not column.nullable,
        "enum": [
            {"value": value, "description": meaning}
            for value, meaning in zip_longest(column.enum, meanings)
        ]
        or None,
        "items": _property(column.items, declared.items) if column.items else None,
        "properties": [_property(field, fields.get(field.name)) for field in column.fields] or None,
    }
