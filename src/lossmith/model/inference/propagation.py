"""Carrying the uncertainty of the coefficients over to rows, and to anything computed from their distributions."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.special

from lossmith.arrays import Array
from lossmith.errors import InputError
from lossmith.hypotheses.designs.design import CHUNK_CELLS, Design, Ones
from lossmith.model.distribution import Distribution
from lossmith.model.fitted import Model, Uncertainty, spread
from lossmith.tables.table import Table
from lossmith.threads import chunks, over_spans

Jacobians = Mapping[int, tuple[slice, Design]]

# In a unit-free predictor, only a run to infinity leaves a standard error this large.
_LOST = 30.0
# Slopes are taken over this share of a standard error, so they depend on no units.
_STEP = 1e-3


def require_uncertainty(model: Model) -> Uncertainty:
    if model.uncertainty is None:
        raise InputError(
            "This fit has no standard errors: a lasso, a network or boosted trees has no covariance that holds. "
            "For tests and bands, fit a linear or smooth model without a lasso."
        )
    return model.uncertainty


def critical_value(level: float, degrees: float = np.inf) -> float:
    """The multiple of a standard error that a two-sided interval reaches."""
    return -float(scipy.special.stdtrit(degrees, (1 - checked_level(level)) / 2))


def checked_level(level: Any) -> float:
    if not isinstance(level, numbers.Real) or not 0 < float(level) < 1:
        raise InputError(f"level must lie between 0 and 1, such as 0.95, and is {level!r}.")
    return float(level)


def covariances(jacobians: Jacobians, covariance: Array, slopes: Mapping[int, Array | float]) -> dict[int, Array]:
    """Row by row, how each predictor in `slopes` covaries with the sum of those predictors times their slopes."""
    designs = {k: jacobians[k][1] for k in slopes}
    rows = next(iter(designs.values())).rows
    found = {k: np.empty(rows) for k in slopes}
    if not all(design.blocks for design in designs.values()):  # slopes that are made on demand
        for part in chunks(slice(0, rows), max(CHUNK_CELLS // (1 + len(covariance)), 64)):
            made = {k: (jacobians[k][0], _made(design, part)) for k, design in designs.items()}
            for k, values in covariances(made, covariance, {k: _of(slopes[k], part) for k in slopes}).items():
                found[k][part] = values
        return found
    size = max(CHUNK_CELLS // (4 + 4 * sum(design.cells_per_row for design in designs.values())), 1_024)
    stored = {(j, k): np.zeros((designs[j].width, designs[k].width)) for j in designs for k in designs}
    for (j, k), matrix in stored.items():
        matrix[designs[j].columns[:, None], designs[k].columns] = covariance[jacobians[j][0], jacobians[k][0]]

    def fill(span: slice) -> None:
        for part in chunks(span, size):
            for k, design in designs.items():
                terms = (
                    _between(other, stored[j, k], design, part) * _of(slopes[j], part) for j, other in designs.items()
                )
                found[k][part] = functools.reduce(np.add, terms)

    over_spans(fill, rows, threaded=rows > 8 * size)
    return found


def _of(values: Any, rows: slice) -> Any:
    return values[rows] if np.ndim(values) else values


def _made(design: Design, rows: slice) -> Design:
    """Some rows of a design that stores none, as one dense block."""
    dense = design.take(np.arange(rows.start, rows.stop)).dense()
    return Design((dense,), np.arange(design.size), len(dense))


def _between(left: Design, matrix: Array, right: Design, rows: slice) -> Array | float:
    """The diagonal of left @ matrix @ right.T over some rows, for a matrix that follows the stored columns."""
    total: Any = 0.0
    for (a, down), (b, across) in itertools.product(*(zip(d.blocks, d.spans, strict=True) for d in (left, right))):
        part = matrix[down, across]
        if isinstance(a, Ones):
            total = total + (part[0, 0] if isinstance(b, Ones) else b[rows] @ part[0])
        elif isinstance(b, Ones):
            total = total + a[rows] @ part[:, 0]
        elif isinstance(b, np.ndarray):
            total = total + np.einsum("ij,ij->i", a[rows] @ part, b[rows])
        elif isinstance(a, np.ndarray):
            total = total + np.einsum("ij,ij->i", a[rows], b[rows] @ part.T)
        else:
            total = total + _between_sparse(a[rows], part, b[rows])
    return total


def _between_sparse(left: Any, matrix: Array, right: Any) -> Array:
    """Only the cells of the matrix that a row's entries pick are read, as a factor may have thousands of levels."""
    owner = np.repeat(np.arange(left.shape[0]), np.diff(left.indptr))
    beside = right[owner]
    entry = np.repeat(np.arange(len(owner)), np.diff(beside.indptr))
    terms = left.data[entry] * matrix[left.indices[entry], beside.indices] * beside.data
    return np.bincount(owner[entry], terms, left.shape[0])


