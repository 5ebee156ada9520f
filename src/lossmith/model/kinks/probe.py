"""Rows at given coefficients, and what their loss does when their predictors are moved."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from lossmith.algebra import graph
from lossmith.algebra.emit import numpy_function
from lossmith.algebra.symbolic import lower
from lossmith.arrays import Array
from lossmith.families.likelihood import Likelihood
from lossmith.families.switches import switches
from lossmith.hypotheses.curve import Curved
from lossmith.hypotheses.designs.design import Design, Ones
from lossmith.hypotheses.linear import Linear
from lossmith.kernels.kernel import kernel_for
from lossmith.model.objective import RowLoss
from lossmith.model.problem import Batch
from lossmith.tables.batches import add
from lossmith.threads import chunks, over_spans

T = TypeVar("T")
Pair = tuple[int, int]

_PIECE_ROWS = 20_000
_EPS = float(np.finfo(float).eps)


@dataclass(frozen=True, eq=False)
class Switch:
    """An expression at whose zero the loss changes formula. It moves with the free predictors `moving`.

    `function` takes a row's data and predictors, and gives the expression and its slope in each of those.
    """

    index: int
    moving: tuple[int, ...]
    function: Callable[..., tuple[Any, ...]]


@functools.lru_cache(maxsize=256)
def switches_of(likelihood: Likelihood) -> tuple[Switch, ...]:
    predictors = [graph.variable(symbol) for symbol in likelihood.predictors]
    inputs = [*map(graph.variable, likelihood.family.data_symbols), *predictors]
    found = []
    for index, expression in enumerate(switches(likelihood.family)):
        value = lower(likelihood.composed(expression))
        try:
            slopes = {k: graph.derivative(value, predictors[k]) for k in likelihood.free}
        except graph.NotDifferentiable:
            continue
        if moving := tuple(k for k, slope in slopes.items() if slope is not graph.ZERO):
            found.append(Switch(index, moving, numpy_function([value, *(slopes[k] for k in moving)], inputs)))
    return tuple(found)


@dataclass(frozen=True)
class Derivatives:
    """By row and without weights."""

    loss: Array
    gradient: dict[int, Array]
    hessian: dict[Pair, Array]


@dataclass(frozen=True, eq=False)
class Probe:
    """`predictors` has a value per row, or a single one. Callers silence NumPy's warnings."""

    loss: RowLoss
    point: Array
    batch: Batch
    predictors: tuple[Array, ...]

    @staticmethod
    def at(loss: RowLoss, point: Array, batch: Batch) -> Probe:
        hypothesis, constant = loss.hypothesis, loss.hypothesis.constant(batch.designs)
        predictors = [
            np.full(1 if constant.get(k, True) else batch.rows, held or 0.0) for k, held in enumerate(loss.held)
        ]
        sweep = None if _is_compact(loss, batch) else hypothesis.sweep(point, batch.designs, (), loss.compiled)
        for k, span in hypothesis.spans.items():
            if sweep:
                sweep.forward(k, slice(0, batch.rows), predictors[k])
            else:
                predictors[k] = point[span] @ batch.designs[hypothesis.used[k]].lines[:, : len(predictors[k])]
        if batch.offset is not None:
            predictors[0] = predictors[0] + batch.offset
        return Probe(loss, point, batch, tuple(predictors))

    @property
    def weights(self) -> Array:
        return np.ones(self.batch.rows) if self.batch.weights is None else self.batch.weights

    def take(self, rows: Array) -> Probe:
        predictors = tuple(values[rows] if len(values) == self.batch.rows else values for values in self.predictors)
        return Probe(self.loss, self.point, self.batch.take(rows), predictors)

    def moved(self, k: int, change: Any) -> Probe:
        predictors = (*self.predictors[:k], self.predictors[k] + change, *self.predictors[k + 1 :])
        return Probe(self.loss, self.point, self.batch, predictors)

    def design(self, k: int) -> Design:
        """The slopes of predictor k in its coefficients."""
        hypothesis = self.loss.hypothesis
        if k == 0 and isinstance(hypothesis, Curved):
            return hypothesis.slopes(self.point, self.batch.designs)
        return self.batch.designs[hypothesis.used[k]]

    def squared_moves(self, k: int, directions: Array) -> Array:
        """The squares of the changes in predictor k: a line per column of `directions`, a column per row."""
        design = self.design(k)
        stored, level, parts = design.stored(directions), np.zeros(directions.shape[1]), []
        for block, span in zip(design.blocks, design.spans, strict=True):
            if isinstance(block, Ones):
                level += stored[span.start]
            else:
                parts.append(stored[span].T @ block.T)
        moves = functools.reduce(np.add, parts) if parts else np.zeros((len(level), design.rows))
        moves += level[:, None]
        return np.square(moves, out=moves)

    def derivatives(self, order: int) -> Derivatives:
        likelihood, constant = self.loss.likelihood, tuple([len(values) == 1 for values in self.predictors])
        kernel = kernel_for(likelihood, constant, order, False)
        predictors = [values[0] if once else values for values, once in zip(self.predictors, constant, strict=True)]
        # Callers write to the lines, and the kernel may give one array for two of them.
        loss, *lines = np.array(kernel.bind(*self.batch.data)(*predictors))
        gradient = dict(zip(likelihood.free, lines, strict=False))
        return Derivatives(loss, gradient, dict(zip(kernel.pairs, lines[len(gradient) :], strict=True)))

    def switch(self, switch: Switch) -> tuple[Array, dict[int, Array]]:
        """The switch by row, and its slopes by predictor, each of which may be a single value."""
        value, *slopes = switch.function(*self.batch.data, *self.predictors)
        return value, dict(zip(switch.moving, map(np.atleast_1d, slopes), strict=True))

    def distance(self, among: Sequence[Switch], k: int) -> Array:
        """How far predictor k is from the nearest of these switches, to first order."""
        found = (self.switch(switch) for switch in among if k in switch.moving)
        return functools.reduce(np.fmin, (np.abs(value / slopes[k]) for value, slopes in found))

    def blur(self, k: int) -> Array:
        """The rounding in predictor k."""
        sizes = np.abs(self.predictors[k])
        return _EPS * (sizes + sizes.sum() / len(sizes) + self.loss.likelihood.unit_free[k])

    def typical(self, distances: Array, k: int) -> float:
        """The median of the distances that are more than rounding."""
        finite = np.isfinite(distances)
        floor = 1e3 * (float(self.blur(k).mean()) + _EPS * distances[finite].sum() / len(distances))
        apart = finite & (distances > floor)
        return median(distances[apart], self.weights[apart]) if apart.any() else floor or 1.0

    def onto(self, switch: Switch, tolerance: float) -> tuple[Probe, Array]:
        """The rows moved along the switch's first predictor to its zero, and which of them got there."""
        k, probe = switch.moving[0], self
        most = 2 if self.loss.likelihood.unit_free[k] else np.inf
        for _ in range(30):
            value, slopes = probe.switch(switch)
            change = value / -slopes[k]
            arrived = np.abs(change) <= tolerance + 8 * probe.blur(k)
            if (arrived | ~np.isfinite(change)).all():
                break
            probe = probe.moved(k, np.where(np.isfinite(change), np.clip(change, -most, most), 0))
        return probe, arrived

    def pulled_back(self, gradient: dict[int, Array], hessian: dict[Pair, Array]) -> tuple[Array, Array]:
        """Weighted sums over rows of derivatives in the predictors, as derivatives in the coefficients."""
        loss, weights, designs = self.loss, self.batch.weights, self.batch.designs
        lines: Any = [[v if weights is None else v * weights for v in part.values()] for part in (gradient, hessian)]
        if not _is_compact(loss, self.batch):
            sweep = loss.hypothesis.sweep(self.point, designs, tuple(hessian), loss.compiled)
            sweep.backward(slice(0, self.batch.rows), *lines)
            return sweep.gradient(), sweep.hessian()
        size, spans = loss.hypothesis.size, loss.hypothesis.spans
        slopes, bends = np.zeros(size), np.zeros((size, size))
        for k, line in zip(gradient, lines[0], strict=True):
            slopes[spans[k]] = self.design(k).lines @ line
        for (a, b), line in zip(hessian, lines[1], strict=True):
            block = self.design(a).lines @ (self.design(b).lines * line).T
            bends[spans[a], spans[b]], bends[spans[b], spans[a]] = block, block.T
        return slopes, bends


