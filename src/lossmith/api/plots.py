"""`fit.plot`: every picture of a fit, by name."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from lossmith.assess.checks import MOST_PANELS
from lossmith.assess.covariates import Covariate, Covariates
from lossmith.assess.forecast import PLOTTED_ROWS, Forecast
from lossmith.assess.forecasts import Forecasts
from lossmith.assess.plots import losses, predictions, residuals
from lossmith.assess.plots.canvas import panels
from lossmith.assess.scores import checked_level
from lossmith.errors import InputError, unknown
from lossmith.model.fitted import Model

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Plots:
    """Each method draws on `ax`, or on a new figure, and returns the axes: an array of them for several panels.

    The keyword `test` gives rows to show in place of those that were fitted, and `response` picks one of several.
    After `fit_arrays`, `test` is a matrix, and `y` goes with it.
    """

    def __init__(self, model: Model, forecasts: Callable[[Any, Mapping[str, Any]], Forecasts]) -> None:
        self._model, self._forecasts = model, forecasts

    def fan(self, x: str | None = None, *, ax: Any = None, seed: int | None = 0, **rows: Any) -> Axes:
        """The data against the predictor `x`, over the median and the central 50, 90 and 98% of the prediction.

        Other predictors are held at typical values, and each row is moved there along its own centile.
        For classes, it shows their observed and predicted shares.
        """
        covariates = Covariates(self._rows(**rows))
        covariate = covariates.main() if x is None else covariates.named(x)
        return predictions.fan(panels(ax)[0], covariates, covariate, seed)

    def qq(self, *, ax: Any = None, seed: int | None = 0, **rows: Any) -> Axes:
        """Quantile residuals against the Gaussian that they follow if the model is right."""
        forecast = residuals.ordered(self._rows(**rows))
        return residuals.qq(panels(ax)[0], forecast, seed)

    def worm(self, *, ax: Any = None, seed: int | None = 0, **rows: Any) -> Axes:
        """The QQ plot less its diagonal. A slope means a wrong spread, a U a wrong skew, and an S wrong tails."""
        forecast = residuals.ordered(self._rows(**rows))
        return residuals.worm(panels(ax)[0], forecast, seed)

    def pit(self, *, ax: Any = None, **rows: Any) -> Axes:
        """The histogram of each row's centile in its own predicted distribution, which should be flat."""
        forecast = residuals.ordered(self._rows(**rows))
        return residuals.pit(panels(ax)[0], forecast)

    def rootogram(self, *, ax: Any = None, **rows: Any) -> Axes:
        """How often each value occurred, hung from how often it was expected."""
        forecast = residuals.ordered(self._rows(**rows))
        return residuals.rootogram(panels(ax)[0], forecast)

    def calibration(self, *, ax: Any = None, **rows: Any) -> Axes:
        """How often a class occurred against its predicted probability; for numbers, the same of each centile."""
        forecast = self._rows(**rows)
        return residuals.calibration(panels(ax)[0], forecast)

    def coverage(self, x: str | None = None, *, level: float = 0.9, ax: Any = None, **rows: Any) -> Any:
        """The share of rows inside their interval, by slice of each predictor, or of any one column `x`."""
        covariates, level = Covariates(self._rows(**rows)), checked_level(level)
        if covariates.forecast.has_classes:
            raise InputError("Classes have no intervals to cover them. Use the calibration plot.")
        chosen: list[Any] = covariates.leading(MOST_PANELS) if x is None else [covariates.named(x, any_column=True)]
        return _each(ax, chosen or [None], lambda on, by: residuals.coverage(on, covariates.forecast, by, level))

    def effects(
        self, x: str | None = None, *, of: str | float | None = None, level: float = 0.95, ax: Any = None, **rows: Any
    ) -> Any:
        """The mean, a parameter by name or a quantile by its probability, as each predictor varies, with its band."""
        covariates, level = Covariates(self._rows(**rows)), checked_level(level)
        chosen = (covariates.leading(MOST_PANELS) or [covariates.main()]) if x is None else [covariates.named(x)]
        quantity = predictions.usual_quantity(covariates) if of is None else of
        return _each(ax, chosen, lambda on, by: predictions.effect(on, covariates, by, quantity, level))

    def loss(self, *, ax: Any = None, **rows: Any) -> Any:
        """Two panels: the density of the response in a typical row, and beside it the loss that it implies."""
        covariates = Covariates(self._rows(**rows))
        left, right = panels(ax, 2)
        return np.array([losses.density(left, covariates), losses.loss(right, covariates)])

    def history(self, *, ax: Any = None) -> Axes:
        """The mean loss after each step, on the training rows and on any that were held out."""
        return losses.history(panels(ax)[0], self._model)

    def _rows(self, test: Any = None, response: str | None = None, **arrays: Any) -> Forecast:
        parts = {part.label: part for part in self._forecasts(test, arrays).at_most(PLOTTED_ROWS).by_response}
        if response is not None and response not in parts:
            raise unknown("response", response, parts)
        return next(iter(parts.values())) if response is None else parts[response]


def _each(ax: Any, covariates: list[Covariate], draw: Callable[[Axes, Covariate], Axes]) -> Any:
    drawn = list(map(draw, panels(ax, len(covariates)), covariates))
    return drawn[0] if len(drawn) == 1 else np.array(drawn)
