"""What a solver needs of an objective, and what it hands back."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum
from typing import Protocol

import numpy as np

from lossmith.arrays import Array
from lossmith.solvers.curvature import Curvature


@dataclass(frozen=True)
class Evaluation:
    """The value at a point, with as many derivatives as were asked for. The rest are empty."""

    value: float
    gradient: Array
    hessian: Array

    @property
    def is_finite(self) -> bool:
        entries = self.hessian if isinstance(self.hessian, np.ndarray) else self.hessian.data
        finite = np.count_nonzero(np.isfinite(self.gradient)) + np.count_nonzero(np.isfinite(entries))
        return math.isfinite(self.value) and finite == self.gradient.size + entries.size


class Objective(Protocol):
    """A negative log-likelihood summed over `rows` rows, whose weights add up to `weight`."""

    @property
    def rows(self) -> int: ...

    @property
    def weight(self) -> float: ...

    def evaluate(self, point: Array, order: int) -> Evaluation:
        """The value and its derivatives up to `order`. Outside the domain the value is not finite."""

    def reach(self, step: Array) -> float:
        """How far a step moves whatever has plateaus to get lost on, in units where 1 is sizeable."""

    def drift(self, step: Array) -> float:
        """A bound on how far a step moves the prediction for any one row, in the same units."""


class Stop(Enum):
    CONVERGED = "Reached a minimum."
    BOUNDARY = "The loss has levelled off while some coefficients are still on their way to infinity."
    STEP_LIMIT = "The loss was still falling at the last step."
    NO_DESCENT = "No step lowered the loss, though its gradient is not zero."
    BAD_START = "The loss is not finite at the start values."


@dataclass(frozen=True)
class Solution:
    """`step` is the one that would come next: at a boundary, the direction to infinity.

    The inverse of `curvature` is the covariance of the point, by the `method` named.
    """

    point: Array
    value: float
    stop: Stop
    history: tuple[float, ...]
    step: Array
    curvature: Curvature | None = None
    method: str = "observed information"

    @property
    def succeeded(self) -> bool:
        return self.stop in (Stop.CONVERGED, Stop.BOUNDARY)


class Restricted:
    """An objective in the coefficients that are `free`, the rest staying as they are in `base`."""

    def __init__(self, objective: Objective, base: Array, free: Array) -> None:
        self.objective, self.base, self.free = objective, base, free
        self.rows, self.weight = objective.rows, objective.weight

    def whole(self, point: Array, base: Array | None = None) -> Array:
        whole = (self.base if base is None else base).copy()
        whole[self.free] = point
        return whole

    def evaluate(self, point: Array, order: int) -> Evaluation:
        found = self.objective.evaluate(self.whole(point), order)
        gradient = found.gradient[self.free] if order >= 1 else found.gradient
        return Evaluation(
            found.value, gradient, found.hessian[self.free][:, self.free] if order >= 2 else found.hessian
        )

    def reach(self, step: Array) -> float:
        return self.objective.reach(self.whole(step, np.zeros_like(self.base)))

    def drift(self, step: Array) -> float:
        return self.objective.drift(self.whole(step, np.zeros_like(self.base)))
