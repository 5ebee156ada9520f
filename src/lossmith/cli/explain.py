"""`lossmith derive` and `lossmith families`."""

from typing import Annotated, Any

import typer

import lossmith as ls
from lossmith.cli.modelling import Own
from lossmith.cli.options import Parameters, items, option
from lossmith.cli.output import AsJson, present, show, show_json
from lossmith.errors import InputError, unknown

_FORMATS = ("text", "latex", "markdown", "html")


def derive(
    family: Annotated[str | None, typer.Argument(metavar="[FAMILY]", help="Such as gaussian.")] = None,
    *,
    estimate: Annotated[
        list[str] | None, option("Model", "NAMES", "The parameters that are estimated; else the first: mu,sigma.")
    ] = None,
    held: Parameters,
    penalty: Annotated[str | None, option("Model", "NAME", "Add the prior behind ridge, lasso or elastic_net.")] = None,
    own: Own,
    code: Annotated[
        str | None, option("Output", "LIBRARY", "Print the loss as a function for numpy, torch or jax.")
    ] = None,
    format_: Annotated[str, option("Output", "FORMAT", "text, latex, markdown or html.", "--format")] = "text",
    as_json: AsJson = False,
) -> None:
    """Show each step from a family to its loss or, with --loss, what a loss assumes."""
    if format_ not in _FORMATS:
        raise unknown("format", format_, _FORMATS)
    if family is None and own.loss is None and own.log_density is None:
        raise InputError("Name a family, as in 'lossmith derive gaussian', or give --loss or --log-density.")
    own.check(family)
    values = held.arguments()
    if own.loss is not None and not (code or estimate or penalty or values):
        argument: Any = ls.explain_loss(own.loss, support=own.support)
    else:
        argument = ls.derive(own.family(family), items(estimate) or None, penalty=penalty, **values)
    if code and as_json:
        show_json(argument.as_dict() | {"code": argument.code(code)})
    elif code:
        show(argument.code(code).rstrip())
    elif as_json or format_ == "text":
        present(argument, as_json)
    else:
        show(getattr(argument, format_)())


def families(
    names: Annotated[list[str] | None, typer.Argument(metavar="[NAME]...", help="Only these.")] = None,
    *,
    as_json: AsJson = False,
) -> None:
    """List the families: support, parameters, implied loss and when to use each."""
    from lossmith.families.registry import family_named, registered_families

    described = [_described(family) for family in (map(family_named, names) if names else registered_families())]
    if as_json:
        show_json(described)
        return
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table("family", "response", "implied loss", "use it for", box=None, padding=(0, 2, 1, 0), pad_edge=False)
    table.columns[0].no_wrap = True
    for row in described:
        heading = Text.assemble((row["name"], "bold"), f"\n({', '.join(row['parameters'])})")
        table.add_row(heading, *(Text(row[key]) for key in ("support", "loss", "about")))
    Console().print(table)


def _described(family: "ls.Family") -> dict[str, Any]:
    return {
        "name": family.name,
        "support": family.support,
        "parameters": family.options,
        "links": {p.option: p.link for p in family.parameters if p.option},
        "loss": ls.derive(family).name,
        "about": family.about,
    }
