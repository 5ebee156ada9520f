"""Fitting by gradient descent or Adam, and saying how near the optimum that came."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.linalg

from lossmith.arrays import Array
from lossmith.hypotheses.designs.design import Design
from lossmith.hypotheses.linear import Linear
from lossmith.model.assembly import assemble, model_at, usual_uncertainty
from lossmith.model.diagnosis import last_iterate
from lossmith.model.fitted import Model, Uncertainty
from lossmith.model.inference.revisit import only_batch
from lossmith.model.kinks.corners import is_kinked
from lossmith.model.kinks.information import spread_directions
from lossmith.model.objective import LikelihoodObjective
from lossmith.model.optimise import optimise
from lossmith.model.problem import Batch, Problem, complete_rows, encode
from lossmith.model.setup import Setup, set_up
from lossmith.model.starts.values import start_values
from lossmith.solvers.curvature import Curvature
from lossmith.solvers.descent import Descent, Run, descend
from lossmith.solvers.newton import DRIFTING
from lossmith.tables.batches import Batches
from lossmith.tables.files.wanted import named_in
from lossmith.tables.folds import holdout
from lossmith.tables.large.partitioned import Partitioned
from lossmith.tables.large.partitions import needs_memory
from lossmith.tables.opening import as_table
from lossmith.tables.table import Table
from lossmith.threads import thread_count

# Distances from the optimum in standard errors: too small to mention, and too large for those errors to hold.
NEGLIGIBLE, _FAR = 0.05, 1.0
_SCALING_ROWS, _MINI_BATCHES = 2_000, "Descent by mini-batches"
_AHEAD_FROM_CELLS = 100_000
# A shape on a plateau has no curvature, and steps scaled by that would throw it further out.
_FLATTEST = 0.02
_ENDINGS = {
    "step limit": ("ran out of steps", "Allow more steps, or raise the learning rate or momentum."),
    "callback": ("was stopped by a callback", ""),
    "plateau": ("stopped making progress", "Add momentum, use larger batches, or use the default solver."),
    "converged": ("met its tolerance", "Lower the tolerance."),
}


def fit_by_descent(problem: Problem) -> Model:
    solver, seed = problem.recipe.methods["solver"], problem.recipe.methods.get("seed", 0)
    if solver.batch_size:
        only_batch(problem.batches, _MINI_BATCHES)
    problem, held_out = _held_out(problem, solver, seed)
    setup = set_up(problem)
    start = _constant_start(setup)
    run = descend(solver, _Likelihood(setup, held_out, is_kinked(setup.pilot, start)), start, seed)
    loss = run.loss * setup.objective.weight
    uncertainty, notes = None, list[str]()
    if run.ending != "early stopping" and run.history.best in (None, len(run.history) - 1):
        gap, uncertainty, notes = _shortfall(setup, start, run.point, loss)
        distance = math.sqrt(2 * max(gap, 0))
        if distance > max(NEGLIGIBLE, 3 * (solver.tolerance or 0)):
            notes.append(unconverged(run, distance))
        uncertainty = uncertainty if distance <= _FAR else None
    return dataclasses.replace(assemble(setup, run.point, [loss], uncertainty, notes), history=run.history)


def unconverged(run: Run, distance: float) -> str:
    cause, remedy = _ENDINGS[run.ending]
    return (
        f"The descent {cause} at step {run.history.steps[-1]:,} and has not converged: it is about {distance:.3g} "
        f"standard errors from the optimum, where the log-likelihood is {distance**2 / 2:.3g} higher. {remedy}"
    ).strip()


def _constant_start(setup: Setup) -> Array:
    """The start values of the model that has intercepts alone, so that the descent does the learning."""
    hypothesis, pilot = setup.hypothesis, setup.pilot
    counts = [int(encoder.names[:1] == ["Intercept"]) for encoder in setup.problem.encoders]
    if not all(counts[slot] for slot in hypothesis.used.values()):
        return start_values(pilot)
    only = tuple(np.ones((1, 1)) for _ in counts), tuple(np.ones(1, dtype=bool) for _ in counts)
    loss = dataclasses.replace(pilot.loss, hypothesis=Linear(hypothesis.slots, *only))

    def intercepts(batch: Batch) -> Batch:
        return dataclasses.replace(batch, designs=(Design.intercept(batch.rows),) * len(counts))

    point = np.zeros(pilot.size)
    point[[span.start for span in hypothesis.spans.values()]] = start_values(
        LikelihoodObjective(loss, pilot.batches.map(intercepts))
    )
    return point


def _shortfall(setup: Setup, start: Array, point: Array, loss: float) -> tuple[float, Uncertainty | None, list[str]]:
    """How much lower the loss could go, with the uncertainty and the notes of a fit that got there."""
    objective = setup.objective
    if not is_kinked(setup.pilot, point):
        if setup.pilot is not objective:  # a sample's curvature can tell that standard errors will not be needed
            rough = Curvature(setup.pilot.evaluate(point, 2).hessian * (objective.weight / setup.pilot.weight))
            gap = _quadratic_gap(objective, objective.evaluate(point, 1).gradient, rough)
            if gap is not None and math.sqrt(2 * gap) > 3 * _FAR:
                return gap, None, []
        found = objective.evaluate(point, 2)
        curvature = Curvature(found.hessian)
        if (gap := _quadratic_gap(objective, found.gradient, curvature)) is not None:
            return gap, usual_uncertainty(setup, curvature.inverse(), np.zeros(len(point), bool)), []
    best = model_at(setup, start, optimise(objective, point, setup.pilot))
    return loss + best.log_likelihood, best.uncertainty, list(best.notes[len(setup.problem.notes + setup.notes) :])


def _quadratic_gap(objective: LikelihoodObjective, gradient: Array, curvature: Curvature) -> float | None:
    """What Newton's step would gain, if the optimum is near enough for that to be so."""
    step = curvature.solve(gradient)
    decrement = float(step @ gradient)
    # A long step that gains little is on its way to a boundary, where the quadratic model says nothing.
    is_near = curvature.is_definite and decrement <= 0.01 * objective.weight
    return decrement / 2 if is_near and objective.drift(step) <= DRIFTING + 30 * math.sqrt(decrement) else None


