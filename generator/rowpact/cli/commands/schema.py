import click

from rowpact.cli.options import echo_json


@click.command("schema")
def command() -> None:
    """Print the spec's JSON Schema, for completion in editors.

    \b
    rowpact schema > rowpact.schema.json
    """
    from rowpact.platforms.registry import spec_model
    from rowpact.spec.model import spec_schema

    echo_json(spec_schema(spec_model()))