def moved(distribution: Distribution, changes: Mapping[int, Array]) -> Distribution:
    """The distribution with these changes added to its predictors."""
    predictors = (value + changes[k] if k in changes else value for k, value in enumerate(distribution.predictors))
    return dataclasses.replace(distribution, predictors=tuple(predictors))


@dataclass(frozen=True, eq=False)
class Estimate:
    """The fitted distribution of complete rows, with all that is needed to say how sure it is."""

    distribution: Distribution
    jacobians: Jacobians
    uncertainty: Uncertainty

    @cached_property
    def _raw_errors(self) -> dict[int, Array]:
        covariance = self.uncertainty.covariance
        return {k: np.sqrt(np.abs(covariances(self.jacobians, covariance, {k: 1.0})[k])) for k in self.jacobians}

    @cached_property
    def lost(self) -> dict[int, Array]:
        """The rows in which each predictor is at a boundary, or otherwise has no standard error."""
        lost: dict[int, Any] = {}
        for k, (span, design) in self.jacobians.items():
            undetermined = self.uncertainty.undetermined[span]
            if not undetermined.any():
                lost[k] = np.zeros(design.rows, dtype=bool)
            elif self.distribution.likelihood.unit_free[k]:
                # Two coefficients that run off in opposite directions can leave a row well determined.
                lost[k] = ~((self._raw_errors[k] > 0) & (self._raw_errors[k] < _LOST))
            else:
                lost[k] = (design @ np.eye(len(undetermined))[:, undetermined]).any(axis=1)
        return lost

    @cached_property
    def errors(self) -> dict[int, Array]:
        """Each predictor's standard error. Where it is `lost` it counts as known."""
        return {k: np.where(self.lost[k], 0, errors) for k, errors in self._raw_errors.items()}

    def slopes(self, quantity: Callable[[Distribution], Array]) -> dict[int, Array]:
        """The derivative of a quantity in each predictor, by central differences."""
        slopes = {}
        for k, errors in self.errors.items():
            value = self.distribution.predictors[k]
            step = _STEP * (np.minimum(errors, 1) if self.distribution.likelihood.unit_free[k] else errors)
            with np.errstate(all="ignore"):
                step = (value + np.maximum(step, np.minimum(errors, 1e3 * np.spacing(np.abs(value))))) - value
                above, below = (quantity(moved(self.distribution, {k: sign * step})) for sign in (1, -1))
                slopes[k] = np.where(step > 0, (above - below).T / (2 * step), 0).T
        return slopes

    def error_of(self, slopes: Mapping[int, Array]) -> tuple[Array, dict[int, Array]]:
        """The standard error of a quantity with these slopes, and the likeliest moves that raise it by as much."""
        with np.errstate(all="ignore"):
            shared = covariances(self.jacobians, self.uncertainty.covariance, slopes)
            error = np.sqrt(np.abs(sum(slopes[k] * shared[k] for k in slopes)))
            return error, {k: np.where((error > 0) & ~self.lost[k], shared[k] / error, 0) for k in slopes}


def limits_by_row(
    model: Model, table: Table, uncertainty: Uncertainty, limits: Callable[[Estimate], tuple[Array, Array]]
) -> tuple[Array, Array]:
    """The lower and upper limits of each row, with NaN where the row has a gap."""
    complete, used, distribution = model.at_complete_rows(table)
    lower, upper = limits(Estimate(distribution, model.predictors.jacobians(used), uncertainty))
    return (lower, upper) if complete is None else (spread(lower, complete), spread(upper, complete))
