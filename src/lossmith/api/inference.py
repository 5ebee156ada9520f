"""The methods of `Fit` that say how sure it is."""

from __future__ import annotations

from typing import Any

from lossmith.api.base import FitBase
from lossmith.arrays import Array
from lossmith.errors import InputError, unknown
from lossmith.model.bands import confidence_band
from lossmith.model.fitted import ByParameter
from lossmith.model.prediction import prediction_interval


class InferenceMethods(FitBase):
    def std_errors(self, kind: str | None = None) -> ByParameter:
        """Standard errors, keyed like `coefficients`: by the method that suits the model, or "observed"."""
        uncertainty = self.model.uncertainty
        if uncertainty is None:
            raise InputError("This kind of fit has no standard errors.")
        if kind not in (None, "observed"):
            raise unknown("kind of standard error", kind, ["observed"])
        covariance = uncertainty.covariance
        if kind == "observed" and uncertainty.residual_degrees < float("inf"):
            covariance, span = covariance.copy(), self.model.predictors.spans[0]
            covariance[span, span] *= uncertainty.residual_degrees / self.model.observations
        return self.model.std_errors(covariance)

    def interval(self, new: Any = None, level: float = 0.9, **arrays: Any) -> tuple[Array, Array]:
        """(lower, upper) for a new observation at each row, with the uncertainty of the coefficients included."""
        return prediction_interval(self.model, self._table(new, arrays), level)

    def confidence_band(
        self, new: Any = None, of: str | float = "mean", level: float = 0.95, **arrays: Any
    ) -> tuple[Array, Array]:
        """(lower, upper) for the true "mean", parameter or quantile (given by its probability) at each row."""
        return confidence_band(self.model, self._table(new, arrays), of, level)
