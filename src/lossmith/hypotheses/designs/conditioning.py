"""Choosing the columns to fit in: collinear ones dropped, nearly collinear ones made orthogonal.

A column that the earlier ones nearly span, such as a time stamp beside the intercept, is replaced by its
residual from them, computed from the rows themselves. Repeating this is as accurate as a QR factorisation,
needs only sums over rows, and leaves a well-behaved design uncopied.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np
import scipy.linalg

from lossmith.arrays import Array
from lossmith.errors import InputError
from lossmith.hypotheses.designs.design import Design
from lossmith.records import record

# A column is weak when the earlier ones leave less than this share of its sum of squares.
_WEAK = 1e-6
# A Gram matrix cannot resolve a smaller share than this.
_RESOLVED = 1e-11
# A residual this small, relative to the terms that it was summed from, is rounding. 15 digits in a file give 5e-15.
ROUNDING = 2e-14
_MAX_ROUNDS = 40


@record("basis")
class Basis:
    """The columns `kept` of a design of `size`. Those at the places `replaced` become X @ `combinations`."""

    size: int
    kept: Array
    replaced: Array
    combinations: Array

    @staticmethod
    @functools.lru_cache(maxsize=64)
    def unchanged(size: int) -> Basis:
        return Basis(size, np.arange(size), np.zeros(0, np.intp), np.zeros((size, 0)))

    def extended(self, size: int, added: Sequence[slice]) -> Basis:
        """This basis for a design that goes on to `size` columns, of which those `added` are kept as they are."""
        kept = np.concatenate([self.kept, *(np.arange(span.start, span.stop) for span in added)])
        return Basis(size, kept, self.replaced, np.pad(self.combinations, ((0, size - self.size), (0, 0))))

    @property
    def changes(self) -> bool:
        return len(self.kept) < self.size or len(self.replaced) > 0

    def apply(self, design: Design) -> Design:
        if not self.changes:
            return design
        columns = design.columns[self.kept]
        columns[self.replaced] = design.width + np.arange(len(self.replaced))
        residuals = (design @ self.combinations,) if len(self.replaced) else ()
        return Design((*design.blocks, *residuals), columns, design.rows)

    def expand(self, coefficients: Array) -> Array:
        """Coefficients in this basis (or a matrix with a row for each) as those of the design's own columns."""
        expanded = np.zeros((self.size, *coefficients.shape[1:]))
        expanded[self.kept] = coefficients
        if len(self.replaced):
            expanded[self.kept[self.replaced]] = 0
            expanded += self.combinations @ coefficients[self.replaced]
        return expanded


def _is_well_conditioned(gram: Array) -> bool:
    sizes = gram.diagonal()
    factor, failed = scipy.linalg.lapack.dpotrf(gram, lower=True, clean=False)
    return not failed and all((factor.diagonal() ** 2 > _WEAK * sizes).tolist())


def condition(gram_in: Callable[[Basis], Array], is_level: Array) -> tuple[Basis, Array]:
    """A basis in which the Gram matrix is well conditioned, and that matrix."""
    basis = Basis.unchanged(len(is_level))
    gram = gram_in(basis)
    if not len(gram) or _is_well_conditioned(gram):
        return basis, gram
    if not np.isfinite(gram).all():
        raise InputError("A column is too large to square (beyond 1e150). Give it in larger units.")
    norms, transform, kept = np.sqrt(gram.diagonal()), np.eye(basis.size), basis.kept
    for _ in range(_MAX_ROUNDS):
        exact = is_level[kept] & (np.count_nonzero(transform, axis=0) == 1)
        dropped, weak, corrections = _examine(gram, ROUNDING * (norms @ np.abs(transform)), exact)
        transform[:, weak] -= transform @ corrections
        transform, kept = transform[:, ~dropped], kept[~dropped]
        replaced = np.flatnonzero(np.count_nonzero(transform, axis=0) > 1)
        basis = Basis(basis.size, kept, replaced, transform[:, replaced])
        if not weak:
            return basis, gram[~dropped][:, ~dropped]
        gram = gram_in(basis)
    raise InputError("The columns are too nearly collinear to tell apart. Use poly() or bs() in place of powers.")


def _examine(gram: Array, floors: Array, exact: Array) -> tuple[Array, list[int], Array]:
    """Cholesky in column order, passing over weak columns: those to drop, the weak, and their regressions."""
    norms = np.sqrt(gram.diagonal())
    dropped, norms = norms == 0, np.where(norms == 0, 1, norms)
    factor = np.zeros_like(gram)
    strong, weak, corrections = list[int](), list[int](), list[Array]()
    for j in np.flatnonzero(~dropped).tolist():
        known = factor[j, : len(strong)]
        column = gram[j:, j] / norms[j:] / norms[j] - factor[j:, : len(strong)] @ known
        if np.sqrt(max(column[0], _RESOLVED)) * norms[j] <= floors[j]:
            dropped[j] = True
        elif column[0] > _WEAK:
            factor[j:, len(strong)] = column / np.sqrt(column[0])
            strong.append(j)
        else:
            # Where the first column alone is the cause, subtracting it alone is exact, like centring.
            used = strong[:1] if 1 - known[0] ** 2 <= _WEAK else strong
            triangle = factor[used, : len(used)]
            shares = scipy.linalg.solve_triangular(triangle, known[: len(used)], trans="T", lower=True)
            if column[0] < _RESOLVED and exact[j] and exact[used][np.abs(shares) > _WEAK].all():
                dropped[j] = True  # levels that add up to another level do so exactly
                continue
            weak.append(j)
            corrections.append(np.zeros(len(gram)))
            corrections[-1][used] = shares * norms[j] / norms[used]
    return dropped, weak, np.array(corrections).reshape(len(weak), len(gram)).T
