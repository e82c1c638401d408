import sys
from pathlib import Path

import click

from rowpact.cli.commands.preview import input_option
from rowpact.cli.options import (
    ask_again_option,
    echo_json,
    json_option,
    spec_argument,
    target_option,
    var_option,
)
from rowpact.console.errors import WrongCall, require

PRICE = click.FloatRange(0, 1e9)


@click.command("plan")
@spec_argument
@target_option
@var_option
@input_option
@click.option(
    "--tokenizer", help="A KerasNLP preset or .keras file to count a remote model's tokens."
)
@click.option("--price-in", type=PRICE, help="For a million input tokens, over the spec's `price`.")
@click.option(
    "--price-out", type=PRICE, help="For a million output tokens, over the spec's `price`."
)
@click.option("--retry-rejects", is_flag=True, help="Plan a run with this flag.")
@ask_again_option
@json_option
def command(
    spec: Path | None,
    target: str | None,
    variables: tuple[str, ...],
    file: Path | None,
    tokenizer: str | None,
    price_in: float | None,
    price_out: float | None,
    retry_rejects: bool,
    ask_again: tuple[str, ...],
    as_json: bool,
) -> None:
    """Count the calls, tokens and GPU memory of the next run.

    It calls no model and writes nothing. It exits 1 if the run is certain to fail.

    \b
    rowpact plan specs/reviews.yaml --target local
    rowpact plan --target prod --input export.csv --price-in 0.5 --price-out 1.5
    """
    from rowpact.cli.project import load_job
    from rowpact.cli.variables import with_vars
    from rowpact.console.progress import progress_display
    from rowpact.platforms.stand_in import keras_model
    from rowpact.runtime.core.cost import Price
    from rowpact.workbench.planning.calls import Planner
    from rowpact.workbench.planning.report import plan_report, show_plan
    from rowpact.workbench.trial.keys import with_identity
    from rowpact.workbench.trial.models import extras_for, own_models
    from rowpact.workbench.trial.rows import limited_rows

    job, _ = load_job(spec, target)
    job = with_vars(job, variables, reads_source=not file).asking_again(ask_again)
    generates = any(step.format != "vector" for step in job.steps)
    if (price_in is None) != (price_out is None) and (generates or price_in is None):
        raise WrongCall("a cost needs both --price-in and --price-out")
    require(*(["keras"] if tokenizer else extras_for(own_models(job))))
    planner = Planner(job, keras_model(tokenizer) if tokenizer else None, retry_rejects)
    price = None if price_in is None else Price(price_in, price_out or 0)
    with progress_display() as display:
        display.add_task("Counting the calls and tokens", total=None)
        plan = with_identity(job, lambda: limited_rows(job, file), planner.plan)
    report = plan_report(job, plan, price)
    (echo_json if as_json else show_plan)(report)
    sys.exit(1 if report["stoppers"] else 0)
