"""The negative log-likelihood as a sum over batches: hypothesis, kernel and rows brought together."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from lossmith.arrays import Array
from lossmith.families.likelihood import LARGEST_LOG, Likelihood
from lossmith.hypotheses.designs.design import (
    CHUNK_CELLS,
    are_fusable,
    fused_passes,
    fused_rows_per_thread,
    worth_threads,
)
from lossmith.hypotheses.linear import Linear, LinearSweep
from lossmith.kernels.kernel import MAX_CHUNK_ROWS, NUMPY_CHUNK_ROWS, Kernel, Sheet, kernel_for
from lossmith.model.compact import CompactPass
from lossmith.model.problem import Batch
from lossmith.model.progress import report_pass
from lossmith.solvers.objective import Evaluation
from lossmith.tables.batches import Batches, add
from lossmith.threads import chunks, over_spans

_LEAST_CHUNK_ROWS = 1_024
_FEW_CELLS = 10_000
_NOTHING = np.zeros(0)


@dataclass(frozen=True, eq=False)
class RowLoss:
    """All that is needed to score one batch. It holds no rows, so it is small enough to send to them."""

    likelihood: Likelihood
    held: tuple[float | None, ...]
    hypothesis: Linear
    compiled: bool

    def sums(self, point: Array, order: int, batch: Batch) -> tuple[float, Array, Array]:
        """The loss of a batch, and its gradient and Hessian in the coefficients as far as `order` asks."""
        kernel = self.kernel(batch, order)
        if self.compiled and self._is_plain and are_fusable(batch.designs):
            work = functools.partial(self._fused, kernel, point, batch)
            return functools.reduce(add, over_spans(work, batch.rows, least=fused_rows_per_thread(batch.designs)))

        def over(span: slice) -> tuple[float, Array, Array]:
            sweep = self.hypothesis.sweep(point, batch.designs, kernel.pairs, self.compiled)
            value = 0.0
            with np.errstate(all="ignore"):
                for rows, sheet in self.sheets(kernel, sweep, batch, span):
                    value += float(sheet.loss[: rows.stop - rows.start].sum())
                    sweep.backward(rows, sheet.gradient, sheet.hessian)
            return value, sweep.gradient() if order else _NOTHING, sweep.hessian() if order == 2 else _NOTHING

        threaded = worth_threads(batch.rows, self._cells_per_row(kernel, batch))
        return functools.reduce(add, over_spans(over, batch.rows, threaded))

    def _fused(self, kernel: Kernel, point: Array, batch: Batch, span: slice) -> tuple[float, Array, Array]:
        fused, hypothesis, sheet = fused_passes(), self.hypothesis, kernel.sheet(fused_passes().ROWS)
        vectors = dict(enumerate([*batch.data, batch.weights, batch.offset]))
        sheet.predictors[:, 0] = [value or 0 for value in self.held]
        designs, spans = {k: batch.designs[slot] for k, slot in hypothesis.used.items()}, hypothesis.spans
        predictors = [
            fused.Predictor(
                design.blocks,
                design.stored(point[spans[k]]),
                len(batch.data) + 1 + k,
                kernel.constant[k],
                LARGEST_LOG if k in self.likelihood.capped else math.inf,
            )
            for k, design in designs.items()
        ]
        pairs = [(list(designs).index(a), list(designs).index(b)) for a, b in kernel.pairs]
        given = {line: values for line, values in vectors.items() if values is not None}
        value, slopes, crosses = fused.sweep(kernel.function, sheet.cells, given, predictors, kernel.order, pairs, span)
        gradient = [line[design.columns] for line, design in zip(slopes, designs.values(), strict=False)]
        blocks = {
            (a, b): cross[designs[a].columns][:, designs[b].columns]
            for (a, b), cross in zip(kernel.pairs, crosses, strict=True)
        }
        hessian = hypothesis.joined(blocks) if kernel.order == 2 else _NOTHING
        return value, np.concatenate([_NOTHING, *gradient]), hessian

    def passes(self, batches: Batches[Batch], order: int) -> Callable[[Array], tuple[float, Array, Array]]:
        """The function from coefficients to the `sums` over all batches."""
        batch = batches.first
        is_small = 0 < batch.rows == batches.rows and all(design.is_small for design in batch.designs)
        if is_small and self._is_plain and not self.compiled:
            return CompactPass(self.kernel(batch, order), self.hypothesis, self.held, self.likelihood.capped, batch)
        return lambda point: batches.total(functools.partial(self.sums, point, order))

    def by_row(
        self, point: Array, order: int, batch: Batch
    ) -> tuple[Array, dict[int, Array], dict[tuple[int, int], Array]]:
        """Each row's weighted loss, with its derivatives by predictor and by pair of predictors."""
        kernel = self.kernel(batch, order)
        lines = np.empty((sum(kernel.lines[3:]), batch.rows))

        def over(span: slice) -> None:
            sweep = self.hypothesis.sweep(point, batch.designs, (), self.compiled)
            for rows, sheet in self.sheets(kernel, sweep, batch, span):
                lines[:, rows] = sheet.cells[-len(lines) :, : rows.stop - rows.start]

        over_spans(over, batch.rows, self.compiled)
        free = self.likelihood.free if order else ()
        return (
            lines[0],
            dict(zip(free, lines[1:], strict=False)),
            dict(zip(kernel.pairs, lines[1 + len(free) :], strict=True)),
        )

    def kernel(self, batch: Batch, order: int) -> Kernel:
        return kernel_for(self.likelihood, self._constant(batch), order, self.compiled)

    def sheets(self, kernel: Kernel, sweep: LinearSweep, batch: Batch, span: slice) -> Iterator[tuple[slice, Sheet]]:
        """Run the kernel over a span, chunk by chunk. Each chunk overwrites the same sheet."""
        most = MAX_CHUNK_ROWS if self.compiled else NUMPY_CHUNK_ROWS
        size = min(max(CHUNK_CELLS // self._cells_per_row(kernel, batch), _LEAST_CHUNK_ROWS), most)
        sheet, constant = kernel.sheet(min(size, span.stop - span.start)), kernel.constant
        for rows in chunks(span, size):
            count = rows.stop - rows.start
            for line, values in zip(sheet.data, batch.data, strict=True):
                line[:count] = values[rows]
            if batch.weights is not None:
                sheet.weights[:count] = batch.weights[rows]
            for k, line in enumerate(sheet.predictors):
                if self.held[k] is None:
                    sweep.forward(k, rows, line[: 1 if constant[k] else count])
                else:
                    line[0] = self.held[k]
            if batch.offset is not None:
                sheet.predictors[0, :count] += batch.offset[rows]
            for k in self.likelihood.capped:
                if not constant[k]:
                    line = sheet.predictors[k, :count]
                    line.clip(-LARGEST_LOG, LARGEST_LOG, out=line)
            kernel.run(sheet, count)
            yield rows, sheet

    @property
    def _is_plain(self) -> bool:
        """Whether the sums are just those of one kernel over linear predictors, in dense matrices."""
        return type(self) is RowLoss and type(self.hypothesis) is Linear and not self.hypothesis.is_sparse

    def _constant(self, batch: Batch) -> tuple[bool, ...]:
        free = self.hypothesis.constant(batch.designs)
        return tuple(free.get(k, True) and (k > 0 or batch.offset is None) for k in range(len(self.held)))

    @staticmethod
    def _cells_per_row(kernel: Kernel, batch: Batch) -> int:
        return sum(kernel.lines) + sum(design.cells_per_row for design in batch.designs)


@dataclass(frozen=True, eq=False)
class LikelihoodObjective:
    """What the solvers minimise."""

    loss: RowLoss
    batches: Batches[Batch]
    _last: dict[tuple[bytes, int], Evaluation] = field(default_factory=dict, init=False, repr=False)
    _passes: dict[int, Callable[..., Any]] = field(default_factory=dict, init=False, repr=False)

    @property
    def rows(self) -> int:
        return self.batches.rows

    @property
    def size(self) -> int:
        return self.loss.hypothesis.size

    @cached_property
    def weight(self) -> float:
        return self.batches.weight

    def sample(self, rows: int) -> LikelihoodObjective:
        batches = self.batches.sample(rows)
        return self if batches is self.batches else dataclasses.replace(self, batches=batches)

    def evaluate(self, point: Array, order: int) -> Evaluation:
        if not order and isinstance(self._passes.get(2), CompactPass) and self.rows * self.size <= _FEW_CELLS:
            # A line search will ask for the derivatives next, and here they cost less than a second pass.
            return Evaluation(self.evaluate(point, 2).value, _NOTHING, _NOTHING)
        # One stage of a fit often starts where the last one looked.
        key = (point.tobytes(), order)
        found = self._last.get(key)
        if found is None:
            if order not in self._passes:
                self._passes[order] = self.loss.passes(self.batches, order)
            found = Evaluation(*self._passes[order](point))
            self._last.clear()
            self._last[key] = found
            report_pass(self.rows, found.value / (self.weight or 1))  # no weight is left if every row is near a kink
        return found

    def reach(self, step: Array) -> float:
        # The line search keeps the first parameter in hand; the others have plateaus that it would accept.
        hypothesis, farthest = self.loss.hypothesis, 0.0
        for k in self.loss.likelihood.free_shapes:
            farthest = max(farthest, hypothesis.typical_change(step, k), hypothesis.level_change(step, k))
        return farthest

    def drift(self, step: Array) -> float:
        hypothesis, likelihood, farthest = self.loss.hypothesis, self.loss.likelihood, 0.0
        for k in filter(likelihood.unit_free.__getitem__, likelihood.free):
            # A level may have little weight, and under probit or cloglog it runs off by steps as short as 0.04.
            typical, level = hypothesis.typical_change(step, k), hypothesis.level_change(step, k)
            farthest = max(farthest, typical * math.sqrt(self.rows), 10 * level)
        return farthest
