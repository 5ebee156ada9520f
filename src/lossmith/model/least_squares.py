"""Linear least squares: the whole fit for a Gaussian with constant spread, and the start of many others."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.linalg

from lossmith.arrays import Array, Sparse
from lossmith.hypotheses.designs.design import Design
from lossmith.hypotheses.designs.sums import normal_equations
from lossmith.model.objective import LikelihoodObjective
from lossmith.model.problem import Batch
from lossmith.model.setup import Setup
from lossmith.solvers.curvature import Curvature
from lossmith.solvers.elimination import factorised

_EPS = float(np.finfo(float).eps)
# Doubled precision costs some thirty NumPy operations a cell, so it is kept for tables that can afford it.
_EXACT_CELLS = 500_000
# A column of which the earlier ones leave this share of the squares keeps eleven digits in a cross product.
_LEAST_PIVOT = 1e-5

Target = Callable[[Batch], Array]


@dataclass(frozen=True)
class Regression:
    """`squares` is the weighted sum of squared residuals, and `gram` is X' W X."""

    point: Array
    squares: float
    gram: Array
    curvature: Curvature

    @cached_property
    def inverse(self) -> Array:
        return self.curvature.inverse()

    @property
    def magnitude(self) -> float:
        """The size of the terms that add up to the fitted values, on the scale of sqrt(squares)."""
        return float(np.abs(self.point) @ np.sqrt(self.gram.diagonal()))


def response(batch: Batch) -> Array:
    return batch.data[0] if batch.offset is None else batch.data[0] - batch.offset


def regress(objective: LikelihoodObjective, slot: int, target: Target, start: Array | None = None) -> Regression:
    """Regress `target` on a design. From a good `start` this reads the rows once."""
    compiled, sparse = objective.loss.compiled, isinstance(objective.loss.hypothesis.grams[slot], Sparse)

    def sums(point: Array | None, gram: bool) -> tuple[float, Array, Array | None]:
        return objective.batches.total(
            lambda b: normal_equations(
                b.designs[slot], b.weights, target(b), point, gram=gram, compiled=compiled, sparse=sparse
            )
        )

    squares, moments, gram = sums(start, True)
    assert gram is not None
    curvature, point = factorised(gram), np.zeros(len(moments)) if start is None else start
    for _ in range(4):
        step = curvature.solve(moments)
        point, gain = point + step, float(step @ moments)
        if gain <= 0.9 * squares:  # what is left is not the difference of two nearly equal numbers
            return Regression(point, squares - gain, gram, curvature)
        squares, moments, _ = sums(point, False)
    return Regression(point, squares, gram, curvature)


def regress_all(setup: Setup, target: Target) -> Regression:
    """Regress on the first predictor's design, reading many rows only once."""
    slot, objective = setup.hypothesis.used[0], setup.objective
    has_start = objective.loss.compiled and setup.pilot is not objective
    return regress(objective, slot, target, regress(setup.pilot, slot, target).point if has_start else None)


def regress_jointly(
    objective: LikelihoodObjective, slot: int, targets: Callable[[Batch], Sequence[Array]]
) -> tuple[Array, Array, Array] | None:
    """A line of coefficients for each target, the inverse of X' W X, and the root of the residuals' covariance.

    All come from one cross product of design and targets, or none does if that would lose digits.
    """

    def cross(batch: Batch) -> Any:
        design, columns = batch.designs[slot], np.array(targets(batch)).T
        places = np.concatenate([design.columns, design.width + np.arange(columns.shape[1])])
        joined = Design((*design.blocks, columns), places, batch.rows)
        return normal_equations(joined, batch.weights, None, None, gram=True, compiled=objective.loss.compiled)[2]

    with np.errstate(all="ignore"):
        whole, size = objective.batches.total(cross), objective.batches.first.designs[slot].size
        if not (np.isfinite(whole).all() and Curvature(whole).smallest_pivot > _LEAST_PIVOT):
            return None
    inverse = Curvature(whole[:size, :size]).inverse()
    root = scipy.linalg.lapack.dpotrf(whole, lower=True)[0][size:, size:]
    return whole[size:, :size] @ inverse, inverse, root / math.sqrt(objective.weight)


