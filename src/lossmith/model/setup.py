"""Making a problem ready for a solver: a basis for each design, and the objective in those bases."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass

import numpy as np

from lossmith.arrays import Array
from lossmith.errors import InputError, listed
from lossmith.hypotheses.designs.conditioning import Basis, condition, is_well_conditioned
from lossmith.hypotheses.designs.design import normal_equations
from lossmith.hypotheses.formulas.encoder import MAX_COEFFICIENTS
from lossmith.hypotheses.linear import Linear, LinearPredictors
from lossmith.kernels.kernel import COMPILED_FROM_ROWS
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

    def predictors(self, point: Array) -> LinearPredictors:
        spans, slots = self.hypothesis.spans, self.problem.slots
        whole = self.origin + point
        values = (None if slot is None else self.bases[slot].expand(whole[spans[k]]) for k, slot in enumerate(slots))
        return LinearPredictors(self.problem.encoders, self.bases, slots, tuple(values))


def set_up(problem: Problem) -> Setup:
    batches, encoders = problem.batches, problem.encoders
    problem.refuse_smooths()
    size = sum(len(encoders[slot].names) for slot in problem.slots if slot is not None)
    if size > MAX_COEFFICIENTS:
        raise InputError(f"The model has {size:,} coefficients; the limit is {MAX_COEFFICIENTS:,}. Use fewer terms.")
    compiled = batches.rows >= COMPILED_FROM_ROWS
    wanted = max(batches.rows // 128, _PILOT_ROWS, PILOT_ROWS_PER_COEFFICIENT * size)
    # A sample in which every column is well represented vouches for all rows, which then need no pass.
    bases = tuple(Basis.unchanged(len(encoder.names)) for encoder in encoders)
    pilot, grams = _pilot(batches, wanted, [encoder.is_level for encoder in encoders], compiled)
    if pilot is batches:
        found = [
            condition(functools.partial(mean_gram, batches, j, compiled), e.is_level) for j, e in enumerate(encoders)
        ]
        bases, grams = tuple(basis for basis, _ in found), [gram for _, gram in found]
        batches = batches.map(functools.partial(in_bases, bases))
        pilot, _ = _pilot(batches, wanted, [e.is_level[b.kept] for e, b in zip(encoders, bases, strict=True)], compiled)
    is_level = tuple(encoder.is_level[basis.kept] for encoder, basis in zip(encoders, bases, strict=True))
    loss = RowLoss(problem.likelihood, problem.held, Linear(problem.slots, tuple(grams), is_level), compiled)
    objective = LikelihoodObjective(loss, batches)
    small = objective if pilot is batches else LikelihoodObjective(loss, pilot)
    return Setup(problem, bases, objective, small, np.zeros(objective.size), _dropped(problem, bases))


def _pilot(
    batches: Batches[Batch], wanted: int, is_level: list[Array], compiled: bool
) -> tuple[Batches[Batch], list[Array]]:
    """A sample that represents every column, with its Gram matrices; failing that, all the rows."""
    if 4 * wanted > batches.rows:
        return batches, []
    sample = batches.sample(wanted)
    grams = [mean_gram(sample, j, compiled, Basis.unchanged(len(marks))) for j, marks in enumerate(is_level)]
    return (sample, grams) if all(map(functools.partial(_represents, sample.rows), grams, is_level)) else (batches, [])


def mean_gram(batches: Batches[Batch], index: int, compiled: bool, basis: Basis) -> Array:
    def sums(batch: Batch) -> tuple[Array | None, float]:
        design = basis.apply(batch.designs[index]).compacted()
        with np.errstate(all="ignore"):
            return normal_equations(design, batch.weights, None, None, gram=True, compiled=compiled)[2], batch.weight

    gram, weight = batches.total(sums)
    return np.asarray(gram) / weight


def _represents(rows: int, gram: Array, is_level: Array) -> bool:
    counts = rows * gram.diagonal()[is_level]
    return not len(gram) or (is_well_conditioned(gram) and bool((counts >= _PILOT_ROWS_PER_LEVEL).all()))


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
