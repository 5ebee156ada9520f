"""The methods of `Fit` that describe smooths, group effects and penalties."""

from __future__ import annotations

import pandas as pd

from lossmith.api.base import FitBase
from lossmith.model.terms import coefficient_path, effect_table, path_of, path_table, term_table


class PenalisedMethods(FitBase):
    def smooths(self) -> pd.DataFrame:
        """A row per s(), te() and re() term: the effective degrees of freedom `edf` of the `most` that it could use,
        an approximate test that a curve is zero, and the `std` of group effects."""
        return term_table(self.model)

    def effect(
        self, term: str, parameter: str | None = None, *, level: float = 0.95, points: int = 100
    ) -> pd.DataFrame:
        """What a term such as "s(age)" or "re(school)" adds to its predictor, with a pointwise band.

        A curve is given at `points` values of each variable, and group effects by group. Where several parameters
        have the term, the first is meant unless `parameter` says otherwise.
        """
        return effect_table(self.model, term, parameter, level, points)

    @property
    def strength(self) -> float:
        """Of the penalty, as it was given or chosen."""
        return path_of(self.model).strength

    def path(self) -> pd.DataFrame:
        """A row per strength of the penalty: coefficients not zero, degrees of freedom, and the mean loss of the rows
        fitted and of those held out."""
        return path_table(self.model)

    def coefficient_path(self) -> pd.DataFrame:
        """A row per strength of the penalty, and a column per parameter and coefficient."""
        return coefficient_path(self.model)
