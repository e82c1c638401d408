from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from rowpact.cli.options import echo_json, json_option, spec_argument, target_option
from rowpact.console.errors import WrongCall

if TYPE_CHECKING:
    from rowpact.job.job import Job
    from rowpact.platforms.base import Endpoints

yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask first.")


@click.group("endpoint")
def command() -> None:
    """Create, measure and delete a Databricks target's serving endpoints.

    \b
    rowpact endpoint create specs/tickets.yaml --target prod
    rowpact endpoint measure specs/tickets.yaml --target prod --deadline 4
    rowpact endpoint delete specs/tickets.yaml --target prod
    """


@command.command()
@spec_argument
@target_option
@yes_option
def create(spec: Path | None, target: str | None, yes: bool) -> None:
    """Start each endpoint that has `provisioned`. It is billed by the hour until deleted."""
    _, endpoints = _load(spec, target)
    endpoints.create(partial(_confirm, yes=yes))


@command.command()
@spec_argument
@target_option
@yes_option
def delete(spec: Path | None, target: str | None, yes: bool) -> None:
    """Delete the endpoints that `create` started."""
    _, endpoints = _load(spec, target)
    endpoints.delete(partial(_confirm, yes=yes))


@command.command()
@spec_argument
@target_option
@click.option(
    "--rows", type=click.IntRange(1), default=1000, show_default=True, help="The sample's size."
)
@click.option(
    "--deadline",
    type=click.FloatRange(0.01, 10_000),
    metavar="HOURS",
    help="Suggest a size for this.",
)
@json_option
def measure(
    spec: Path | None, target: str | None, rows: int, deadline: float | None, as_json: bool
) -> None:
    """Time the job on a sample of its source. The calls are billed, and nothing is written."""
    job, endpoints = _load(spec, target)
    if rows > job.target.max_calls:
        raise WrongCall(f"--rows is over the target's max_calls of {job.target.max_calls}")
    report = endpoints.measure(rows, deadline)
    if as_json:
        echo_json(report)
        return
    click.echo(
        "{rows:,} rows in {seconds:,.1f} s: {rows_per_second:,.1f} a second".format(**report)
    )
    click.echo("All {source_rows:,} rows would take {hours:,.2f} hours".format(**report))
    for name, sizes in report["sizes"].items():
        size = ", ".join(f"{unit}: {amount}" for unit, amount in sizes.items())
        advice = (
            f"{size}, rounded up to a size that the model is sold in"
            if size
            else "it has no size to change"
        )
        click.echo(f"{name}, for {deadline:g} hours: {advice}")


def _load(spec: Path | None, target: str | None) -> "tuple[Job, Endpoints]":
    from rowpact.cli.project import load_job
    from rowpact.platforms.registry import platform_of

    job, _ = load_job(spec, target)
    if not (endpoints := platform_of(job).endpoints(job)):
        raise WrongCall(f"`{job.target_name}` has no serving endpoints to manage")
    return job, endpoints


def _confirm(question: str, yes: bool) -> None:
    if not yes:
        click.confirm(question, abort=True, err=True)
