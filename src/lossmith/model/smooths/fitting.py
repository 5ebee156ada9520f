"""Fitting a model that has smooths or group effects."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lossmith.arrays import Array
from lossmith.errors import ConvergenceError, InputError, SeparationError, listed
from lossmith.hypotheses.formulas.features import Factor
from lossmith.hypotheses.smooths import Groups, Smooth
from lossmith.model import diagnosis
from lossmith.model.assembly import assemble
from lossmith.model.fitted import Model, Uncertainty
from lossmith.model.inference.shrinkage import Shrunk
from lossmith.model.kinks.corners import find_corners
from lossmith.model.problem import Problem
from lossmith.model.smooths import kinks as smooth_kinks
from lossmith.model.smooths.exact import exact_fit
from lossmith.model.smooths.growth import grown
from lossmith.model.smooths.monotone import Monotone, confined
from lossmith.model.smooths.posterior import describe, prior_share
from lossmith.model.smooths.scale import scale_tilt
from lossmith.model.smooths.setup import SmoothSetup, set_up_smooths, with_encoders
from lossmith.model.smooths.starts import smooth_start
from lossmith.model.squares import SquaresObjective
from lossmith.model.starts.values import start_values
from lossmith.solvers import smoothness
from lossmith.solvers.arrow import Arrow
from lossmith.solvers.curvature import Curvature
from lossmith.solvers.objective import Solution, Stop
from lossmith.solvers.smoothness import Posterior, Priors

_SAMPLE_ROWS = 3_000
# The curvature of a kinked loss is itself an estimate, so strengths that rest on it need not be settled finely.
_SETTLED_KINKS = 0.01
# Of the root mean square that a straight line adds to the predictor of a shape or scale.
_SLOPE_STD = 3.0
# Fewer rows than this to each coefficient of the mean are few.
_THIN = 8
# In units of log-likelihood.
_PINCHED = 10.0


@dataclass(frozen=True, eq=False)
class Mode:
    """The posterior's curvature and the `degrees` of freedom of each coefficient are known at the point `before`."""

    posterior: Posterior
    solution: Solution
    before: Array
    degrees: Array

    @cached_property
    def loss(self) -> float:
        found = self.posterior.objective.evaluate(self.before, 2)
        return found.value + float(found.gradient @ (self.solution.point - self.before))


@dataclass(frozen=True, eq=False)
class Chosen:
    setup: SmoothSetup
    mode: Mode
    history: Sequence[float]
    notes: list[str]


def fit_smooths(problem: Problem) -> Model:
    """The posterior mode, with the strength of each prior chosen by marginal likelihood."""
    found = choose_smoothness(problem)
    return _finish(found.setup, found.mode, found.history, found.notes) if isinstance(found, Chosen) else found


def choose_smoothness(problem: Problem) -> Chosen | Model:
    """The splines and strengths or, for rows without noise, the limiting model."""
    _refuse_single_rows(problem)
    last_loss = math.inf
    while True:
        setup = set_up_smooths(problem)
        start = smooth_start(setup)
        if (limit := exact_fit(setup, start, start)) is not None:
            return limit
        setup, posterior, solution = _choose_stably(setup, start)
        if (limit := exact_fit(setup, start, solution.point)) is not None:
            return limit
        free = _mode(setup, posterior, solution)
        free_loss, mode = free.loss, _confined(setup, free)
        # What a constraint costs may be the fault of the splines, for as long as more of them help.
        is_pinched = min(mode.loss - free_loss, last_loss - mode.loss) > _PINCHED
        encoders, notes = grown(setup, free.solution.point, free.degrees, is_pinched)
        if encoders == problem.encoders:
            return Chosen(setup, mode, solution.history, notes)
        problem, last_loss = with_encoders(problem, encoders), mode.loss


def _refuse_single_rows(problem: Problem) -> None:
    if problem.family.domain.discrete or len(problem.likelihood.free) < 2 or problem.slots[0] is None:
        return
    for part, span in problem.encoders[problem.slots[0]].penalised:
        is_intercept = isinstance(part.feature, Groups) and part.feature.by is None
        if is_intercept and span.stop - span.start == problem.batches.rows:
            raise InputError(f"{part.label} has one row in each group, so it cannot be told from noise. Leave it out.")


