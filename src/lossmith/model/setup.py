"""Making a problem ready for a solver: a basis for each design, and the objective in those bases."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass
from typing import cast

import numpy as np

from lossmith.arrays import Array, Sparse
from lossmith.errors import InputError, listed
from lossmith.hypotheses.designs.conditioning import Basis, condition
from lossmith.hypotheses.designs.sums import normal_equations
from lossmith.hypotheses.formulas.encoder import MAX_COEFFICIENTS
from lossmith.hypotheses.linear import Linear, LinearPredictors
from lossmith.kernels.kernel import COMPILED_FROM_ROWS
from lossmith.model.levels import condition_levels
from lossmith.model.objective import LikelihoodObjective, RowLoss
from lossmith.model.problem import Batch, Problem
from lossmith.tables.batches import Batches

# Rows enough to stand in for all: in a pilot sample overall, per coefficient, and per level of a factor.
_PILOT_ROWS, PILOT_ROWS_PER_COEFFICIENT, _PILOT_ROWS_PER_LEVEL = 2_000, 40, 20


@dataclass(frozen=True, eq=False)
class Setup:
    """`pilot` is the objective on a small sample that represents every column, or else on all rows.

    The solver's coefficients are counted from `origin`.
    """

    problem: Problem
    bases: tuple[Basis, ...]
    objective: LikelihoodObjective
    pilot: LikelihoodObjective
    origin: Array
    notes: tuple[str, ...]

    @property
    def hypothesis(self) -> Linear:
        return self.objective.loss.hypothesis

    def densified(self) -> Setup:
        """This setup with dense Gram matrices and Hessians, as all but the plainest fit expects."""
        grams = tuple(gram.toarray() if isinstance(gram, Sparse) else gram for gram in self.hypothesis.grams)
        loss = dataclasses.replace(self.objective.loss, hypothesis=dataclasses.replace(self.hypothesis, grams=grams))
        objective = LikelihoodObjective(loss, self.objective.batches)
        pilot = objective if self.pilot is self.objective else LikelihoodObjective(loss, self.pilot.batches)
        return dataclasses.replace(self, objective=objective, pilot=pilot)

    def predictors(self, point: Array) -> LinearPredictors:
        spans, slots = self.hypothesis.spans, self.problem.slots
        whole = self.origin + point
        values = (None if slot is None else self.bases[slot].expand(whole[spans[k]]) for k, slot in enumerate(slots))
        return LinearPredictors(self.problem.encoders, self.bases, slots, tuple(values))


def set_up(problem: Problem, may_be_sparse: bool = False) -> Setup:
    batches, is_level = problem.batches, [encoder.is_level for encoder in problem.encoders]
    problem.refuse_smooths()
    size = sum([len(is_level[slot]) for slot in problem.slots if slot is not None])
    if size > MAX_COEFFICIENTS:
        raise InputError(f"The model has {size:,} coefficients; the limit is {MAX_COEFFICIENTS:,}. Use fewer terms.")
    compiled = batches.rows >= COMPILED_FROM_ROWS
    sparse = [may_be_sparse and design.has_levels for design in batches.first.designs]
    wanted = max(batches.rows // 128, _PILOT_ROWS, PILOT_ROWS_PER_COEFFICIENT * size)
    # A sample in which every column is well represented vouches for all rows, which then need no pass.
    pilot = batches if 4 * wanted > batches.rows else batches.sample(wanted)
    found = None if pilot is batches else _vouched(pilot, is_level, compiled, sparse)
    if found and not _holds_for_all(batches, *found):
        found = None
    bases, grams = found or _conditioned(batches, is_level, compiled, sparse)
    if any(basis.changes for basis in bases):
        is_level = [marks[basis.kept] for marks, basis in zip(is_level, bases, strict=True)]
        is_sampled, batches = pilot is not batches, batches.map(functools.partial(in_bases, bases))
        pilot = pilot.map(functools.partial(in_bases, bases)) if is_sampled else batches
        found = found or (_vouched(pilot, is_level, compiled, sparse) if is_sampled else None)
    pilot = pilot if found else batches
    loss = RowLoss(problem.likelihood, problem.held, Linear(problem.slots, grams, tuple(is_level)), compiled)
    objective = LikelihoodObjective(loss, batches)
    small = objective if pilot is batches else LikelihoodObjective(loss, pilot)
    return Setup(problem, bases, objective, small, np.zeros(objective.size), _dropped(problem, bases))


def _conditioned(
    batches: Batches[Batch], is_level: list[Array], compiled: bool, sparse: list[bool]
) -> tuple[tuple[Basis, ...], tuple[Array, ...]]:
    """A basis for each design, and its Gram matrix in that basis."""
    found = []
    for j, marks in enumerate(is_level):
        gram_in = functools.partial(mean_gram, batches, j, compiled, sparse=sparse[j])
        found.append(condition_levels(gram_in, marks, batches, j) if sparse[j] else condition(gram_in, marks))
    return tuple([basis for basis, _ in found]), tuple([gram for _, gram in found])


def _vouched(
    sample: Batches[Batch], is_level: list[Array], compiled: bool, sparse: list[bool]
) -> tuple[tuple[Basis, ...], tuple[Array, ...]] | None:
    """As `_conditioned`, if the sample represents every column. Only all the rows can show that one should go."""
    for j, marks in enumerate(is_level):
        if marks[1:].any():
            counts = sample.rows * mean_gram(sample, j, compiled, sparse=sparse[j]).diagonal()[marks]
            if counts.min() < _PILOT_ROWS_PER_LEVEL:
                return None
    bases, grams = _conditioned(sample, is_level, compiled, sparse)
    return None if any(len(basis.kept) < basis.size for basis in bases) else (bases, grams)


def _holds_for_all(batches: Batches[Batch], bases: tuple[Basis, ...], grams: tuple[Array, ...]) -> bool:
    """Whether columns that nearly agree in a sample do so elsewhere, where a single row could part them."""
    for j, (basis, gram) in enumerate(zip(bases, grams, strict=True)):
        if len(basis.replaced):
            squares = batches.total(functools.partial(_residual_squares, j, basis)) / batches.weight
            if not (squares < 10 * gram.diagonal()[basis.replaced]).all():
                return False
    return True


def _residual_squares(index: int, basis: Basis, batch: Batch) -> Array:
    residuals = batch.designs[index] @ basis.combinations
    return np.einsum("ij,ij->j", residuals, residuals if batch.weights is None else batch.weights[:, None] * residuals)


def mean_gram(
    batches: Batches[Batch], index: int, compiled: bool, basis: Basis | None = None, sparse: bool = False
) -> Array:
    def sums(batch: Batch) -> tuple[Array | None, float]:
        design = batch.designs[index] if basis is None else basis.apply(batch.designs[index])
        with np.errstate(all="ignore"):
            found = normal_equations(design, batch.weights, None, None, gram=True, compiled=compiled, sparse=sparse)
        return found[2], batch.weight

    gram, weight = batches.total(sums)
    return cast(Array, (Sparse(gram) if sparse else np.asarray(gram)) / weight)


def in_bases(bases: tuple[Basis, ...], batch: Batch) -> Batch:
    designs = tuple(basis.apply(design).compacted() for basis, design in zip(bases, batch.designs, strict=True))
    return dataclasses.replace(batch, designs=designs)


def _dropped(problem: Problem, bases: tuple[Basis, ...]) -> tuple[str, ...]:
    notes = []
    for slot, (encoder, basis) in enumerate(zip(problem.encoders, bases, strict=True)):
        if len(basis.kept) < basis.size:
            names = [encoder.names[j] for j in np.setdiff1d(np.arange(basis.size), basis.kept)]
            users = (
                p.option or p.name for p, s in zip(problem.family.parameters, problem.slots, strict=True) if s == slot
            )
            notes.append(
                f"Dropped {listed(names)} from {' and '.join(dict.fromkeys(users))}: "
                "exactly collinear with earlier columns, or zero in every row."
            )
    return tuple(notes)
