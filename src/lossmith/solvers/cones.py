"""Newton's method within a cone: the coefficients b whose product with every one of a set of walls is not below zero.

The walls may be infinitely many, as are the slopes of a curve, for only those that b comes nearest to are asked for.
Each step minimises the quadratic model within the cone exactly, so walls cost no passes over the rows.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

import numpy as np

from lossmith.arrays import Array
from lossmith.solvers.arrow import Arrow
from lossmith.solvers.newton import FIRST_REACH, rounding
from lossmith.solvers.objective import Objective, Solution, Stop

# A wall that is crossed by less than this many standard errors is left to `Cone.entered`.
_GRAZED = 1e-4
# A decrement below this that no step realises is hidden by that, or by rounding.
_HIDDEN = 1e-2
_EXCHANGES = 100


class Cone(Protocol):
    """It bounds the shared coefficients of an arrow, which come first."""

    def walls(self, point: Array) -> Array:
        """A row for each wall that may be the most crossed in its neighbourhood."""

    def entered(self, point: Array) -> Array:
        """The point, moved just inside."""


def minimise(
    objective: Objective, cone: Cone, start: Array, factorise: Callable[[Array], Arrow], tolerance: float, steps: int
) -> tuple[Solution, Array]:
    """The minimum from a start inside the cone, and the walls that hold it, in standard errors."""
    point, now = start, objective.evaluate(start, 2)
    walls, history, stop = cone.walls(start)[:0], [now.value], Stop.STEP_LIMIT if now.is_finite else Stop.BAD_START
    for _ in range(steps * now.is_finite):
        arrow = factorise(now.hessian)
        target, walls = nearest(cone, arrow, point - arrow.solve(now.gradient), walls)
        step = target - point
        decrement, length = -float(now.gradient @ step), FIRST_REACH / max(objective.reach(step), FIRST_REACH)
        least = max(tolerance, rounding(objective, now.value))
        while length * decrement > least:
            trial = objective.evaluate(point + length * step, 2)
            if trial.is_finite and trial.value < now.value - 1e-4 * length * decrement:
                break
            length /= 3
        else:
            stop = Stop.CONVERGED if decrement < max(least, _HIDDEN) else Stop.NO_DESCENT
            break
        point, now = point + length * step, trial
        history.append(now.value)
    return Solution(point, now.value, stop, tuple(history), 0 * point), walls


def nearest(cone: Cone, arrow: Arrow, free: Array, walls: Array) -> tuple[Array, Array]:
    """The point of the cone that is nearest to `free` by the arrow's measure, and the walls that it touches.

    Walls that the answer so far crosses are exchanged for those that it has left, until it crosses none.
    """
    shared, point = len(arrow.covariance), free
    sizes = np.sqrt(arrow.covariance.diagonal())
    values, vectors = np.linalg.eigh(arrow.covariance / sizes / sizes[:, None])
    root = sizes[:, None] * vectors * np.sqrt(np.abs(values))

    def scaled(rows: Array) -> Array:
        return rows / np.linalg.norm(rows @ root, axis=1, keepdims=True)

    walls = scaled(walls)
    for turn in range(_EXCHANGES):
        near = scaled(cone.walls(point))
        crossed = near[near @ point[:shared] < -_GRAZED]
        if not len(crossed) and (turn or not len(walls)):
            break
        walls = np.concatenate([walls, crossed])
        move, is_touched = _least_distance(walls @ root, -walls @ free[:shared])
        walls, move = walls[is_touched], root @ move
        point = free + np.concatenate([move, -(arrow.regressions @ move).ravel()])
    return cone.entered(point), walls


def _least_distance(rows: Array, bounds: Array) -> tuple[Array, Array]:
    """The shortest u with rows @ u >= bounds, and the rows that bind (Lawson and Hanson, 1974, chapter 23)."""
    from scipy.optimize import nnls

    size = max(float(bounds.max()), 1.0)
    system = np.vstack([rows.T, bounds / size])
    forces = nnls(system, np.eye(len(system))[-1], maxiter=30 * len(rows) + 100)[0]
    # The multipliers would give u too, but with the square of the rows' condition.
    is_touched = forces > 0
    return np.linalg.lstsq(rows[is_touched], bounds[is_touched], rcond=1e-12)[0], is_touched
