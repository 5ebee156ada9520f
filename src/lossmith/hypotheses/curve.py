"""The first predictor as any expression in columns and named parameters. The other predictors stay linear."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np
import sympy

from lossmith.algebra import graph
from lossmith.algebra.emit import numpy_function
from lossmith.algebra.parser import parse
from lossmith.algebra.primitives import log, power
from lossmith.algebra.symbolic import lower
from lossmith.arrays import Array
from lossmith.errors import InputError
from lossmith.hypotheses.designs.design import Design
from lossmith.hypotheses.formulas.encoder import Encoder
from lossmith.hypotheses.formulas.features import Scalar
from lossmith.hypotheses.linear import Linear, LinearPredictors, LinearSweep
from lossmith.records import record
from lossmith.tables.table import Table
from lossmith.threads import chunks

# A curve makes a temporary per operation, and these should stay in cache.
CHUNK_ROWS = 12_000


@record("curve")
class Curve(Encoder):
    """`expression` is in v0, v1, ... for the `inputs`, and p0, p1, ... for the `parameters`. It has no products.

    Its design holds the inputs, a block each, and so is not what its coefficients multiply.
    """

    expression: str
    inputs: tuple[Scalar, ...]
    parameters: tuple[str, ...]

    @cached_property
    def names(self) -> list[str]:
        return list(self.parameters)

    @cached_property
    def terms(self) -> list[str]:
        return self.names

    @cached_property
    def is_level(self) -> Array:
        return np.zeros(len(self.parameters), dtype=bool)

    @cached_property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for feature in self.inputs for name in feature.columns))

    def design(self, table: Table) -> Design:
        return inputs_design([feature.values(table) for feature in self.inputs])

    @property
    def function(self) -> Function:
        return _function(self.expression, len(self.inputs), self.parameters)

    def lines(self, values: Array, design: Design, order: int, rows: slice | None = None) -> Array:
        """A line for the curve and, as far as `order` asks, one per slope and then one per entry of `bends`."""
        inputs = [block[rows or slice(None), 0] for block in design.blocks]
        lines = np.empty((len(self.function.outputs(order)), len(inputs[0])))
        with np.errstate(all="ignore"):
            for part in chunks(slice(0, lines.shape[1]), CHUNK_ROWS):
                self.function.fill(lines[:, part], values, [column[part] for column in inputs], order)
            if order and not np.isfinite(lines[1:].sum()):
                self.function.take_limits(lines, values, inputs, order)
        return lines


class Function:
    """A curve's expression, with its derivatives in the parameters. It does not silence NumPy."""

    def __init__(self, expression: str, inputs: int, parameters: tuple[str, ...]) -> None:
        names = [*(f"v{k}" for k in range(inputs)), *(f"p{k}" for k in range(len(parameters)))]
        symbols = {name: sympy.Symbol(name, real=True) for name in names}
        self._variables = [graph.variable(symbol) for symbol in symbols.values()]
        self._names, self._parameters = parameters, self._variables[inputs:]
        self._value = lower(parse(expression, symbols))
        self._slopes = [self._derivative(self._value, j) for j in range(len(parameters))]
        self._code = dict[tuple[int, bool], Callable[..., tuple[Any, ...]]]()

    @cached_property
    def bends(self) -> dict[tuple[int, int], graph.Node]:
        """The second derivatives that are not zero."""
        pairs = itertools.combinations_with_replacement(range(len(self._names)), 2)
        found = {(a, b): self._derivative(self._slopes[a], b) for a, b in pairs}
        return {pair: node for pair, node in found.items() if node is not graph.ZERO}

    def _derivative(self, node: graph.Node, j: int) -> graph.Node:
        try:
            return graph.derivative(node, self._parameters[j])
        except graph.NotDifferentiable as error:
            raise InputError(
                f"The curve needs a derivative of {error} in {self._names[j]!r} that lossmith does not have. "
                "Write a number in its place, or the curve another way."
            ) from None

    @cached_property
    def without_slope(self) -> list[str]:
        """The parameters that move the curve only in jumps, or not at all."""
        return [name for name, slope in zip(self._names, self._slopes, strict=True) if slope is graph.ZERO]

    @cached_property
    def at_corners(self) -> list[int]:
        """The parameters that place a change of formula, such as the break between two lines."""
        nodes = graph.in_order([self._value])
        tested = set(graph.in_order(n for n in nodes if n.op in ("<", "<=") or getattr(n.label, "name", "") == "abs"))
        return [j for j, parameter in enumerate(self._parameters) if parameter in tested]

    @cached_property
    def _in_slopes(self) -> list[set[int]]:
        used = (set(graph.in_order([slope])) for slope in self._slopes)
        return [{j for j, parameter in enumerate(self._parameters) if parameter in nodes} for nodes in used]

    def linear_among(self, candidates: Sequence[int]) -> list[int]:
        """Those of the parameters, taken in turn, in all of which together the curve is linear."""
        chosen = list[int]()
        for j in candidates:
            if all(self._in_slopes[k].isdisjoint((*chosen, j)) for k in (*chosen, j)):
                chosen.append(j)
        return chosen

    def outputs(self, order: int) -> list[graph.Node]:
        return [self._value, *(self._slopes if order else ()), *(self.bends.values() if order == 2 else ())]

    def _run(self, values: Array, inputs: Sequence[Array], order: int, at_limits: bool) -> tuple[Any, ...]:
        if (order, at_limits) not in self._code:
            outputs = _zero_absorbing(self.outputs(order)) if at_limits else _quicker(self.outputs(order))
            self._code[order, at_limits] = numpy_function(outputs, self._variables)
        return self._code[order, at_limits](*inputs, *values)

    def fill(self, lines: Array, values: Array, inputs: Sequence[Array], order: int) -> None:
        for k, output in enumerate(self._run(values, inputs, order, False)):
            lines[k] = output

    def take_limits(self, lines: Array, values: Array, inputs: Sequence[Array], order: int) -> None:
        """Mend the derivatives that came out as 0 times infinity."""
        limits = np.flatnonzero(~np.isfinite(lines[1:].sum(axis=0)))
        found = self._run(values, [column[limits] for column in inputs], order, True)
        for line, output in zip(lines[1:], found[1:], strict=True):
            line[limits] = output


