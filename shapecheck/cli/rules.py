"""`shapecheck rules`."""

import shlex

import click

from shapecheck.cli import catalogue
from shapecheck.cli.output import COLOURS
from shapecheck.core.base.errors import ContractError, suggestion
from shapecheck.core.base.rules import Rule
from shapecheck.core.base.text import counted, printable
from shapecheck.core.contracts import registry
from shapecheck.standins import installation
from shapecheck.triton.rules import RULES


@click.command()
@click.argument("kernel", required=False)
def rules(kernel: str | None) -> None:
    """List the functions that have contracts, or the rules of one. The end of its name is enough."""
    installation.load_contracts()
    if kernel is None:
        width = max(map(len, registry.names()))
        for name in [*registry.names(), catalogue.TRITON]:
            click.echo(f"{name:{width}}  {counted(len(_rules_of(name)), 'rule')}")
        return
    exact = [registry.canonical(kernel)] if _rules_of(kernel) or registry.contracts_for(kernel) else []
    names = exact or [name for name in registry.names() if name.endswith(f".{kernel}")]
    if not names:
        if kernel in (entries := catalogue.entries()) or any(kernel in each.rule.messages for each in entries.values()):
            raise ContractError(f"{kernel!r} is no kernel; try: shapecheck explain {shlex.quote(kernel)}")
        known = [spelling for name in registry.names() for spelling in (name, name.rpartition(".")[2])]
        raise ContractError(f"no contract is known for {kernel!r}{suggestion(kernel, known, 0.5)}")
    for name in names:
        _show(name)


def _rules_of(name: str) -> list[Rule]:
    if name == catalogue.TRITON:
        return list(RULES)
    return list({rule.name: rule for contract in registry.contracts_for(name) for rule in contract.rules}.values())


def _show(name: str) -> None:
    click.secho(name, bold=True)
    for contract in registry.contracts_for(name):
        for parameter, spec in contract.declaration.specs.items():
            click.echo(f"  {parameter}: {spec.text.replace('[Any, ', '[Array, ')}")
    for rule in sorted(_rules_of(name), key=lambda rule: rule.level):
        label = click.style(f"{rule.level}[{printable(rule.name)}]", fg=COLOURS[rule.level])
        click.echo(f"\n{label}: {printable(rule.reason)}")
        for key, text in (("help", rule.hint), ("basis", rule.source)):
            if text:
                click.echo(f"  {key}: {printable(text)}")
