"""Making a problem ready for a ridge, lasso or elastic net: what each coefficient costs, and the model without any."""

from __future__ import annotations

import dataclasses
import functools
import math
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import numpy as np

from lossmith.arrays import Array
from lossmith.families.penalties import Penalty
from lossmith.hypotheses.designs.design import CHUNK_CELLS, Design, Ones
from lossmith.hypotheses.designs.scaling import first_row, narrowed, power_sums, shifted
from lossmith.hypotheses.formulas.encoder import Encoder
from lossmith.hypotheses.linear import Linear, LinearPredictors
from lossmith.model import diagnosis
from lossmith.model.mixtures.fitting import fit_mixture
from lossmith.model.objective import LikelihoodObjective, RowLoss
from lossmith.model.optimise import optimise
from lossmith.model.penalties.curves import Curves
from lossmith.model.problem import Batch, Problem
from lossmith.model.scale import Dispersion, has_scale, scaling_power
from lossmith.model.setup import set_up
from lossmith.model.squares import by_squares
from lossmith.model.starts.values import start_values
from lossmith.solvers.proximal import Weights
from lossmith.tables.batches import Batches
from lossmith.threads import chunks

# A column whose mean is this many standard deviations from zero is copied and centred.
_FAR = 100


@dataclass(frozen=True, eq=False)
class Columns:
    """The columns that the solver sees in place of a design's: less `origin` or, for a ridge with more columns than
    rows, times `rotation` as well. `scales` multiply their coefficients in the penalty, and are 0 for an intercept."""

    has_intercept: bool
    means: Array
    spreads: Array
    scales: Array
    origin: Array
    rotation: Array | None = None

    def values(self, coefficients: Array) -> Array:
        """The solver's coefficients (or a matrix with a row for each) as those of the design's own columns."""
        values = coefficients.copy() if self.rotation is None else self.rotation @ coefficients
        values[: self.has_intercept] -= self.origin @ values
        return values

    def coefficients(self, values: Array) -> Array:
        """The inverse of `values`, without a rotation."""
        return values + (np.arange(len(values)) < self.has_intercept) * (self.origin @ values)

    def apply(self, design: Design) -> Design:
        if self.rotation is None:
            return shifted(design, self.origin).compacted()
        turned = self.rotation[:, self.has_intercept :]
        blocks = (*[Ones(design.rows)] * self.has_intercept, design @ turned - self.origin @ turned)
        return Design(blocks, np.arange(self.rotation.shape[1]), design.rows)

    def gram(self, places: Array) -> Array:
        """As if the columns were uncorrelated, which is near enough to judge the length of a step."""
        return np.outer(self.means[places], self.means[places]) + np.diag(self.spreads[places] ** 2)


