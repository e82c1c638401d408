"""The statements and the parameters of a job."""

import re

from rowpact.runtime.spark.sql import literal

QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|`[^`]*+`"""
PARAMETER = re.compile(rf"{QUOTED}|:(retry_rejects|prune|allow_shrink)\b")
STATEMENT = re.compile(rf"(?:\s|--.*+)*+((?:{QUOTED}|[^;])++);")


def split_script(script: str) -> list[str]:
    """The statements of a job.sql, without the comments above them."""
    return STATEMENT.findall(script)


def bound(sql: str, parameters: dict[str, str]) -> str:
    """The statement with values for its markers, for an engine that cannot bind them."""
    return PARAMETER.sub(lambda found: literal(parameters[found[1]]) if found[1] else found[0], sql)


def python_flags(parameters: dict[str, str]) -> list[str]:
    return [f"--{key.replace('_', '-')}={value}" for key, value in parameters.items()]


def job_parameters(
    retry_rejects: bool = False, prune: bool = False, allow_shrink: bool = False
) -> dict[str, str]:
    flags = {"retry_rejects": retry_rejects, "prune": prune, "allow_shrink": allow_shrink}
    return {name: str(value).lower() for name, value in flags.items()}