def _priors(setup: SmoothSetup) -> Priors:
    tilt = functools.partial(
        scale_tilt, setup, functools.cache(lambda: setup.objective.raw.batches.sample(_SAMPLE_ROWS))
    )
    pieces = [piece for piece in setup.pieces for _ in piece.roughness]
    is_discrete = setup.whole.problem.family.domain.discrete
    bending = [
        j
        for j, p in enumerate(pieces)
        if is_discrete and isinstance(p.feature, Groups) and setup.leading[p.mixed.start]
    ]
    return Priors(setup.roughness, _on_slopes(setup), len(setup.hypothesis.runs), setup.leading, tilt, bending)


def _on_slopes(setup: SmoothSetup) -> Array:
    """A faint prior on the straight part of each curve in a shape or scale.

    Tails that are Gaussian over part of the range would otherwise send that line to infinity.
    """
    precision, hypothesis = np.zeros(len(setup.owners)), setup.hypothesis
    for piece in setup.pieces:
        k = piece.predictor
        if isinstance(piece.feature, Smooth) and setup.whole.problem.likelihood.unit_free[k]:
            columns = (
                setup.objective.mixing[hypothesis.spans[k]] @ np.eye(setup.objective.mixing.shape[1])[:, piece.mixed]
            )
            own = columns[piece.raw.start - hypothesis.spans[k].start :][: piece.feature.size]
            is_slope = ~piece.roughness.any(axis=0) & (np.ptp(own, axis=0) > 1e-6 * np.abs(own).max(axis=0))
            squares = np.einsum("ij,ij->j", hypothesis.grams[hypothesis.used[k]] @ columns, columns)
            precision[piece.mixed] = is_slope * squares / _SLOPE_STD**2
    return precision * ~setup.leading


def _stages(setup: SmoothSetup) -> list[Array]:
    """Until the mean is roughly right the data say little about spread, and until both are, little about shape."""
    others = setup.owners[~setup.leading]
    second = setup.owners == others.min(initial=setup.owners.max() + 1)
    return [setup.leading, second, *([setup.leading | second] if np.any(others != others[:1]) else [])]


def _choose_stably(setup: SmoothSetup, start: Array) -> tuple[SmoothSetup, Posterior, Solution]:
    """With few rows to a coefficient, mean and scale together form a funnel that Newton's method runs down.

    Taken apart, as the expected information has them in most families, each is well behaved given the other.
    """
    is_thin = _THIN * setup.leading.sum() > setup.objective.rows and np.count_nonzero(setup.owners == 1) > 1
    if is_thin or not (found := _choose(setup, start))[2].succeeded:
        return _choose(setup.parted(), start)
    return found


def _choose(setup: SmoothSetup, point: Array) -> tuple[SmoothSetup, Posterior, Solution]:
    """The strengths, and the setup whose objective they were chosen on."""
    corners = find_corners(setup.whole.objective, setup.objective.to_raw(point))
    if not corners.switches:
        return setup, *_choose_from_cold(setup, point)
    for is_first in (True, False, False):
        setup = smooth_kinks.blunted(setup, corners, point, is_first)
        priors = _priors(setup)
        start = smoothness.first_guess(setup.objective, priors, point, _stages(setup)) if is_first else point
        posterior, solution = smoothness.choose(setup.objective, priors, start, settled=_SETTLED_KINKS)
        point = solution.point
    return setup, posterior, solution


def _choose_from_cold(setup: SmoothSetup, cold: Array) -> tuple[Posterior, Solution]:
    objective, priors = setup.objective, _priors(setup)
    wanted = max(_SAMPLE_ROWS, 20 * len(cold), setup.plain.pilot.rows)
    has_levels = any(isinstance(p.feature, Groups) or isinstance(p.feature.by, Factor) for p in setup.pieces)
    if 4 * wanted <= objective.rows and not has_levels and not isinstance(objective.raw, SquaresObjective):
        sample = dataclasses.replace(objective, raw=objective.raw.sample(wanted))
        _, rough = smoothness.choose(
            sample, priors, smoothness.first_guess(sample, priors, cold, _stages(setup)), settled=1
        )
        warm = objective.evaluate(rough.point, 2)
        if warm.is_finite and warm.value / objective.weight < sample.evaluate(cold, 0).value / sample.weight:
            return smoothness.choose(objective, priors, rough.point, is_near=True)
    guess = smoothness.first_guess(objective, priors, cold, _stages(setup))
    posterior, solution = smoothness.choose(objective, priors, guess)
    # With next to no noise, the first strengths are so large that they flatten the curves and cannot fall far enough.
    if solution.history[-1] - solution.history[0] > objective.weight:
        return smoothness.choose(objective, priors, solution.point)
    return posterior, solution


