import sys
from pathlib import Path

import click

from rowpact.cli.options import echo_json, json_option, specs_argument, verbose_option
from rowpact.console.errors import require


@click.command("smoke")
@specs_argument
@click.option("--target", "-t", help="Only the targets of this name.")
@verbose_option
@json_option
def command(specs: tuple[Path, ...], target: str | None, verbose: bool, as_json: bool) -> None:
    """Run the generated code on a few rows, with no account and no weights.

    It generates into a temporary folder, and never touches a sink or a ledger.

    \b
    rowpact smoke
    rowpact smoke specs/reviews.yaml --target prod
    """
    from rowpact.cli.project import load_jobs
    from rowpact.platforms.registry import capabilities_of, platform_of
    from rowpact.runtime.core.engine import RunStopped
    from rowpact.workbench.smoke import broken_promises

    jobs = load_jobs(specs, target)
    require(*sorted({extra for job in jobs for extra in capabilities_of(job).smoke_extras}))
    report = []
    for job in jobs:
        counts = {}
        try:
            outcome = platform_of(job).smoke(job, verbose)
            failures = list(broken_promises(job, outcome))
            counts = {"rows_out": len(outcome.output), "rejected": len(outcome.rejects)}
        except RunStopped as error:
            failures = [str(error)]
        report.append({"spec": job.name, "target": job.target_name, **counts, "failures": failures})
        if not as_json:
            detail = "; ".join(failures) or "{rows_out} rows out, {rejected} rejected".format(
                **counts
            )
            click.echo(f"{'FAIL' if failures else 'ok':<5}{job.name}/{job.target_name}: {detail}")
    if as_json:
        echo_json(report)
    sys.exit(1 if any(entry["failures"] for entry in report) else 0)
