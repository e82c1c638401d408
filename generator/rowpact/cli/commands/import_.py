from pathlib import Path

import click

from rowpact.cli.commands.preview import DATA_FILE
from rowpact.cli.options import echo_json, json_option
from rowpact.console.errors import require


@click.group("import")
def command() -> None:
    """Start a spec from a contract in another format.

    \b
    rowpact import odcs orders.odcs.yaml > specs/orders.yaml
    """


@command.command("odcs")
@click.argument("contract", type=DATA_FILE)
@click.option("--table", help="Which of the contract's tables. Optional if there is one.")
@json_option
def odcs(contract: Path, table: str | None, as_json: bool) -> None:
    """Print a spec whose input is a table of an ODCS 3 data contract.

    Each field or rule that a spec cannot hold is named on stderr.

    \b
    rowpact import odcs orders.odcs.yaml > specs/orders.yaml
    rowpact import odcs shop.odcs.yaml --table reviews
    """
    require("odcs")
    from dataclasses import asdict

    from rowpact.console.terminal import plain
    from rowpact.workbench.odcs.importing import import_contract
    from rowpact.workbench.odcs.spec_text import notes, spec_text

    imported = import_contract(contract, table)
    if as_json:
        echo_json({**asdict(imported), "spec": spec_text(imported)})
        return
    click.echo(spec_text(imported), nl=False)
    for note in notes(imported):
        click.echo(plain(note), err=True)
