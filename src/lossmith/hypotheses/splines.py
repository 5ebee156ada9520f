"""Cubic B-splines in one variable, four to a row, and the shapes in which their roughness is a sum of squares."""

from __future__ import annotations

from functools import cached_property

import numpy as np
import scipy.linalg

from lossmith.arrays import Array
from lossmith.errors import listed, warn
from lossmith.hypotheses.formulas.features import Scalar
from lossmith.records import record
from lossmith.tables.table import Table
from lossmith.threads import chunks, over_spans

ORDER = 4
_CHUNK_ROWS, _CELLS = 12_000, 2_048


@record("margin")
class Margin:
    """Splines in `inner` that join at `knots`. Beyond the end knots they go on as lines or, if `cyclic`, repeat."""

    inner: Scalar
    knots: tuple[float, ...]
    cyclic: bool = False

    @property
    def size(self) -> int:
        return len(self.knots) - 1 if self.cyclic else len(self.knots) + 2

    def values(self, table: Table) -> Array:
        x, low, high = self.inner.values(table), self.knots[0], self.knots[-1]
        if not self.cyclic and (outside := np.count_nonzero((x < low) | (x > high))):
            warn(
                f"{outside:,} value(s) of {listed(self.inner.columns)} lie outside the range that its smooth was "
                f"fitted to, {low:g} to {high:g}. The curve is extended as a straight line."
            )
        return x

    def located(self, x: Array) -> tuple[Array, Array]:
        """For each value its piece, which is 0 below the first knot, and its position there from 0 to 1."""
        (starts, widths), low, span = self._pieces[:2], self.knots[0], self.knots[-1] - self.knots[0]
        x = low + (x - low) % span if self.cyclic else x
        if len(x) < _CELLS:
            piece = starts[1:].searchsorted(x, side="right")
        else:  # a search mispredicts a branch at every turn, so it is kept for the cells that hold a knot
            piece = self._piece_by_cell.take(self._cells(x), mode="clip")
            unsure = np.flatnonzero(piece < 0)
            piece[unsure] = starts[1:].searchsorted(x[unsure], side="right")
        return piece, (x - starts.take(piece)) / widths.take(piece)

    def _cells(self, x: Array) -> Array:
        with np.errstate(invalid="ignore"):
            return ((x - self.knots[0]) * (_CELLS / (self.knots[-1] - self.knots[0]))).clip(0, _CELLS).astype(np.intp)

    @cached_property
    def _piece_by_cell(self) -> Array:
        held = np.bincount(self._cells(np.array(self.knots)), minlength=_CELLS + 1)
        return np.where(held, -1, held.cumsum())

    def bands(self, x: Array) -> tuple[Array, Array]:
        """For each value, the four splines that are not zero there, and their heights."""
        places, heights = np.empty((len(x), ORDER), np.int32), np.empty((len(x), ORDER))
        splines, powers = self._pieces[2:]

        def fill(span: slice) -> None:
            for rows in chunks(span, _CHUNK_ROWS):
                piece, t = self.located(x[rows])
                total, t = heights[rows], t.repeat(ORDER).reshape(-1, ORDER)
                powers[-1].take(piece, axis=0, out=total, mode="clip")
                for lower in powers[-2::-1]:
                    total *= t
                    total += lower.take(piece, axis=0)
                splines.take(piece, axis=0, out=places[rows], mode="clip")

        over_spans(fill, len(x), len(x) > 4 * _CHUNK_ROWS)
        return places, heights

    def least_slopes(self, coefficients: Array) -> Array:
        """A row for each interval: the slopes of the splines, per width of it, where this curve's slope is least."""
        slopes, splines = self._polynomials[:, :, 1:] * np.arange(1, ORDER), self._pieces[2][1:-1]
        _, b, c = np.einsum("is,isp->pi", coefficients[splines], slopes)
        with np.errstate(all="ignore"):
            t = np.where(c > 0, np.clip(-b / (2 * c), 0, 1), b + c < 0)
        rows = np.zeros((len(t), self.size))
        np.put_along_axis(rows, splines, np.einsum("isp,ip->is", slopes, t[:, None] ** np.arange(ORDER - 1)), axis=1)
        return rows

    def lacking_rises(self, coefficients: Array) -> Array:
        """What to add to the differences of the coefficients, so that the curve nowhere falls."""
        falls = np.maximum(-self.least_slopes(coefficients) @ coefficients, 0) / np.diff(self._padded[3:-3])
        return np.lib.stride_tricks.sliding_window_view(np.pad(falls, 2), 3).max(axis=1) * np.diff(self._line)

    @cached_property
    def _line(self) -> Array:
        """The coefficients of the line that rises from 0 to 1."""
        return (self._padded[1:-3] + self._padded[2:-2] + self._padded[3:-1]) / 3

    @cached_property
    def _pieces(self) -> tuple[Array, Array, Array, Array]:
        """Start, width, splines and polynomials (by power, piece and spline) of each interval and of both tails."""
        knots, inner = np.array(self.knots), self._polynomials
        widths, first = np.diff(knots), np.arange(len(inner))
        below, above = np.zeros((2, 1, ORDER, ORDER))
        below[0, :, :2] = inner[0, :, :2]
        above[0, :, 0], above[0, :, 1] = inner[-1].sum(axis=1), inner[-1] @ np.arange(ORDER)
        splines = (np.r_[0, first, first[-1]][:, None] + np.arange(ORDER)) % self.size
        powers = np.ascontiguousarray(np.concatenate([below, inner, above]).transpose(2, 0, 1))
        return np.r_[knots[0], knots], np.r_[widths[0], widths, widths[-1]], splines.astype(np.int32), powers

    @cached_property
    def _padded(self) -> Array:
        """The knots on a scale from 0 to 1, with three more at each end."""
        knots = (np.array(self.knots) - self.knots[0]) / (self.knots[-1] - self.knots[0])
        return np.r_[knots[-4:-1] - 1, knots, knots[1:4] + 1] if self.cyclic else np.r_[0, 0, 0, knots, 1, 1, 1]

    @cached_property
    def _polynomials(self) -> Array:
        """By interval, spline and power of the position within the interval: the Cox-de Boor recursion."""
        knots, left = self._padded, np.arange(3, len(self.knots) + 2)
        start, width = knots[left, None], (knots[left + 1] - knots[left])[:, None]
        splines = np.zeros((len(left), ORDER, ORDER))
        splines[:, 0, 0] = 1
        for degree in range(1, ORDER):
            lower, splines = splines, np.zeros_like(splines)
            for j in range(degree):
                low, high = knots[left + j + 1 - degree, None], knots[left + j + 1, None]
                rising = ((start - low) * lower[:, j] + width * np.roll(lower[:, j], 1, axis=1)) / (high - low)
                splines[:, j + 1] += rising
                splines[:, j] += lower[:, j] - rising
        return splines

    @cached_property
    def shapes(self) -> tuple[Array, Array]:
        """Columns of spline coefficients, and the integral of each one's squared second derivative.

        The roughness of a mixture of them has no cross terms. The constant is first, and then any straight line.
        """
        widths = np.diff(self._padded[3:-3])
        # Two Gauss points integrate the square of a line exactly.
        points = 0.5 + np.array([-1, 1]) / np.sqrt(12)
        bends = 2 * self._polynomials[:, None, :, 2] + 6 * self._polynomials[:, None, :, 3] * points[:, None]
        root = np.zeros((len(widths), 2, self.size))
        np.put_along_axis(root, self._pieces[2][1:-1, None], bends / np.sqrt(2 * widths**3)[:, None, None], axis=2)
        flat = np.ones((self.size, 1)) if self.cyclic else np.c_[np.ones(self.size), self._line]
        frame, count = scipy.linalg.qr(flat)[0], flat.shape[1]
        _, sizes, turns = np.linalg.svd(root.reshape(-1, self.size) @ frame[:, count:], full_matrices=False)
        shapes = np.c_[frame[:, :count], frame[:, count:] @ turns[::-1].T]
        return shapes, np.r_[np.zeros(count), (sizes[::-1] / sizes[-1]) ** 2]
