"""A mixture's loss and derivatives from those of one component, so that only the component is ever compiled.

With r the posterior membership of a row and u the gradient of a component's loss less its log-odds, the
gradient is the mean of u under r, and the Hessian is the mean Hessian less the covariance of u (Louis's identity).
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lossmith.arrays import Array
from lossmith.families.modifiers.mixture import component_likelihood, mixture_in
from lossmith.hypotheses.linear import LinearSweep
from lossmith.kernels.kernel import Kernel, Sheet
from lossmith.model.objective import RowLoss
from lossmith.model.problem import Batch
from lossmith.tables.batches import add
from lossmith.threads import over_spans

_THREADED_FROM_ROWS = 30_000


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
            totals = _Totals(self, point, order, batch)
            with np.errstate(all="ignore"):
                for chunk in self._chunks(totals.kernel, totals.sweeps, point, batch, span):
                    totals.add(*chunk)
            return totals.result()

        return functools.reduce(add, over_spans(over, batch.rows, batch.rows >= _THREADED_FROM_ROWS))

    def posterior(self, point: Array, batch: Batch) -> tuple[Array, Array]:
        """A line per component: each row's membership, and its loss under that component alone."""
        totals = _Totals(self, point, 0, batch)
        membership, losses = np.empty((2, self.count, batch.rows))
        with np.errstate(all="ignore"):
            for rows, sheets, log_odds in self._chunks(
                totals.kernel, totals.sweeps, point, batch, slice(0, batch.rows)
            ):
                losses[:, rows] = _losses(sheets, rows)
                membership[:, rows] = _softmax(log_odds - losses[:, rows])[0]
        return membership, losses

    def _chunks(
        self, kernel: Kernel, sweeps: list[LinearSweep], point: Array, batch: Batch, span: slice
    ) -> Iterator[tuple[slice, list[Sheet], Array]]:
        """For each chunk of rows, every component's unweighted sheet and log-odds."""
        unweighted, slot = dataclasses.replace(batch, weights=None), self.hypothesis.slots[-1]
        coefficients = self.split(point)[1]
        for found in zip(*(self.component.sheets(kernel, sweep, unweighted, span) for sweep in sweeps), strict=True):
            rows = found[0][0]
            if slot is None:
                log_odds = np.log(np.array(self.held[1 - self.count :], dtype=float))[:, None]
            else:
                log_odds = coefficients @ _columns(batch, slot, rows)
            yield rows, [sheet for _, sheet in found], np.vstack([np.zeros(log_odds.shape[1]), log_odds])


def _columns(batch: Batch, slot: int, rows: slice) -> Array:
    """A line per column of a design, with one cell where all rows are alike."""
    design = batch.designs[slot]
    return np.ones((design.size, 1)) if design.is_constant else design.take(np.arange(rows.start, rows.stop)).dense().T


def _losses(sheets: list[Sheet], rows: slice) -> Array:
    # A row outside one component's support can still belong to another.
    return np.fmin([sheet.loss[: rows.stop - rows.start] for sheet in sheets], np.inf)


def _softmax(logs: Array) -> tuple[Array, Array]:
    """Each column's exponentials as shares, and the log of their sum."""
    largest = logs.max(axis=0)
    shares = np.exp(logs - largest)
    total = shares.sum(axis=0)
    shares /= total
    return shares, largest + np.log(total)