def _held_out(problem: Problem, solver: Descent, seed: Any) -> tuple[Problem, Batch | None]:
    """The problem without the rows that are held out, and those rows."""
    if solver.validation_share is not None:
        batch = only_batch(problem.batches, "Holding out a share of the rows")
        training, test = holdout(problem.table, solver.validation_share, seed=seed)
        rest = dataclasses.replace(problem, batches=Batches([batch.take(training)]), table=problem.table.take(training))
        return rest, batch.take(test)
    if solver.validation is None:
        return problem, None
    recipe, inputs = problem.recipe, problem.inputs
    table: Table = as_table(solver.validation, named_in(recipe.formula, recipe.settings, recipe.sources))
    if isinstance(table, Partitioned):
        raise needs_memory("A table for validation")
    columns = [name for encoder in problem.encoders for name in encoder.columns]
    columns += [name for response in inputs.responses for name in response.columns] + inputs.columns(inputs.sources)
    table, notes = complete_rows(recipe, table, columns)
    noted = dataclasses.replace(problem, notes=(*problem.notes, *(f"In validation: {note}" for note in notes)))
    return noted, encode(table, problem.family, inputs, problem.encoders)


def batch_gradients(
    objective: LikelihoodObjective, batches: Iterator[Array], factor: float
) -> Callable[[Array], Array]:
    """A function from a point to the gradient of `factor` times the summed loss, as the next batch suggests it."""
    gathered = _gathered(objective, batches)

    def on_next(point: Array) -> Array:
        batch = next(gathered)
        return objective.loss.sums(point, 1, batch)[1] * (factor * objective.rows / batch.rows)

    return on_next


def _gathered(objective: LikelihoodObjective, batches: Iterator[Array]) -> Iterator[Batch]:
    """Copying a large batch's rows takes as long as its step does, so another thread does that a step ahead."""
    taken = map(only_batch(objective.batches, _MINI_BATCHES).take, batches)
    batch = next(taken)
    if batch.rows * objective.size < _AHEAD_FROM_CELLS or thread_count() == 1:
        yield from itertools.chain([batch], taken)
    with ThreadPoolExecutor(1) as pool:
        while True:
            coming = pool.submit(next, taken)
            yield batch
            batch = coming.result()


@dataclass(frozen=True, eq=False)
class _Likelihood:
    """The mean loss, in units where the columns are uncorrelated and each predictor has a curvature of about 1."""

    setup: Setup
    test: Batch | None
    has_kinks: bool
    # Mini-batches jitter the loss, even about a start that is already the optimum.
    slack = 0.1

    @property
    def rows(self) -> int:
        return self.setup.objective.rows

    def on_all(self, point: Array) -> tuple[float, Array]:
        found, weight = self.setup.objective.evaluate(point, 1), self.setup.objective.weight
        return found.value / weight, found.gradient / weight

    def on_some(self, batches: Iterator[Array]) -> Callable[[Array], Array]:
        return batch_gradients(self.setup.objective, batches, 1 / self.setup.objective.weight)

    def held_out(self, point: Array) -> float | None:
        if self._test is None:
            return None
        return self.setup.objective.loss.sums(point, 0, self._test)[0] / self._test.weight

    def distance(self, gradient: Array) -> float:
        return math.sqrt(self.setup.objective.weight * float(gradient @ gradient))

    def named(self, point: Array) -> Any:
        return last_iterate(self.setup, point)

    def units(self, point: Array) -> Array:
        sample, likelihood = self._sample, self.setup.problem.likelihood
        bends, squares = (sums / sample.weight for sums in sample.batches.total(functools.partial(self._sums, point)))
        blocks = []
        for k, bend, square in zip(likelihood.free, bends, squares, strict=True):
            # A kink has no curvature by row, and a scale that is far too large has next to none.
            is_shape = k > 0 and likelihood.unit_free[k]
            curvature = max(bend, min(square, 1), _FLATTEST) if is_shape else square if self.has_kinks else bend
            blocks.append(self._whitening[k] / math.sqrt(curvature if 0 < curvature < math.inf else 1))
        return scipy.linalg.block_diag(np.zeros((0, 0)), *blocks)

    def _sums(self, point: Array, batch: Batch) -> tuple[Array, Array]:
        _, gradient, hessian = self._sample.loss.by_row(point, 2, batch)
        weights = 1 if batch.weights is None else batch.weights
        bends = [np.abs(hessian.get((k, k), 0)).sum() for k in gradient]
        return np.array(bends), np.array([(line**2 / weights).sum() for line in gradient.values()])

    @cached_property
    def _sample(self) -> LikelihoodObjective:
        return self.setup.pilot.sample(_SCALING_ROWS)

    @cached_property
    def _whitening(self) -> dict[int, Array]:
        hypothesis = self.setup.hypothesis
        roots = [spread_directions(Curvature(gram).inverse(), len(gram)) for gram in hypothesis.grams]
        return {k: roots[slot] for k, slot in hypothesis.used.items()}

    @cached_property
    def _test(self) -> Batch | None:
        if self.test is None:
            return None
        designs = (basis.apply(design) for basis, design in zip(self.setup.bases, self.test.designs, strict=True))
        return dataclasses.replace(self.test, designs=tuple(designs))
