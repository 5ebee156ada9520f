"""Curves that may not turn: their slopes are bounded everywhere between the knots, and nothing else is."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import numpy as np

from lossmith.arrays import Array
from lossmith.hypotheses.smooths import Smooth
from lossmith.hypotheses.splines import Margin
from lossmith.model.smooths.setup import Mixed, SmoothSetup
from lossmith.solvers import cones
from lossmith.solvers.arrow import Arrow, diagonal_places
from lossmith.solvers.objective import Solution
from lossmith.solvers.smoothness import Posterior

_ROUNDS, _STEPS = 30, 300
# A change in the log of the data's weight beside the prior's that is not worth another round.
_SETTLED = 0.05


@dataclass(frozen=True, eq=False)
class Monotone:
    """The cone of the solver's coefficients in which each monotone curve keeps its direction."""

    setup: SmoothSetup

    @cached_property
    def curves(self) -> list[tuple[Margin, slice, Array]]:
        """The splines of each, its coefficients, and the matrix from those to a curve that may not fall."""
        return [
            (p.feature.margins[0], p.mixed, p.feature.direction * self.setup.mixing_of(p))
            for p in self.setup.pieces
            if isinstance(p.feature, Smooth) and p.feature.direction
        ]

    def walls(self, point: Array) -> Array:
        rows = []
        for margin, own, rising in self.curves:
            slopes = margin.least_slopes(rising @ point[own]) @ rising
            rows.append(np.pad(slopes, ((0, 0), (own.start, self.setup.objective.mixing.shape[1] - own.stop))))
        return np.concatenate(rows)

    def entered(self, point: Array) -> Array:
        point = point.copy()
        for margin, own, rising in self.curves:
            if (rises := margin.lacking_rises(rising @ point[own])).any():
                point[own] += np.linalg.lstsq(np.diff(rising, axis=0), rises, rcond=None)[0]
        return point

    def minimise(self, posterior: Posterior, point: Array, tolerance: float, steps: int) -> tuple[Solution, Array]:
        factorise = functools.partial(Arrow, runs=posterior.runs)
        return cones.minimise(_parted(posterior), self, point, factorise, tolerance, steps)


def _parted(posterior: Posterior) -> Posterior:
    """Far from the free optimum, what joins the mean to the scale makes the Hessian indefinite."""
    objective = dataclasses.replace(cast(Mixed, posterior.objective), is_parted=True)
    return dataclasses.replace(posterior, objective=objective)


def confined(
    setup: SmoothSetup, posterior: Posterior, free: Array, degrees: Array
) -> tuple[Posterior, Solution, Array]:
    """The posterior, its mode among monotone curves, and the walls that hold that in.

    Where the constraint enlarges the scale, the priors on the mean weaken with the data, or they would flatten it.
    The scale then allows for the freedom that the mean is left with, and not for its `degrees` at the `free` mode.
    """
    cone, is_scaled = Monotone(setup), np.zeros(len(free), dtype=bool)
    for piece in setup.pieces:
        is_scaled[piece.mixed] = setup.leading[piece.mixed] & isinstance(piece.feature, Smooth)

    def information(at: Array) -> float:
        hessian = setup.objective.evaluate(at, 2).hessian
        return float(np.abs(hessian[diagonal_places(hessian, posterior.runs)][setup.leading]).sum()) or 1.0

    before, arrow = information(free), Arrow(_parted(posterior).evaluate(free, 2).hessian, posterior.runs)
    point = cones.nearest(cone, arrow, free, cone.walls(free)[:0])[0]
    for _ in range(_ROUNDS):
        solution, walls = cone.minimise(posterior, point, 1e-6, _STEPS)
        point, share = solution.point, information(solution.point) / before
        if not solution.succeeded or not is_scaled.any() or abs(np.log(share)) < _SETTLED:
            break
        posterior = dataclasses.replace(posterior, precision=posterior.precision * np.where(is_scaled, share, 1))
        before *= share
    if solution.succeeded and posterior.tilt.any():
        spent = posterior.degrees(point, walls)[setup.owners == 0].sum() / degrees[setup.owners == 0].sum()
        posterior = dataclasses.replace(posterior, tilt=spent * posterior.tilt)
        solution, walls = cone.minimise(posterior, point, 1e-6, _STEPS)
    return posterior, solution, walls
