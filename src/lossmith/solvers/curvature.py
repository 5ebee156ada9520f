"""A Hessian, factorised in a way that does not depend on the units of the coefficients."""

from __future__ import annotations

import numpy as np
from scipy.linalg import lapack

from lossmith.arrays import Array

# With a unit diagonal, curvature below this is lost in the rounding of the entries.
_RESOLVED = 1e-13
_NEGATIVE = -1e-7


class Curvature:
    """Cholesky where the Hessian is positive definite; otherwise its eigenvalues' sizes, so steps descend."""

    def __init__(self, hessian: Array) -> None:
        self.hessian = hessian
        scale = np.sqrt(np.abs(hessian.diagonal()))
        self._scale = np.where(scale > 0, scale, 1)
        scaled = hessian / self._scale / self._scale[:, None]
        self._factor: Array
        self._factor, failed = lapack.dpotrf(scaled, lower=True) if len(scaled) else (scaled, 0)
        self.smallest_pivot = 0.0 if failed else float(self._factor.diagonal().min(initial=1) ** 2)
        self.is_definite = self.smallest_pivot > _RESOLVED
        if not self.is_definite:
            self._values, self._vectors = np.linalg.eigh(scaled)

    def solve(self, vector: Array) -> Array:
        if not len(vector):
            return vector
        scaled = vector / self._scale
        if self.is_definite:
            return lapack.dpotrs(self._factor, scaled, lower=True)[0] / self._scale
        return self._vectors @ (scaled @ self._vectors / self._sizes()) / self._scale

    def inverse(self) -> Array:
        if self.is_definite and len(self._factor):
            lower = lapack.dpotri(self._factor, lower=True)[0]
            scaled = lower + np.tril(lower, -1).T
        else:
            scaled = self._factor if self.is_definite else (self._vectors / self._sizes()) @ self._vectors.T
        return scaled / self._scale / self._scale[:, None]

    def downhill(self) -> Array | None:
        """A direction in which the objective curves downwards, if there is one."""
        if self.is_definite or self._values[0] > _NEGATIVE:
            return None
        return self._vectors[:, 0] / self._scale

    def flat(self) -> Array:
        """Which coefficients take part in a direction that has no curvature to speak of."""
        if self.is_definite:
            return np.zeros(len(self._scale), dtype=bool)
        return (np.abs(self._vectors[:, self._values < 10 * _RESOLVED]) > 1e-4).any(axis=1)

    def _sizes(self) -> Array:
        return np.maximum(np.abs(self._values), _RESOLVED)
