"""The methods of `Fit` that say how sure it is."""

from __future__ import annotations

from lossmith.api.base import FitBase
from lossmith.errors import InputError, unknown
from lossmith.model.fitted import ByParameter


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
