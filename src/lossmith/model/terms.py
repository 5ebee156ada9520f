"""The smooths, group effects and penalty path of a fitted model, as tables and as text."""

from __future__ import annotations

import math
import numbers
from typing import Any, cast

import numpy as np
import pandas as pd
import scipy.special

from lossmith.arrays import Array
from lossmith.errors import InputError, listed, unknown
from lossmith.hypotheses.additive import AdditivePredictors, GroupTerm, Term
from lossmith.hypotheses.formulas.features import Arithmetic, Plain, Scalar
from lossmith.hypotheses.path import Path, PenalisedPredictors
from lossmith.hypotheses.smooths import Groups, Smooth
from lossmith.model.fitted import Model
from lossmith.model.inference.propagation import critical_value

_MAX_POINTS = 1_000
_CHOSEN_BY = {"cv": "cross-validation", "1se": "the one-standard-error rule", "aic": "AIC", "bic": "BIC"}


def terms_in(model: Model) -> tuple[Term, ...]:
    return model.predictors.terms if isinstance(model.predictors, AdditivePredictors) else ()


def _path_in(model: Model) -> Path | None:
    return model.predictors.path if isinstance(model.predictors, PenalisedPredictors | AdditivePredictors) else None


def term_table(model: Model) -> pd.DataFrame:
    """A row per curve, surface and set of group effects, indexed by parameter and term."""
    terms = terms_in(model)
    index = [[model.family.parameters[term.predictor].name for term in terms], [term.label for term in terms]]
    columns = {
        "edf": [term.degrees for term in terms],
        "most": [term.most for term in terms],
        "statistic": [term.statistic for term in terms],
        "p_value": [scipy.special.chdtrc(term.rank, term.statistic) for term in terms],
        "std": [term.std if isinstance(term, GroupTerm) else math.nan for term in terms],
    }
    return pd.DataFrame(columns, index=pd.MultiIndex.from_arrays(index, names=["parameter", "term"]))


def _plain_names(model: Model, k: int) -> list[str]:
    names = model.predictors.names(k)
    curves = [term for term in terms_in(model) if term.predictor == k and not isinstance(term, GroupTerm)]
    return names[: len(names) - sum(term.stop - term.start for term in curves)]


def shown_names(model: Model, k: int) -> list[str]:
    """The coefficients of predictor k that are worth a line: not a spline's, nor one that a penalty has made zero."""
    names = _plain_names(model, k)
    if _path_in(model) is None:
        return names
    return [name for name, value in zip(names, model.predictors.coefficients(k), strict=False) if value]


def penalty_lines(model: Model) -> list[tuple[str, str]]:
    """Labelled lines on the penalty and the degrees of freedom; none for a plain fit."""
    if not model.predictors.is_penalised:
        return []
    words = f"{model.degrees_of_freedom:.2f} effective degrees of freedom"
    if (path := _path_in(model)) is None:
        return [("Smoothing", f"by marginal likelihood, leaving {words}")]
    values = np.concatenate([model.predictors.coefficients(k) for k in model.predictors.spans])
    chosen = f", chosen by {_CHOSEN_BY[path.penalty.choose]}" if len(path.strengths) > 1 else ""
    zeros = f"; {np.sum(values == 0):,} coefficients are zero and not shown" if not values.all() else ""
    return [("Penalty", f"{path.penalty.name} of strength {path.strength:.4g}{chosen}, leaving {words}{zeros}")]


def path_of(model: Model) -> Path:
    if (path := _path_in(model)) is None:
        raise InputError("This fit has no path of penalties. Fit with penalty='lasso', 'ridge' or 'elastic_net'.")
    return path


def path_table(model: Model) -> pd.DataFrame:
    path = path_of(model)
    columns = {
        "nonzero": path.nonzero,
        "edf": path.degrees,
        "loss": path.losses,
        "held_out": path.held_out,
        "held_out_error": path.held_out_errors,
        "chosen": np.arange(len(path.strengths)) == path.chosen,
    }
    return pd.DataFrame(columns, index=pd.Index(path.strengths, name="strength"))


