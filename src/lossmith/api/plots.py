"""`fit.plot`: every picture of a fit, by name."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from lossmith.assess.checks import MOST_PANELS
from lossmith.assess.covariates import Covariate, Covariates
from lossmith.assess.forecast import PLOTTED_ROWS, Forecast
from lossmith.assess.forecasts import Forecasts
from lossmith.assess.plots import losses, predictions, residuals
from lossmith.assess.plots.canvas import panels
from lossmith.errors import InputError, unknown
from lossmith.model.fitted import Model
from lossmith.model.inference.propagation import checked_level

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Plots:
    """Each method draws on `ax`, or on a new figure, and returns the axes: an array of them for several panels.

    The keyword `test` gives rows to show in place of those that were fitted, and `response` picks one of several.
    After `fit_arrays`, `test` is a matrix, and `y` goes with it.
    """

    def __init__(self, model: Model, forecasts: Callable[[Any, Mapping[str, Any]], Forecasts]) -> None:
        self._model, self._forecasts = model, forecasts

    def __repr__(self) -> str:
        return f"<plots of a fit: {', '.join(name for name in dir(self) if not name.startswith('_'))}>"

    def __call__(self, *, ax: Any = None, **rows: Any) -> Any:
        """The plots to look at first: the fan, the residuals, the worm and the rootogram; for classes, two."""
        covariates = Covariates(forecast := self._rows(**rows))
        drawn: list[Callable[[Axes], Axes]] = []
        if covariates.all:
            drawn.append(lambda on: predictions.fan(on, covariates, covariates.main()))
        if covariates.all and not forecast.has_classes:
            drawn.append(lambda on: residuals.trend(on, forecast, covariates.main()))
        others = [residuals.calibration] if forecast.has_classes else [residuals.worm, residuals.rootogram]
        drawn += [functools.partial(draw, forecast=forecast) for draw in others]
        return _each(ax, drawn, lambda on, draw: draw(on))

    def fan(
        self,
        x: str | None = None,
        *,
        levels: float | Sequence[float] = predictions.FAN_LEVELS,
        ax: Any = None,
        seed: int | None = 0,
        **rows: Any,
    ) -> Axes:
        """The data against the predictor `x`, over the median and central bands of the prediction at these `levels`.

        Other predictors are held at typical values, and each row is moved there along its own centile.
        For classes, it shows their observed and predicted shares.
        """
        covariates, levels = Covariates(self._rows(**rows)), list(map(checked_level, np.ravel(levels).tolist()))
        covariate = covariates.main() if x is None else _named(covariates, x)
        return predictions.fan(panels(ax)[0], covariates, covariate, levels, seed)

    def residuals(self, x: str | None = None, *, ax: Any = None, seed: int | None = 0, **rows: Any) -> Any:
        """Quantile residuals against each predictor, or any one column `x`. A trend means that a term is missing."""
        covariates = Covariates(residuals.ordered(self._rows(**rows)))
        chosen = _leading(covariates) if x is None else [_named(covariates, x, any_column=True)]
        return _each(ax, chosen, lambda on, by: residuals.trend(on, covariates.forecast, by, seed))

    def survival(self, x: str | None = None, *, ax: Any = None, **rows: Any) -> Axes:
        """The Kaplan-Meier curve beside the model's, for all rows or by slice of any one column `x`."""
        if not residuals.has_survival_curve(forecast := self._rows(**rows)):
            raise InputError("A survival curve needs a number that is censored only from above. Use the worm plot.")
        covariate = None if x is None else _named(Covariates(forecast), x, any_column=True)
        return residuals.survival(panels(ax)[0], forecast, covariate)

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
        chosen: list[Any] = covariates.leading(MOST_PANELS) if x is None else [_named(covariates, x, any_column=True)]
        return _each(ax, chosen or [None], lambda on, by: residuals.coverage(on, covariates.forecast, by, level))

    def effects(
        self, x: str | None = None, *, of: str | float | None = None, level: float = 0.95, ax: Any = None, **rows: Any
    ) -> Any:
        """The mean, a parameter by name or a quantile by its probability, as each predictor varies, with its band."""
        covariates, level = Covariates(self._rows(**rows)), checked_level(level)
        chosen = _leading(covariates) if x is None else [_named(covariates, x)]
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


def _named(covariates: Covariates, x: Any, any_column: bool = False) -> Covariate:
    if not isinstance(x, str):
        raise InputError(f"x is the name of a column, not {type(x).__name__}. For other rows, write test=.")
    return covariates.named(x, any_column=any_column)


def _leading(covariates: Covariates) -> list[Covariate]:
    """Where the model has no predictor, `main` is the error that says so."""
    return covariates.leading(MOST_PANELS) or [covariates.main()]


def _each(ax: Any, subjects: list[Any], draw: Callable[[Axes, Any], Axes]) -> Any:
    drawn = list(map(draw, panels(ax, len(subjects)), subjects))
    return drawn[0] if len(drawn) == 1 else np.array(drawn)
