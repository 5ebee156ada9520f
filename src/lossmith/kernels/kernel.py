"""A kernel maps rows of data and predictors to the loss and its derivatives, in NumPy or compiled."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy

from lossmith.algebra import graph
from lossmith.algebra.emit import Code, define, emit, freeing
from lossmith.algebra.symbolic import lower
from lossmith.arrays import Array
from lossmith.errors import InputError
from lossmith.families.likelihood import Likelihood
from lossmith.loading import collector_paused

# Fewer rows than this are done by NumPy sooner than Numba can be imported.
COMPILED_FROM_ROWS = 50_000
MAX_CHUNK_ROWS = 32_768
# NumPy makes a temporary per operation, and these should stay in cache.
NUMPY_CHUNK_ROWS = 8_192
# A stride known at compile time proves to LLVM that lines do not overlap, so the loop vectorises
# however many there are. The padding keeps them out of each other's cache sets.
STRIDE = MAX_CHUNK_ROWS + 24


@dataclass(frozen=True)
class Sheet:
    """Working space for one chunk of rows: a line per quantity, a column per row.

    The caller fills `data`, `weights` and `predictors` (the first column is enough for a constant
    predictor). The kernel fills `loss`, `gradient` and `hessian`, each already weighted.
    """

    cells: Array
    data: Array
    weights: Array
    predictors: Array
    loss: Array
    gradient: Array
    hessian: Array


@dataclass(frozen=True)
class Kernel:
    """`gradient` has a line per free predictor, and `hessian` one per entry of `pairs` (those not zero).

    A compiled `function` fills a sheet. In NumPy it is the one that `bind` calls.
    """

    source: str
    order: int
    constant: tuple[bool, ...]
    pairs: tuple[tuple[int, int], ...]
    lines: tuple[int, ...]
    compiled: bool
    function: Callable[..., Any]

    def sheet(self, rows: int) -> Sheet:
        """Space for up to `rows` rows, which may not exceed `MAX_CHUNK_ROWS`. The weights start as 1."""
        cells = np.empty((sum(self.lines), STRIDE if self.compiled else rows))
        data, weights, predictors, loss, gradient, hessian = (
            cells[end - count : end] for count, end in zip(self.lines, itertools.accumulate(self.lines), strict=True)
        )
        weights[0, :rows] = 1
        return Sheet(cells, data, weights[0], predictors, loss[0], gradient, hessian)

    def run(self, sheet: Sheet, rows: int) -> None:
        """Fill the first `rows` columns. A row outside the family's domain gets a loss that is not finite."""
        if self.compiled:
            self.function(sheet.cells.reshape(-1), rows)
            return
        predictors = [
            line[0] if once else line[:rows] for line, once in zip(sheet.predictors, self.constant, strict=True)
        ]
        with np.errstate(all="ignore"):
            results = self.bind(*sheet.data[:, :rows])(*predictors)
            for line, values in zip(sheet.cells[-len(results) :], results, strict=True):
                np.multiply(sheet.weights[:rows], values, out=line[:rows])

    def bind(self, *data: Array) -> Callable[..., tuple[Array, ...]]:
        """For these rows, the function from predictors to the unweighted lines of results. NumPy is not silenced."""
        assert not self.compiled
        return self.function(*data)


@functools.lru_cache(maxsize=512)
def kernel_for(likelihood: Likelihood, constant: tuple[bool, ...], order: int, compiled: bool) -> Kernel:
    """The kernel with derivatives up to `order`. Work on `constant` predictors is done once per chunk."""
    data = [graph.variable(symbol) for symbol in likelihood.family.data_symbols]
    weight = graph.variable("weight")
    predictors = [graph.variable(symbol) for symbol in likelihood.predictors]
    loss, gradient, hessian = _derivatives(likelihood, predictors, order)
    outputs = [loss, *gradient, *hessian.values()]
    names = {node: f"x{k}" for k, node in enumerate([*data, weight, *predictors])}
    scalar = [False] * (len(data) + 1) + list(constant)
    function: Any
    if compiled:
        code = emit([weight * output for output in outputs], names, "numba")
        source = loop_source(code, scalar)
        with collector_paused():
            from lossmith.kernels.cache import compile_kernel

            function = compile_kernel(source, code.modules)
    else:
        code = emit(outputs, names, "numpy")
        source = _array_source(code, len(data), scalar)
        function = define(source, code.modules, "bind")
    lines = (len(data), 1, len(predictors), 1, len(gradient), len(hessian))
    return Kernel(source, order, constant, tuple(hessian), lines, compiled, function)


