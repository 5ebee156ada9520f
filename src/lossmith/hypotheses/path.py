"""Linear predictors fitted under a ridge, lasso or elastic net, and the path of strengths that led to them."""

from __future__ import annotations

from lossmith.arrays import Array
from lossmith.families.penalties import Penalty
from lossmith.hypotheses.linear import LinearPredictors
from lossmith.records import record, transient


@record("path")
class Path:
    """An entry per strength, strongest first. `held_out` and its errors are NaN without cross-validation.

    `coefficients` has a row per strength, and the columns of all predictors side by side.
    """

    penalty: Penalty
    strengths: Array
    chosen: int
    nonzero: Array
    degrees: Array
    losses: Array
    held_out: Array
    held_out_errors: Array
    coefficients: Array | None = transient()

    @property
    def strength(self) -> float:
        return float(self.strengths[self.chosen])


@record("penalised_predictors")
class PenalisedPredictors(LinearPredictors):
    path: Path

    is_penalised = True
