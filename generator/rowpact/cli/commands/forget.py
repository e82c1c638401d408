from pathlib import Path

import click

from rowpact.cli.options import echo_json, json_option, spec_argument, target_option


@click.command("forget")
@spec_argument
@target_option
@click.option(
    "--key",
    "parts",
    multiple=True,
    required=True,
    metavar="COLUMN=VALUE",
    help="The key of a source row. Repeat it for each column of the key, and for further rows.",
)
@json_option
def command(spec: Path | None, target: str | None, parts: tuple[str, ...], as_json: bool) -> None:
    """Erase some rows from all that runs and evaluations have stored.

    It says what is left. If it is interrupted, run it again.

    \b
    rowpact forget specs/nightly.yaml --target prod --key id=42
    rowpact forget --target prod --key shop=a --key id=1 --key shop=a --key id=2
    """
    from rowpact.cli.project import load_job
    from rowpact.console.terminal import show, table
    from rowpact.workbench.forgetting import forget, parse_keys

    job, _ = load_job(spec, target)
    forgotten = forget(job, parse_keys(job, parts))
    if as_json:
        echo_json({"erased": forgotten.erased, "left": forgotten.left})
        return
    counts = ((place, f"{count:,}") for place, count in forgotten.erased.items())
    show(table(("place", "erased"), counts, figures_from=1), "", *forgotten.left)
