from pathlib import Path

import click

from rowpact.cli.options import SPEC_PATH, echo_json, json_option, spec_argument, target_option
from rowpact.console.errors import WrongCall, require


@click.group("export")
def command() -> None:
    """Write a spec's contract in another format, or a target as a folder of its own.

    \b
    rowpact export folder specs/reviews.yaml --target local ../reviews
    rowpact export odcs specs/reviews.yaml > reviews.odcs.yaml
    """


@command.command("folder")
@click.argument("spec", type=SPEC_PATH)
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@target_option
@json_option
def folder(spec: Path, folder: Path, target: str | None, as_json: bool) -> None:
    """Write a target's code with its own copy of the runtime, to ship it elsewhere.

    Exporting again updates the folder. Files that rowpact did not write there,
    or that were edited since, are never replaced. Data and weights are not copied.

    \b
    rowpact export folder specs/reviews.yaml --target local ../reviews
    """
    from rowpact.cli.generated import export
    from rowpact.cli.project import load_job

    job, _ = load_job(spec, target)
    changes = export(job, folder)
    if as_json:
        echo_json({"folder": str(folder), "changes": {str(c.path): c.kind for c in changes}})
    else:
        click.echo(f"Exported {job.name}/{job.target_name} to {folder}.")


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
