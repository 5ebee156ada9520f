"""The methods of `Fit` that say how sure it is, and the test of one fit against another."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import pandas as pd

from lossmith.api.base import FitBase
from lossmith.arrays import Array
from lossmith.errors import InputError, unknown
from lossmith.model.fitted import ByParameter
from lossmith.model.inference.bands import confidence_band
from lossmith.model.inference.bootstrap import Bootstrap, bootstrap
from lossmith.model.inference.covariance import covariance_table, with_errors
from lossmith.model.inference.prediction import prediction_interval
from lossmith.model.inference.profile import Intervals, profile_intervals, wald_intervals
from lossmith.model.inference.propagation import require_uncertainty
from lossmith.model.inference.ratio_tests import RatioTest, ratio_test, term_tests


class InferenceMethods(FitBase):
    def std_errors(self, kind: str | None = None, *, cluster: Any = None) -> ByParameter:
        """Standard errors, keyed like `coefficients`. By default, by the method that suits the model.

        `kind` is "observed" (the inverse observed information), or one that holds when the family is wrong: "HC0",
        also called "robust", "HC1" or "HC3". `cluster` is a column or an array that labels groups of dependent rows.
        """
        model = with_errors(self.model, kind, cluster)
        return model.std_errors(require_uncertainty(model).covariance)

    def covariance(self, kind: str | None = None, *, cluster: Any = None) -> pd.DataFrame:
        """The covariance of the coefficients, by parameter and name on both axes. The options are `std_errors`'s."""
        return covariance_table(with_errors(self.model, kind, cluster))

    def coefficient_intervals(
        self,
        level: float = 0.95,
        method: str = "wald",
        *,
        only: str | Iterable[str] | None = None,
        kind: str | None = None,
        cluster: Any = None,
    ) -> Intervals:
        """(lower, upper) for each coefficient, keyed like `coefficients`, or `only` for those or the parameters named.

        "wald" intervals rest on the standard errors that `kind` and `cluster` choose. "profile" intervals follow the
        likelihood, so they hold better on few rows and near a boundary, and take a dozen fits for each coefficient.
        """
        if method == "wald":
            return wald_intervals(with_errors(self.model, kind, cluster), level, only)
        if method != "profile":
            raise unknown("method of interval", method, ["wald", "profile"])
        if kind is not None or cluster is not None:
            raise InputError("A profile interval uses no standard error. Leave out kind and cluster, or use 'wald'.")
        return profile_intervals(self.model, level, only)

    def term_tests(self) -> pd.DataFrame:
        """A likelihood-ratio test of each term of each formula, given all terms that do not contain it."""
        return term_tests(self.model)

    def bootstrap(self, replicates: int = 999, seed: int | None = 0) -> Bootstrap:
        """The coefficients of fits to responses drawn from this one: `.draws`, `.std_errors()`, `.intervals()`."""
        return bootstrap(self.model, replicates, seed)

    def interval(self, new: Any = None, level: float = 0.9, **arrays: Any) -> tuple[Array, Array]:
        """(lower, upper) for a new observation at each row, with the uncertainty of the coefficients included."""
        return prediction_interval(self.model, self._table(new, arrays), level)

    def confidence_band(
        self,
        new: Any = None,
        of: str | float = "mean",
        level: float = 0.95,
        *,
        kind: str | None = None,
        cluster: Any = None,
        **arrays: Any,
    ) -> tuple[Array, Array]:
        """(lower, upper) at each row for the true "mean", a parameter by name, or the quantile at a probability.

        A band says how sure the fit is, and shrinks to nothing as rows are added. For a new observation use `interval`.
        """
        return confidence_band(with_errors(self.model, kind, cluster), self._table(new, arrays), of, level)


def likelihood_ratio_test(one: FitBase, other: FitBase, *, nested: str | None = None) -> RatioTest:
    """Test whether the larger of two nested fits to the same rows does better than chance would have it.

    Fits that are not nested are refused. For curves and your own families that cannot be checked, so say where the
    smaller lies in the larger: `nested="interior"`, or `"boundary"` if one parameter is at the end of its range.
    """
    if not (isinstance(one, FitBase) and isinstance(other, FitBase)):
        raise InputError("likelihood_ratio_test takes two fits, as lossmith.fit returns them.")
    return ratio_test(one.model, other.model, nested)
