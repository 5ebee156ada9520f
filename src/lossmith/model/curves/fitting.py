"""Fitting a curve under any family."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import numpy as np

from lossmith.arrays import Array
from lossmith.errors import ConvergenceError, InputError, listed
from lossmith.hypotheses.curve import Curve, Curved, CurvePredictors, inputs_design
from lossmith.hypotheses.designs.conditioning import Basis
from lossmith.hypotheses.designs.design import Design
from lossmith.hypotheses.linear import Linear, LinearPredictors
from lossmith.model import diagnosis
from lossmith.model.assembly import assemble, has_constant_gaussian_noise, model_at
from lossmith.model.curves.squares import CurveSquares, linear_parameters
from lossmith.model.fitted import Model, Uncertainty
from lossmith.model.objective import LikelihoodObjective
from lossmith.model.optimise import optimise, optimise_within, with_curvature
from lossmith.model.problem import Batch, Problem
from lossmith.model.setup import Setup, set_up
from lossmith.model.starts.constants import stand_in
from lossmith.model.starts.values import start_values
from lossmith.solvers.curvature import Curvature
from lossmith.solvers.newton import rounding
from lossmith.solvers.objective import Solution, Stop
from lossmith.tables.batches import Batches

_START_ROWS, _NUDGE, _LOG_STEP = 20_000, 1e-6, 1e-4


@dataclass(frozen=True, eq=False)
class CurveSetup(Setup):
    @property
    def curved(self) -> Curved:
        return cast(Curved, self.hypothesis)

    @cached_property
    def few(self) -> LikelihoodObjective:
        """The objective on rows in memory, from which start values are found."""
        return self.pilot.sample(_START_ROWS)

    def pinned(self, point: Array) -> Array:
        return (point <= self.curved.lower) | (point >= self.curved.upper)

    def predictors(self, point: Array) -> LinearPredictors:
        plain, pinned = super().predictors(point), tuple(np.flatnonzero(self.pinned(point)).tolist())
        return CurvePredictors(plain.encoders, plain.bases, plain.slots, plain.values, pinned)


def fit_curve_problem(problem: Problem) -> Model:
    setup = _set_up(problem)
    curved = setup.curved
    curve, bounds = curved.curve, (curved.lower[curved.spans[0]], curved.upper[curved.spans[0]])
    given = np.array([math.nan if value is None else value for value in problem.recipe.methods["start"].values()])
    linear_parameters(curve, given, *bounds)
    if setup.objective.rows < len(given) + (setup.objective.size > len(given)):
        raise InputError(f"The curve has {len(given)} parameters and only {setup.objective.rows} rows. Use fewer.")
    if not curved.exact and problem.likelihood.link_names[0] == "identity":
        return _by_least_squares(setup, CurveSquares(curve, setup.objective.batches, given, *bounds))
    solved = (CurveSquares(curve, rows, given, *bounds).solve(is_rough=True) for rows in _stand_ins(setup))
    fitted = [found.point for found in solved if found is not None]
    starts = _feasible_starts(setup, [*fitted, np.where(np.isnan(given), 1, given)])
    setup = _with_gram(setup, _mean_products(setup, starts[0]))
    return _model(setup, starts[0], _best(setup, starts))


def _set_up(problem: Problem) -> CurveSetup:
    """The other predictors are set up as usual, while the curve's inputs ride along with each row's data."""
    curve, count = cast(Curve, problem.encoders[-1]), len(problem.family.data_symbols)

    def stowed(batch: Batch) -> Batch:
        inputs = (block[:, 0] for block in batch.designs[-1].blocks)
        return dataclasses.replace(batch, data=(*batch.data, *inputs), designs=batch.designs[:-1])

    def restored(batch: Batch) -> Batch:
        return dataclasses.replace(
            batch, data=batch.data[:count], designs=(*batch.designs, inputs_design(batch.data[count:]))
        )

    slots, batches = (None, *problem.slots[1:]), problem.batches.map(stowed)
    others = set_up(dataclasses.replace(problem, slots=slots, encoders=problem.encoders[:-1], batches=batches))
    size, bounds = len(curve.parameters), problem.recipe.methods["bounds"]
    pairs = [bounds.get(name, (-math.inf, math.inf)) for name in curve.parameters]
    lower, upper = np.array(pairs + [(-math.inf, math.inf)] * others.objective.size).T
    grams, is_level = (*others.hypothesis.grams, np.eye(size)), (*others.hypothesis.is_level, curve.is_level)
    is_exact = not has_constant_gaussian_noise(dataclasses.replace(others, problem=problem))
    hypothesis = Curved(problem.slots, grams, is_level, curve, lower, upper, is_exact)
    loss = dataclasses.replace(others.objective.loss, hypothesis=hypothesis)
    objective = LikelihoodObjective(loss, others.objective.batches.map(restored))
    pilot = (
        objective if others.pilot is others.objective else LikelihoodObjective(loss, others.pilot.batches.map(restored))
    )
    bases = (*others.bases, Basis.unchanged(size))
    return CurveSetup(problem, bases, objective, pilot, np.zeros(objective.size), others.notes)


def _mean_products(setup: CurveSetup, point: Array) -> Array:
    def products(batch: Batch) -> Array:
        slopes = setup.curved.slopes(point, batch.designs).blocks[0]
        return slopes.T @ slopes

    return setup.few.batches.total(products) / setup.few.rows


def _with_gram(setup: CurveSetup, gram: Array) -> CurveSetup:
    """The setup that knows how far each parameter moves the curve, from the mean products of its slopes."""
    hypothesis = dataclasses.replace(setup.curved, grams=(*setup.curved.grams[:-1], gram))
    loss = dataclasses.replace(setup.objective.loss, hypothesis=hypothesis)
    objective = LikelihoodObjective(loss, setup.objective.batches)
    pilot = objective if setup.pilot is setup.objective else LikelihoodObjective(loss, setup.pilot.batches)
    return dataclasses.replace(setup, objective=objective, pilot=pilot)


def _stand_ins(setup: CurveSetup) -> Iterator[Batches[Batch]]:
    """A few rows, with the response on each scale on which the first predictor may be a typical value of it."""
    family, link = setup.problem.family, setup.problem.likelihood.links[0]

    def columns(batch: Batch) -> list[Array]:
        y = stand_in(family, batch.data)
        trials = dict(zip((known.name for known in family.known), batch.data[1:], strict=False)).get("trials")
        weights = np.ones(batch.rows) if batch.weights is None else batch.weights
        offset = np.zeros(batch.rows) if batch.offset is None else batch.offset
        y, weights = (y, weights) if trials is None else (y / trials, weights * trials)
        return [np.vstack([y, weights, offset, *(block[:, 0] for block in batch.designs[-1].blocks)])]

    with np.errstate(all="ignore"):
        y, weights, offset, *inputs = np.hstack(setup.few.batches.total(columns))
        is_log_scale = family.support == "positive" and family.parameters[0].domain == "real"
        targets = [link.to_predictor(y), *([np.log(y)] if is_log_scale else [])]
    for target in targets:
        if (rows := np.isfinite(target)).sum() >= len(setup.curved.curve.parameters):
            design = inputs_design([column[rows] for column in inputs])
            yield Batches([Batch((target[rows],), weights[rows], offset[rows], (design,))])


def _by_least_squares(setup: CurveSetup, squares: CurveSquares) -> Model:
    if (found := squares.solve_from(setup.few.batches)) is None:
        raise _bad_start(setup, np.where(np.isnan(squares.start), 1, squares.start))
    weight, link = setup.objective.weight, setup.problem.likelihood.links[1]
    is_exact = found.squares <= squares.blur(found)
    sigma = 0 if is_exact else math.sqrt(found.squares / weight)
    below, scale, above = link.to_predictor(sigma * np.exp([-_LOG_STEP, 0, _LOG_STEP]))
    point = np.append(found.point, scale)
    setup = _with_gram(setup, found.slopes.T @ found.slopes / weight)
    if is_exact:
        note = (
            f"The residuals are all zero: the curve fits {listed(setup.problem.inputs.labels)} exactly, so sigma is 0, "
            "the likelihood is infinite and there are no standard errors."
        )
        uncertainty = Uncertainty(np.zeros((len(point),) * 2), np.ones(len(point), dtype=bool))
        return assemble(setup, point, [-math.inf], uncertainty, [note])
    history = tuple(weight / 2 * (math.log(2 * math.pi * each / weight) + 1) for each in found.history)
    stop = Stop.CONVERGED if squares.has_converged(found) else Stop.STEP_LIMIT
    hessian, free = np.zeros((len(point),) * 2), np.flatnonzero(~setup.pinned(point))
    hessian[:-1, :-1] = found.slopes.T @ found.slopes / sigma**2
    hessian[-1, -1] = 2 * weight * (2 * _LOG_STEP / (above - below)) ** 2  # that of log sigma, through the link
    solution = Solution(point, history[-1], stop, history, 0 * point, Curvature(hessian[np.ix_(free, free)]))
    return _model(setup, point, _past_corners(setup, solution))


def _feasible_starts(setup: CurveSetup, candidates: list[Array]) -> list[Array]:
    """Those values of the curve's parameters that give the rows a likelihood, with starts for the rest; best first."""
    hypothesis, pilot = setup.curved, setup.few
    # The other predictors start as they would beside an intercept, with the curve for an offset.
    linear = Linear(
        hypothesis.slots, (*hypothesis.grams[:-1], np.ones((1, 1))), (*hypothesis.is_level[:-1], np.ones(1, bool))
    )

    def offset_by(values: Array, batch: Batch) -> Batch:
        offset = hypothesis.curve.lines(values, batch.designs[-1], 0)[0] + (0 if batch.offset is None else batch.offset)
        ones = Design.intercept(batch.rows)
        return dataclasses.replace(batch, offset=offset, designs=(*batch.designs[:-1], ones))

    starts = []
    for values in candidates:
        batches = pilot.batches.map(functools.partial(offset_by, values))
        if np.isfinite(batches.total(lambda batch: cast(Array, batch.offset).sum())):
            with np.errstate(all="ignore"):
                rest = start_values(LikelihoodObjective(dataclasses.replace(pilot.loss, hypothesis=linear), batches))
            starts.append(np.concatenate([values, rest[1:]]))
    losses = [pilot.evaluate(start, 0).value for start in starts]
    if not np.isfinite(losses).any():
        raise _bad_start(setup, candidates[-1])
    return [starts[j] for j in np.argsort(losses) if np.isfinite(losses[j])]


