"""The methods of `Fit` that say whether the data support it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from lossmith.api.base import FitBase
from lossmith.arrays import Array
from lossmith.assess.forecasts import Forecasts, forecasts
from lossmith.assess.residuals import residuals
from lossmith.assess.scores import Scores
from lossmith.errors import warn

if TYPE_CHECKING:
    from lossmith.api.plots import Plots


class AssessmentMethods(FitBase):
    def evaluate(self, test: Any = None, y: Any = None, *, level: float = 0.9, **arrays: Any) -> Scores:
        """Score the fit on the rows `test`, which include the response; after `fit_arrays`, on a matrix and `y`.

        The result has `nll`, `crps`, `coverage` (of central intervals of probability `level`), `rmse`, `mae` and
        `accuracy`. Rows with a missing value are left out, with a warning that counts them.
        """
        return Scores(self._forecasts(test, arrays if y is None else {**arrays, "y": y}), level)

    def residuals(
        self, new: Any = None, y: Any = None, *, kind: str = "quantile", seed: int | None = 0, **arrays: Any
    ) -> Array:
        """A residual for each of the rows `new`, given as to `evaluate`, or else for each row that was fitted.

        "quantile" residuals are standard Gaussian under a right model of any family; those of counts and of censored
        rows are drawn within their span, by `seed`. "response" is y less its mean, and "pearson" divides that by the
        standard deviation; both are NaN in a censored row.
        """
        return residuals(self.model, self._table(new, arrays if y is None else {**arrays, "y": y}), kind, seed)

    @property
    def plot(self) -> Plots:
        """The plots of this fit and of its checks, such as `fit.plot.fan()` and `fit.plot.worm()`."""
        from lossmith.api.plots import Plots

        return Plots(self.model, self._forecasts)

    def report(self, path: str | os.PathLike[str], test: Any = None, **arrays: Any) -> None:
        """Write one self-contained web page with a verdict, the plots, the coefficients and the derivation.

        The checks are made on the rows `test` if given, and otherwise on those that were fitted.
        """
        from lossmith.assess.report import write_report

        held_out = None if test is None else self._forecasts(test, arrays)
        write_report(path, self.model, self._fitted_rows(), held_out)

    def _forecasts(self, test: Any, arrays: Mapping[str, Any]) -> Forecasts:
        training = self.model.training if test is None and not arrays else None
        table = self._table(test, arrays, whole=False) if training is None else training.setup.problem.table
        found = forecasts(self.model, table)
        for note in found.notes:
            warn(note)
        return found

    def _fitted_rows(self) -> Forecasts | None:
        return None if self.model.training is None else self._forecasts(None, {})
