"""Least squares for a curve: the whole fit under Gaussian noise, and the start of any other."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import lapack

from lossmith.arrays import Array
from lossmith.errors import InputError, listed
from lossmith.hypotheses.curve import CHUNK_ROWS, Curve
from lossmith.model import least_squares
from lossmith.model.problem import Batch
from lossmith.solvers import marquardt
from lossmith.solvers.marquardt import Squares
from lossmith.tables.batches import Batches
from lossmith.threads import chunks, over_spans

_EPS = float(np.finfo(float).eps)
# Slopes that are nearer to dependent than this leave some parameter undetermined.
_DETERMINED = 1e-6
_RETRY_FACTORS, _RETRY_STEPS, _MOST_RETRIES = (10, 0.1, 1e3, 1e-3), 100, 24
_MOST_REORDERED = 12
# Up to this many rows, a QR factorisation costs little. With more, sums of products serve if no slope of length 1
# comes nearer than `_WELL_APART` to those before it.
_FEW_ROWS, _WELL_APART = 1_000, 1e-4
# Squared distances from the optimum, in standard errors: one that counts as converged, and the aim on many rows.
_NEAR, _AIM = 1e-8, 1e-13
_GROWTH = 16


@dataclass(frozen=True, eq=False)
class CurveSquares:
    """The curve against the response of the batches, whose last design has its inputs.

    `start` is NaN for a parameter that was given none.
    """

    curve: Curve
    batches: Batches[Batch]
    start: Array
    lower: Array
    upper: Array

    def residuals(self, point: Array) -> tuple[Array, Array]:
        """The residuals and their slopes, rotated into one row more than there are parameters."""
        triangle = None
        if self.batches.rows > _FEW_ROWS:
            triangle = _from_products(
                np.sum(self.batches.total(functools.partial(_chunks, self.curve, point, _products)), axis=0)
            )
        if triangle is None:
            parts = self.batches.total(functools.partial(_chunks, self.curve, point, _rotated))
            triangle = (
                parts[0] if len(parts) == 1 else _rotated(np.hstack([part.T for part in parts]), is_in_order=True)
            )
        return triangle[:, -1], triangle[:, :-1]

    @cached_property
    def is_linear(self) -> Array:
        return linear_parameters(self.curve, self.start, self.lower, self.upper)

    @cached_property
    def _size(self) -> float:
        return math.sqrt(self.batches.total(_squared_response))

    def blur(self, found: Squares) -> float:
        """The sum of squares that rounding alone would leave."""
        return (_EPS * (self._size + float(np.linalg.norm(found.slopes, axis=0) @ np.abs(found.point)))) ** 2

    @property
    def _near(self) -> float:
        return _NEAR / self.batches.rows

    def has_converged(self, found: Squares) -> bool:
        """Within a small part of a standard error, or of rounding."""
        left = found.shortfall - max(self._near, marquardt.FLAT) * found.squares
        if left <= 0:
            return True
        # Each residual's rounding, times the residual, blurs the sum of squares by which steps are judged.
        blur = self.blur(found)
        return left <= max(blur, math.sqrt(blur) * math.sqrt(found.squares / self.batches.rows))

    @np.errstate(all="ignore")
    def solve_from(self, sample: Batches[Batch]) -> Squares | None:
        """As `solve`, with the attempts made on a sample, so that three or four passes over all rows are enough."""
        rows = self.batches.rows
        if sample.rows == rows or (rough := dataclasses.replace(self, batches=sample).solve(is_rough=True)) is None:
            return self.solve()
        finish = functools.partial(marquardt.minimise, lower=self.lower, upper=self.upper, steps=_RETRY_STEPS)
        if rows > 4 * _GROWTH * sample.rows:
            more = dataclasses.replace(self, batches=self.batches.sample(rows // _GROWTH))
            rough = finish(more.residuals, rough.point, enough=1 / rows, short=1.0) or rough
        found = finish(self.residuals, rough.point, enough=_AIM / rows)
        return found if found is not None and self.has_converged(found) else self.solve()

    @np.errstate(all="ignore")
    def solve(self, is_rough: bool = False) -> Squares | None:
        """The best of the attempts, which end with the first that converges with every parameter determined."""
        best = None
        for found in filter(None, self._attempts(self._near if is_rough else marquardt.EXACT)):
            is_sound = found.weakest > _DETERMINED and self.has_converged(found)
            if best is None or found.squares < best.squares * (1 + (1e-9 if is_sound else -1e-9)):
                best = found
                if is_sound:
                    break
        return None if best is None else self._as_started(best)

    def _as_started(self, found: Squares) -> Squares:
        """Two decays can swap places, and a width its sign, and the curve is the same. Keep to the start's choice."""
        others, start = np.flatnonzero(~self.is_linear), self.start
        changes = [([j], -1) for j in others] + [([a, b], 1) for a, b in itertools.combinations(others, 2)]
        for places, sign in changes * 2 if len(others) <= _MOST_REORDERED else ():
            point = found.point.copy()
            point[places] = sign * point[places[::-1]]
            is_inside = (self.lower <= point).all() and (point <= self.upper).all()
            if is_inside and (point - found.point)[places] @ start[places] > 0:
                other = marquardt.minimise_separable(
                    self.residuals, point, self.lower, self.upper, self.is_linear, steps=0
                )
                if other is not None and other.squares <= found.squares * (1 + 1e-9) + self.blur(found):
                    found = dataclasses.replace(other, history=found.history[:-1] + other.history[-1:])
        return found

    def _attempts(self, enough: float) -> Iterator[Squares | None]:
        start, bounds = np.where(np.isnan(self.start), 1, self.start), (self.lower, self.upper)
        if self.is_linear.any():
            yield marquardt.minimise_separable(self.residuals, start, *bounds, self.is_linear, enough=enough)
        yield marquardt.minimise(self.residuals, start, *bounds, enough=enough)
        # A start in the wrong units leaves the curve flat, and a start at zero often does.
        for other in _rescaled(start, np.flatnonzero(~self.is_linear))[:_MOST_RETRIES]:
            other = np.clip(other, *bounds)
            yield marquardt.minimise_separable(
                self.residuals, other, *bounds, self.is_linear, steps=_RETRY_STEPS, enough=enough
            )


