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

    def __init__(self, hessian: Array, sizes: Array | None = None) -> None:
        """`sizes` are those of the diagonal's terms, where it is a difference and so less precise than it looks."""
        self.hessian, sizes = hessian, hessian.diagonal() if sizes is None else np.abs(sizes)
        self._factor: Array
        # Cholesky's rounding is the same in any units, so only the pivots need scaling.
        self._factor, failed = lapack.dpotrf(hessian, lower=True) if len(hessian) else (hessian, 0)
        pivots = [0.0] if failed else (self._factor.diagonal() ** 2 / sizes).tolist()
        self.smallest_pivot = min(pivots, default=1.0)
        self.is_definite = self.smallest_pivot > _RESOLVED
        if not self.is_definite:
            scale = np.sqrt(np.abs(sizes))
            self._scale = np.where(scale > 0, scale, 1)
            self._values, self._vectors = np.linalg.eigh(hessian / self._scale / self._scale[:, None])

    def solve(self, vector: Array) -> Array:
        if not len(vector):
            return vector
        if self.is_definite:
            return lapack.dpotrs(self._factor, vector, lower=True)[0]
        return self._vectors @ (vector / self._scale @ self._vectors / self._sizes()) / self._scale

    def inverse(self) -> Array:
        if not self.is_definite:
            return (self._vectors / self._sizes()) @ self._vectors.T / self._scale / self._scale[:, None]
        if not len(self._factor):
            return self._factor
        lower = lapack.dpotri(self._factor, lower=True)[0]
        whole = np.add(lower, lower.T, order="C")
        whole.flat[:: len(whole) + 1] = lower.diagonal()
        return whole

    def variances(self) -> Array:
        """The diagonal of the inverse."""
        return self.inverse().diagonal()

    def downhill(self) -> Array | None:
        """A direction in which the objective curves downwards, if there is one."""
        if self.is_definite or self._values[0] > _NEGATIVE:
            return None
        return self._vectors[:, 0] / self._scale

    def flat_directions(self) -> Array:
        """A column for each direction that has no curvature to speak of."""
        if self.is_definite:
            return np.zeros((len(self._factor), 0))
        return self._vectors[:, self._values < 10 * _RESOLVED] / self._scale[:, None]

    def flat(self) -> Array:
        """Which coefficients take part in such a direction."""
        if self.is_definite:
            return np.zeros(self.hessian.shape[0], dtype=bool)
        sizes = np.abs(self.hessian.diagonal())
        scaled = np.abs(self.flat_directions()) * np.sqrt(np.where(sizes > 0, sizes, 1))[:, None]
        return (scaled > 1e-4 * np.linalg.norm(scaled, axis=0)).any(axis=1)

    def _sizes(self) -> Array:
        return np.maximum(np.abs(self._values), _RESOLVED)
