"""A family's loss as the objective and metric of LightGBM or XGBoost, for those who call them themselves."""

from __future__ import annotations

from typing import Any

import numpy as np

from lossmith.arrays import Array
from lossmith.errors import InputError
from lossmith.families.family import Family
from lossmith.model.distribution import Distribution
from lossmith.model.flexible.derivatives import RowDerivatives, newton_terms, row_derivatives
from lossmith.model.flexible.setup import set_up_flexible
from lossmith.model.problem import prepare
from lossmith.model.recipe import make_recipe
from lossmith.tables.opening import as_table

__all__ = ["Objective"]


class Objective:
    """The loss of `family`, for a booster with one output for each parameter that is not held at a number.

    `y` and `weights` are those of the training rows, and give the constant model. The booster's raw scores count from
    that model, in units where 1 is sizeable. So it needs no initial score, and works whatever the units of `y`.
    Classes are given as their numbers, from 0. Further keywords hold parameters, as in `nu=4`, or give a `link`.
    """

    def __init__(self, family: str | Family, y: Any, weights: Any = None, **options: Any) -> None:
        recipe, arrays = make_recipe("y ~ 1", family, {**options, "weights": weights})
        if recipe.family.known or "offset" in options or any(isinstance(s, str) for s in recipe.settings.values()):
            raise InputError("A booster's data carry only labels and weights. For the rest, use lossmith.Boosting.")
        flexible = set_up_flexible(prepare(recipe, as_table({"y": y, **arrays})))
        self._likelihood, self._classes = flexible.problem.likelihood, flexible.problem.inputs.classes
        self._start, self._units, self._free = flexible.start, flexible.units, list(self._likelihood.free)
        if self._classes is not None and self._classes != tuple(range(len(self._classes))):
            raise InputError("Give the classes as the numbers 0, 1, 2, ..., as the booster will hold them.")

    @property
    def lightgbm_parameters(self) -> dict[str, Any]:
        """To merge into the parameters of `lightgbm.train`, with `feval=objective.lightgbm_metric`."""
        return {"objective": self, "num_class": len(self._free), "metric": "none"}

    @property
    def xgboost_parameters(self) -> dict[str, Any]:
        """To merge into those of `xgboost.train`, with `obj=objective, custom_metric=objective.xgboost_metric`."""
        return {"num_target": len(self._free), "base_score": 0.0, "disable_default_eval_metric": True}

    def __call__(self, scores: Array, data: Any) -> tuple[Array, Array]:
        """The gradient and Hessian, with the data's weights applied, as neither library does for a custom objective."""
        found, weights = self._derivatives(scores, data)
        terms = np.array([newton_terms(found, k, weights, self._units[k]) for k in self._free])
        return terms[:, 0].T.reshape(scores.shape), terms[:, 1].T.reshape(scores.shape)

    def xgboost_metric(self, scores: Array, data: Any) -> tuple[str, float]:
        found, weights = self._derivatives(scores, data)
        return "nll", float(found.losses.sum() / weights.sum())

    def lightgbm_metric(self, scores: Array, data: Any) -> tuple[str, float, bool]:
        return (*self.xgboost_metric(scores, data), False)

    def distribution(self, scores: Array) -> Distribution:
        """The distribution of the response for each row of raw scores, as `booster.predict` gives them."""
        return Distribution(self._likelihood, tuple(self._predictors(scores)), (), len(scores), self._classes)

    def _predictors(self, scores: Array) -> Array:
        if np.size(scores) != len(scores) * len(self._free):
            raise InputError(f"The booster needs {len(self._free)} output(s). Give it this objective's parameters.")
        outputs = np.zeros((len(self._start), len(scores)))
        outputs[self._free] = np.reshape(scores, (len(scores), -1)).T
        return self._start[:, None] + self._units[:, None] * outputs

    def _derivatives(self, scores: Array, data: Any) -> tuple[RowDerivatives, Array]:
        y, given = np.asarray(data.get_label(), float), data.get_weight()
        weights = np.ones(len(y)) if given is None or not len(given) else np.asarray(given, float)
        return row_derivatives(self._likelihood, [y], weights, self._predictors(scores)), weights
