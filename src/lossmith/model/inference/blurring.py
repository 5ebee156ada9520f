"""Quantiles of a distribution whose first predictor is itself uncertain."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, ndtri

from lossmith.arrays import Array
from lossmith.families.numerics.discrete import search
from lossmith.model.distribution import Distribution
from lossmith.model.inference.propagation import moved

# Beyond this normal score, a probability cannot be told from 1.
_FARTHEST = 7.5
# The most counts that are walked one by one.
_WALK = 20


def normal_score(probability: Array) -> Array:
    return np.clip(ndtri(np.clip(probability, 0, 1)), -_FARTHEST, _FARTHEST)


@dataclass(frozen=True, eq=False)
class Blurred:
    """A distribution averaged over `nodes` values of its first predictor, with its normal scores then stretched.

    The quantile that is wanted lies `near`.
    """

    fitted: Distribution
    near: Array
    stretch: Array | float = 1.0
    error: Array | float = 0.0
    nodes: Array | int = 1

    def quantile(self, score: float) -> Array:
        found = np.empty(self.fitted.rows)
        for rows, average, target in self._groups(score):
            found[rows] = average.quantile(target)
        return found

    def count_quantile(self, score: Array | float) -> tuple[Array, Array, Array]:
        """The quantile of a count, the probability below it, and that up to and including it."""
        found = np.empty((3, self.fitted.rows))
        for rows, average, target in self._groups(score):
            found[:, rows] = average.count_quantile(ndtr(target), self.near[rows])
        below, up_to = ndtr(normal_score(found[1:]) / self.stretch)
        return found[0], below, up_to

    def _groups(self, score: Array | float) -> Iterator[tuple[Array, _Average, Array]]:
        target = np.clip(score * self.stretch, -_FARTHEST, _FARTHEST)
        nodes, error, target = (np.broadcast_to(each, self.fitted.rows) for each in (self.nodes, self.error, target))
        for count in np.unique(nodes).tolist():
            rows = np.flatnonzero(nodes == count)
            yield rows, _Average(self.fitted.take(rows), error[rows], count), target[rows]


@dataclass(frozen=True, eq=False)
class _Average:
    """A distribution averaged over a normal `error` in its first predictor, at `count` nodes."""

    fitted: Distribution
    error: Array
    count: int

    def of(self, law: Callable[[Distribution, Array], Array], rows: Array, y: Array) -> Array:
        """The average at some rows, over the nodes at which the parameter is within its range."""
        part, total, mass = self.fitted.take(rows), np.zeros(len(rows)), np.zeros(len(rows))
        for node, weight in zip(*_rule(self.count), strict=True):
            values = law(moved(part, {0: node * self.error[rows]}), y)
            total += weight * np.nan_to_num(values)
            mass += weight * ~np.isnan(values)
        return np.divide(total, mass, out=np.full(len(rows), np.nan), where=mass > 0)

    def quantile(self, target: Array) -> Array:
        """The y with this normal score, by the Illinois rule between the quantiles at the outermost nodes."""
        if self.count == 1:
            return self.fitted.quantile(ndtr(target))
        reach, rows = _rule(self.count)[0][-1] * self.error, np.arange(len(target))
        outer = [moved(self.fitted, {0: sign * reach}).quantile(ndtr(target)) for sign in (-1, 1)]
        if np.isnan(outer).any():  # the link lets the parameter leave its range
            outer.append(self.fitted.quantile(ndtr(target)))
        ends, logarithmic = (
            np.array([np.fmin.reduce(outer), np.fmax.reduce(outer)]),
            self.fitted.family.domain.lower == 0,
        )
        gaps = np.array([normal_score(self.of(Distribution.cdf, rows, end)) - target for end in ends])
        found, last = np.where(gaps[0] >= 0, ends[0], ends[1]), np.full(len(rows), -1)
        rows = np.flatnonzero((gaps[0] < 0) & (gaps[1] > 0) & np.isfinite(ends).all(axis=0))
        for _ in range(100):
            if not len(rows := rows[ends[1, rows] - ends[0, rows] > 4 * np.spacing(np.abs(found[rows]))]):
                break
            (a, b), share = ends[:, rows], gaps[0, rows] / (gaps[0, rows] - gaps[1, rows])
            y = np.where(logarithmic & (a > 0), np.abs(a) ** (1 - share) * np.abs(b) ** share, a + share * (b - a))
            gap = normal_score(self.of(Distribution.cdf, rows, y)) - target[rows]
            side = (gap >= 0).astype(int)
            gaps[1 - side, rows] /= np.where(side == last[rows], 2, 1)
            ends[side, rows], gaps[side, rows], last[rows], found[rows] = y, gap, side, y
            rows = rows[np.abs(gap) > 1e-6]
        return found

    def count_quantile(self, probability: Array, guess: Array) -> tuple[Array, Array, Array]:
        """Masses cost far less than the distribution function, so the last few counts are walked."""
        y, rows = guess.copy(), np.arange(len(guess))
        up_to, mass = self.of(Distribution.cdf, rows, y), self.of(Distribution.mass, rows, y)
        for _ in range(_WALK):
            up, down = up_to[rows] < probability[rows], (up_to[rows] - mass[rows] >= probability[rows]) & (y[rows] > 0)
            rows, up = rows[up | down], up[up | down]
            if not len(rows):
                return y, up_to - mass, up_to
            y[rows] += np.where(up, 1, -1)
            left, mass[rows] = mass[rows], self.of(Distribution.mass, rows, y[rows])
            up_to[rows] += np.where(up, mass[rows], -left)
        y[rows] = search(lambda some, at: self.of(Distribution.cdf, rows[some], at), probability[rows], y[rows])
        up_to[rows], mass[rows] = (self.of(law, rows, y[rows]) for law in (Distribution.cdf, Distribution.mass))
        return y, up_to - mass, up_to


@functools.cache
def _rule(count: int) -> tuple[Array, Array]:
    """Nodes and weights for a standard normal. Even spacing does better where the integrand is nearly a step."""
    if count <= 5:
        nodes, weights = np.polynomial.hermite_e.hermegauss(count)
    else:
        nodes = np.linspace(-4.5, 4.5, count)
        weights = np.exp(-(nodes**2) / 2)
    return nodes, weights / weights.sum()