def _is_compact(loss: RowLoss, batch: Batch) -> bool:
    """Whether setting up a sweep would cost more than plain products of matrices."""
    return type(loss.hypothesis) is Linear and not loss.compiled and all(design.is_small for design in batch.designs)


def median(values: Array, weights: Array) -> float:
    order = np.argsort(values)
    running = np.cumsum(weights[order])
    return float(values[order[np.searchsorted(running, running[-1] / 2)]])


def over_pieces(loss: RowLoss, point: Array, work: Callable[[Probe], T], batch: Batch) -> T:
    """The sum of `work` over pieces of a batch that are small enough to stay in cache."""

    def piece(rows: slice) -> T:
        part = batch if rows.stop - rows.start == batch.rows else _sliced(batch, rows)
        with np.errstate(all="ignore"):
            return work(Probe.at(loss, point, part))

    def over(span: slice) -> T:
        count = -((span.start - span.stop) // _PIECE_ROWS)
        return functools.reduce(add, map(piece, chunks(span, -((span.start - span.stop) // count))))

    return functools.reduce(add, over_spans(over, batch.rows, batch.rows > 4 * _PIECE_ROWS))


def _sliced(batch: Batch, rows: slice) -> Batch:
    """Consecutive rows, copied only where a view of them would not be contiguous."""

    def block(whole: Any) -> Any:
        if isinstance(whole, Ones):
            return Ones(rows.stop - rows.start)
        is_by_column = isinstance(whole, np.ndarray) and not whole.flags.c_contiguous
        return np.asfortranarray(whole[rows]) if is_by_column else whole[rows]

    weights, offset = (None if values is None else values[rows] for values in (batch.weights, batch.offset))
    designs = tuple(Design(tuple(map(block, d.blocks)), d.columns, rows.stop - rows.start) for d in batch.designs)
    return Batch(tuple(values[rows] for values in batch.data), weights, offset, designs)
