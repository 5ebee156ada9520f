"""`Fit`: the one kind of result, whatever the family, hypothesis or solver."""

from __future__ import annotations

import os
from functools import cached_property
from typing import Any

import pandas as pd

from lossmith.api.assessment import AssessmentMethods
from lossmith.api.inference import InferenceMethods
from lossmith.api.penalised import PenalisedMethods
from lossmith.api.predicting import PredictingMethods, mean_by_part
from lossmith.api.unsupervised import UnsupervisedMethods
from lossmith.arrays import Array
from lossmith.families.derivation.to_loss import Derivation
from lossmith.families.family import Family
from lossmith.model.distribution import Distribution
from lossmith.model.fitted import ByParameter
from lossmith.model.inference.covariance import with_errors
from lossmith.model.inference.propagation import checked_level
from lossmith.model.storage.file import save_model
from lossmith.model.summary import Summary, coefficient_table, summarise
from lossmith.solvers.history import History


class Fit(InferenceMethods, AssessmentMethods, PenalisedMethods, PredictingMethods, UnsupervisedMethods):
    """A fitted model. Print it for the assumption, the loss that it implies, and the coefficients.

    Methods that take `new` accept whatever `fit` accepts as a table, or a matrix after `fit_arrays`. Without
    it they use the rows that were fitted. An option that was given as an array is given again by keyword.
    """

    @property
    def family(self) -> Family:
        return self.model.family

    @property
    def derivation(self) -> Derivation:
        """The steps from this fit's assumption to its loss."""
        return self.model.derivation

    @cached_property
    def coefficients(self) -> ByParameter:
        """By parameter and then by column name, on the scale of the link."""
        return self.model.coefficients

    @property
    def log_likelihood(self) -> float:
        """With all constants included, so that families can be compared."""
        return self.model.log_likelihood

    @property
    def aic(self) -> float:
        return self.model.aic

    @property
    def bic(self) -> float:
        return self.model.bic

    @property
    def classes(self) -> tuple[object, ...] | None:
        """The labels of a response of classes, in the order of the columns that `predict` gives."""
        return self.model.inputs.classes

    @property
    def history(self) -> History:
        """The mean loss on the way to the optimum, on held-out rows too where the solver kept some."""
        return self.model.history

    @property
    def notes(self) -> tuple[str, ...]:
        """What was warned of during the fit."""
        return self.model.notes

    def distribution(self, new: Any = None, **arrays: Any) -> Distribution:
        """The distribution of the response for each row."""
        return self.model.distribution(self._table(new, arrays))

    def predict(self, new: Any = None, **arrays: Any) -> Array:
        """E[y] for each row, or a probability per class. A row with a missing value gives NaN in its place."""
        return mean_by_part(self.model, self._table(new, arrays, whole=False))

    def table(self, level: float = 0.95, kind: str | None = None, *, cluster: Any = None) -> pd.DataFrame:
        """Estimates, Wald tests and intervals, a row per coefficient. Errors are chosen as in `std_errors`."""
        return coefficient_table(with_errors(self.model, kind, cluster), checked_level(level))

    def summary(self, kind: str | None = None, *, cluster: Any = None) -> Summary:
        """What printing the fit shows, with errors chosen as in `std_errors`."""
        return summarise(with_errors(self.model, kind, cluster))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model as JSON, without its training rows. The file appears whole or not at all."""
        save_model(self.model, path)

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()
