from pathlib import Path

import click

from rowpact.cli.options import echo_json, json_option, spec_argument, target_option


@click.command("runs")
@spec_argument
@target_option
@click.option("--last", "-n", type=click.IntRange(1), default=20, help="How many runs: 20.")
@json_option
def command(spec: Path | None, target: str | None, last: int, as_json: bool) -> None:
    """Show the latest runs, with their cost and their rejects.

    \b
    rowpact runs specs/nightly.yaml --target prod
    rowpact runs --target prod --last 1 --json
    """
    from rowpact.cli.project import load_job
    from rowpact.platforms.registry import platform_of
    from rowpact.workbench.runs import show_runs

    job, _ = load_job(spec, target)
    records = platform_of(job).runs(job, last)
    if as_json:
        echo_json({"runs": [record.figures() for record in records]})
    else:
        show_runs(job, records)