def _derivatives(
    likelihood: Likelihood, predictors: list[graph.Node], order: int
) -> tuple[graph.Node, list[graph.Node], dict[tuple[int, int], graph.Node]]:
    loss, free = lower(_mirrored(likelihood)), likelihood.free
    try:
        gradient = {k: graph.derivative(loss, predictors[k]) for k in free if order >= 1}
        hessian = {
            (a, b): graph.derivative(gradient[a], predictors[b]) for a in free for b in free if order >= 2 and a <= b
        }
    except graph.NotDifferentiable as error:
        raise InputError(
            f"The {likelihood.family.name} family needs a derivative of {error} that lossmith does not have. "
            "Hold the parameters inside it at numbers, or write the density another way."
        ) from None
    if likelihood.feasible.free_symbols:
        loss = graph.where(lower(likelihood.feasible), loss, math.inf)
    return loss, list(gradient.values()), {pair: h for pair, h in hessian.items() if h is not graph.ZERO}


def _mirrored(likelihood: Likelihood) -> sympy.Expr:
    """The loss. Where the two outcomes of a trial mirror each other, as under logit and probit, one does for both."""
    loss, family, eta = likelihood.loss, likelihood.family, likelihood.predictors[0]
    if family.support != "binary" or len(family.data_symbols) > 1:
        return loss
    y = family.responses[0]
    failure, success = (loss.xreplace({y: sympy.Integer(outcome)}) for outcome in (0, 1))
    return failure.xreplace({eta: (1 - 2 * y) * eta}) if failure.xreplace({eta: -eta}) == success else loss


def _array_source(code: Code, data: int, scalar: list[bool]) -> str:
    """Lines that no predictor enters run once, in the outer function."""
    inputs = [f"x{k}" for k in range(len(scalar))]
    outer, inner, _ = _parted(code, inputs[data + 1 :])
    by_row = _parted(code, [name for name, once in zip(inputs, scalar, strict=True) if not once])[2]
    results = [name if name in by_row else f"numpy.full(len(x0), {name})" for name in code.results]
    body = "\n        ".join([*freeing([*inner, f"results = {', '.join(results)},"]), "return results"])
    kernel = f"def kernel({', '.join(inputs[data + 1 :])}):\n        {body}"
    lines = [f"def bind({', '.join(inputs[:data])}):", *freeing([*outer, kernel], keep=kernel), "return kernel"]
    return "\n    ".join(lines) + "\n"


def loop_source(code: Code, scalar: list[bool]) -> str:
    """Lines that only single values enter run before the loop. LLVM would not lift those that are calls."""
    outer, inner, _ = _parted(code, [f"x{k}" for k, once in enumerate(scalar) if not once])
    before = [f"x{k} = cells[{k * STRIDE}]" for k, once in enumerate(scalar) if once]
    loads = [f"x{k} = cells[{k * STRIDE} + i]" for k, once in enumerate(scalar) if not once]
    stores = [f"cells[{k * STRIDE} + i] = {result}" for k, result in enumerate(code.results, len(scalar))]
    loop = "\n        ".join(["for i in range(rows):", *loads, *inner, *stores])
    return "\n    ".join(["def kernel(cells, rows):", *before, *outer, loop]) + "\n"


def _parted(code: Code, inputs: list[str]) -> tuple[list[str], list[str], set[str]]:
    """The lines that do not depend on these inputs, those that do, and all the names that do."""
    apart, dependent, names = list[str](), list[str](), set(inputs)
    for line in code.lines:
        name, *read = re.findall(r"\b[tx]\d+\b", line)
        if names.isdisjoint(read):
            apart.append(line)
        else:
            dependent.append(line)
            names.add(name)
    return apart, dependent, names
