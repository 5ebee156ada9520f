"""A Hessian in which many groups of coefficients touch a few shared ones, and not each other.

With p shared coefficients, followed by m runs of one coefficient for each of G groups, it is kept as p + m G rows
of p + m columns: a row's entries for the shared coefficients, then those for the m of its own group.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np

from lossmith.arrays import Array
from lossmith.solvers.curvature import Curvature


def parts(hessian: Array, runs: int) -> tuple[Array, Array, Array]:
    """Views of the shared square (p, p), the border (m, G, p) and the groups' own squares (G, m, m)."""
    shared = hessian.shape[1] - runs
    below = hessian[shared:].reshape(runs, (len(hessian) - shared) // max(runs, 1), shared + runs)
    return hessian[:shared, :shared], below[:, :, :shared], below[:, :, shared:].transpose(1, 0, 2)


def diagonal_places(hessian: Array, runs: int) -> tuple[Array, Array]:
    shared = hessian.shape[1] - runs
    own = (shared + np.arange(runs)).repeat((len(hessian) - shared) // max(runs, 1))
    return np.arange(len(hessian)), np.concatenate([np.arange(shared), own])


def plus_diagonal(hessian: Array, runs: int, added: Array) -> Array:
    total = hessian.copy()
    total[diagonal_places(hessian, runs)] += added
    return total


def unbent(squares: Array) -> Array:
    """Symmetric matrices with their negative eigenvalues turned over, whatever the units of each coefficient."""
    if squares.shape[-1] <= 1:
        return np.abs(squares)
    sizes = np.sqrt(np.abs(squares.diagonal(axis1=-2, axis2=-1)))
    sizes[sizes == 0] = 1
    scale = sizes[..., None] * sizes[..., None, :]
    try:
        np.linalg.cholesky(squares / scale + 1e-10 * np.eye(squares.shape[-1]))
    except np.linalg.LinAlgError:
        values, vectors = np.linalg.eigh(squares / scale)
        return scale * ((vectors * np.abs(values)[..., None, :]) @ vectors.swapaxes(-1, -2))
    return squares


class Arrow(Curvature):
    """The groups are eliminated, and what is inherited describes the curvature left to the shared coefficients."""

    def __init__(self, hessian: Array, runs: int, sizes: Array | None = None) -> None:
        square, border, own = parts(hessian, runs)
        self.own_inverse = 1 / np.abs(own) if runs <= 1 else np.linalg.inv(unbent(own))
        self.regressions = self.eliminated(border)
        super().__init__(square - sum(b.T @ r for b, r in zip(border, self.regressions, strict=True)), sizes)

    def eliminated(self, values: Array) -> Array:
        """Each group's own square, solved for values of shape (m, G, ...)."""
        return np.einsum("gab,bg...->ag...", self.own_inverse, values)

    def solve(self, vector: Array) -> Array:
        runs, groups, shared = self.regressions.shape
        if not runs:
            return super().solve(vector)
        flat = self.regressions.reshape(runs * groups, shared)
        first = super().solve(vector[:shared] - vector[shared:] @ flat)
        return np.concatenate([first, self.eliminated(vector[shared:].reshape(runs, groups)).ravel() - flat @ first])

    def downhill(self) -> Array | None:
        first = super().downhill()
        return None if first is None else np.concatenate([first, -(self.regressions @ first).ravel()])

    @cached_property
    def covariance(self) -> Array:
        """Of the shared coefficients."""
        return self.inverse()

    def variances(self) -> Array:
        """The diagonal of the whole inverse."""
        borrowed = np.einsum("agp,agp->ag", self.regressions @ self.covariance, self.regressions)
        own = self.own_inverse.diagonal(axis1=1, axis2=2).T
        return np.concatenate([self.covariance.diagonal(), (own + borrowed).ravel()])
