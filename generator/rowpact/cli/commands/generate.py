import os
import sys
from pathlib import Path

import click

from rowpact.cli.options import echo_json, json_option, specs_argument


@click.command("generate")
@specs_argument
@click.option("--check", is_flag=True, help="Write nothing, and exit 1 if anything would change.")
@json_option
def command(specs: tuple[Path, ...], check: bool, as_json: bool) -> None:
    """Write each target's code to generated/<name>/<target>/.

    The modules that the targets share go to generated/_runtime/. When those
    change, every spec that uses them is generated again.

    \b
    rowpact generate
    rowpact generate specs/reviews.yaml --check
    """
    from rowpact.cli.generated import generate, pending_changes
    from rowpact.cli.project import load_jobs

    jobs = load_jobs(specs)
    changes = (pending_changes if check else generate)(jobs, whole_project=not specs)
    listed = {os.path.relpath(c.path): c.kind for c in changes} if check or as_json else {}
    if as_json:
        echo_json({"targets": [os.path.relpath(job.folder) for job in jobs], "changes": listed})
    elif check and changes:
        for path, kind in listed.items():
            click.echo(f"{kind:<8}{path}")
        click.echo("The generated code is out of date: run `rowpact generate`.")
    elif changes:
        for job in jobs:
            click.echo(os.path.relpath(job.folder))
        click.echo(f"Updated {len(changes)} file(s).")
    else:
        click.echo(f"Up to date: {len(jobs)} target(s).")
    sys.exit(1 if check and changes else 0)
