from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

import click

from rowpact.cli.options import echo_json, json_option, spec_argument, target_option, var_option

if TYPE_CHECKING:
    from rowpact.platforms.base import Finding

STYLES = {"ok": "green", "warning": "yellow", "failed": "bold red", "unchecked": "cyan"}


@click.command("doctor")
@spec_argument
@target_option
@var_option
@click.option("--no-calls", is_flag=True, help="Ask no model, and start no warehouse.")
@json_option
def command(
    spec: Path | None, target: str | None, variables: tuple[str, ...], no_calls: bool, as_json: bool
) -> None:
    """Check what a run needs, with your own credentials, and print a fix for each failure.

    It changes nothing. It asks each step's model about one made-up row, and that call is billed.

    \b
    rowpact doctor specs/reviews.yaml --target prod
    rowpact doctor specs/reviews.yaml --target prod --no-calls --json
    """
    from rowpact.cli.project import load_job
    from rowpact.cli.variables import with_vars
    from rowpact.console.progress import progress_display
    from rowpact.platforms.registry import platform_of

    job, _ = load_job(spec, target)
    job = with_vars(job, variables)
    with progress_display() as display:
        display.add_task(f"Checking {job.target_name}", total=None)
        findings = platform_of(job).doctor(job, calls=not no_calls)
    has_failed = any(finding.status == "failed" for finding in findings)
    if as_json:
        checks = [finding._asdict() for finding in findings]
        echo_json(
            {"spec": job.name, "target": job.target_name, "ok": not has_failed, "checks": checks}
        )
    else:
        _show(findings)
    if has_failed:
        raise click.exceptions.Exit(1)


def _show(findings: "list[Finding]") -> None:
    from rowpact.console.terminal import plain, show

    for subject, status, detail, fix in findings:
        show(plain("") + plain(f"{status:<10}", STYLES[status]) + plain(f"{subject}: {detail}"))
        if fix:
            show(f"{'':<10}Fix: {fix}")
    counts = Counter(finding.status for finding in findings)
    show(
        "",
        f"{counts['ok']} ok, {counts['warning']} with a warning, {counts['failed']} failed, "
        f"{counts['unchecked']} could not be checked",
    )
