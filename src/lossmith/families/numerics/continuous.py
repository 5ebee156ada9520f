"""Densities by adaptive Clenshaw-Curtis quadrature, all rows at once.

The support is mapped to the whole line as u (the response itself, its log or its logit), and u to
t = asinh((u - peak) / width). In t every density is about 1 wide, and power tails decay exponentially.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import sympy
from numpy.polynomial import chebyshev
from scipy.special import expit

from lossmith.algebra.domains import Domain
from lossmith.algebra.symbolic import FUNCTIONS
from lossmith.arrays import Array
from lossmith.families.likelihood import Likelihood
from lossmith.families.numerics.members import Members
from lossmith.families.numerics.panels import NEGLIGIBLE, Panels, Tail, climb, unfinished
from lossmith.families.numerics.structure import roots_in

_U = sympy.Symbol("`u", real=True)

_NODES = chebyshev.chebpts2(25)
_TO_SERIES = np.linalg.inv(chebyshev.chebvander(_NODES, len(_NODES) - 1))
_TO_INTEGRAL = chebyshev.chebint(_TO_SERIES, lbnd=-1)
_RISING = chebyshev.chebvander(_NODES, len(_NODES)) @ _TO_INTEGRAL
_WEIGHTS = _RISING[-1]
# Nodes at the very ends let no jump go unseen. A hair inside, they leave one on an edge to the other panel.
_INSET = 1 - 1e-13

# In log distance, where panels give way to a power law: far enough to be exact, and short of overflow.
_FAR, _GAP = 128.0, 32.0
_EDGES = np.array([1.25, 2.25, 3.25, 4.5, 6, 8, 12, 16, 24, 32, 64, _FAR])
_FINE_EDGES = np.concatenate([np.arange(1, 256) / 16, _EDGES[_EDGES >= 16]])
# The CRPS integrates the square of a tail, and so is finite where a moment of this order is.
_FOR_CRPS = 0.5


@dataclass(frozen=True)
class Axis:
    """The map between a support and the whole line."""

    domain: Domain

    @property
    def ends(self) -> int:
        return int(np.isfinite(self.domain.lower)) + int(np.isfinite(self.domain.upper))

    def to_u(self, y: Array) -> Array:
        lower, upper = self.domain.lower, self.domain.upper
        if not self.ends:
            return y
        y = np.clip(y, lower, upper)
        return np.log(y - lower) - (np.log(upper - y) if self.ends == 2 else 0)

    def to_y(self, u: Array) -> Array:
        lower, upper = self.domain.lower, self.domain.upper
        return u if not self.ends else lower + (np.exp(u) if self.ends == 1 else (upper - lower) * expit(u))

    def slope(self, u: Array) -> Array | float:
        if self.ends == 2:
            return (self.domain.upper - self.domain.lower) * expit(u) * expit(-u)
        return np.exp(u) if self.ends else 1.0

    def symbolic(self, u: sympy.Symbol) -> tuple[sympy.Expr, sympy.Expr]:
        """The response in terms of u, and the log of its slope."""
        if not self.ends:
            return u, sympy.S.Zero
        lower = sympy.Rational(self.domain.lower)
        if self.ends == 1:
            return lower + sympy.exp(u), u
        length, softplus = sympy.Rational(self.domain.upper) - lower, FUNCTIONS["softplus"]
        return lower + length * FUNCTIONS["sigmoid"](u), sympy.log(length) - softplus(u) - softplus(-u)

    def stretched(self, y: sympy.Expr) -> sympy.Expr:
        """`to_u`, for an expression."""
        if not self.ends:
            return y
        from_upper = sympy.log(sympy.Rational(self.domain.upper) - y) if self.ends == 2 else 0
        return sympy.log(y - sympy.Rational(self.domain.lower)) - from_upper


@functools.lru_cache(maxsize=256)
def on_the_line(likelihood: Likelihood) -> tuple[sympy.Expr, list[sympy.Expr], list[sympy.Expr]]:
    """The log-density of u, rewritten so that it holds where y rounds to an end, and landmarks in u and in y."""
    family, y = likelihood.family, likelihood.family.responses[0]
    density = family.log_density.xreplace({sympy.Eq(y, 0): sympy.false, sympy.Ne(y, 0): sympy.true})
    response, log_slope = Axis(family.domain).symbolic(_U)
    composed = likelihood.composed(density.xreplace({y: response}) + log_slope)
    ends = [end for end in map(family.form, ("lowest", "highest")) if end is not None]
    return composed, roots_in(composed, _U) if response != _U else [], [*roots_in(density, y), *ends]


@dataclass(frozen=True, eq=False)
class _Stretches(Panels):
    """Panels that reach `half` to either side of their `middle` in t, with the `values` that are integrated on each."""

    middle: Array
    half: Array
    values: Array


class Densities:
    """The continuous part of each row's distribution, located and ready to be cut into panels."""

    def __init__(self, members: Members, thorough: bool = False) -> None:
        self.members, self.axis, self.thorough = members, Axis(members.family.domain), thorough
        self.expression, in_u, in_y = on_the_line(members.likelihood)
        marks = [*map(members.evaluate_composed, in_u), *(self.axis.to_u(members.evaluate(root)) for root in in_y)]
        self.landmarks = np.reshape(marks, (len(marks), members.rows)).T
        natural = np.column_stack([members.evaluate(p.symbol) for p in members.family.parameters])
        guesses = np.column_stack([self.landmarks, self.axis.to_u(natural), np.zeros(members.rows)])
        guesses = np.where(np.isfinite(guesses), guesses, 0)
        size = np.abs(natural).max(axis=1)
        step = np.ones(members.rows) if self.axis.ends else np.where((size > 0) & (size < np.inf), size, 1)
        self.peak, self.width = climb(self._log_density, guesses, step)
        self.centre = self.axis.to_y(self.peak)

    def _log_density(self, owner: Array, u: Array) -> Array:
        return self.members.on_grid(self.expression, _U, owner, u)

    def _to_t(self, u: Array) -> Array:
        return np.arcsinh((u.T - self.peak) / self.width).T

    def _at(self, owner: Array, t: Array) -> tuple[Array, Array, Array]:
        """At each line of t: u, its slope, and the log-density of u."""
        width, sinh = self.width[owner, None], np.sinh(t)
        u = self.peak[owner, None] + width * sinh
        return u, width * np.cosh(t), self._log_density(owner, u)

    def _emphasis(self, owner: Array, u: Array, order: float) -> Array | float:
        """How much more than its probability a point counts towards a moment of this order."""
        if not order or self.axis.ends == 2:
            return 1.0
        offset = u - self.peak[owner, None]
        distance = np.abs(np.expm1(offset) if self.axis.ends else offset)
        unit = np.minimum(self.width, 1) if self.axis.ends else self.width
        return np.minimum((1 + distance / unit[owner, None]) ** order, 1e300)

    def _weight(self, owner: Array, t: Array, order: float) -> Array:
        """How much each line of t counts towards a moment of this order."""
        u, slope, heights = self._at(owner, t)
        return np.exp(heights) * slope * self._emphasis(owner, u, order)

    def _extent(self, side: int, marks: Array, order: float, floor: Array) -> tuple[Array, Array]:
        """How far panels must go on one side, and whether something is left even there.

        The walk outwards stops where nothing is left, since a series in a density can be costly far beyond.
        """
        limit = np.full(len(floor), _FAR)
        if self.axis.ends == 1 and side > 0 and order:  # here the response itself must not overflow
            limit = np.arcsinh(np.minimum(np.maximum(_FAR, 40 * self.width), 700 - self.peak) / self.width)
        furthest = np.maximum((side * marks).max(axis=1), 0)
        limit, end = np.maximum(limit, furthest), np.zeros(len(floor))
        active, is_left = np.arange(len(floor)), np.ones(len(floor), dtype=bool)
        for edge in (*_EDGES, np.inf):
            end[active] = np.minimum(edge, limit[active])
            is_left[active] = self._weight(active, side * end[active, None], order)[:, 0] > NEGLIGIBLE * floor[active]
            goes_on = is_left[active] | (end[active] <= furthest[active]) | (self.thorough and edge < 8)
            if not len(active := active[goes_on & (end[active] < limit[active])]):
                break
        return side * end, is_left

    def _tail(self, end: Array, needed: Array) -> Tail:
        tail, rows = Tail.none(len(end)), np.flatnonzero(needed)
        if not len(rows):
            return tail
        end, peak = end[rows, None], self.peak[rows, None]
        if self.axis.ends:
            u = peak + self.width[rows, None] * np.sinh(end) - [_GAP, 0]
            heights, distance = self._log_density(rows, u), self.axis.to_y(u)
        else:
            u, slope, heights = self._at(rows, end - np.sign(end) * [_GAP, 0])
            heights, distance = heights + np.log(slope), np.abs(u - peak)
        found = Tail.through(distance[:, 1], heights[:, 0], heights[:, 1], _GAP, 1e-11)
        tail.distance[rows], tail.height[rows], tail.rate[rows] = found.distance, found.height, found.rate
        return tail

    def _first_panels(self, point: Array, order: float, floor: Array) -> tuple[Array, Array, Array, tuple[Tail, Tail]]:
        rows, grid = np.arange(self.members.rows), _FINE_EDGES if self.thorough else _EDGES
        marks = np.nan_to_num(np.column_stack([self._to_t(self.landmarks), point]), posinf=0, neginf=0)
        # A landmark counts if there is something on either side of it.
        beside = self._weight(rows, np.hstack([marks - 1e-9, marks + 1e-9]), order) > NEGLIGIBLE * floor[:, None]
        live = np.where(beside, np.tile(marks, 2), 0)
        (first, has_left), (last, has_right) = (self._extent(side, live, order, floor) for side in (-1, 1))
        fixed = np.broadcast_to(np.concatenate([-grid, [0], grid]), (len(rows), 2 * len(grid) + 1))
        edges = np.sort(np.column_stack([first, last, fixed, marks]).clip(first[:, None], last[:, None]), axis=1)
        used = edges[:, 1:] > edges[:, :-1]
        used[~used.any(axis=1), 0] = True
        left = self._tail(first, has_left & (not self.axis.ends))
        right = self._tail(last, has_right & (not self.axis.ends or (self.axis.ends == 1 and order > 0)))
        return np.nonzero(used)[0], edges[:, :-1][used], edges[:, 1:][used], (left, right)

    def panels(self, order: float = 0, y: Array | None = None, floor: Array | None = None) -> _Stretches:
        """Panels fine enough for a moment of this order, or a probability as small as `floor`, with edges at `y`."""
        point = np.zeros((self.members.rows, 1)) if y is None else self._to_t(self.axis.to_u(y))
        floor = np.ones(self.members.rows) if floor is None else floor.clip(1e-290, 1)
        owner, low, high, tails = self._first_panels(point, order, floor)
        done = []
        for depth in range(60):
            half, middle = (high - low) / 2, (high + low) / 2
            u, slope, heights = self._at(owner, middle[:, None] + half[:, None] * (_INSET * _NODES))
            slope *= half[:, None]
            values = np.exp(heights) * slope
            weighted = values * (emphasis := self._emphasis(owner, u, order))
            error = np.abs(weighted @ _TO_SERIES[-4:].T).max(axis=1)
            if order == _FOR_CRPS:  # an error anywhere in a panel stays in the CDF up to its far end
                error += np.abs(values @ _TO_SERIES[-4:].T).max(axis=1) * np.atleast_2d(emphasis).max(axis=1)
            split = unfinished(owner, error, weighted.min(axis=1), floor) & (depth < 59)
            split &= (low < middle) & (middle < high) & (u[:, 0] < u[:, -1])
            done.append([part[~split] for part in (owner, middle, half, u, slope, values)])
            if not split.any():
                break
            owner = np.tile(owner[split], 2)
            low, high = np.concatenate([low[split], middle[split]]), np.concatenate([middle[split], high[split]])
        owner, middle, *others = map(np.concatenate, zip(*done, strict=True))
        ordered = np.lexsort((middle, owner))
        owner, middle, half, u, slope, values = (part[ordered] for part in (owner, middle, *others))
        return _Stretches(
            owner,
            self.axis.to_y(u),
            values * _WEIGHTS,
            lambda: slope * self.axis.slope(u) * _WEIGHTS,
            lambda: values @ _RISING.T,
            self.centre,
            tails,
            middle,
            half,
            values,
        )

    def share(self, y: Array, above: bool) -> tuple[Array, Array]:
        """P(Y > y) or P(Y <= y), for a value or a line of values per row; and, as below, the total mass found."""
        points = self._to_t(self.axis.to_u(y.reshape(len(y), -1)))
        _, slope, height = self._at(np.arange(len(y)), points)
        # In its own tail a probability is about the density times the distance over which that falls.
        guess = np.exp(height) * slope / (1 + np.abs(height))
        panels = self.panels(0, y, np.where(((points > 0) == above) & (guess > 0), guess, 1).min(axis=1))
        passed, masses = panels.middle[:, None] > points[panels.owner], panels.masses[:, None]
        inside = panels.summed(passed, masses * (not above), masses * above)
        return ((inside.T + panels.tails[above].moment(0)) / panels.total).T.reshape(y.shape), panels.total

    def moment(self, order: int) -> tuple[Array, Array]:
        panels = self.panels(order)
        return panels.moments()[order - 1], panels.total

    def crps(self, y: Array) -> tuple[Array, Array]:
        lines = y.reshape(len(y), -1)
        panels, points = self.panels(_FOR_CRPS, y), self._to_t(self.axis.to_u(lines))
        (before, after, tails), passed = panels.squares(), panels.middle[:, None] > points[panels.owner]
        inside = panels.summed(passed, before.sum(axis=1, keepdims=True), after.sum(axis=1, keepdims=True))
        first, last = panels.y[panels.first[:-1], :1], panels.y[panels.first[1:] - 1, -1:]
        return (inside + tails[:, None] + np.abs(lines - lines.clip(first, last))).reshape(y.shape), panels.total

    def quantile(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        """The response with the probabilities `lower` below it and `upper` above it."""
        least = np.minimum(lower, upper)
        panels = self.panels(floor=np.where(least > 0, least, 1))
        panel, wanted = panels.holding(lower, upper)
        t = panels.middle[panel] + panels.half[panel] * _solve(panels.values[panel], wanted)
        y = self.axis.to_y(self.peak + self.width * np.sinh(t))
        for side, tail, share in zip((-1, 1), panels.tails, (lower, upper), strict=True):
            excess = tail.moment(0) / (share * panels.total)
            y = np.where(excess > 1, self.centre + side * tail.distance * excess ** (1 / tail.rate), y)
            y = y if share.all() else np.where(share == 0, self._end(side), y)
        return y, panels.total

    def inverted(self, cdf: Callable[[Members, Array], Array], level: Array) -> Array:
        """Where a stated CDF reaches the level, by Newton's method in t within a bracket. NaN if it does not settle."""
        t, active = np.zeros(len(level)), np.arange(len(level))
        low, high = t - np.inf, t + np.inf
        for _ in range(60):
            now = t[active]
            u, slope, height = (part[:, 0] for part in self._at(active, now[:, None]))
            excess = cdf(self.members.take(active), self.axis.to_y(u)) - level[active]
            low[active], high[active] = np.where(excess < 0, now, low[active]), np.where(excess > 0, now, high[active])
            newton = now - np.clip(excess / (np.exp(height) * slope), -0.5, 0.5)
            is_inside = (low[active] <= newton) & (newton <= high[active])
            t[active] = np.where(is_inside, newton, (low[active] + high[active]) / 2)
            is_settled = is_inside & (np.abs(excess) <= 1e-9 * np.minimum(level, 1 - level)[active])
            if not len(active := active[~is_settled & np.isfinite(t[active])]):
                break
        t[active] = np.nan
        return self.axis.to_y(self.peak + self.width * np.sinh(np.where(np.isfinite(t), t, np.nan)))

    def _end(self, side: int) -> Array:
        """The end of the support: the nearest landmark beyond which there is no density, or else the domain's."""
        marks = np.column_stack([self.landmarks, np.full(self.members.rows, side * np.inf)])
        hair, everyone = side * 1e-6 * self.width[:, None], np.arange(self.members.rows)
        outermost = np.where(np.isfinite(marks), side * marks, -np.inf).max(axis=1, keepdims=True)
        ended = self._log_density(everyone, marks + hair) == -np.inf
        ended &= self._log_density(everyone, side * outermost + hair) == -np.inf
        ended &= side * (marks - self.peak[:, None]) >= 0
        return self.axis.to_y(side * np.where(ended, side * marks, np.inf).min(axis=1))


def _solve(values: Array, wanted: Array) -> Array:
    """Where between -1 and 1 the integral of the polynomial through each line of `values` reaches `wanted`."""
    rows, rising = np.arange(len(values)), values @ _RISING.T
    after = (rising < wanted[:, None]).sum(axis=1).clip(1, len(_NODES) - 1)
    low, high, start, end = _NODES[after - 1], _NODES[after], rising[rows, after - 1], rising[rows, after]
    x = low + (high - low) * np.nan_to_num((wanted - start) / (end - start)).clip(0, 1)
    integral, series = _TO_INTEGRAL @ values.T, _TO_SERIES @ values.T
    for _ in range(40):
        excess = chebyshev.chebval(x, integral, tensor=False) - wanted
        low, high = np.where(excess < 0, x, low), np.where(excess < 0, high, x)
        newton = x - excess / chebyshev.chebval(x, series, tensor=False)
        x, before = np.where((low <= newton) & (newton <= high), newton, (low + high) / 2), x
        if not (np.abs(x - before) > 1e-10).any():
            break
    return x
