"""Bounds for any solver: a coefficient that runs into one is held there, until its gradient points back inside."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from lossmith.arrays import Array
from lossmith.solvers.objective import Objective, Solution, Stop
from lossmith.solvers.views import Blocked, View


def minimise(
    solve: Callable[[View], Solution], objective: Objective, base: Array, directions: Array, lower: Array, upper: Array
) -> Solution:
    """The minimum over `base` + `directions` u within the bounds. `solve` minimises in a view, from u = 0.

    A direction that moves a bounded coefficient must move no other. The point and step are whole, and the curvature
    is in the directions that are not at a bound.
    """
    point, history = np.clip(base, lower, upper), list[float]()
    if (point != base).any():
        return Solution(base, math.inf, Stop.BAD_START, (math.inf,), 0 * base)
    moved = (directions != 0).any(axis=1)
    held = moved & ((point == lower) | (point == upper))
    for _ in range(10 + 10 * len(point)):
        view = View(point, directions[:, ~(directions[held] != 0).any(axis=0)], lower=lower, upper=upper)
        try:
            found = solve(view)
        except Blocked as blocked:
            point = blocked.point
            held = moved & ((point == lower) | (point == upper))
            continue
        point, history = np.clip(view.whole(found.point), lower, upper), [*history, *found.history]
        found = dataclasses.replace(found, point=point, step=view.whole_step(found.step), history=tuple(history))
        if not found.succeeded or (freed := _to_free(objective, point, held, point == lower)) is None:
            return found
        held[freed] = False
    return Solution(point, objective.evaluate(point, 0).value, Stop.STEP_LIMIT, tuple(history), 0 * point)


def _to_free(objective: Objective, point: Array, held: Array, is_low: Array) -> int | None:
    """The held coefficient that gains most by leaving its bound, if any gains more than rounding."""
    if not held.any():
        return None
    found = objective.evaluate(point, 2)
    inwards = np.where(is_low, -found.gradient, found.gradient) * held
    with np.errstate(all="ignore"):
        gains = np.where(inwards > 0, inwards**2 / np.abs(found.hessian.diagonal()), 0)
    return int(gains.argmax()) if gains.max() > 1e-12 * objective.weight / objective.rows else None
