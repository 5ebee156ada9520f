"""A mixture's loss and derivatives from those of one component, so that only the component is ever compiled.

With r the posterior membership of a row and u the gradient of a component's loss less its log-odds, the
gradient is the mean of u under r, and the Hessian is the mean Hessian less the covariance of u (Louis's identity).
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from threading import get_ident
from typing import Any, NamedTuple

import numpy as np

from lossmith.arrays import Array
from lossmith.families.likelihood import LARGEST_LOG
from lossmith.families.modifiers.mixture import component_likelihood, mixture_in
from lossmith.hypotheses.designs.design import Design
from lossmith.kernels.kernel import NUMPY_CHUNK_ROWS
from lossmith.model.objective import RowLoss
from lossmith.model.problem import Batch
from lossmith.tables.batches import Batches, add
from lossmith.threads import chunks, over_spans

_THREADED_FROM_ROWS = 30_000
_CHUNK_CELLS = 1_000_000


def component_loss(loss: RowLoss) -> RowLoss:
    """The loss of one component of a mixture."""
    span = mixture_in(loss.likelihood.family).span(0)
    return RowLoss(
        component_likelihood(loss.likelihood, truncated=True),
        loss.held[span],
        dataclasses.replace(loss.hypothesis, slots=loss.hypothesis.slots[span]),
        loss.compiled,
    )


@dataclass(frozen=True, eq=False)
class MixtureLoss(RowLoss):
    """The coefficients are those of `component` for each component in turn, and then those of the odds."""

    component: RowLoss

    @staticmethod
    def like(loss: RowLoss, component: RowLoss) -> MixtureLoss:
        return MixtureLoss(loss.likelihood, loss.held, loss.hypothesis, loss.compiled, component)

    @cached_property
    def count(self) -> int:
        return mixture_in(self.likelihood.family).components

    def split(self, point: Array) -> tuple[Array, Array]:
        """The coefficients of the components, and of the log-odds of all but the first, a line for each."""
        own = self.count * self.component.hypothesis.size
        return point[:own].reshape(self.count, -1), point[own:].reshape(self.count - 1, -1)

    def sums(self, point: Array, order: int, batch: Batch) -> tuple[float, Array, Array]:
        def over(span: slice) -> tuple[float, Array, Array]:
            sweep = _Sweep(self, order, batch)
            return sweep.sums(point, (_Piece.of(batch, rows) for rows in chunks(span, sweep.rows)))

        return functools.reduce(add, over_spans(over, batch.rows, batch.rows >= _THREADED_FROM_ROWS))

    def passes(self, batches: Batches[Batch], order: int) -> Callable[[Array], tuple[float, Array, Array]]:
        batch = batches.first
        if not 0 < batch.rows == batches.rows <= NUMPY_CHUNK_ROWS or not all(d.is_small for d in batch.designs):
            return super().passes(batches, order)
        # A search makes hundreds of passes over the same few rows, so each thread keeps its working space.
        sweep_of = functools.cache(lambda _: _Sweep(self, order, batch))
        pieces = [_Piece.of(batch, rows) for rows in chunks(slice(0, batch.rows), sweep_of(get_ident()).rows)]
        return lambda point: sweep_of(get_ident()).sums(point, pieces)

    @np.errstate(all="ignore")
    def posterior(self, point: Array, batch: Batch) -> tuple[Array, Array]:
        """A line per component: each row's membership, and its loss under that component alone."""
        sweep, (membership, losses) = _Sweep(self, 0, batch), np.empty((2, self.count, batch.rows))
        for rows in chunks(slice(0, batch.rows), sweep.rows):
            losses[:, rows], log_odds = sweep.run(point, _Piece.of(batch, rows))
            membership[:, rows] = _softmax(log_odds - losses[:, rows])[0]
        return membership, losses


class _Piece(NamedTuple):
    """A chunk of rows. Each design has a line per column, with one cell where all rows are alike."""

    data: list[Array]
    weights: Array
    offset: Array | None
    designs: list[Array]

    @staticmethod
    def of(batch: Batch, rows: slice) -> _Piece:
        def lines(design: Design) -> Array:
            if design.is_constant:
                return np.ones((design.size, 1))
            return design.lines[:, rows] if design.is_small else design.take(np.arange(rows.start, rows.stop)).lines

        weights = np.ones(rows.stop - rows.start) if batch.weights is None else batch.weights[rows]
        offset = None if batch.offset is None else batch.offset[rows]
        return _Piece([values[rows] for values in batch.data], weights, offset, [*map(lines, batch.designs)])


