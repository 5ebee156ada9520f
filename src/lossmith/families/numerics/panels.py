"""A distribution per row, cut into panels on which a polynomial holds its density, and the sums over them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lossmith.arrays import Array

# The error allowed on a panel, and the mass that may be left out, as shares of the probability that is sought.
TOLERANCE, NEGLIGIBLE = 3e-10, 1e-13
# A row with this many unfinished panels is chasing rounding noise.
MOST_OPEN_PANELS = 96

LogDensity = Callable[[Array, Array], Array]


def climb(log_density: LogDensity, candidates: Array, step: Array) -> tuple[Array, Array]:
    """A point near each row's peak, and a distance over which the log-density falls by about 1.

    `log_density` takes row numbers and a line of points for each. The search starts from the best candidate.
    """
    active = np.arange(len(candidates))
    heights = log_density(active, candidates)
    centre, height = candidates[active, heights.argmax(axis=1)], heights.max(axis=1)
    if len(lost := np.flatnonzero(height == -np.inf)):
        ladder = 10 ** np.arange(-40, 40, 0.125)
        points = centre[lost, None] + step[lost, None] * np.concatenate([ladder, -ladder])
        heights = log_density(lost, points)
        centre[lost], height[lost] = points[np.arange(len(lost)), heights.argmax(axis=1)], heights.max(axis=1)
    step, has_shrunk = step.copy(), np.zeros(len(step), dtype=bool)
    active = np.flatnonzero(height > -np.inf)
    for _ in range(400):
        if not len(active):
            break
        points = centre[active, None] + step[active, None] * [-1.0, 1.0]
        heights = log_density(active, points)
        best = heights.max(axis=1)
        fall = height[active] - best
        moves, shrinks = fall < -0.1, fall > 2
        grows = (np.abs(fall) <= 0.1) & ~has_shrunk[active] & (step[active] < 1e150)
        centre[active[moves]], height[active[moves]] = points[moves, heights[moves].argmax(axis=1)], best[moves]
        step[active] *= np.where(moves, 2, np.where(shrinks, 1 / 3, np.where(grows, 3, 1)))
        has_shrunk[active] = shrinks
        active = active[moves | shrinks | grows]
    return centre, step


def unfinished(owner: Array, error: Array, least: Array, floor: Array) -> Array:
    """Which panels to halve. Their error is judged against their own `least` mass, or the row's `floor`."""
    wanted = error > TOLERANCE * np.maximum(least, floor[owner])
    return wanted & (np.bincount(owner, wanted)[owner] <= MOST_OPEN_PANELS)


@dataclass(frozen=True, eq=False)
class Tail:
    """What lies beyond the last panel: from `distance` off the centre, mass falls as distance ** -rate.

    `height` is the mass per unit of log distance there, and is 0 for a tail that has ended.
    """

    distance: Array
    height: Array
    rate: Array

    @staticmethod
    def through(distance: Array, inner: Array, outer: Array, gap: Array | float, blur: float) -> Tail:
        """From log heights that lie `gap` apart. A rate within `blur` of 0, 1/2, 1 or 2 is taken to be that."""
        rate = np.where(outer > -np.inf, (inner - outer) / gap, np.inf)
        nearest = np.round(2 * rate) / 2
        return Tail(distance, np.exp(outer), np.where(np.abs(rate - nearest) < blur, nearest, rate))

    @staticmethod
    def none(rows: int) -> Tail:
        return Tail(np.zeros(rows), np.zeros(rows), np.full(rows, np.inf))

    def moment(self, order: int) -> Array:
        finite = np.where(self.height > 0, self.height * self.distance**order / (self.rate - order), 0)
        return np.where(self.rate > order, finite, np.inf)

    def squared_survival(self) -> Array:
        finite = np.where(self.height > 0, self.moment(0) ** 2 * self.distance / (2 * self.rate - 1), 0)
        return np.where(self.rate > 0.5, finite, np.inf)


@dataclass(frozen=True, eq=False)
class Panels:
    """Panels in order of their row (`owner`) and then of the response, each with a line of nodes `y`.

    A sum against `mass` is an expectation, and one against `step` an integral over the response. `rising` is
    the panel's mass up to each node.
    """

    owner: Array
    y: Array
    mass: Array
    step: Callable[[], Array]
    rising: Callable[[], Array]
    centre: Array
    tails: tuple[Tail, Tail]

    @property
    def rows(self) -> int:
        return len(self.centre)

    def by_row(self, values: Array) -> Array:
        return np.bincount(self.owner, values.sum(axis=1) if values.ndim > 1 else values, minlength=self.rows)

    @cached_property
    def masses(self) -> Array:
        return self.mass.sum(axis=1)

    @cached_property
    def total(self) -> Array:
        return self.by_row(self.masses) + self.tails[0].moment(0) + self.tails[1].moment(0)

    @cached_property
    def first(self) -> Array:
        """The first panel of each row, and one past the last row's."""
        return np.searchsorted(self.owner, np.arange(self.rows + 1))

    @cached_property
    def outside(self) -> tuple[Array, Array]:
        """The mass below and the mass above each panel, each summed from its own end so that tails keep digits."""
        place = np.arange(len(self.owner)) - self.first[self.owner] + 1
        padded = np.zeros((self.rows, place.max() + 2))
        padded[self.owner, place] = self.masses
        padded[:, 0], padded[:, -1] = (tail.moment(0) for tail in self.tails)
        below, above = padded.cumsum(axis=1), padded[:, ::-1].cumsum(axis=1)[:, ::-1]
        return below[self.owner, place - 1], above[self.owner, place + 1]

    def summed(self, passed: Array, before: Array, after: Array) -> Array:
        """By row, the sum of `after` over the panels that have `passed` a point and of `before` over the others.

        Each of the three has a line per panel, and `passed` and the result have a column per point.
        """
        return np.add.reduceat(np.where(passed, after, before), self.first[:-1])

    def moments(self) -> tuple[Array, Array]:
        """The mean, which is NaN where both tails diverge, and the variance."""
        distance = np.where(self.mass != 0, self.y - self.centre[self.owner, None], 0)
        left, right = self.tails
        first = (self.by_row(self.mass * distance) + right.moment(1) - left.moment(1)) / self.total
        second = (self.by_row(self.mass * distance * distance) + right.moment(2) + left.moment(2)) / self.total
        return self.centre + first, np.where(np.isinf(first), np.inf, second - first * first)

    def squares(self) -> tuple[Array, Array, Array]:
        """The terms, by node, of the integrals of F squared and of (1 - F) squared; and by row the tails' part."""
        (below, above), rising, step = self.outside, self.rising(), self.step() / self.total[self.owner, None] ** 2
        tails = self.tails[0].squared_survival() + self.tails[1].squared_survival()
        return (
            step * (below[:, None] + rising) ** 2,
            step * (above[:, None] + (self.masses[:, None] - rising)) ** 2,
            tails,
        )

    def holding(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        """The panel with the quantile that has these shares below and above it, and its mass below the quantile."""
        (below, above), from_left = self.outside, lower <= upper
        lower, upper = lower * self.total, upper * self.total
        short = np.where(from_left[self.owner], below + self.masses < lower[self.owner], above > upper[self.owner])
        panel = np.minimum(self.first[:-1] + self.by_row(short).astype(int), self.first[1:] - 1)
        return panel, np.where(from_left, lower - below[panel], self.masses[panel] - (upper - above[panel]))
