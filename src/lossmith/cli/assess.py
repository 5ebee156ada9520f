"""`lossmith evaluate` and `lossmith compare`."""

from typing import Annotated

import lossmith as ls
from lossmith.cli.modelling import Curve, Penalised
from lossmith.cli.options import (
    File,
    Formula,
    Hypothesis,
    ModelFile,
    Parameters,
    Reading,
    Rows,
    given_only,
    items,
    option,
    require_outputs,
)
from lossmith.cli.output import AsJson, present

Level = Annotated[
    float | None, option("Scores", "LEVEL", "Of the intervals whose coverage is scored; 0.9 if not given.")
]
Report = Annotated[str | None, option("Results", "PATH", "Write an HTML page with checks and plots.")]


def evaluate(
    model: ModelFile,
    file: File,
    *,
    level: Level = None,
    report: Report = None,
    reading: Reading,
    as_json: AsJson = False,
) -> None:
    """Score a saved model on rows that include the response."""
    require_outputs([report], model, file)
    from lossmith.model.reading import wanted_by
    from lossmith.tables.opening import as_table

    fitted = ls.load(model)
    table = as_table(reading.source(file), wanted_by(fitted.model, scored=True))
    scores = fitted.evaluate(table, **given_only(level=level))
    if report:
        fitted.report(report, table)
    present(scores, as_json)


def compare(
    file: File,
    formula: Formula,
    *,
    families: Annotated[
        list[str] | None,
        option("Model", "NAMES", "The candidates; else those that suit the response.", "--families", "--family"),
    ] = None,
    versus: Annotated[list[str] | None, option("Model", "FORMULA", "Another formula to rank beside the first.")] = None,
    parameters: Parameters,
    hypothesis: Hypothesis = None,
    rows: Rows,
    folds: Annotated[int | None, option("Scores", "COUNT", "Of the cross-validation; 5 if not given.")] = None,
    group: Annotated[str | None, option("Scores", "COLUMN", "Rows with the same value stay in one fold.")] = None,
    time: Annotated[str | None, option("Scores", "COLUMN", "Score each fold by a fit to earlier rows.")] = None,
    seed: Annotated[int | None, option("Scores", "NUMBER", "For the folds.", min=0)] = None,
    level: Level = None,
    save: Annotated[str | None, option("Results", "PATH", "Save the chosen model, fitted to all rows.")] = None,
    report: Report = None,
    penalised: Penalised,
    curve: Curve,
    reading: Reading,
    as_json: AsJson = False,
) -> None:
    """Rank noise assumptions by their loss on held-out rows, and say which the data support."""
    require_outputs([save, report], file)
    from lossmith.tables.opening import table_for

    options = parameters.arguments() | curve.arguments() | given_only(penalty=penalised.chosen(), hypothesis=hypothesis)
    options |= given_only(folds=folds, group=group, time=time, seed=seed, level=level)
    table = table_for(reading.source(file), formula, versus, options, vars(rows))
    formulas = [formula, *versus] if versus else formula
    ranking = ls.compare(formulas, table, items(families) or None, **options | rows.arguments(table))
    if save:
        ranking.best.save(save)
    if report:
        ranking.report(report)
    present(ranking, as_json)
