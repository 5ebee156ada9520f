"""`lossmith fit`."""

from typing import Annotated, Any

import lossmith as ls
from lossmith.cli.options import File, Formula, Parameters, Rows, option
from lossmith.cli.output import AsJson, show, show_json


def fit(
    file: File,
    formula: Formula,
    *,
    family: Annotated[str, option("Model", "NAME", "The noise to assume; gaussian unless given.")] = "gaussian",
    parameters: Parameters,
    rows: Rows,
    as_json: AsJson = False,
) -> None:
    """Fit a model, and print the assumption, the loss that it implies and the coefficients."""
    from lossmith.families.registry import family_named
    from lossmith.tables.table import as_table

    chosen, table = family_named(family), as_table(file)
    options = parameters.arguments() | rows.arguments(table) | {"link": parameters.links(chosen.options[0])}
    fitted = ls.fit(formula, table, chosen, **options)
    if as_json:
        show_json(describe(fitted))
    else:
        show(fitted)


def describe(fitted: "ls.Fit") -> dict[str, Any]:
    model = fitted.model
    return {
        "formula": model.recipe.formula,
        "family": fitted.family.name,
        "rows": model.rows,
        "log_likelihood": fitted.log_likelihood,
        "aic": fitted.aic,
        "bic": fitted.bic,
        "coefficients": fitted.coefficients,
        "std_errors": fitted.std_errors() if model.uncertainty else None,
        "notes": fitted.notes,
    }
