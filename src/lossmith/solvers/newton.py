"""Newton's method with a line search, for smooth objectives.

Progress is judged by the Newton decrement g' H^-1 g: the squared distance to the optimum in standard errors,
whatever the units of the data.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from lossmith.arrays import Array
from lossmith.solvers.curvature import Curvature
from lossmith.solvers.elimination import factorised
from lossmith.solvers.objective import Evaluation, Objective, Solution, Stop

FIRST_REACH = 3.0
# Near an optimum the next step hardly moves any row. Near a boundary it moves some by about 1, for ever.
SETTLED, DRIFTING = 0.2, 0.3
# A change in a unit-free predictor, over a whole fit, that only a run to infinity explains.
RUN_OFF = 8.0
_NEARLY_SINGULAR = 1e-11


@np.errstate(over="ignore", invalid="ignore")  # a run to infinity ends in a status, not in warnings
def minimise(
    objective: Objective,
    start: Array,
    *,
    tolerance: float = 1e-12,
    steps: int = 300,
    rough: bool = False,
    factorise: Callable[[Any], Curvature] = factorised,
) -> Solution:
    """Minimise until the decrement is below `tolerance`. A `rough` run does not look into boundaries."""
    point, now = start, objective.evaluate(start, 2)
    history = [now.value]
    if not now.is_finite:
        return Solution(point, now.value, Stop.BAD_START, tuple(history), np.zeros_like(point))
    unit = min(objective.weight / objective.rows, 1)
    radius, stretch, previous, was_level = FIRST_REACH, 1.0, np.inf, False
    stop = Stop.STEP_LIMIT
    for _ in range(steps):
        curvature = factorise(now.hessian)
        step = -curvature.solve(now.gradient)
        decrement, noise = -float(now.gradient @ step), rounding(objective, now.value)
        is_level = decrement <= noise or (curvature.smallest_pivot < _NEARLY_SINGULAR and decrement < 1e-6 * unit)
        if is_level or decrement <= tolerance * unit:
            if (escape := _leave_saddle(objective, point, now, curvature)) is not None:
                point, now = escape
                continue
            drift = 0.0 if rough else objective.drift(step)
            if is_level and was_level and drift > DRIFTING:
                return Solution(point, now.value, Stop.BOUNDARY, tuple(history), step, curvature)
            if drift < SETTLED or (is_level and was_level):
                # The last step is too short for the quadratic model to be wrong about it.
                value = now.value - decrement / 2
                return Solution(point + step, value, Stop.CONVERGED, (*history, value), step, curvature)
        was_level = is_level
        # A decrement that shrinks by 1/e a step means an exponential tail, which longer steps cover sooner.
        stretch = 3.0 if stretch == 1 and 0.3 < decrement / previous < 0.45 and decrement > 100 * noise else 1.0
        reach = objective.reach(step)
        length = min(stretch, radius / reach) if reach else stretch
        found = _search(objective, point, now, step, length, unit)
        if found is None:
            stop = Stop.NO_DESCENT
            if is_level or decrement < 1e-7 * unit:  # rounding hides what little is left to gain
                stop = Stop.BOUNDARY if not rough and objective.drift(step) > DRIFTING else Stop.CONVERGED
            break
        taken, now = found
        radius = 2 * radius if taken == length < stretch else radius
        point, previous = point + taken * step, decrement or np.inf
        history.append(now.value)
    return Solution(point, now.value, stop, tuple(history), step, curvature)


def rounding(objective: Objective, value: float) -> float:
    """Changes in the value below this say nothing."""
    return 1e-13 * (abs(value) + objective.weight)


def _search(
    objective: Objective, point: Array, now: Evaluation, step: Array, length: float, unit: float
) -> tuple[float, Evaluation] | None:
    """The length that is taken along `step`, and what is found there."""
    slope, noise = float(now.gradient @ step), rounding(objective, now.value)
    for attempt in range(100):
        trial = objective.evaluate(point + length * step, 2 if attempt == 0 else 0)
        change = trial.value - now.value
        # A shortened step must gain more than the last digits of the value, or such steps could go on for ever.
        lowered = change <= 1e-4 * length * slope + (noise if attempt == 0 else -noise / 100)
        if attempt == 0 and not lowered and abs(float(trial.gradient @ step)) < -0.1 * slope:
            # Large terms that cancel can blur the value, and still leave the derivatives sharp.
            is_one_bowl = np.allclose(trial.hessian.diagonal(), now.hessian.diagonal(), rtol=1e-3, atol=0)
            lowered = is_one_bowl or max(change, -slope) < 1e-2 * unit
        if lowered and np.isfinite(change):
            trial = trial if attempt == 0 else objective.evaluate(point + length * step, 2)
            if trial.is_finite:
                return length, trial
        if -length * slope < noise:
            break
        parabola = -slope * length / (2 * (change - slope * length)) if change > slope * length else 0.1
        length = 1.0 if length > 1 else length * min(max(parabola, 0.1), 0.5)
    return None


def _leave_saddle(
    objective: Objective, point: Array, now: Evaluation, curvature: Curvature
) -> tuple[Array, Evaluation] | None:
    if (direction := curvature.downhill()) is None:
        return None
    direction = direction / max(objective.reach(direction), 1)
    for length in (1, -1, 0.1, -0.1):
        trial = objective.evaluate(point + length * direction, 2)
        if trial.is_finite and trial.value < now.value - 100 * rounding(objective, now.value):
            return point + length * direction, trial
    return None


def approach(
    objective: Objective, start: Array, stand_in: Curvature, scale: float, tolerance: float, patience: int
) -> Array:
    """Close in on the optimum by gradients alone, with `scale` times a stand-in for the Hessian.

    BFGS corrects the stand-in on the way. This proves nothing, and stops if at its present rate it would need more
    than `patience` further passes.
    """
    point, now = start, objective.evaluate(start, 1)
    unit, previous = min(objective.weight / objective.rows, 1), np.inf
    secants: list[tuple[Array, Array]] = []
    while now.is_finite:
        step = -_corrected_solve(stand_in, scale, secants, now.gradient)
        decrement = -float(now.gradient @ step)
        if not 0 < decrement < 0.4 * previous or objective.reach(step) > FIRST_REACH:
            break
        rate, goal = decrement / previous if secants else 1, 0.5 * tolerance * unit
        if decrement * rate < goal or (secants and decrement * rate ** (patience + 1) > goal):
            return point + step
        trial = objective.evaluate(point + step, 1)
        if not trial.value <= now.value + rounding(objective, now.value):
            break
        if step @ (trial.gradient - now.gradient) > 0:
            secants.append((step, trial.gradient - now.gradient))
        point, now, previous = point + step, trial, decrement
    return point


def _corrected_solve(stand_in: Curvature, scale: float, secants: list[tuple[Array, Array]], vector: Array) -> Array:
    if not secants:
        return stand_in.solve(vector) / scale
    step, change = secants[-1]
    share = step @ vector / (step @ change)
    inner = _corrected_solve(stand_in, scale, secants[:-1], vector - share * change)
    return inner + (share - change @ inner / (step @ change)) * step