def _chunks(curve: Curve, point: Array, reduced: Callable[[Array], Array], batch: Batch) -> list[Array]:
    """What `reduced` makes of each chunk's weighted lines: the residuals, and then their slopes."""
    function, columns = curve.function, [block[:, 0] for block in batch.designs[-1].blocks]

    def over(span: slice) -> list[Array]:
        found, space = [], np.empty((len(point) + 1, min(span.stop - span.start, CHUNK_ROWS)))
        for rows in chunks(span, CHUNK_ROWS):
            lines, inputs = space[:, : rows.stop - rows.start], [column[rows] for column in columns]
            for is_careful in (False, True):
                function.fill(lines, point, inputs, 1)
                if is_careful:
                    function.take_limits(lines, point, inputs, 1)
                lines[0] -= batch.data[0][rows] if batch.offset is None else batch.data[0][rows] - batch.offset[rows]
                if batch.weights is not None:
                    lines *= np.sqrt(batch.weights[rows])
                if math.isfinite((square := reduced(lines)).sum()):
                    break
            found.append(square)
        return found

    quietly = np.errstate(all="ignore")(over)
    return list(itertools.chain(*over_spans(quietly, batch.rows, batch.rows > 8 * CHUNK_ROWS)))


def _products(lines: Array) -> Array:
    """In two parts, since BLAS is several times slower at a thin matrix times itself."""
    products = np.empty((len(lines),) * 2)
    products[1:] = lines[1:] @ lines.T
    products[0, 1:], products[0, 0] = products[1:, 0], lines[0] @ lines[0]
    return products


def _from_products(products: Array) -> Array | None:
    """The triangle that `_rotated` would give, unless the slopes are too nearly dependent to find it this way."""
    sizes = np.sqrt(products.diagonal()[1:])
    upper, failed = lapack.dpotrf(products[1:, 1:] / sizes / sizes[:, None])
    if not math.isfinite(products.sum()):
        return np.full(products.shape, np.nan)
    if failed or not upper.diagonal().min() > _WELL_APART:
        return None
    triangle = np.zeros(products.shape)
    triangle[:-1, :-1], triangle[:-1, -1] = upper * sizes, lapack.dtrtrs(upper, products[0, 1:] / sizes, trans=1)[0]
    triangle[-1, -1] = math.sqrt(max(products[0, 0] - triangle[:, -1] @ triangle[:, -1], 0))
    return triangle


def _rotated(lines: Array, is_in_order: bool = False) -> Array:
    """The triangle of the QR factorisation of the slopes, followed by the residuals."""
    ordered = lines if is_in_order else np.concatenate([lines[1:], lines[:1]])
    return np.triu(lapack.dgeqrf(ordered.T, overwrite_a=True)[0][: len(lines)])


def _squared_response(batch: Batch) -> float:
    squares = least_squares.response(batch) ** 2
    return float(squares.sum() if batch.weights is None else squares @ batch.weights)


def _rescaled(start: Array, among: Array) -> list[Array]:
    groups: Sequence[Array] = [among, *among[:, None]] if len(among) > 1 else list(among[:, None])
    starts = []
    for factor in _RETRY_FACTORS:
        for group in groups:
            starts.append(start.copy())
            starts[-1][group] = factor * np.where(start[group], start[group], 0.1)
    return starts


def linear_parameters(curve: Curve, start: Array, lower: Array, upper: Array) -> Array:
    """Which parameters can be solved for: they enter linearly and have no bounds. Any without a start must."""
    unbounded = np.flatnonzero((lower == -math.inf) & (upper == math.inf))
    is_linear = np.zeros(len(start), dtype=bool)
    is_linear[curve.function.linear_among(sorted(unbounded.tolist(), key=lambda j: not math.isnan(start[j])))] = True
    if lacking := [curve.parameters[j] for j in np.flatnonzero(np.isnan(start) & ~is_linear)]:
        raise InputError(f"{listed(lacking)} needs a start value, since the curve is not linear in it.")
    return is_linear