class _Totals:
    """One thread's running sums. While it works, every component has odds, the first included."""

    def __init__(self, loss: MixtureLoss, point: Array, order: int, batch: Batch) -> None:
        component, (own, odds) = loss.component, loss.split(point)
        self.loss, self.order, self.batch, self.kernel = loss, order, batch, component.kernel(batch, order)
        self.sweeps = [
            component.hypothesis.sweep(each, batch.designs, self.kernel.pairs, loss.compiled) for each in own
        ]
        self.own, self.block = own.shape[1], own.shape[1] + odds.shape[1]
        self.value, self.gradient = 0.0, np.zeros((loss.count, self.block))
        self.hessian = np.zeros((loss.count, self.block, loss.count, self.block) if order == 2 else ())

    def add(self, rows: slice, sheets: list[Sheet], log_odds: Array) -> None:
        size, slot = rows.stop - rows.start, self.loss.hypothesis.slots[-1]
        weights = np.ones(size) if self.batch.weights is None else self.batch.weights[rows]
        (membership, joint), (shares, normaliser) = _softmax(log_odds - _losses(sheets, rows)), _softmax(log_odds)
        self.value += float(weights @ (normaliser - joint))
        if not self.order:
            return
        counted = membership * weights
        odds_columns = np.zeros((0, 1)) if slot is None else _columns(self.batch, slot, rows)
        self.gradient[:, self.own :] += (shares * weights - counted) @ _widened(odds_columns, size).T
        for sheet, share in zip(sheets, membership, strict=True):
            if not share.all():  # where a component has no part in a row, its derivatives may not be finite
                sheet.gradient[:, :size][:, share == 0] = sheet.hessian[:, :size][:, share == 0] = 0
        if self.order == 2:
            self._add_covariance(rows, sheets, membership, weights, odds_columns)
            self._add_odds_curvature(shares, weights, odds_columns)
        for sweep, sheet, count in zip(self.sweeps, sheets, counted, strict=True):
            sweep.backward(rows, sheet.gradient[:, :size] * count, sheet.hessian[:, :size] * count)

    def _add_covariance(self, rows: slice, sheets: list[Sheet], membership: Array, weights: Array, odds: Array) -> None:
        hypothesis, size = self.loss.component.hypothesis, len(weights)
        columns = {slot: _columns(self.batch, slot, rows) for slot in set(hypothesis.used.values())}
        slopes = np.empty((len(sheets), self.block, size))
        slopes[:, self.own :] = -odds
        for lines, sheet in zip(slopes, sheets, strict=True):
            for (k, span), gradient in zip(hypothesis.spans.items(), sheet.gradient, strict=True):
                np.multiply(columns[hypothesis.used[k]], gradient[:size], out=lines[span])
        scaled = (slopes * (membership * np.sqrt(weights))[:, None]).reshape(-1, size)
        products = (scaled @ scaled.T).reshape(self.hessian.shape)
        for k, (lines, share) in enumerate(zip(slopes, membership, strict=True)):
            # In one piece, since r - r^2 cancels where a row surely belongs to one component.
            products[k, :, k] = (lines * (weights * share * (share - 1))) @ lines.T
        self.hessian += products

    def _add_odds_curvature(self, shares: Array, weights: Array, odds: Array) -> None:
        if odds.shape[1] == 1:
            weights = weights.sum(keepdims=True)
        spread = (shares[:, None] * odds).reshape(-1, len(weights))
        curvature = -((spread * weights) @ spread.T).reshape(len(shares), len(odds), len(shares), len(odds))
        for k, share in enumerate(shares):
            curvature[k, :, k] += (odds * (weights * share)) @ odds.T
        self.hessian[:, self.own :, :, self.own :] += curvature

    def result(self) -> tuple[float, Array, Array]:
        places = np.arange(self.gradient.size).reshape(self.gradient.shape)
        kept = np.concatenate([places[:, : self.own].ravel(), places[1:, self.own :].ravel()])
        gradient = hessian = np.zeros(0)
        if self.order >= 1:
            self.gradient[:, : self.own] = [sweep.gradient() for sweep in self.sweeps]
            gradient = self.gradient.ravel()[kept]
        if self.order == 2:
            for k, sweep in enumerate(self.sweeps):
                self.hessian[k, : self.own, k, : self.own] += sweep.hessian()
            hessian = self.hessian.reshape(places.size, places.size)[np.ix_(kept, kept)]
        return self.value, gradient, hessian


def _widened(columns: Array, size: int) -> Array:
    return columns if columns.shape[1] == size else np.repeat(columns, size, axis=1)
