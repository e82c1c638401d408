"""A job's output, as a data contract."""

from collections.abc import Mapping, Sequence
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
        declared |= step.output
        makers |= dict.fromkeys(step.output, step.name)
    properties = [_property(column, declared[column.name]) for column in job.output]
    # Part of a key tells no rows apart.
    keys = [column.name for column in job.input if column.key]
    published = not any(column.key and column.sensitive for column in job.input)
    for each in properties:
        if each["name"] in makers:
            each["transformDescription"] = f"A model's answer in step {makers[each['name']]}."
        elif each["name"] in keys and published:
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


def _property(column: Column, declared: ColumnSpec) -> dict[str, Any]:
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
            for value, meaning in zip(column.enum, meanings, strict=True)
        ]
        or None,
        "items": _property(column.items, declared.items)
        if column.items and declared.items
        else None,
        "properties": [_property(field, fields[field.name]) for field in column.fields] or None,
    }
