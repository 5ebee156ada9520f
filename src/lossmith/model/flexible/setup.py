"""What networks and trees share: scaled columns, a start at the constant model, and the model at the end."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lossmith.arrays import Array
from lossmith.errors import InputError
from lossmith.families.family import Family
from lossmith.families.likelihood import Likelihood
from lossmith.families.modifiers.mixture import Mixture
from lossmith.families.modifiers.recorded import Censored, Truncated
from lossmith.hypotheses.designs.design import Design
from lossmith.hypotheses.designs.scaling import first_row, power_sums
from lossmith.hypotheses.flexible.learned import LearnedPredictors, Learner, Scaled
from lossmith.hypotheses.formulas.encoder import Encoder, Product
from lossmith.model.fitted import Model, Training
from lossmith.model.flexible.derivatives import RowDerivatives, row_derivatives
from lossmith.model.optimise import optimise
from lossmith.model.problem import Batch, Problem
from lossmith.model.setup import Setup, set_up
from lossmith.model.starts.values import start_values
from lossmith.solvers.history import History
from lossmith.tables.batches import Batches

MAX_CELLS = 1_000_000_000
# A shape that the constant model sends far off, such as nu, would start on a plateau.
_FARTHEST_SHAPE = 2.0


@dataclass(frozen=True, eq=False)
class Flexible:
    """A learner's outputs count from `start`, the constant model, in `units` in which 1 is sizeable."""

    problem: Problem
    constant: Setup
    batch: Batch
    start: Array
    units: Array

    @cached_property
    def weights(self) -> Array:
        """With a mean of 1."""
        return (
            np.ones(self.batch.rows) if self.batch.weights is None else self.batch.weights / self.batch.weights.mean()
        )

    @cached_property
    def base(self) -> Array:
        """The predictors of each row before anything is learned, a line for each."""
        base = np.repeat(self.start[:, None], self.batch.rows, axis=1)
        base[0] += 0 if self.batch.offset is None else self.batch.offset
        return base

    @cached_property
    def is_first(self) -> Array:
        """Which predictors belong to the main formula. They are learned before the others are let vary."""
        parameters = self.problem.family.parameters
        return np.array([p.option == parameters[0].option for p in parameters])

    @cached_property
    def further(self) -> list[int]:
        """The other predictors that are fitted."""
        return [k for k in self.problem.likelihood.free if not self.is_first[k]]

    @cached_property
    def outputs(self) -> list[list[int]]:
        """The predictors of each design."""
        return [
            [k for k, used in enumerate(self.problem.slots) if used == slot] for slot in range(len(self.batch.designs))
        ]

    def at(self, outputs: Array) -> Array:
        """The predictors of each row, from a learner's outputs."""
        return self.base + self.units[:, None] * outputs

    def derivatives(self, outputs: Array) -> RowDerivatives:
        return row_derivatives(self.problem.likelihood, self.batch.data, self.weights, self.at(outputs))

    def scaled(self, slot: int, standardise: bool = True) -> tuple[Scaled, Array]:
        """The columns of a design that vary, and their matrix."""
        design, encoder = self.batch.designs[slot], self.problem.encoders[slot]
        if design.rows * design.size > MAX_CELLS:
            raise InputError(
                f"The formula gives {design.size:,} columns for {design.rows:,} rows; a network or trees take at most "
                f"{MAX_CELLS:,} values. Merge rare levels, or use fewer rows."
            )
        origin = first_row(design)
        mean, square = power_sums(design, self.weights, origin) / design.rows
        spread = np.sqrt(np.maximum(square - mean**2, 0))
        named = np.array([name != "Intercept" for name in encoder.names], dtype=bool)
        used = np.flatnonzero(named & (spread > 0) if standardise else named)
        # A rare level over its tiny spread would dwarf every other input.
        numeric = ~encoder.is_level[used] & standardise
        scaled = Scaled(encoder, used, np.where(numeric, (origin + mean)[used], 0), np.where(numeric, spread[used], 1))
        matrix = np.empty((design.rows, len(used)), np.float32 if standardise else float)
        for rows, piece in scaled.pieces(design, slice(0, design.rows)):
            matrix[rows] = piece
        return scaled, matrix

    def model(
        self, predictors: LearnedPredictors, history: History, notes: Sequence[str], fitted: Array | None = None
    ) -> Model:
        """`fitted` has the predictors of the training rows, a line for each, if they are known already."""
        problem, members = self.problem, len(predictors.members)
        likelihood, held = problem.likelihood, problem.held
        if members > 1:
            odds = members - 1
            links, fixed = likelihood.link_names * members + ("identity",) * odds, likelihood.fixed * members
            likelihood = Likelihood(mixed(likelihood.family, members), links, fixed + (True,) * odds)
            held = held * members + (1.0,) * odds
        model = Model(
            problem.recipe,
            likelihood,
            problem.inputs,
            held,
            predictors,
            math.nan,
            self.batch.rows,
            self.batch.weight,
            math.nan,
            None,
            history,
            (*problem.notes, *notes),
            Training(self.constant, self.start),
        )
        if fitted is None:
            fitted = np.array(
                [np.broadcast_to(line, self.batch.rows) for line in model.predictor_values(problem.table)]
            )
        losses = row_derivatives(likelihood, self.batch.data, self.batch.weights, fitted, order=0).losses
        return dataclasses.replace(model, log_likelihood=-float(losses.sum()))

    def predictors(
        self, designs: Sequence[Scaled], members: Sequence[Sequence[Learner]], about: str
    ) -> LearnedPredictors:
        learners = tuple(map(tuple, members))
        return LearnedPredictors(tuple(designs), self.problem.slots, self.start, self.units, learners, about)


def mixed(family: Family, members: int) -> Family:
    if isinstance(family, Censored | Truncated):
        return dataclasses.replace(family, base=mixed(family.base, members))
    return Mixture(family, members)


def set_up_flexible(problem: Problem) -> Flexible:
    problem.refuse_smooths()
    if problem.likelihood.feasible.free_symbols:
        raise InputError("A network or trees could leave the range that this link allows. Use the default link.")
    (batch,) = problem.batches.batches
    ones = Design.intercept(batch.rows)
    level = dataclasses.replace(
        problem,
        slots=tuple(None if slot is None else 0 for slot in problem.slots),
        encoders=(Encoder((Product(()),)),),
        batches=Batches([dataclasses.replace(batch, designs=(ones,))]),
    )
    setup = set_up(level)
    rough = start_values(setup.pilot)
    best = optimise(setup.objective, rough, setup.pilot)
    start = np.array([0.0 if value is None else value for value in problem.held])
    for place, k in enumerate(problem.likelihood.free):
        start[k] = best.point[place] if best.succeeded else rough[place]
        if k > 0 and problem.likelihood.unit_free[k] and problem.family.support != "classes":
            start[k] = np.clip(start[k], rough[place] - _FARTHEST_SHAPE, rough[place] + _FARTHEST_SHAPE)
    unscaled = Flexible(problem, setup, batch, start, np.ones(len(start)))
    slopes = row_derivatives(problem.likelihood, batch.data, None, unscaled.base, order=1).slopes
    spreads = np.sqrt(slopes**2 @ unscaled.weights / batch.rows)
    units = 1 / np.where(np.array(problem.likelihood.unit_free) | ~(spreads > 0), 1, spreads)
    return dataclasses.replace(unscaled, units=units)