def _mode(setup: SmoothSetup, posterior: Posterior, chosen: Solution) -> Mode:
    point, solution = chosen.point, chosen
    if chosen.succeeded:
        solution = posterior.minimise(point, max(1e-7, smoothness.blur(posterior, point)))
        if setup.objective.is_parted and not (solution.succeeded and solution.history[0] - solution.value < 0.1):
            # The tilt is a tangent, which holds the scale out of the funnel only near the point where it was taken.
            solution = dataclasses.replace(chosen, point=point, step=0 * point)
    if not solution.succeeded:
        raise _failure(setup, solution)
    # The last step is too short to change the curvature, which is known at the point before it.
    before = solution.point - solution.step if solution.stop is Stop.CONVERGED else solution.point
    before = point if np.allclose(before, point, rtol=1e-12, atol=0) else before
    return Mode(posterior, solution, before, posterior.degrees(before))


def _confined(setup: SmoothSetup, free: Mode) -> Mode:
    cone = Monotone(setup)
    if not cone.curves or np.array_equal(cone.entered(free.solution.point), free.solution.point):
        return free
    posterior, solution, walls = confined(setup, free.posterior, free.solution.point, free.degrees)
    if not solution.succeeded:
        raise _failure(setup, solution)
    if free.solution.stop is Stop.BOUNDARY:
        solution = dataclasses.replace(solution, stop=Stop.BOUNDARY, step=free.solution.step)
    return Mode(posterior, solution, solution.point, posterior.degrees(solution.point, walls))


def _finish(setup: SmoothSetup, mode: Mode, history: Sequence[float], notes: list[str]) -> Model:
    posterior, solution = mode.posterior, mode.solution
    arrow, loss = Arrow(posterior.evaluate(mode.before, 2).hessian, posterior.runs), mode.loss
    undetermined, boundaries = _boundaries(setup, solution, arrow)
    point, losses = solution.point, [*history, loss]
    if setup.corners.switches:
        point = smooth_kinks.sharpened(setup, posterior, point)
        losses = [setup.whole.objective.evaluate(setup.objective.to_raw(point), 0).value]
    predictors, covariance, undetermined = describe(
        setup, posterior, arrow, mode.before, point, mode.degrees, undetermined
    )
    uncertainty = Uncertainty(covariance, undetermined, "Bayesian, given the smoothness chosen by marginal likelihood")
    model = assemble(setup.plain, point[setup.plain_places], losses, uncertainty, [*boundaries, *notes])
    weight = setup.objective.weight / setup.whole.objective.weight
    training = Shrunk(setup.whole, setup.objective.to_raw(point), prior_share(setup, posterior, arrow), weight)
    degrees = float(mode.degrees.sum())
    return dataclasses.replace(model, predictors=predictors, degrees_of_freedom=degrees, training=training)


def _on_plain(setup: SmoothSetup, solution: Solution) -> Solution:
    places = setup.plain_places
    return dataclasses.replace(solution, point=solution.point[places], step=solution.step[places])


def _boundaries(setup: SmoothSetup, solution: Solution, arrow: Arrow) -> tuple[Array, list[str]]:
    if solution.stop is Stop.BOUNDARY:
        _refuse_separation(setup, solution, solution.step, 0.02)
    places, plain = setup.plain_places, _on_plain(setup, solution)
    information = Curvature(arrow.covariance[np.ix_(places, places)]).inverse()
    return diagnosis.boundaries(setup.plain, dataclasses.replace(plain, curvature=Curvature(information)))


def _refuse_separation(setup: SmoothSetup, solution: Solution, change: Array, far: float) -> None:
    problem, raw = setup.whole.problem, setup.objective.to_raw(change)
    if not problem.family.domain.discrete or setup.owners.size == 0:
        return
    parameters = problem.family.parameters
    guilty = [
        piece.label
        for piece in setup.pieces
        if parameters[piece.predictor].option == parameters[0].option and np.ptp(raw[piece.raw]) > far
    ]
    if guilty and (solution.stop is not Stop.BOUNDARY or solution.value < 1e-6 * setup.objective.weight):
        raise SeparationError(
            f"Separation: {listed(dict.fromkeys(guilty))} can predict {listed(problem.inputs.labels)} perfectly for "
            "some or all rows, so no finite estimate exists. Leave that term out, or gather rows where the outcomes "
            "overlap.",
            diagnosis.last_iterate(setup.plain, solution.point[setup.plain_places]),
        )


def _failure(setup: SmoothSetup, solution: Solution) -> ConvergenceError:
    _refuse_separation(setup, solution, solution.point, 100)
    return diagnosis.failure(setup.plain, start_values(setup.plain.pilot), _on_plain(setup, solution))