@dataclass(frozen=True)
class LeastSquares:
    """`values` are the coefficients of the encoder's own columns, if refined. An `exact` fit leaves only rounding."""

    regression: Regression
    values: Array | None
    squares: float
    exact: bool


def solve(setup: Setup) -> LeastSquares:
    """Least squares for the first predictor on all rows, as accurately as the data allow."""
    slot, objective = setup.hypothesis.used[0], setup.objective
    found, basis = regress_all(setup, response), setup.bases[slot]
    values, squares, magnitude = None, found.squares, found.magnitude
    if len(basis.replaced):
        norms = setup.problem.batches.total(lambda batch: _squared_norms(batch, slot, objective.loss.compiled))
        magnitude = float(np.abs(basis.expand(found.point)) @ np.sqrt(norms))
    errors = _EPS * (magnitude + math.sqrt(squares)) * np.sqrt(found.curvature.variances())
    doubtful = len(basis.replaced) or (errors > 1e-12 * np.abs(found.point)).any() or squares < (1e-5 * magnitude) ** 2
    if doubtful and objective.rows * basis.size <= _EXACT_CELLS:
        values, squares = _refined(setup, slot, found, basis.expand(found.point))
    return LeastSquares(found, values, squares, math.sqrt(squares) <= _EPS * magnitude)


def _squared_norms(batch: Batch, slot: int, compiled: bool) -> Array:
    design = batch.designs[slot]
    sums: Any = normal_equations(
        design, batch.weights, None, None, gram=True, compiled=compiled, sparse=design.has_levels
    )
    return sums[2].diagonal()


def _refined(setup: Setup, slot: int, found: Regression, values: Array) -> tuple[Array, float]:
    """Iterative refinement against the original columns, with residuals and X' r in doubled precision."""
    to_values = setup.bases[slot].expand(np.eye(len(found.point)))
    low = np.zeros_like(values)
    for _ in range(3):
        moments, squares = setup.problem.batches.total(functools.partial(_exact_moments, slot, values, low))
        step = found.curvature.solve(moments @ to_values)
        values, low = _two_sum(values, low + to_values @ step)
    return values, max(squares - float(step @ found.gram @ step), 0.0)


def _exact_moments(slot: int, values: Array, low_values: Array, batch: Batch) -> tuple[Array, float]:
    x = batch.designs[slot].dense()
    products, errors = _two_product(x, -values)
    fixed = [batch.data[0]] if batch.offset is None else [batch.data[0], -batch.offset]
    high, low = _compensated_sum(np.vstack([*fixed, products.T]), errors.sum(axis=1) - x @ low_values)
    weights = np.ones(batch.rows) if batch.weights is None else batch.weights
    weighted, weighted_low = _two_product(weights, high)
    products, errors = _two_product(x, weighted[:, None])
    moments, _ = _compensated_sum(products, errors.sum(axis=0) + (weighted_low + weights * low) @ x)
    return moments, float(weighted @ high)


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """a + b rounded, and exactly what the rounding lost."""
    total = a + b
    virtual = total - a
    return total, (a - (total - virtual)) + (b - virtual)


def _two_product(a: Array, b: Array) -> tuple[Array, Array]:
    """a * b rounded, and exactly what the rounding lost, by splitting each factor into halves."""
    a_high, b_high = (big - (big - x) for x, big in ((a, a * (2**27 + 1)), (b, b * (2**27 + 1))))
    a_low, b_low, product = a - a_high, b - b_high, a * b
    return product, ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low


def _compensated_sum(terms: Array, low: Array) -> tuple[Array, Array]:
    """The sum down the first axis, plus `low`, as a rounded part and a remainder."""
    while len(terms) > 1:
        half = len(terms) // 2
        sums, errors = _two_sum(terms[:half], terms[half : 2 * half])
        terms, low = np.concatenate([sums, terms[2 * half :]]), low + errors.sum(axis=0)
    return _two_sum(terms[0], low)