@dataclass(frozen=True, eq=False)
class PenaltySetup:
    """`loss` has a `dispersion` held, where there is one. `null` is its optimum with only the intercepts, and `cold`
    where the search for that began. `units` is a sizeable change in each predictor.

    Beside the log-likelihood, the penalty counts sigma ** `power` times. A penalty that ignored sigma would weaken as
    the fit improved, and the path would jump from no coefficients to all. At `null`, log sigma is `log_scale`.

    The last coefficients of a predictor may belong to `curves`. For a mixture, `null` is the optimum without a penalty.
    """

    penalty: Penalty
    columns: tuple[Columns, ...]
    batches: Batches[Batch]
    loss: RowLoss
    null: Array
    cold: Array
    units: dict[int, float]
    power: float
    log_scale: float
    dispersion: Dispersion | None
    curves: Curves | None = None

    @property
    def spans(self) -> dict[int, slice]:
        return self.loss.hypothesis.spans

    def joined(self, field: str) -> Array:
        """A field of `Columns`, for all the coefficients."""
        return np.concatenate([getattr(self.columns[slot], field) for slot in self.loss.hypothesis.used.values()])

    @cached_property
    def per_row(self) -> Weights:
        """The penalty at strength 1, on the scale of one row's loss."""
        penalty, scales, unit = self.penalty, self.joined("scales") * ~self.is_free, 1.0
        if penalty.standardize:
            first = next(iter(self.units.values()))
            for k, span in self.spans.items():
                scales[span] *= first / self.units[k]
            # The two parts of an elastic net have different units until the square is divided by the predictor's.
            unit = first if penalty.l1_ratio else 1.0
        factor = math.exp(self.power * self.log_scale)
        return Weights(factor * penalty.l1_ratio * scales, factor * (1 - penalty.l1_ratio) * scales**2 / unit)

    @property
    def follows_scale(self) -> bool:
        return bool(self.power) and self.dispersion is None

    def mean_log_scale(self, point: Array) -> float:
        return float(self.columns[self.loss.hypothesis.used[1]].means @ point[self.spans[1]])

    def per_row_at(self, point: Array) -> Weights:
        """`per_row`, for the mean of log sigma that these coefficients give."""
        if not self.follows_scale:
            return self.per_row
        powers, penalty = np.full(len(point), self.power), self.penalty
        if penalty.standardize:  # the others are measured against the first's unit, which shrinks with sigma
            powers[self.spans[0].stop :] += 1 if penalty.l1_ratio else 2
        factors = np.exp(powers * (self.mean_log_scale(point) - self.log_scale))
        return Weights(factors * self.per_row.absolute, factors * self.per_row.squared)

    @cached_property
    def is_intercept(self) -> Array:
        marks = np.zeros(len(self.null), dtype=bool)
        for k, slot in self.loss.hypothesis.used.items():
            marks[self.spans[k]][:1] = self.columns[slot].has_intercept
        return marks

    @cached_property
    def is_free(self) -> Array:
        """Which coefficients the penalty leaves alone."""
        marks = self.is_intercept.copy()
        for k, span in self.spans.items() if self.curves else ():
            marks[span.stop - len(cast(Curves, self.curves).precision(k)) : span.stop] = True
        return marks

    @cached_property
    def precision(self) -> Array:
        """Of the curves' own priors, beside a loss that may have its dispersion held."""
        precision = np.zeros(len(self.null))
        if self.curves is not None:
            precision[self.is_free & ~self.is_intercept] = np.concatenate([*map(self.curves.precision, self.spans)])
            precision *= math.exp(self.power * (self.log_scale - self.curves.log_scale)) if self.dispersion else 1
        return precision

    @cached_property
    def usable(self) -> Array:
        """A column that never varies keeps a coefficient of zero."""
        return self.is_free | (self.joined("scales") > 0)

    def values(self, point: Array) -> dict[int, Array]:
        """The solver's coefficients (or a matrix with a row for each) as those of each predictor's own columns."""
        found = {k: self.columns[slot].values(point[self.spans[k]]) for k, slot in self.loss.hypothesis.used.items()}
        return found if self.curves is None else {k: self.curves.values(k, each) for k, each in found.items()}

    def objective(self, batches: Batches[Batch], working: Array) -> LikelihoodObjective:
        """The loss of these rows in the coefficients marked as `working`."""
        used, places = self.loss.hypothesis.used, {k: np.flatnonzero(working[s]) for k, s in self.spans.items()}
        distinct = {(used[k], part.tobytes()): (used[k], part) for k, part in places.items()}
        slots = tuple(
            list(distinct).index((used[k], places[k].tobytes())) if k in used else None
            for k in range(len(self.loss.held))
        )
        grams = tuple(self.columns[slot].gram(part) for slot, part in distinct.values())
        hypothesis = Linear(
            slots, grams, tuple(self.loss.hypothesis.is_level[slot][part] for slot, part in distinct.values())
        )
        rows = batches.map(functools.partial(_narrowed, list(distinct.values())))
        return LikelihoodObjective(dataclasses.replace(self.loss, hypothesis=hypothesis), rows)