def _best(setup: CurveSetup, starts: list[Array]) -> Solution:
    """A small table is fitted from every start, and a large one from each until one succeeds."""
    solutions = []
    for start in starts:
        solutions.append(_past_corners(setup, optimise(setup.objective, start, setup.pilot)))
        if solutions[-1].succeeded and setup.pilot is not setup.objective:
            break
    best = solutions[0]
    for other in solutions[1:]:
        if other.succeeded and (not best.succeeded or other.value < best.value - 1e-6):
            best = other
    return best


def _past_corners(setup: CurveSetup, solution: Solution) -> Solution:
    """Newton stalls where the best place for a corner is on a row. The rest is then fitted with it held there."""
    corners, objective = setup.curved.curve.function.at_corners, setup.objective
    if solution.stop not in (Stop.NO_DESCENT, Stop.STEP_LIMIT) or not corners:
        return solution
    axes = np.eye(objective.size)
    found = optimise_within(objective, solution.point, np.delete(axes, corners, axis=1))
    for j, side in itertools.product(corners, (-1, 1)):
        nudged = found.point + axes[j] * side * _NUDGE * (abs(found.point[j]) or 1)
        lower = found.value - 100 * rounding(objective, found.value)
        if optimise_within(objective, nudged, np.delete(axes, corners, axis=1)).value < lower:
            return solution
    return with_curvature(objective, dataclasses.replace(found, history=solution.history + found.history), setup.pilot)


