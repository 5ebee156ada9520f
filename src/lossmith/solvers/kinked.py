"""Proximal Newton, for objectives with kinks.

Each step minimises, exactly, a model that has the nearby kinks as absolute values and the rest as a quadratic.
The model has the objective's own slope in every direction, so a point that it cannot improve is a true minimum.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from lossmith.arrays import Array
from lossmith.solvers import absolute
from lossmith.solvers.absolute import Minimum, Pieces
from lossmith.solvers.curvature import Curvature
from lossmith.solvers.newton import DRIFTING, FIRST_REACH, SETTLED, rounding
from lossmith.solvers.objective import Objective, Solution, Stop

# Damping is a share of the curvature that the kinks amount to when seen from afar.
_LEAST_DAMPING, _WARY_DAMPING, _MOST_DAMPING = 1e-10, 1e-2, 1e8
# The share of the promised gain that a step must deliver for the model to be trusted.
_TRUSTED = 0.3
# Steps that may pass without a gain.
_PATIENCE = 20
_EPS = float(np.finfo(float).eps)


class Neighbourhood(Protocol):
    """A fixed choice of kinks. `metric` is the curvature seen from afar, or None if no kink is left out."""

    @property
    def metric(self) -> Array | None: ...

    def pieces(self, point: Array, last: Minimum | None) -> Pieces:
        """The model at `point`. `last` is the step that led there."""


class Kinks(Protocol):
    def __call__(self, point: Array, widening: float) -> Neighbourhood:
        """The kinks near `point`: more of them for a larger `widening`, which starts at 1."""


@dataclass(frozen=True, eq=False)
class _Proposal:
    """`blur` is what rounding the coefficients does to each term, and `typical` the size of one."""

    minimum: Minimum
    gain: float
    blur: Array
    typical: float
    metric: Array

    def is_unresolved(self, unit: float) -> bool:
        """Whether rounding swamps the model, as it does once the scale of some rows is on its way to zero.

        Standing still gains nothing, so a minimum that is worse than that was not found.
        """
        return bool(max(self.blur.max(initial=0), -self.gain) > 1e-3 * max(self.typical, unit))


@np.errstate(all="ignore")  # a run to infinity ends in a status, not in warnings
def minimise(
    objective: Objective, kinks: Kinks, start: Array, *, tolerance: float = 1e-12, steps: int = 300, rough: bool = False
) -> Solution:
    """Minimise until a step would gain less than `tolerance`. A `rough` run does not look into boundaries.

    The solution has no curvature.
    """
    point, step, history = start, np.zeros_like(start), [objective.evaluate(start, 0).value]
    if not np.isfinite(history[0]):
        return Solution(point, history[0], Stop.BAD_START, tuple(history), step)
    unit, widening, radius, level_steps = min(objective.weight / objective.rows, 1), 1.0, FIRST_REACH, 0
    near, last, stop = kinks(point, widening), None, Stop.STEP_LIMIT
    damping = _LEAST_DAMPING if near.metric is None else _WARY_DAMPING / 100
    for _ in range(steps):
        proposal = _propose(near, point, last, damping)
        is_stuck = len(history) > _PATIENCE and history[-1] > history[-_PATIENCE] - rounding(objective, history[-1])
        if proposal is None or is_stuck or damping > _MOST_DAMPING or proposal.is_unresolved(unit):
            stop = Stop.NO_DESCENT
            break
        step, gain = proposal.minimum.step, max(proposal.gain, 0)
        blur = 4 * float(proposal.blur[proposal.minimum.at_zero].sum())
        noise, undamped, drift = rounding(objective, history[-1]) + blur, gain * max(damping, 1), objective.drift(step)
        level_steps = level_steps + 1 if undamped <= noise else 0
        if level_steps > 4 or (
            undamped <= tolerance * min(unit, 1e3 * proposal.typical) + blur and (rough or drift < SETTLED)
        ):
            stop = Stop.BOUNDARY if drift > DRIFTING and not rough else Stop.CONVERGED
            if (value := objective.evaluate(point + step, 0).value) <= history[-1] + noise:
                point = point + step
                history.append(value)
            break
        longest = min(1, radius / reach) if (reach := objective.reach(step)) else 1
        step, gain, bend = longest * step, longest * gain, np.zeros_like(step)
        length, value = 1.0, objective.evaluate(point + step, 0).value
        if not value <= history[-1] - _TRUSTED * gain + noise:
            bend = _back_onto_kinks(near, point + step, proposal) if longest == 1 and np.isfinite(value) else bend
            length, value = _search(objective, point, history[-1] + noise, step, bend, gain)
        trusted = length == 1 and value <= history[-1] - _TRUSTED * gain + noise
        if length:
            point = point + length * step + length**2 * bend
            history.append(value)
        last = proposal.minimum if longest == 1 and (trusted or near.metric is None) else None
        if trusted:
            damping, radius = max(damping / 10, _LEAST_DAMPING), radius * (2 if longest < 1 else 1)
        else:
            damping, widening = max(damping * (10 if length else 1000), _WARY_DAMPING / 100), 2 * widening
            near = kinks(point, widening)
            last = last if near.metric is None else None
    return Solution(point, history[-1], stop, tuple(history), step)


def _propose(near: Neighbourhood, point: Array, last: Minimum | None, damping: float) -> _Proposal | None:
    pieces = near.pieces(point, last)
    if not pieces.is_finite:
        return None
    metric = near.metric
    if metric is None:
        metric = absolute.gram(pieces.slopes, np.full(len(pieces.offsets), 1 / pieces.typical))
    metric = metric + np.diag(np.abs(pieces.hessian.diagonal()))
    metric = metric + np.diag(np.where(metric.diagonal() > 0, 0, 1))
    if not np.isfinite(metric).all():
        return None
    bowl = dataclasses.replace(pieces, hessian=convex(pieces.hessian, metric) + damping * metric)
    minimum = absolute.minimise(bowl, last)
    gain = bowl.gain(minimum.step)
    # Along the face that was found the Hessian itself will often do, and then convergence is quadratic.
    true = dataclasses.replace(pieces, hessian=pieces.hessian + damping * metric)
    if (better := absolute.on_face(true, minimum)) is not None and true.gain(better.step) >= gain:
        minimum, gain = better, true.gain(better.step)
    return _Proposal(minimum, gain, _EPS * (abs(pieces.slopes) @ np.abs(point)), pieces.typical, metric)


def convex(hessian: Array, metric: Array) -> Array:
    """The Hessian with the signs of its negative eigenvalues turned."""
    if Curvature(hessian).is_definite:
        return hessian
    scale = np.sqrt(np.abs(metric.diagonal()))
    scale = np.where(scale > 0, scale, 1)
    values, vectors = np.linalg.eigh(hessian / scale / scale[:, None])
    vectors = vectors * scale[:, None]
    return (vectors * np.abs(values)) @ vectors.T


def _back_onto_kinks(near: Neighbourhood, point: Array, proposal: _Proposal) -> Array:
    """A straight step leaves a curved kink, at a cost that can outweigh its gain. This is the shortest way back."""
    pieces, rows = near.pieces(point, None), np.flatnonzero(proposal.minimum.at_zero)
    if not pieces.is_finite:
        return np.zeros_like(point)
    slopes, stiffness = pieces.slopes[rows], np.full(len(rows), 1e6 * len(pieces.offsets) / pieces.typical)
    return -Curvature(proposal.metric + absolute.gram(slopes, stiffness)).solve(
        (stiffness * pieces.offsets[rows]) @ slopes
    )


def _search(
    objective: Objective, point: Array, ceiling: float, step: Array, bend: Array, gain: float
) -> tuple[float, float]:
    """How far along the arc the objective is low enough, or 0, and the value there."""
    for length in 0.3 ** np.arange(12):
        value = objective.evaluate(point + length * step + length**2 * bend, 0).value
        if value <= ceiling - 1e-4 * length * gain:
            return float(length), value
    return 0.0, ceiling
