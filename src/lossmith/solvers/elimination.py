"""A sparse Hessian, as a factor of many levels gives: coefficients that touch few others are eliminated first."""

from __future__ import annotations

from typing import Any

import numpy as np

from lossmith.arrays import Array
from lossmith.solvers.arrow import Arrow
from lossmith.solvers.curvature import Curvature


def factorised(hessian: Any) -> Curvature:
    """The curvature of a dense or a sparse Hessian."""
    return Curvature(hessian) if isinstance(hessian, np.ndarray) else Eliminated(hessian)


class Eliminated(Curvature):
    """The coefficients are reordered into an arrow: those that are `shared`, then some of which no two touch."""

    def __init__(self, hessian: Any) -> None:
        self.hessian, diagonal, entries = hessian, hessian.diagonal(), hessian.tocoo()
        rank = np.diff(hessian.indptr).astype(np.int64) * len(diagonal) + np.arange(len(diagonal))
        is_shared = diagonal == 0
        is_shared[entries.row[rank[entries.col] < rank[entries.row]]] = True
        self._shared, self._own = np.flatnonzero(is_shared), np.flatnonzero(~is_shared)
        self._order = np.concatenate([self._shared, self._own])
        self._places = np.argsort(self._order)
        arrow = np.column_stack([hessian[self._shared].toarray().T, diagonal])[self._order]
        self._arrow = Arrow(arrow, 1, sizes=diagonal[self._shared])
        self._bent_down = self._own[diagonal[self._own] < 0]
        self.smallest_pivot = 0.0 if len(self._bent_down) else self._arrow.smallest_pivot
        self.is_definite = self._arrow.is_definite and not len(self._bent_down)

    def solve(self, vector: Array) -> Array:
        return self._arrow.solve(vector[self._order])[self._places]

    def inverse(self) -> Array:
        slopes = self._whole(np.eye(len(self._shared)))
        whole = slopes @ self._arrow.covariance @ slopes.T
        whole[self._own, self._own] += self._arrow.own_inverse[:, 0, 0]
        return whole

    def variances(self) -> Array:
        return self._arrow.variances()[self._places]

    def downhill(self) -> Array | None:
        if len(self._bent_down):
            return np.eye(1, len(self._order), self._bent_down[0])[0] / np.sqrt(
                -self.hessian.diagonal()[self._bent_down[0]]
            )
        direction = self._arrow.downhill()
        return None if direction is None else direction[self._places]

    def flat_directions(self) -> Array:
        return self._whole(self._arrow.flat_directions())

    def _whole(self, shared: Array) -> Array:
        """Changes in the shared coefficients, each with the changes in the others that it calls for."""
        return np.concatenate([shared, -self._arrow.regressions[0] @ shared])[self._places]