def _softmax(logs: Array) -> tuple[Array, Array]:
    """Each column's exponentials as shares, and the log of their sum."""
    largest = logs.max(axis=0)
    shares = np.exp(logs - largest)
    total = shares.sum(axis=0)
    shares /= total
    return shares, largest + np.log(total)


class _Sweep:
    """One thread's working space. While it works, every component has odds, the first included."""

    def __init__(self, loss: MixtureLoss, order: int, batch: Batch) -> None:
        hypothesis, self.odds_slot = loss.component.hypothesis, loss.hypothesis.slots[-1]
        self.loss, self.order, self.kernel = loss, order, loss.component.kernel(batch, order)
        self.spans, self.slots, self.own = hypothesis.spans, hypothesis.used, hypothesis.size
        self.block = self.own + (0 if self.odds_slot is None else batch.designs[self.odds_slot].size)
        self.rows = max(min(batch.rows, NUMPY_CHUNK_ROWS, _CHUNK_CELLS // (loss.count * self.block + 1)), 1)
        self.sheets = [self.kernel.sheet(self.rows) for _ in range(loss.count)]
        self.slopes = np.empty((loss.count, self.block, self.rows if order == 2 else 0))
        # Where both predictors have an intercept alone, one product sums the lines of all such pairs.
        alone = {
            k for k, slot in self.slots.items() if batch.designs[slot].is_constant and batch.designs[slot].size == 1
        }
        simple = [
            (j, self.spans[a].start, self.spans[b].start)
            for j, (a, b) in enumerate(self.kernel.pairs)
            if {a, b} <= alone
        ]
        self.simple = np.array(simple, dtype=int).reshape(-1, 3).T
        self.others = [(j, a, b) for j, (a, b) in enumerate(self.kernel.pairs) if not {a, b} <= alone]
        places = np.arange(loss.count * self.block).reshape(loss.count, self.block)
        self.kept = np.concatenate([places[:, : self.own].ravel(), places[1:, self.own :].ravel()])

    def run(self, point: Array, piece: _Piece) -> tuple[Array, Array]:
        """Fill each component's sheet, without weights, and give their losses and log-odds."""
        component, (own, odds), size = self.loss.component, self.loss.split(point), len(piece.weights)
        predictors: list[Any] = [
            np.full((len(own), 1), value) if value is not None else None for value in component.held
        ]
        for k, span in self.spans.items():
            predictors[k] = own[:, span] @ piece.designs[self.slots[k]]
        if piece.offset is not None:
            predictors[0] = predictors[0] + piece.offset
        for k in component.likelihood.capped:
            predictors[k] = predictors[k] if self.kernel.constant[k] else predictors[k].clip(-LARGEST_LOG, LARGEST_LOG)
        for c, sheet in enumerate(self.sheets):
            for line, values in zip(sheet.data, piece.data, strict=True):
                line[:size] = values
            for line, values in zip(sheet.predictors, predictors, strict=True):
                line[: values.shape[1]] = values[c]
            self.kernel.run(sheet, size)
        if self.odds_slot is None:
            log_odds = np.log(np.array(self.loss.held[1 - len(own) :], dtype=float))[:, None]
        else:
            log_odds = odds @ piece.designs[self.odds_slot]
        # A row outside one component's support can still belong to another.
        losses = np.fmin([sheet.loss[:size] for sheet in self.sheets], np.inf)
        return losses, np.concatenate([np.zeros((1, log_odds.shape[1])), log_odds])

    @np.errstate(all="ignore")
    def sums(self, point: Array, pieces: Iterable[_Piece]) -> tuple[float, Array, Array]:
        value, gradient = 0.0, np.zeros((self.loss.count, self.block))
        hessian = np.zeros(gradient.shape * 2 if self.order == 2 else 0)
        for piece in pieces:
            losses, log_odds = self.run(point, piece)
            (membership, joint), (shares, normaliser) = _softmax(log_odds - losses), _softmax(log_odds)
            value += float(piece.weights @ (normaliser - joint))
            if not self.order:
                continue
            found = self._derivatives(piece, membership, shares)
            if not math.isfinite(found[0].sum() + found[1].sum()):
                # Where a component has no part in a row, its derivatives need not be finite.
                for sheet, absent in zip(self.sheets, membership == 0, strict=True):
                    sheet.gradient[:, np.flatnonzero(absent)] = sheet.hessian[:, np.flatnonzero(absent)] = 0
                found = self._derivatives(piece, membership, shares)
            gradient += found[0]
            hessian += found[1]
        if self.order == 2:
            hessian = hessian.reshape(gradient.size, -1)[self.kept][:, self.kept]
        return value, gradient.ravel()[self.kept] if self.order else np.zeros(0), hessian

    def _derivatives(self, piece: _Piece, membership: Array, shares: Array) -> tuple[Array, Array]:
        size, counted = len(piece.weights), membership * piece.weights
        odds = np.zeros((0, 1)) if self.odds_slot is None else piece.designs[self.odds_slot]
        gradient = np.empty((len(counted), self.block))
        gradient[:, self.own :] = _summed(shares * piece.weights - counted, odds)
        for line, sheet, count in zip(gradient, self.sheets, counted, strict=True):
            totals = sheet.gradient[:, :size] @ count
            for j, (k, span) in enumerate(self.spans.items()):
                design = piece.designs[self.slots[k]]
                line[span] = totals[j] if design.shape[1] == 1 < size else design @ (sheet.gradient[j, :size] * count)
        if self.order < 2:
            return gradient, np.zeros(0)
        hessian = self._covariance(piece, membership, odds)
        hessian[:, self.own :, :, self.own :] += _odds_curvature(shares, piece.weights, odds)
        for c, count in enumerate(counted):
            hessian[c, : self.own, c, : self.own] += self._mean_hessian(piece, self.sheets[c].hessian[:, :size], count)
        return gradient, hessian

    def _mean_hessian(self, piece: _Piece, bends: Array, counted: Array) -> Array:
        hessian, (lines, left, right) = np.zeros((self.own, self.own)), self.simple
        hessian[left, right] = hessian[right, left] = (bends @ counted)[lines]
        for j, a, b in self.others:
            block = _summed(piece.designs[self.slots[b]] * (bends[j] * counted), piece.designs[self.slots[a]])
            hessian[self.spans[b], self.spans[a]], hessian[self.spans[a], self.spans[b]] = block, block.T
        return hessian

    def _covariance(self, piece: _Piece, membership: Array, odds: Array) -> Array:
        """Minus the covariance of u."""
        size, weights = len(piece.weights), piece.weights
        slopes, own = self.slopes[:, :, :size], []
        slopes[:, self.own :] = -odds
        for lines, sheet, share in zip(slopes, self.sheets, membership, strict=True):
            for (k, span), gradient in zip(self.spans.items(), sheet.gradient, strict=True):
                np.multiply(piece.designs[self.slots[k]], gradient[:size], out=lines[span])
            # In one piece, since r - r^2 cancels where a row surely belongs to one component.
            own.append((lines * (weights * share * (share - 1))) @ lines.T)
            lines *= share * np.sqrt(weights)
        scaled = slopes.reshape(-1, size)
        products = (scaled @ scaled.T).reshape(slopes.shape[:2] * 2)
        for c, block in enumerate(own):
            products[c, :, c] = block
        return products


def _summed(lines: Array, design: Array) -> Array:
    """The sums over rows of each line times each column of a design."""
    return lines.sum(axis=1, keepdims=True) * design.T if design.shape[1] == 1 else lines @ design.T


def _odds_curvature(shares: Array, weights: Array, odds: Array) -> Array:
    if odds.shape[1] == 1:
        weights = weights.sum(keepdims=True)
    spread = (shares[:, None] * odds).reshape(-1, len(weights))
    curvature = -((spread * weights) @ spread.T).reshape(len(shares), len(odds), len(shares), len(odds))
    for k, share in enumerate(shares):
        curvature[k, :, k] += (odds * (weights * share)) @ odds.T
    return curvature
