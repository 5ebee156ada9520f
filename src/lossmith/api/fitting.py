"""`fit`, `fit_arrays` and `load`."""

from __future__ import annotations

import dataclasses
import numbers
import os
from typing import Any

import numpy as np

from lossmith.api.bare import column_names
from lossmith.api.result import Fit
from lossmith.errors import InputError, warn
from lossmith.families.family import Family
from lossmith.families.registry import family_named
from lossmith.model.fitted import Model
from lossmith.model.fitting import fit_model
from lossmith.model.recipe import given_name, make_recipe
from lossmith.model.storage.file import load_model
from lossmith.tables.columns import as_matrix
from lossmith.tables.opening import table_for


def fit(formula: str, table: Any = None, family: str | Family = "gaussian", **options: Any) -> Fit:
    """Fit `formula` to `table` by maximum likelihood, assuming that the response follows `family`.

    `table` is a pandas, Polars or Arrow table, a dict of columns, or the path of a file. The options are:

    - each further parameter of the family (`sigma`, `nu`, ...): a formula such as "~ x", or a number to hold it at
    - `link`: the link of the first parameter, or a dict of links by parameter
    - `weights`: how many times each row counts; `offset`: added to the first parameter's predictor.
      Each is a column, an expression such as "log(exposure)", or an array.
    - `event` (1 observed, 0 right-censored), `censor_below`, `censor_above`, `upper` (the row means y < Y <= upper),
      `truncate_below`, `truncate_above`, and `trials` where the family has it: each as for `weights`, or a number
    - `penalty`, `solver`, `hypothesis`, `seed`: see `Lasso`, `GradientDescent` and `MLP`

    >>> rows = {"y": [1.1, 1.9, 3.2, 3.8], "x": [1, 2, 3, 4]}
    >>> round(fit("y ~ x", rows).coefficients["mu"]["x"], 2)
    0.94
    """
    if table is None:
        if "data" not in options:
            raise InputError('Give the rows to fit, as in fit("y ~ x", table). For arrays there is fit_arrays(X, y).')
        table = options.pop("data")  # as statsmodels and R call it
    recipe, arrays = make_recipe(formula, family, options)
    rows = table_for(table, formula, options)
    return announced(fit_model(recipe, rows.with_columns(arrays) if arrays else rows))


def fit_arrays(X: Any, y: Any, family: str | Family = "gaussian", *, intercept: bool = True, **options: Any) -> Fit:
    """Fit `y` to the columns of `X`, which are named x0, x1, ... Intercepts are added.

    `X` is a dense array of either order, which is not copied, or a SciPy sparse matrix. A further parameter takes
    a matrix of its own (`sigma=Z`) or a number. `weights` and `offset` are arrays, and `y` is a matrix where the
    family has several responses. The rest is as for `fit`.
    """
    if not isinstance(intercept, numbers.Integral | np.bool_) or intercept not in (0, 1):
        raise InputError(f"intercept must be True or False, and is {intercept!r:.60}.")
    family, names = family_named(family), {"X": column_names(X)}
    responses = _responses(y)
    columns: dict[str, Any] = {given_name("X"): as_matrix("X", X), **responses}
    for option in family.options[1:]:
        value = options.get(option)
        if value is not None and not isinstance(value, str | numbers.Real):
            if value is not X:
                columns[given_name(option)], names[option] = as_matrix(option, value), column_names(value)
            options[option] = f"~ `{given_name('X' if value is X else option)}`"
    found = fit(f"`{'` + `'.join(responses)}` ~ {int(intercept)} + `{given_name('X')}`", columns, family, **options)
    return Fit(dataclasses.replace(found.model, frame_columns=names)) if any(names.values()) else found


def _responses(y: Any) -> dict[str, Any]:
    if getattr(y, "ndim", 1) != 2 or y.shape[1] == 1:
        return {given_name("y"): y}
    return {given_name(f"y{j + 1}"): column for j, column in enumerate(np.asanyarray(y).T)}


def load(path: str | os.PathLike[str]) -> Fit:
    """The fit that `Fit.save` wrote. Nothing in the file is run, and a damaged one is refused."""
    return Fit(load_model(path))


def announced(model: Model) -> Fit:
    """The model as a `Fit`, once its notes have been given as warnings."""
    for note in model.notes:
        warn(note)
    return Fit(model)