def coefficient_path(model: Model) -> pd.DataFrame:
    path = path_of(model)
    if path.coefficients is None:
        raise InputError("A saved or pickled fit keeps the coefficients of the chosen strength only. Fit it again.")
    parameters = model.family.parameters
    names = [(parameters[k].name, name) for k in model.predictors.spans for name in _plain_names(model, k)]
    columns = pd.MultiIndex.from_tuples(names[: path.coefficients.shape[1]], names=["parameter", "name"])
    return pd.DataFrame(path.coefficients, index=pd.Index(path.strengths, name="strength"), columns=columns)


def term_rows(model: Model, k: int) -> list[tuple[str, ...]]:
    """Headings and a line of text for each smooth and grouping of predictor k; nothing if it has none."""
    rows: list[tuple[str, ...]] = []
    for term in terms_in(model):
        if term.predictor == k:
            p = scipy.special.chdtrc(term.rank, term.statistic)
            test = ("-", "-") if math.isnan(p) else (f"{term.statistic:.2f}", "<0.0001" if p < 1e-4 else f"{p:.4f}")
            std = f"{term.std:.4g}" if isinstance(term, GroupTerm) else ""
            rows.append((term.label, f"{term.degrees:.2f}", f"{term.most}", *test, std, ""))
    return [("", "edf", "of", "chi-square", "p-value", "std" * any(r[5] for r in rows), ""), *rows] if rows else []


def effect_table(model: Model, label: str, parameter: str | None, level: float, points: int) -> pd.DataFrame:
    """What one term adds to its predictor, with a pointwise band: along a grid, or for each group."""
    term, predictors = _term_named(model, label, parameter), cast(AdditivePredictors, model.predictors)
    feature, estimates = predictors.feature(term), predictors.estimates(term)
    places: dict[str, Any]
    if isinstance(term, GroupTerm):
        factor = cast(Groups, feature).factor
        places, effects, errors = {factor.columns[0]: factor.levels}, estimates, term.errors
    else:
        smooth, span = cast(Smooth, feature), predictors.span(term)
        grid = _grid(smooth, points)
        places = dict(map(_axis, (margin.inner for margin in smooth.margins), grid))
        splines = smooth.curve_at(grid)
        effects, errors = splines @ estimates, np.full(splines.shape[0], np.nan)
        if model.uncertainty is not None:
            errors = np.sqrt(np.abs((splines * (splines @ model.uncertainty.covariance[span, span])).sum(axis=1)))
    margin = critical_value(level) * errors
    columns = {"effect": effects, "std_error": errors, "lower": effects - margin, "upper": effects + margin}
    return pd.DataFrame(columns, index=pd.DataFrame(places).set_index(list(places)).index)


def _term_named(model: Model, label: str, parameter: str | None) -> Term:
    names = [p.name for p in model.family.parameters]
    if parameter is not None and parameter not in names:
        raise unknown("parameter", parameter, names)
    terms = [term for term in terms_in(model) if parameter in (None, names[term.predictor])]
    if not terms:
        raise InputError(f"{parameter or 'The model'} has no s(), te() or re() term.")
    for term in terms:
        if term.label.replace(" ", "") == str(label).replace(" ", ""):
            return term
    predictors = cast(AdditivePredictors, model.predictors)
    using = [term for term in terms if label in predictors.feature(term).columns]
    if len({term.label for term in using}) == 1:
        return using[0]
    raise InputError(f"There is no term {label!r}. Choose from {listed(dict.fromkeys(term.label for term in terms))}.")


def _grid(smooth: Smooth, points: int) -> list[Array]:
    if not isinstance(points, numbers.Integral) or not 2 <= points <= _MAX_POINTS:
        raise InputError(f"points must be a whole number from 2 to {_MAX_POINTS:,}, not {points!r}.")
    axes = (np.linspace(margin.knots[0], margin.knots[-1], points) for margin in smooth.margins)
    return [axis.ravel() for axis in np.meshgrid(*axes, indexing="ij")]


def _axis(feature: Scalar, values: Array) -> tuple[str, Any]:
    if isinstance(feature, Plain):
        return feature.name, pd.to_datetime(values, unit="D") if feature.is_date else values
    return feature.label if isinstance(feature, Arithmetic) else f"{feature.columns[0]}, standardised", values
