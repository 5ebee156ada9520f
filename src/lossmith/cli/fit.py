"""`lossmith fit`."""

from typing import Annotated, Any

import lossmith as ls
from lossmith.cli.holdout import Holdout, without_new_levels
from lossmith.cli.modelling import Curve, Noise, Own, Penalised, Solving
from lossmith.cli.options import (
    File,
    Formula,
    Hypothesis,
    Parameters,
    Reading,
    Rows,
    given_only,
    option,
    require_outputs,
)
from lossmith.cli.output import AsJson, show, show_json


def fit(
    file: File,
    formula: Formula,
    *,
    noise: Noise,
    parameters: Parameters,
    hypothesis: Hypothesis = None,
    seed: Annotated[int | None, option("Model", "NUMBER", "For all that is random, such as a split.", min=0)] = None,
    rows: Rows,
    errors: Annotated[str | None, option("Results", "KIND", "Standard errors: observed, robust, HC1 or HC3.")] = None,
    cluster: Annotated[str | None, option("Results", "COLUMN", "Standard errors for groups of dependent rows.")] = None,
    save: Annotated[str | None, option("Results", "PATH", "Save the model as JSON, for `lossmith predict`.")] = None,
    report: Annotated[str | None, option("Results", "PATH", "Write an HTML page with checks and plots.")] = None,
    holdout: Holdout,
    penalised: Penalised,
    curve: Curve,
    own: Own,
    solving: Solving,
    reading: Reading,
    as_json: AsJson = False,
) -> None:
    """Fit a model, and print the assumption, the loss that it implies and the coefficients."""
    require_outputs([save, report], file)
    from lossmith.model.inference.covariance import with_errors
    from lossmith.tables.opening import table_for

    family, options = noise.chosen(own), parameters.arguments() | curve.arguments()
    options |= given_only(link=noise.links(family), penalty=penalised.chosen(), solver=solving.chosen(), seed=seed)
    options |= given_only(hypothesis=hypothesis)
    table = table_for(reading.source(file), formula, options, vars(rows), vars(holdout), cluster)
    training, test = holdout.split(table, seed)
    fitted = ls.fit(formula, training, family, **options | rows.arguments(table))
    if errors or cluster:
        fitted = ls.Fit(with_errors(fitted.model, errors, cluster))
    test = None if test is None else without_new_levels(fitted.model, test)
    scores = {} if test is None else {"training": fitted.evaluate(), "held out": fitted.evaluate(test)}
    if save:
        fitted.save(save)
    if report:
        fitted.report(report, test)
    _present(fitted, scores, as_json)


def _present(fitted: "ls.Fit", scores: dict[str, Any], as_json: bool) -> None:
    from lossmith.assess.scores import side_by_side

    if as_json:
        show_json(_described(fitted) | {name.replace(" ", "_"): each.as_dict() for name, each in scores.items()})
    else:
        show(f"{fitted}\n\n{side_by_side(scores)}" if scores else fitted)


def _described(fitted: "ls.Fit") -> dict[str, Any]:
    from lossmith.hypotheses.additive import AdditivePredictors

    model = fitted.model
    described = {
        "formula": model.recipe.formula,
        "family": fitted.family.name,
        "loss": fitted.derivation.headline,
        "rows": model.rows,
        "log_likelihood": fitted.log_likelihood,
        "notes": fitted.notes,
    }
    if "hypothesis" in model.recipe.methods:  # which has no coefficients to show or to count
        return described
    described |= {
        "aic": fitted.aic,
        "bic": fitted.bic,
        "degrees_of_freedom": model.degrees_of_freedom,
        "coefficients": fitted.coefficients,
        "std_errors": fitted.std_errors() if model.uncertainty else None,
        "errors": model.uncertainty.method if model.uncertainty else None,
        "table": fitted.table().reset_index().to_dict("records"),
    }
    if isinstance(model.predictors, AdditivePredictors):
        described["smooths"] = fitted.smooths().reset_index().to_dict("records")
    return described
