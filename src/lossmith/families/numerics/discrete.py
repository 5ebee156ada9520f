"""Counts by adaptive summation, all rows at once.

A short panel is summed term by term. A long one is sampled at a few whole numbers, and the polynomial through
them is summed exactly, so that a mean of a billion costs little more than a mean of ten.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np
import scipy.special
from numpy.polynomial import chebyshev

from lossmith.arrays import Array
from lossmith.families.numerics.members import Members, inputs_of
from lossmith.families.numerics.panels import NEGLIGIBLE, Panels, Tail, climb, unfinished

_SHORT, _DEGREE = 32, 19
# How often panels double before a power law takes over. Much further out, log-gammas cancel to noise.
_DOUBLINGS = 20
# Sums of probabilities round, and one that should equal the level exactly must still reach it.
SLACK = 1e-13


@functools.cache
def _rule(length: float) -> tuple[Array, Array, Array]:
    """For a panel of this length: its nodes, and the maps from values there to running sums and to misfits."""
    if length == _SHORT:
        return np.arange(length), np.tri(_SHORT), np.zeros((_SHORT, _SHORT))
    near = np.round((chebyshev.chebpts2(_SHORT)[: _SHORT // 2] + 1) * (length - 1) / 2)
    near = np.maximum(near, np.arange(len(near)))
    offsets = np.concatenate([near, length - 1 - near[::-1]])
    scale = 2 / (length - 1)
    x = offsets * scale - 1
    basis = chebyshev.chebvander(x, _DEGREE)
    series = np.linalg.pinv(basis)
    # The Euler-Maclaurin formula, which is exact for a polynomial.
    sums, bernoulli = chebyshev.chebint(series, scl=1 / scale), scipy.special.bernoulli(_DEGREE + 1)
    for order in range(1, _DEGREE + 1, 2):
        term = bernoulli[order + 1] / math.factorial(order + 1) * chebyshev.chebder(series, order, scl=scale)
        sums[: len(term)] += term
    running, fitted = chebyshev.chebvander(x, _DEGREE + 1) @ sums, basis @ series
    return offsets, running - running[0] + (fitted + fitted[0]) / 2, fitted - np.eye(_SHORT)


def _by_length(length: Array, function: Callable[[tuple[Array, Array, Array], Array], Array]) -> Array:
    result = np.empty((len(length), _SHORT))
    for each in np.unique(length):
        result[length == each] = function(_rule(each), length == each)
    return result


class Counts:
    """Each row's distribution on the whole numbers. Methods are as for `Densities`."""

    def __init__(self, members: Members, thorough: bool = False) -> None:
        self.members, self.thorough, family = members, thorough, members.family
        self.expression = members.likelihood.composed(family.log_density)
        self.lowest, self.highest = (np.broadcast_to(end, members.rows) for end in members.ends())
        natural = [members.evaluate(each.symbol) for each in inputs_of(family)]
        marks = np.column_stack([*natural, self.lowest, self.highest])
        self.landmarks = np.round(np.nan_to_num(marks, posinf=0).clip(0, 2.0**52))
        guesses = np.column_stack([self.landmarks, np.ones(members.rows)])
        # Zero is left out of the search, since extra zeros make a peak of their own.
        peak, self.width = climb(
            lambda owner, y: self._log_mass(owner, np.where(y < 0.5, -1, np.round(y))), guesses, guesses[:, -1] * 2
        )
        self.centre = np.round(peak)

    def _log_mass(self, owner: Array, y: Array) -> Array:
        heights = self.members.on_grid(self.expression, self.members.family.responses[0], owner, y)
        heights[(y < self.lowest[owner, None]) | (y > self.highest[owner, None])] = -np.inf
        return heights

    def _emphasis(self, owner: Array, y: Array, order: float) -> Array | float:
        return (1 + np.abs(y - self.centre[owner, None]) / self.width[owner, None]) ** order if order else 1.0

    def _first_panels(self, y: Array, order: float, floor: Array) -> tuple[Array, Array, Array, Tail]:
        """Panels that double in length away from the peak: down to 0, and up until nothing is left."""
        rows = np.arange(self.members.rows)
        unit = 2 ** np.ceil(np.log2(np.maximum(self.width, _SHORT)))
        origin = unit * np.floor(self.centre / unit)
        marks = np.column_stack([self.landmarks, y])
        matters = np.exp(self._log_mass(rows, marks)) > NEGLIGIBLE * floor[:, None]
        furthest = np.where(matters, marks, 0).max(axis=1)
        found, active, length = [(rows, origin, unit)], rows, unit
        while len(active := active[origin[active] - length[active] / 2 > 0]):
            start = origin[active] - length[active]
            found.append((active, start, np.maximum(length[active] / 2, unit[active])))
            length = 2 * length
        active, length, end = rows, unit, origin + unit
        for doubling in range(64):
            last = end[active, None] - [2.0, 1.0]
            height = np.exp(self._log_mass(active, last)) * self._emphasis(active, last, order)
            alive = self.thorough | (height.max(axis=1) * length[active] > NEGLIGIBLE * floor[active])
            active = active[(alive & (doubling < _DOUBLINGS)) | (end[active] <= furthest[active])]
            if not len(active):
                break
            found.append((active, end[active], length[active]))
            end[active], length = end[active] + length[active], 2 * length
        # The mass beyond the last term is the integral from half a step further on.
        points = np.column_stack([origin + (end - origin) / 2, end])
        distance = points - self.centre[:, None]
        inner, outer = (self._log_mass(rows, points) + np.log(distance)).T
        outer = np.where(end - origin >= unit * 2**_DOUBLINGS, outer, -np.inf)
        tail = Tail.through(distance[:, 1] - 0.5, inner, outer, np.log(distance[:, 1] / distance[:, 0]), 1e-5)
        return *map(np.concatenate, zip(*found, strict=True)), tail  # type: ignore[return-value]

    def panels(self, order: float = 0, y: Array | None = None, floor: Array | None = None) -> Panels:
        rows = self.members.rows
        y = self.centre if y is None else np.floor(y)
        floor = np.ones(rows) if floor is None else floor.clip(1e-290, 1)
        owner, start, length, tail = self._first_panels(y, order, floor)
        marks, done = np.column_stack([self.landmarks, y, np.zeros(rows)]), []
        while len(owner):
            nodes = start[:, None] + _by_length(length, lambda rule, _: rule[0])
            values = np.exp(self._log_mass(owner, nodes))
            split = (length > _SHORT) & np.isfinite(values).all(axis=1)
            if split.any():
                weighted = values * self._emphasis(owner, nodes, order) * length[:, None]
                misfit = _by_length(length, lambda rule, chosen, w=weighted: w[chosen] @ rule[2].T)  # type: ignore[misc]
                offsets = marks[owner] - start[:, None]
                is_marked = ((offsets >= 0) & (offsets < length[:, None])).any(axis=1)
                # Further out the two halves of a panel round to one place, and both would hold the mark.
                is_marked &= start < 2.0**52
                split &= is_marked | unfinished(owner, np.abs(misfit).max(axis=1), weighted.min(axis=1), floor)
            done.append([part[~split] for part in (owner, length, nodes, values)])
            owner, start, half = np.tile(owner[split], 2), start[split], length[split] / 2
            start, length = np.concatenate([start, start + half]), np.tile(half, 2)
        owner, length, nodes, values = map(np.concatenate, zip(*done, strict=True))
        ordered = np.lexsort((nodes[:, 0], owner))
        owner, length, nodes, values = (part[ordered] for part in (owner, length, nodes, values))
        step = _by_length(length, lambda rule, _: rule[1][-1])
        return Panels(
            owner,
            nodes,
            values * step,
            lambda: step,
            lambda: _by_length(length, lambda rule, chosen: values[chosen] @ rule[1].T),
            self.centre,
            (Tail.none(rows), tail),
        )

    def share(self, y: Array, above: bool) -> tuple[Array, Array]:
        height = np.exp(self._log_mass(np.arange(len(y)), np.floor(y)[:, None] + above)[:, 0])
        panels = self.panels(0, y, np.where(((y >= self.centre) == above) & (height > 0), height, 1))
        inside = panels.by_row(panels.mass * ((panels.y > y[panels.owner, None]) == above))
        return (inside + panels.tails[above].moment(0)) / panels.total, panels.total

    def moment(self, order: int) -> tuple[Array, Array]:
        panels = self.panels(order)
        return panels.moments()[order - 1], panels.total

    def crps(self, y: Array) -> tuple[Array, Array]:
        panels, whole = self.panels(0.5, y), np.floor(y)
        first, last = panels.y[panels.first[:-1], 0], panels.y[panels.first[1:] - 1, -1] + 1
        (before, after, tails), level = panels.squares(), whole[panels.owner, None]
        at_whole = (
            panels.by_row(np.where(panels.y >= level, after, before)) + tails + np.abs(whole - whole.clip(first, last))
        )
        cdf = panels.by_row(panels.mass * (panels.y <= level)) / panels.total
        return at_whole + (y - whole) * (2 * cdf - 1), panels.total

    def quantile(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        lower, upper = np.maximum(lower * (1 - SLACK), 1e-290), upper * (1 + SLACK)
        panels = self.panels(floor=np.minimum(lower, upper))
        panel, wanted = panels.holding(lower, upper)
        node = (panels.rising()[panel] < wanted[:, None]).sum(axis=1).clip(0, _SHORT - 1)
        high = panels.y[panel, node]
        low = np.where(node > 0, panels.y[panel, node - 1], high - 1)
        while len(rows := np.flatnonzero((high - low > 1) & (high < 2.0**52))):
            middle, some = np.floor((low + high) / 2)[rows], Counts(self.members.take(rows), self.thorough)
            reached = some.share(middle, False)[0] >= lower[rows]
            high[rows[reached]], low[rows[~reached]] = middle[reached], middle[~reached]
        tail = panels.tails[1]
        excess = tail.moment(0) / (upper * panels.total)
        high = np.where(excess > 1, np.ceil(self.centre + tail.distance * excess ** (1 / tail.rate)), high)
        return high if upper.all() else np.where(upper == 0, self._last(panels), high), panels.total

    def _last(self, panels: Panels) -> Array:
        """The largest value that can occur."""
        last = np.maximum.reduceat(np.where(panels.mass != 0, panels.y, 0).max(axis=1), panels.first[:-1])
        marks = np.column_stack([last, self.landmarks])
        ends = (self._log_mass(np.arange(len(last)), marks + 1) == -np.inf) & (marks >= last[:, None])
        return np.where(ends, marks, np.inf).min(axis=1)


def search(cdf: Callable[[Array, Array], Array], probability: Array, guess: Array) -> Array:
    """The least whole number at which `cdf(rows, y)` reaches the probability: strides from a guess, then halving."""
    level, rows = probability * (1 - SLACK), np.arange(len(guess))
    low, high = np.full(len(guess), -1.0), np.full(len(guess), np.inf)
    trial, stride = guess, 1.0
    while len(rows):
        reached = ~(cdf(rows, trial) < level[rows])
        high[rows[reached]], low[rows[~reached]] = trial[reached], trial[~reached]
        is_open = (high[rows] - low[rows] > np.maximum(1, 2 * np.spacing(trial))) & (trial < 1e300)
        rows, reached = rows[is_open], reached[is_open]
        middle = np.floor((low[rows] + high[rows]) / 2)
        trial = np.where(reached, np.maximum(high[rows] - stride, middle), np.minimum(low[rows] + stride, middle))
        stride *= 2
    return high
