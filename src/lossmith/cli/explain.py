"""`lossmith derive` and `lossmith families`."""

from typing import Annotated, Any

import typer

import lossmith as ls
from lossmith.cli.modelling import Own
from lossmith.cli.options import Parameters, items, option
from lossmith.cli.output import AsJson, present, show, show_json
from lossmith.errors import InputError, listed, unknown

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
    from lossmith.families.listing import MODIFIERS_NOTE, catalogue_rows
    from lossmith.families.registry import family_named

    chosen = {family_named(name).name for name in names or []}
    rows = [row for row in catalogue_rows() if not chosen or row["name"] in chosen]
    if modified := chosen - {row["name"] for row in rows}:
        raise InputError(f"{listed(sorted(modified))} is made from another family. See 'lossmith derive' for its loss.")
    if as_json:
        show_json(rows)
        return
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 2))
    for row in rows:
        aliases = f" (also {', '.join(row['aliases'])})" if row["aliases"] else ""
        facts = f"response: {row['support']}\nparameters: {row['parameters']}\nloss: {row['loss']}"
        table.add_row(Text(row["name"], "bold"), Text.assemble(row["use"], aliases, "\n", (facts, "dim"), "\n"))
    Console().print(table, Text(MODIFIERS_NOTE))
