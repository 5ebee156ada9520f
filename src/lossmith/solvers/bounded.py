"""Bounds for any solver: a coefficient that runs into one is held there, unless letting it go lowers the loss."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from lossmith.arrays import Array
from lossmith.solvers.newton import rounding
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
    best, untried = None, held
    for _ in range(10 + 20 * len(point)):
        view = View(point, directions[:, ~(directions[held] != 0).any(axis=0)], lower=lower, upper=upper)
        try:
            found = solve(view)
        except Blocked as blocked:
            point = blocked.point
            held = moved & ((point == lower) | (point == upper))
            continue
        point, history = np.clip(view.whole(found.point), lower, upper), [*history, *found.history]
        found = dataclasses.replace(found, point=point, step=view.whole_step(found.step), history=tuple(history))
        if best is None or found.value < best.value - rounding(objective, best.value):
            best, untried = found, held.copy()
        if not (best.succeeded and untried.any()):
            return best
        # Beside a kink the gradient can have either sign, so every held coefficient gets one try at leaving.
        freed = _steepest(objective, best.point, untried, best.point == lower)
        point, held = best.point, moved & ((best.point == lower) | (best.point == upper))
        held[freed] = untried[freed] = False
    return Solution(point, objective.evaluate(point, 0).value, Stop.STEP_LIMIT, tuple(history), 0 * point)


def _steepest(objective: Objective, point: Array, among: Array, is_low: Array) -> int:
    """The coefficient that seems to gain most by leaving its bound."""
    found = objective.evaluate(point, 2)
    inwards = np.where(is_low, -found.gradient, found.gradient)
    with np.errstate(all="ignore"):
        gains = np.nan_to_num(inwards / np.sqrt(np.abs(found.hessian.diagonal())))
    return int(np.flatnonzero(among)[gains[among].argmax()])
