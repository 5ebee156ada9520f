"""An objective as seen along some directions."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import scipy.sparse

from lossmith.arrays import Array
from lossmith.solvers.absolute import Minimum, Pieces
from lossmith.solvers.kinked import Kinks, Neighbourhood
from lossmith.solvers.objective import Evaluation, Objective


@dataclass(frozen=True, eq=False)
class View:
    """From u to the coefficients b = `base` + `directions` u.

    With `lower` and `upper`, a search that would gain by going to a bound on b ends in `Blocked`.
    """

    base: Array | None = None
    directions: Array | None = None
    lower: Array | None = None
    upper: Array | None = None

    def whole(self, point: Array) -> Array:
        return self.whole_step(point) if self.base is None else self.base + self.whole_step(point)

    def whole_step(self, step: Array) -> Array:
        return step if self.directions is None else self.directions @ step

    def gradient(self, gradient: Array) -> Array:
        return gradient if self.directions is None else gradient @ self.directions

    def hessian(self, hessian: Array) -> Array:
        return hessian if self.directions is None else self.directions.T @ hessian @ self.directions


class Blocked(Exception):
    """`point` is on a bound, and lower than any point found before."""

    def __init__(self, point: Array) -> None:
        self.point = point


class Viewed:
    """The objective in a view's terms."""

    def __init__(self, objective: Objective, view: View) -> None:
        self.objective, self.view = objective, view
        self.rows, self.weight = objective.rows, objective.weight
        self._lowest: tuple[float, Array] | None = None

    def evaluate(self, point: Array, order: int) -> Evaluation:
        view, whole = self.view, self.view.whole(point)
        if (
            view.lower is not None
            and view.upper is not None
            and (whole != np.clip(whole, view.lower, view.upper)).any()
        ):
            self._try_bound(whole, np.clip(whole, view.lower, view.upper))
            return Evaluation(math.inf, np.zeros(len(point)), np.zeros((len(point),) * 2))
        found = self.objective.evaluate(whole, order)
        if found.value < (math.inf if self._lowest is None else self._lowest[0]):
            self._lowest = found.value, whole
        gradient = view.gradient(found.gradient) if order >= 1 else found.gradient
        hessian = view.hessian(found.hessian) if order >= 2 else found.hessian
        return Evaluation(found.value, gradient, hessian)

    def _try_bound(self, outside: Array, clipped: Array) -> None:
        """Look where the way from the lowest point so far to `outside` first meets a bound."""
        if self._lowest is None or not np.isfinite(outside).all():
            return
        (value, inside), crossing = self._lowest, np.flatnonzero(outside != clipped)
        shares = (clipped - inside)[crossing] / (outside - inside)[crossing]
        met = np.clip(inside + shares.min() * (outside - inside), self.view.lower, self.view.upper)
        met[crossing[shares.argmin()]] = clipped[crossing[shares.argmin()]]
        if self.objective.evaluate(met, 0).value <= value:
            raise Blocked(met)

    def reach(self, step: Array) -> float:
        return self.objective.reach(self.view.whole_step(step))

    def drift(self, step: Array) -> float:
        return self.objective.drift(self.view.whole_step(step))


def viewed_kinks(kinks: Kinks, view: View) -> Kinks:
    return lambda point, widening: _ViewedNeighbourhood(kinks(view.whole(point), widening), view)


class _ViewedNeighbourhood:
    def __init__(self, inner: Neighbourhood, view: View) -> None:
        self.inner, self.view = inner, view
        self.metric = None if inner.metric is None else view.hessian(inner.metric)

    def pieces(self, point: Array, last: Minimum | None) -> Pieces:
        view = self.view
        inner = self.inner.pieces(view.whole(point), last)
        slopes, is_sparse = inner.slopes, scipy.sparse.issparse(inner.slopes)
        if view.directions is not None:
            slopes = slopes @ (scipy.sparse.csr_array(view.directions) if is_sparse else view.directions)
        return Pieces(view.gradient(inner.gradient), view.hessian(inner.hessian), inner.offsets, slopes, inner.typical)
