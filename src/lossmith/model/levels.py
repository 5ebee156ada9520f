"""Choosing the columns to fit in, for a design whose Gram matrix is sparse because a factor has many levels."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from lossmith.arrays import Array, Sparse
from lossmith.hypotheses.designs.conditioning import ROUNDING, Basis, condition
from lossmith.hypotheses.designs.sums import normal_equations
from lossmith.model.problem import Batch
from lossmith.solvers.elimination import Eliminated
from lossmith.tables.batches import Batches

# What the levels leave of the intercept is the reference level's share of the rows, which may be one in many millions.
_WEAK = 1e-9
# A column whose share of a direction is smaller than this takes no part in it.
_PART = 1e-6


def _is_well_determined(gram: Any) -> bool:
    sizes = gram.diagonal()
    return bool(np.isfinite(sizes).all() and sizes.all() and Eliminated(gram).smallest_pivot > _WEAK)


def condition_levels(
    gram_in: Callable[[Basis], Any], is_level: Array, batches: Batches[Batch], slot: int
) -> tuple[Basis, Any]:
    """As `condition`, which takes minutes on thousands of columns, and so is left only the others."""
    size, others = len(is_level), np.flatnonzero(~batches.first.designs[slot].in_levels())
    gram = gram_in(Basis.unchanged(size))
    sizes = gram.diagonal()

    def widened(inner: Basis, levels: Array) -> Basis:
        kept, combinations = np.union1d(others[inner.kept], levels), np.zeros((size, len(inner.replaced)))
        combinations[others] = inner.combinations
        return Basis(size, kept, np.searchsorted(kept, others[inner.kept[inner.replaced]]), combinations)

    def among_others(inner: Basis) -> Array:
        return (gram_in(widened(inner, others[:0])) if inner.changes else gram[others][:, others]).toarray()

    inner = condition(among_others, is_level[others])[0]
    basis = widened(inner, np.setdiff1d(np.flatnonzero(sizes), others))
    gram = gram_in(basis) if len(basis.replaced) else Sparse(gram[basis.kept][:, basis.kept])
    if _is_well_determined(gram):
        return basis, gram

    # Columns that are constant within levels, such as a region beside its postcodes.
    norms = np.sqrt(gram.diagonal())
    directions = Eliminated(gram).flat_directions() * norms[:, None]
    left = np.setdiff1d(np.arange(len(norms)), _last_columns(directions))
    stays = np.isin(basis.replaced, left)
    fewer = Basis(size, basis.kept[left], np.searchsorted(left, basis.replaced[stays]), basis.combinations[:, stays])
    is_whole = np.isin(np.flatnonzero(fewer.combinations.any(axis=1)), fewer.kept).all()
    gram = Sparse(gram[left][:, left])
    if is_whole and _is_well_determined(gram):
        # The rows themselves tell exactly from nearly, once the error of the directions is regressed away.
        mixed = basis.expand(directions @ np.cos(np.arange(directions.shape[1])) / norms)
        squares, moments = batches.total(functools.partial(_residual_sums, slot, fewer, mixed))
        squares -= moments @ Eliminated(gram).solve(moments) / batches.weight
        if squares <= batches.weight * (ROUNDING * np.sqrt(sizes) @ np.abs(mixed)) ** 2:
            return fewer, gram
    basis, gram = condition(lambda each: gram_in(each).toarray(), is_level)
    return basis, Sparse(gram)


def _last_columns(directions: Array) -> list[int]:
    """The columns that earlier ones span: by Gaussian elimination, the last that takes part in each direction."""
    lines, last = directions.T.copy(), []
    while len(lines):
        lines /= np.abs(lines).max(axis=1, keepdims=True)
        column = int(np.flatnonzero((np.abs(lines) > _PART).any(axis=0))[-1])
        pivot = int(np.argmax(np.abs(lines[:, column])))
        lines = np.delete(lines - np.outer(lines[:, column] / lines[pivot, column], lines[pivot]), pivot, axis=0)
        last.append(column)
    return last


def _residual_sums(slot: int, basis: Basis, coefficients: Array, batch: Batch) -> tuple[float, Array]:
    design = batch.designs[slot]
    return normal_equations(
        basis.apply(design), batch.weights, design @ coefficients, None, gram=False, compiled=False
    )[:2]
