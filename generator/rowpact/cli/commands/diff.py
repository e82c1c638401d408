import sys
from pathlib import Path

import click

from rowpact.cli.options import echo_json, json_option, specs_argument
from rowpact.console.errors import WrongCall


@click.command("diff")
@click.argument("ref", default="HEAD")
@specs_argument
@click.option("--markdown", is_flag=True, help="Report as Markdown, for a pull request.")
@click.option("--fail-on-cost", is_flag=True, help="Also exit 1 if answers would be bought again.")
@json_option
def command(
    ref: str, specs: tuple[Path, ...], markdown: bool, fail_on_cost: bool, as_json: bool
) -> None:
    """Show what a change breaks, what will be asked again, and what that costs.

    It compares the specs with those at a git ref, HEAD unless given. It exits 1 if a change is breaking.

    \b
    rowpact diff
    rowpact diff origin/main --markdown --fail-on-cost
    rowpact diff v1.2 specs/reviews.yaml
    """
    from rowpact.cli.project import load_jobs
    from rowpact.workbench.changes import report
    from rowpact.workbench.changes.history import jobs_at

    if Path(ref).is_file():
        ref, specs = "HEAD", (Path(ref), *specs)
    jobs = load_jobs(specs)
    if len(roots := {job.root for job in jobs}) > 1:
        raise WrongCall("these specs belong to different projects: compare one at a time")
    old = jobs_at(ref, roots.pop(), {job.spec_path for job in jobs} if specs else None)
    diffs = report.compare(old, jobs)
    if as_json:
        echo_json(report.diff_json(diffs, ref))
    elif markdown:
        click.echo(report.diff_markdown(diffs, ref))
    else:
        report.show_diff(diffs, ref)
    if fail_on_cost and (steps := report.bought_again(diffs)):
        names = ", ".join(dict.fromkeys(step.asking.step for step in steps))
        raise click.ClickException(
            f"the recorded answers of {names} would be bought again, and --fail-on-cost is set. "
            "A step with `on_change: keep` keeps those that it can"
        )
    sys.exit(1 if report.breaking_count(diffs) else 0)
