"""The methods of `Fit` that say whether the data support it."""

from __future__ import annotations

from typing import Any

from lossmith.api.base import FitBase
from lossmith.assess.forecast import forecast
from lossmith.assess.scores import Scores
from lossmith.errors import warn


class AssessmentMethods(FitBase):
    def evaluate(self, test: Any = None, y: Any = None, *, level: float = 0.9, **arrays: Any) -> Scores:
        """Score the fit on the rows `test`, which include the response; after `fit_arrays`, on a matrix and `y`.

        The result has `nll`, `crps`, `coverage` (of central intervals of probability `level`), `rmse`, `mae` and
        `accuracy`. Rows with a missing value are left out, with a warning that counts them.
        """
        scores = Scores(forecast(self.model, self._table(test, arrays if y is None else {**arrays, "y": y})), level)
        for note in scores.notes:
            warn(note)
        return scores
