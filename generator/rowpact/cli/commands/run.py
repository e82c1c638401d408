from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from rowpact.cli.options import echo_json, json_option, target_option, verbose_option
from rowpact.console.errors import WrongCall

if TYPE_CHECKING:
    from rowpact.platforms.base import Launch
    from rowpact.runtime.core.summary import Summary


@click.command("run")
@click.argument("arguments", nargs=-1, metavar="[SPEC] [-- BEAM_FLAGS...]")
@target_option
@click.option("--retry-rejects", is_flag=True, help="Ask again where a recorded answer was bad.")
@click.option("--prune", is_flag=True, help="Delete the recorded answers that no row needs.")
@click.option("--allow-shrink", is_flag=True, help="Publish even if the source lost most rows.")
@click.option("--local", is_flag=True, help="Databricks: run the job on this machine.")
@click.option(
    "--input",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="With --local: the file that stands in for the source table.",
)
@click.option("--model", help="With --local: the KerasNLP preset or .keras file that answers.")
@click.option("--update", is_flag=True, help="Dataflow: replace the running streaming job.")
@click.option("--drain", is_flag=True, help="Dataflow: finish the work in hand, then stop.")
@verbose_option
@json_option
def command(
    arguments: tuple[str, ...], target: str | None, verbose: bool, as_json: bool, **options: Any
) -> None:
    """Generate a target, then run it here, on Dataflow or on Databricks.

    \b
    rowpact run specs/reviews.yaml --target local
    rowpact run specs/reviews.yaml --target local -- --direct_num_workers=2
    rowpact run specs/reviews.yaml --target prod --local --input data/reviews.csv
    """
    from dataclasses import asdict

    from rowpact.runtime.core.summary import RunFailed, Summary

    try:
        result = _run(arguments, target, verbose, options)
    except Exception as error:
        if as_json:
            figures = error.figures if isinstance(error, RunFailed) else {}
            echo_json({"status": "failed", "cause": str(error), **figures})
        raise
    if as_json and isinstance(result, Summary):
        echo_json({"status": "succeeded", **result.figures()})
    elif as_json:
        echo_json({"status": "launched", **asdict(result)} if result else {})
    elif result:
        click.echo(result, err=isinstance(result, Summary))  # The output itself may be on stdout.


def _run(
    arguments: tuple[str, ...], target: str | None, verbose: bool, options: dict[str, Any]
) -> "Summary | Launch | None":
    from rowpact.cli.generated import generate
    from rowpact.cli.project import load_job
    from rowpact.platforms.base import RunOptions
    from rowpact.platforms.registry import capabilities_of, platform_of

    spec = Path(arguments[0]) if arguments and not arguments[0].startswith("-") else None
    flags = arguments[1:] if spec else arguments
    job, jobs = load_job(spec, target)
    honoured = capabilities_of(job).run_options
    for name, value in options.items():
        if value and name not in honoured:
            raise WrongCall(f"--{name.replace('_', '-')} does not apply to `{job.target_name}`")
    if flags and ("beam_flags" not in honoured or not flags[0].startswith("--")):
        raise WrongCall(f"unexpected argument `{flags[0]}`")
    generate(jobs)
    return platform_of(job).run(job, RunOptions(verbose=verbose, beam_flags=flags, **options))