def _narrowed(places: list[tuple[int, Array]], batch: Batch) -> Batch:
    return dataclasses.replace(batch, designs=tuple(narrowed(batch.designs[s], part).compacted() for s, part in places))


def set_up_penalty(problem: Problem, penalty: Penalty, curves: Curves | None) -> PenaltySetup:
    intercepts = [Encoder(tuple(p for p in encoder.products if not p.parts)) for encoder in problem.encoders]
    bare = set_up(problem.with_first_columns(intercepts))
    # Intercepts start at or near their optimum, so a sample is only worth its stages where the rows are many.
    pilot = bare.pilot if bare.objective.loss.compiled else bare.objective
    cold, squares = start_values(pilot), by_squares(bare.objective)
    bare = dataclasses.replace(bare, objective=squares or bare.objective, pilot=squares or pilot)
    if not (solution := optimise(bare.objective, cold, bare.pilot)).succeeded:
        raise diagnosis.failure(bare, cold, solution)
    null, dispersion = solution.point, None
    if squares is not None and has_scale(squares.loss):
        units, power = {0: math.exp(null[-1]), 1: 1.0}, -2.0
    else:
        units = _units(bare.objective, null)
        power = scaling_power(bare.objective, null, units.get(0, 1)) or 0.0
    if power and problem.likelihood.free == (0, 1) and len(problem.encoders[bare.hypothesis.used[1]].names) == 1:
        dispersion = Dispersion(bare.objective, null, power)
    elif not power and has_scale(bare.objective.loss) and not problem.likelihood.unit_free[0]:
        power = -2.0
    log_scale = float(null[bare.hypothesis.spans[1].start]) if power else 0.0
    likelihood, held, slots = problem.likelihood, list(problem.held), list(problem.slots)
    if dispersion is not None:
        held[1], slots[1] = math.exp(log_scale), None
        settings = problem.recipe.settings | {str(problem.family.parameters[1].option): math.exp(log_scale)}
        likelihood = dataclasses.replace(problem.recipe, settings=settings).likelihood(problem.family)
    problem = dataclasses.replace(
        curves.mixed if curves else problem, likelihood=likelihood, held=tuple(held), slots=tuple(slots)
    )
    columns, batches, loss = _in_columns(problem, penalty, bare.objective.loss.compiled, may_rotate=curves is None)
    starts = np.zeros((2, loss.hypothesis.size))
    for k, span in loss.hypothesis.spans.items():
        own = bare.hypothesis.spans[k]
        starts[:, span][:, : own.stop - own.start] = null[own], cold[own]
    return PenaltySetup(
        penalty, columns, batches, loss, starts[0], starts[1], units, power, log_scale, dispersion, curves
    )


def set_up_mixture(problem: Problem, penalty: Penalty) -> PenaltySetup:
    """Intercepts alone cannot tell components apart by their slopes, so the path starts from the best free maximum."""
    free = fit_mixture(set_up(problem))
    training, values = free.require_training("A penalty"), cast(LinearPredictors, free.predictors).values
    columns, batches, loss = _in_columns(problem, penalty, training.setup.objective.loss.compiled, may_rotate=False)
    start = np.concatenate(
        [columns[slot].coefficients(np.asarray(values[k])) for k, slot in loss.hypothesis.used.items()]
    )
    units = _units(LikelihoodObjective(loss, batches), start)
    return PenaltySetup(penalty, columns, batches, loss, start, start, units, 0.0, 0.0, None)


def _in_columns(
    problem: Problem, penalty: Penalty, compiled: bool, may_rotate: bool
) -> tuple[tuple[Columns, ...], Batches[Batch], RowLoss]:
    has_intercepts = (any(not product.parts for product in encoder.products) for encoder in problem.encoders)
    columns = tuple(_columns(problem.batches, j, has, penalty, may_rotate) for j, has in enumerate(has_intercepts))
    sizes = [len(each.scales) for each in columns]
    # This hypothesis is asked for values and gradients alone, so its Gram matrices need only have the right shape.
    grams = tuple(np.broadcast_to(0.0, (size, size)) for size in sizes)
    hypothesis = Linear(problem.slots, grams, tuple(np.zeros(size, dtype=bool) for size in sizes))
    batches = problem.batches.map(functools.partial(_applied, columns))
    return columns, batches, RowLoss(problem.likelihood, problem.held, hypothesis, compiled)