# One curve is often fitted many times over, to plates or to resamples, and its algebra costs more than a small fit.
_function = functools.lru_cache(maxsize=64)(Function)


def _quicker(outputs: list[graph.Node]) -> list[graph.Node]:
    """The same lines with one power for each base, at the price of a NaN for `take_limits` where a base is zero."""
    new, own = dict[graph.Node, graph.Node](), set(graph.in_order(outputs[:1]))
    powers = [node for node in own if node.label is power]
    lowered = {power(node.args[0], node.args[1] - 1): node for node in powers}
    guarded = {
        graph.where(graph.equal(node.args[0], 0), 0, slope := node * log(node.args[0])): slope for node in powers
    }
    for node in graph.in_order(outputs):
        if node in own:
            new[node] = node
        elif node in lowered:
            new[node] = lowered[node] / node.args[0]
        else:
            same = graph.node(node.op, *map(new.__getitem__, node.args), label=node.label)
            new[node] = guarded.get(node, same)
    return [new[output] for output in outputs]


def _zero_absorbing(outputs: list[graph.Node]) -> list[graph.Node]:
    """The same derivatives, with 0 times infinity as 0. That is their limit where a curve has levelled off, as a
    Hill curve has at dose 0, or where its exponential has overflowed."""
    new: dict[graph.Node, graph.Node] = {}
    for node in graph.in_order(outputs):
        args = [new[arg] for arg in node.args]
        new[node] = graph.node(node.op, *args, label=node.label)
        if node.op == "*":
            new[node] = graph.where(graph.equal(args[0], 0) | graph.equal(args[1], 0), 0, new[node])
        elif node.op == "/":
            is_huge = graph.equal(args[1], np.inf) | graph.equal(args[1], -np.inf)
            new[node] = graph.where(graph.equal(args[0], 0) | is_huge, 0, new[node])
    return [new[output] for output in outputs]


def inputs_design(columns: Sequence[Array]) -> Design:
    return Design(tuple(column[:, None] for column in columns), np.arange(len(columns)), len(columns[0]))


def _slopes_design(lines: Array) -> Design:
    return Design((np.ascontiguousarray(lines[1:]).T,), np.arange(len(lines) - 1), lines.shape[1])


@record("curve_predictors")
class CurvePredictors(LinearPredictors):
    """The first predictor's encoder is a `Curve`. The parameters `pinned` are at a bound, and count as known."""

    pinned: tuple[int, ...] = ()

    @property
    def curve(self) -> Curve:
        return cast(Curve, self.encoders[self._slot(0)])

    @cached_property
    def _others(self) -> LinearPredictors:
        return LinearPredictors(self.encoders[:-1], self.bases[:-1], (None, *self.slots[1:]), self.values)

    @property
    def telltale(self) -> frozenset[str]:
        return frozenset()

    def predict(self, table: Table) -> dict[int, Array]:
        return {
            0: self.curve.lines(self.coefficients(0), self.curve.design(table), 0)[0],
            **self._others.predict(table),
        }

    def jacobians(self, table: Table) -> dict[int, tuple[slice, Design]]:
        lines = self.curve.lines(self.coefficients(0), self.curve.design(table), 1)
        lines[1:][list(self.pinned)] = 0
        designs = {0: _slopes_design(lines)} | {k: design for k, (_, design) in self._others.jacobians(table).items()}
        return {k: (self.spans[k], design) for k, design in designs.items()}


