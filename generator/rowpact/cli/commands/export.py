from pathlib import Path

import click

from rowpact.cli.options import echo_json, json_option, spec_argument
from rowpact.console.errors import WrongCall, require


@click.group("export")
def command() -> None:
    """Write a spec's contract in another format.

    \b
    rowpact export odcs specs/reviews.yaml > reviews.odcs.yaml
    """


@command.command("odcs")
@spec_argument
@click.option("--target", "-t", help="List only this target as a server.")
@click.option("--contract-version", default="1.0.0", help="The contract's own version: 1.0.0.")
@json_option
def odcs(spec: Path | None, target: str | None, contract_version: str, as_json: bool) -> None:
    """Print the output's contract in the Open Data Contract Standard.

    \b
    rowpact export odcs specs/reviews.yaml > reviews.odcs.yaml
    rowpact export odcs --target prod --contract-version 2.0.0 --json
    """
    require("odcs")
    from rowpact.cli.project import load_jobs
    from rowpact.workbench.odcs.exporting import export_contract

    jobs = load_jobs([spec] if spec else [], target)
    if len({job.name for job in jobs}) > 1:
        raise WrongCall(f"name one spec, such as {jobs[0].spec_path}")
    contract = export_contract(jobs, contract_version)
    if as_json:
        echo_json(contract.model_dump(by_alias=True, exclude_none=True))
    else:
        click.echo(contract.to_yaml(), nl=False)
