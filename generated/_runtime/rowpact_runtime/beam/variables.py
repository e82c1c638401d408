"""Give the source of a transform that reads it the values of one run."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import apache_beam as beam

from ..core.variables import VariableType, filled
from ..io.variable_path import path_for_run
from .flags import Flags
from .storage import files_under


def bind_path(read: Any, flags: Flags, allow_empty: bool = False) -> beam.PTransform:
    path = path_for_run(read.source.path, flags.vars, allow_empty, files_under)
    if path is None:
        return beam.Create([])
    read.source = replace(read.source, path=path)
    return read


def bind_where(read: Any, flags: Flags, types: Mapping[str, VariableType]) -> beam.PTransform:
    # BigQuery's Storage Read API has no parameters, so each value is a typed literal.
    where = filled(read.source.where, lambda name: _literal(types[name], flags.vars[name]))
    read.source = replace(read.source, where=where)
    return read


def _literal(kind: VariableType, value: Any) -> str:
    """The brackets keep a value apart from what is next to it, such as a minus or a quote."""
    if kind == "integer":
        return f"({value:d})"
    quoted = "'" + value.replace("\\", "\\\\").replace("'", "\\'") + "'"
    if kind == "string":
        return f"({quoted})"
    return f"(CAST({quoted} AS {kind.upper()}))"