@dataclass(frozen=True, eq=False)
class Curved(Linear):
    """The hypothesis while it is fitted. The curve has the last design, whose Gram matrix is that of its slopes.

    `lower` and `upper` bound all of the solver's coefficients. Unless `exact`, the Hessian leaves out the curve's
    own second derivatives, as Gauss-Newton and the usual standard errors of least squares do.
    """

    curve: Curve
    lower: Array
    upper: Array
    exact: bool = True

    @cached_property
    def others(self) -> Linear:
        return Linear((None, *self.slots[1:]), self.grams, self.is_level)

    def slopes(self, coefficients: Array, designs: Sequence[Design]) -> Design:
        return _slopes_design(self.curve.lines(coefficients[self.spans[0]], designs[-1], 1))

    def sweep(
        self, coefficients: Array, designs: Sequence[Design], pairs: Sequence[tuple[int, int]], compiled: bool
    ) -> LinearSweep:
        return cast(LinearSweep, _CurveSweep(self, coefficients, designs, pairs, compiled))


class _CurveSweep:
    """As `LinearSweep`, to which it leaves the other predictors."""

    def __init__(
        self,
        hypothesis: Curved,
        coefficients: Array,
        designs: Sequence[Design],
        pairs: Sequence[tuple[int, int]],
        compiled: bool,
    ) -> None:
        self.hypothesis, self.curve, self.inputs, self.pairs = hypothesis, hypothesis.curve, designs[-1], pairs
        self.size = size = len(self.curve.parameters)
        self.values, self.order = coefficients[:size], 2 if pairs and hypothesis.exact else 1
        self.others = hypothesis.others.sweep(coefficients[size:], designs, [p for p in pairs if p[0]], compiled)
        self.slope_sums, self.bend_sums = (
            np.zeros(size),
            np.zeros(len(self.curve.function.bends) if self.order == 2 else 0),
        )
        self.crosses = {b: np.zeros((size, self.others.designs[b].width if b else size)) for a, b in pairs if not a}
        self.last: tuple[slice, Array] = slice(0), np.zeros(0)

    def _lines(self, rows: slice) -> Array:
        if rows != self.last[0]:
            self.last = rows, self.curve.lines(self.values, self.inputs, self.order, rows)
        return self.last[1]

    def forward(self, k: int, rows: slice, out: Array) -> None:
        if k:
            self.others.forward(k, rows, out)
        else:
            out[:] = self._lines(rows)[0]

    def backward(self, rows: slice, gradient: Array, hessian: Array) -> None:
        count, lines = rows.stop - rows.start, self._lines(rows)
        slopes, by_pair = lines[1 : 1 + self.size], dict(zip(self.pairs, hessian, strict=True))
        if len(gradient):
            self.slope_sums += slopes @ gradient[0][:count]
            self.bend_sums += lines[1 + self.size :] @ gradient[0][:count]
        for b, sums in self.crosses.items():
            weighted = slopes * by_pair[0, b][:count]
            if not b:
                sums += weighted @ slopes.T
                continue
            for line, out in zip(weighted, sums, strict=True):
                self.others.designs[b].add_transposed(line, rows, out, self.others.using)
        self.others.backward(rows, gradient[1:], cast(Array, [line for pair, line in by_pair.items() if pair[0]]))

    def gradient(self) -> Array:
        return np.concatenate([self.slope_sums, self.others.gradient()])

    def hessian(self) -> Array:
        size, spans = self.size, self.hypothesis.spans
        hessian = np.zeros((self.hypothesis.size,) * 2)
        hessian[size:, size:] = self.others.hessian()
        for b, sums in self.crosses.items():
            hessian[:size, spans[b]] = block = sums[:, self.others.designs[b].columns] if b else sums
            hessian[spans[b], :size] = block.T
        for (a, b), total in zip(self.curve.function.bends if self.order == 2 else (), self.bend_sums, strict=True):
            hessian[a, b] = hessian[b, a] = hessian[a, b] + total
        return hessian
