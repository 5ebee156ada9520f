"""Fitting a large matrix without first reading it all in search of gaps, which would be a tenth of the work.

A gradient over all rows is finite only if every cell is, so a fit that converges has made the check.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from lossmith.errors import LossmithError
from lossmith.families.family import Declared
from lossmith.families.switches import switches
from lossmith.model.fitted import Model
from lossmith.model.recipe import Recipe, given_name
from lossmith.tables.columns import Matrix
from lossmith.tables.table import Table

_LARGE_CELLS = 5_000_000
_X = given_name("X")


class _Trusted(Matrix):
    @cached_property
    def faults(self) -> None:
        return None


def fit_before_checking(fit: Callable[[Recipe, Table], Model], recipe: Recipe, table: Table) -> Model:
    """What `fit` gives. Where Newton's method alone fits a large X, that is searched only if something goes wrong."""
    matrix = table.column(_X) if _X in table and not recipe.methods else None
    is_large = isinstance(matrix, Matrix) and matrix.values.size >= _LARGE_CELLS
    if matrix is None or not is_large or not isinstance(recipe.family, Declared) or switches(recipe.family):
        return fit(recipe, table)
    try:
        with np.errstate(all="ignore"):
            model = fit(recipe, table.with_columns({_X: _Trusted(matrix.values)}))  # type: ignore[union-attr]
        if (model.rows == table.rows and math.isfinite(model.log_likelihood)) or matrix.faults is None:
            return model
    except (LossmithError, ValueError):  # the latter from linear algebra
        if matrix.faults is None:
            raise
    return fit(recipe, table)