def _model(setup: CurveSetup, start: Array, solution: Solution) -> Model:
    """`solution.curvature` is in the coefficients that are not at a bound."""
    if not solution.succeeded or solution.curvature is None:
        raise _failure(setup, solution)
    pinned = setup.pinned(solution.point)
    if not pinned.any():
        return model_at(setup, start, solution)
    hessian = np.eye(len(pinned))
    hessian[np.ix_(~pinned, ~pinned)] = solution.curvature.hessian
    model = model_at(setup, start, dataclasses.replace(solution, curvature=Curvature(hessian)))
    usual = cast(Uncertainty, model.uncertainty)
    covariance = usual.covariance * np.outer(~pinned, ~pinned)
    uncertainty = dataclasses.replace(usual, covariance=covariance, undetermined=usual.undetermined | pinned)
    places = " and ".join(f"{setup.curved.curve.names[j]} = {solution.point[j]:g}" for j in np.flatnonzero(pinned))
    note = f"The best fit within the bounds lies on them, at {places}. Standard errors take that as known."
    return dataclasses.replace(model, uncertainty=uncertainty, notes=(*model.notes, note))


def _bad_start(setup: CurveSetup, values: Array) -> InputError:
    curve, family, table = setup.curved.curve, setup.problem.family, setup.problem.table
    lines = curve.lines(values, curve.design(table), 1)
    if not (finite := np.isfinite(lines).all(axis=0)).all():
        row = int(np.argmin(finite))
        what = "The curve's slope is not finite" if np.isfinite(lines[0, row]) else f"The curve is {lines[0, row]}"
        return InputError(f"{what} at the start values in {table.describe_row(row)}. Change them, or correct that row.")
    return InputError(
        f"At the start values the curve runs from {lines[0].min():.4g} to {lines[0].max():.4g}, and the {family.name} "
        f"family then gives some rows no likelihood. Change them, or keep {family.parameters[0].name} in range with a "
        "link, such as link='log'."
    )


def _failure(setup: CurveSetup, solution: Solution) -> ConvergenceError:
    curve = setup.curved.curve
    reached = ", ".join(f"{name} = {value:.4g}" for name, value in zip(curve.names, solution.point, strict=False))
    return ConvergenceError(
        f"The curve did not converge. {solution.stop.value} It had reached {reached}. Try other start values, bound "
        "a parameter that runs off, or use a curve with fewer parameters or a simpler formula for the noise.",
        diagnosis.last_iterate(setup, solution.point),
    )