def _applied(columns: tuple[Columns, ...], batch: Batch) -> Batch:
    return dataclasses.replace(batch, designs=tuple(c.apply(d) for c, d in zip(columns, batch.designs, strict=True)))


def _units(objective: LikelihoodObjective, null: Array) -> dict[int, float]:
    """1 for a predictor without units; otherwise what its score says, which for a Gaussian mean is the sd of y."""
    likelihood = objective.loss.likelihood
    if all(likelihood.unit_free[k] for k in likelihood.free):
        return dict.fromkeys(likelihood.free, 1.0)
    squares = objective.batches.total(functools.partial(_squared_scores, objective.loss, null)) / objective.weight
    pairs = zip(likelihood.free, squares.tolist(), strict=True)
    return {k: 1.0 if likelihood.unit_free[k] or not square else square**-0.5 for k, square in pairs}


def _squared_scores(loss: RowLoss, point: Array, batch: Batch) -> Array:
    scores = np.array(list(loss.by_row(point, 1, batch)[1].values()))
    return (scores**2 / (1 if batch.weights is None else batch.weights)).sum(axis=1)


def _columns(batches: Batches[Batch], slot: int, has_intercept: bool, penalty: Penalty, may_rotate: bool) -> Columns:
    origin = first_row(batches.first.designs[slot]) * has_intercept
    sums, weight = batches.total(lambda batch: (power_sums(batch.designs[slot], batch.weights, origin), batch.weight))
    offsets, squares = sums / weight
    variances = squares - offsets**2
    spreads, means = np.sqrt(np.where(variances > 1e-13 * squares, variances, 0)), origin + offsets
    sizes = spreads if has_intercept else np.sqrt(squares)
    scales = sizes if penalty.standardize else 1.0 * (sizes > 0)
    if may_rotate and not penalty.l1_ratio and len(scales) > batches.rows + 1:
        return _rotated(batches.batches[0].designs[slot], has_intercept, means * has_intercept, scales)
    origin = np.where((origin != 0) & (spreads > 0) & (np.abs(means) > _FAR * spreads), means, 0)
    return Columns(has_intercept, means - origin, spreads, scales, origin)


def _rotated(design: Design, has_intercept: bool, means: Array, scales: Array) -> Columns:
    """A ridge's coefficients lie in the span of the rows, so one direction for each row is enough."""
    varying, origin = np.flatnonzero(scales), np.where(scales > 0, means, 0)
    parts = [varying[part] for part in chunks(slice(0, len(varying)), max(8 * CHUNK_CELLS // design.rows, 1))]

    def standardised(part: Array) -> Array:
        return (narrowed(design, part).dense() - origin[part]) / scales[part]

    values, vectors = np.linalg.eigh(sum((z @ z.T for z in map(standardised, parts)), np.zeros((design.rows,) * 2)))
    kept = values > 1e-13 * values[-1]
    rotation = np.zeros((len(scales), has_intercept + kept.sum()))
    rotation[0, :has_intercept] = 1
    for part in parts:
        turned = standardised(part).T @ (vectors[:, kept] / np.sqrt(values[kept]))
        rotation[part, has_intercept:] = turned / scales[part, None]
    is_intercept = np.arange(rotation.shape[1]) < has_intercept
    spreads = np.sqrt(np.r_[[0] * has_intercept, values[kept]] / design.rows)
    return Columns(has_intercept, 1.0 * is_intercept, spreads, 1.0 * ~is_intercept, origin, rotation)
