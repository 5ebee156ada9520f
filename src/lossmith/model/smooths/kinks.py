"""Smooths under a loss with kinks, such as a quantile's, whose own Hessian says nothing.

Strengths and covariance come from the loss with its corners rounded. The mode is then that of the loss as it is.
"""

from __future__ import annotations

import dataclasses
import functools
from functools import cached_property

import numpy as np
import sympy

from lossmith.arrays import Array
from lossmith.families.switches import Rounded
from lossmith.model.kinks.corners import Corners, typical_widths, with_widths
from lossmith.model.objective import LikelihoodObjective, RowLoss
from lossmith.model.problem import Batch
from lossmith.model.smooths.monotone import Monotone
from lossmith.model.smooths.setup import SmoothSetup
from lossmith.solvers.smoothness import Posterior, stepped

# The last rounding, as a share of the rows' typical distance from a kink, and the factor from each to the next.
_SHARPEST, _SHARPENING = 1e-6, 5


class _Levelled(Rounded):
    """Rounding lowers the loss of rows far from a kink by a constant times the width, which is here put back.

    Otherwise the wide rounding that an extreme quantile needs would leave a loss below zero, and no scale to fit.
    """

    @cached_property
    def log_density(self) -> sympy.Expr:
        density = Rounded(self.base, self.kinks, self.cusps).log_density
        widths = [p.symbol for p in self.parameters[len(self.base.parameters) :]][: len(self.kinks)]
        return density - sum(w * sympy.factor(density.diff(w).subs(dict.fromkeys(widths, 0))) for w in widths)


def _share(setup: SmoothSetup) -> float:
    """Wide enough that many rows lie within it for each coefficient. A density estimate's width goes as n ** -1/3."""
    return 0.5 * min(len(setup.owners) / setup.objective.rows, 1) ** (1 / 3)


def blunted(setup: SmoothSetup, corners: Corners, point: Array, is_rough: bool) -> SmoothSetup:
    """The setup with a rounded loss that, unless the point `is_rough`, is weighted so as to be a likelihood.

    A quantile's loss is seldom the noise's true law. Its scores then vary more than its curvature promises, and
    taking it at its word would give wiggly curves and narrow bands.
    """
    exact, raw = setup.whole.objective, setup.objective.to_raw(point)
    objective = with_widths(exact, corners, _share(setup) * typical_widths(exact, raw, corners))
    likelihood = objective.loss.likelihood
    family = _Levelled(exact.loss.likelihood.family, tuple(kink.index for kink in corners.kinks), corners.cusps)
    loss = dataclasses.replace(objective.loss, likelihood=dataclasses.replace(likelihood, family=family))
    objective = LikelihoodObjective(loss, objective.batches)
    if not is_rough:
        curvature, squares = objective.batches.total(functools.partial(_information, objective.loss, raw))
        if 0 < curvature < squares:
            batches = objective.batches.map(functools.partial(_weighted, curvature / squares))
            objective = LikelihoodObjective(objective.loss, batches)
    return dataclasses.replace(setup, objective=dataclasses.replace(setup.objective, raw=objective), corners=corners)


def _information(loss: RowLoss, point: Array, batch: Batch) -> tuple[float, float]:
    _, scores, curvatures = loss.by_row(point, 2, batch)
    k = loss.likelihood.free[0]
    squares = scores[k] ** 2 if batch.weights is None else scores[k] ** 2 / batch.weights
    return float(np.sum(curvatures.get((k, k), 0))), float(squares.sum())


def _weighted(factor: float, batch: Batch) -> Batch:
    return dataclasses.replace(
        batch, weights=factor * (np.ones(batch.rows) if batch.weights is None else batch.weights)
    )


def sharpened(setup: SmoothSetup, posterior: Posterior, point: Array) -> Array:
    """The mode under the same priors, as the rounding is taken away."""
    exact = LikelihoodObjective(setup.whole.objective.loss, setup.objective.raw.batches)
    raw, share = setup.objective.to_raw(point), _share(setup)
    widths, cone = typical_widths(exact, raw, setup.corners), Monotone(setup)
    while (share := share / _SHARPENING) > _SHARPEST:
        objective = dataclasses.replace(setup.objective, raw=with_widths(exact, setup.corners, share * widths))
        sharper = dataclasses.replace(posterior, objective=objective)
        if cone.curves:
            point = cone.minimise(sharper, point, 1e-3 * share, 30)[0].point
        else:
            point = stepped(sharper, point, 1e-3 * share, 30).point
    return point
