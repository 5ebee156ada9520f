"""Fitting under a ridge, lasso or elastic net, at a strength that is given or chosen along a path."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from lossmith.arrays import Array
from lossmith.errors import ConvergenceError, InputError, listed
from lossmith.families.modifiers.mixture import Mixture
from lossmith.families.modifiers.recorded import underlying
from lossmith.families.penalties import Lasso, penalty_named
from lossmith.hypotheses.additive import AdditivePredictors
from lossmith.hypotheses.designs.conditioning import Basis
from lossmith.hypotheses.linear import Linear, LinearPredictors
from lossmith.hypotheses.path import Path, PenalisedPredictors
from lossmith.model.fitted import Model, Training, Uncertainty
from lossmith.model.inference.shrinkage import Shrunk
from lossmith.model.objective import LikelihoodObjective, RowLoss
from lossmith.model.penalties.curves import curves_of, is_wide
from lossmith.model.penalties.path import Stop, Walker
from lossmith.model.penalties.setup import PenaltySetup, set_up_mixture, set_up_penalty
from lossmith.model.penalties.validation import cross_validate
from lossmith.model.problem import Problem
from lossmith.model.setup import Setup
from lossmith.model.smooths.posterior import without_groups
from lossmith.model.squares import SquaresObjective
from lossmith.solvers.curvature import Curvature
from lossmith.solvers.history import History

# The weakest strength of a lasso's path, as a share of the strongest: with more rows than columns, and with fewer.
_TALL_RANGE, _WIDE_RANGE = 1e-4, 1e-3
# A ridge's path, in multiples of the curvature of a row's loss in one coefficient.
_RIDGE_RANGE = (1e3, 1e-5)
# On the way to a strength that was given, each rung is this share of the last.
_RUNG = 0.3
# At this multiple of the strongest strength, only the curves are fitted.
_OVERWHELMING = 1e4
# A smaller share of the null's squares is lost in rounding.
_LEAST_SHARE = 1e-14

_FROZEN = (
    "At this strength the mean fits some rows so closely that the scale has no estimate. The other parameters are "
    "those of the last strength at which it had one."
)


def fit_penalised(problem: Problem) -> Model:
    """The mode of the posterior under the prior that the recipe's penalty stands for."""
    penalty = penalty_named(problem.recipe.methods["penalty"])
    if all(not product.parts for encoder in problem.encoders for product in encoder.plain.products):
        raise InputError(
            "The model has only intercepts and smooths, which are never penalised. Add terms, or leave out the penalty."
        )
    if isinstance(underlying(problem.family), Mixture):
        if problem.has_smooths:
            raise InputError("A mixture takes smooths or a penalty, but not both. Leave one of them out.")
        return _fit(problem, set_up_mixture(problem, penalty), is_mixture=True)
    if not problem.has_smooths:
        return _fit(problem, set_up_penalty(problem, penalty, None))
    curves = curves_of(problem)
    if is_wide(problem) and penalty.l1_ratio:
        # Without the plain columns their part was taken for noise, and the curves came out too smooth.
        first = _fit(curves.problem, set_up_penalty(curves.problem, Lasso(choose="bic", steps=30), curves))
        curves = curves_of(problem, first)
    return _fit(curves.problem, set_up_penalty(curves.problem, penalty, curves))


def _fit(problem: Problem, setup: PenaltySetup, is_mixture: bool = False) -> Model:
    if not (setup.usable & ~setup.is_free).any():
        raise InputError("No column varies, so there is nothing to penalise. Check the table.")
    penalty = setup.penalty
    is_validated = penalty.choose in ("cv", "1se") and not isinstance(penalty.strength, float)
    # With several predictors a step is dear, and strengths that nobody named are only there to choose from.
    walker = Walker(setup, setup.batches, is_rough=penalty.strength is None and len(setup.spans) > 1)
    rungs, strengths = _rising_strengths(walker) if is_mixture else _strengths(walker)
    if not (stops := _walk(walker, rungs, strengths, may_end=not is_mixture)):
        raise _no_optimum(problem, strengths[0])
    strengths, order = strengths[: len(stops)], slice(None, None, -1 if is_mixture else 1)
    by_fold, weights = np.full((penalty.folds, len(stops)), np.nan), np.ones(penalty.folds)
    if is_validated:
        by_fold, weights = cross_validate(problem, walker, rungs, strengths)
        if len(stops) > 1 and np.isnan(by_fold.sum(axis=0)).all():
            raise ConvergenceError("Some fold has no optimum at any strength. Use more folds, or choose='bic'.")
    path = _path(walker, strengths[order], stops[order], by_fold[:, order], weights)
    if (best := walker.polished(path.strength, stops[order][path.chosen])) is None:
        raise _no_optimum(problem, path.strength)
    return _model(problem, walker, path, best, float(by_fold[:, order][:, path.chosen].sum()))


def _no_optimum(problem: Problem, strength: float) -> ConvergenceError:
    return ConvergenceError(
        f"The {problem.family.name} fit has no optimum within reach at a strength of {strength:g}: the rows are fitted "
        "so closely that the likelihood is unbounded. Use a greater strength, or hold the scale at a number."
    )


def _range(walker: Walker, slopes: Callable[[], Array]) -> tuple[float, float]:
    """The strongest and weakest strengths worth trying. A lasso that matches the `slopes` leaves no coefficient."""
    setup, weight = walker.setup, walker.whole.weight
    penalty, penalised = setup.penalty, setup.usable & ~setup.is_free
    if penalty.l1_ratio:
        top = (
            float(np.max(np.abs(slopes()[penalised]) / setup.per_row_at(walker.point).absolute[penalised])) / weight
            or 1
        )
        return top * (1 + 1e-9), top * (_TALL_RANGE if walker.whole.rows > penalised.sum() else _WIDE_RANGE)
    spreads = (
        setup.joined("spreads") if setup.is_intercept.any() else np.hypot(*map(setup.joined, ("spreads", "means")))
    )
    curvatures = np.concatenate([spreads[span] ** 2 / setup.units[k] ** 2 for k, span in setup.spans.items()])
    curvatures[next(iter(setup.spans.values()))] *= _information(walker)
    ratios = curvatures[penalised] / setup.per_row.squared[penalised]
    return _RIDGE_RANGE[0] * ratios.max(), _RIDGE_RANGE[1] * np.quantile(ratios, 0.1)


def _rising_strengths(walker: Walker) -> tuple[Array, Array]:
    """As `_strengths`, for a walk that starts without a penalty."""
    penalty, follower = walker.setup.penalty, walker.follower
    top, bottom = _range(walker, lambda: walker.spread(follower.now.hessian.diagonal() * follower.point))
    if penalty.strength is None:
        return np.zeros(0), np.geomspace(bottom, top, penalty.steps)
    given = np.atleast_1d(penalty.strength)[::-1]
    return given[0] * _RUNG ** np.arange(3, 0, -1), given


def _strengths(walker: Walker) -> tuple[Array, Array]:
    """Rungs that only lead to the path, and the path."""
    setup, penalty = walker.setup, walker.setup.penalty
    needs_rungs = walker.is_screened or len(setup.spans) > 1
    if penalty.strength is not None and not needs_rungs and setup.curves is None:
        return np.zeros(0), np.atleast_1d(penalty.strength)
    top, bottom = _range(walker, walker.gradient)
    if setup.curves is not None and list(walker.walk([_OVERWHELMING * top])):
        top, bottom = _range(walker, walker.gradient)
    if penalty.strength is None:
        return np.zeros(0), np.geomspace(top, bottom, penalty.steps)
    given = np.atleast_1d(penalty.strength)
    count = math.ceil(math.log(max(given[0], bottom) / top, _RUNG)) if needs_rungs else 0
    return top * _RUNG ** np.arange(1, count), given


def _information(walker: Walker) -> float:
    """The curvature of a row's loss in the first predictor, measured in that predictor's own unit."""
    setup = walker.setup
    if not (setup.is_intercept[0] and setup.loss.likelihood.unit_free[0]):
        return 1.0
    return abs(float(walker.follower.now.hessian[0, 0])) / walker.whole.weight or 1.0


def _walk(walker: Walker, rungs: Array, strengths: Array, may_end: bool) -> list[Stop]:
    """The optima along the path, which `may_end` early once there are nearly as many coefficients as rows."""
    setup, stops = walker.setup, []
    # A lasso past half the rows is seldom wanted, and slow where the scale has to be fitted beside it.
    most = walker.whole.rows * (0.5 if setup.follows_scale and setup.penalty.l1_ratio else 0.99)
    for index, stop in enumerate(walker.walk([*rungs, *strengths])):
        if index >= len(rungs):
            stops.append(stop)
            if may_end and setup.penalty.strength is None and stop.degrees > most:
                break
    return stops


def _released(setup: PenaltySetup, losses: Array) -> tuple[Array, Array]:
    """The losses with any dispersion at its best for each, and by how much that multiplies their differences."""
    if setup.dispersion is not None and isinstance(objective := setup.dispersion.objective, SquaresObjective):
        # A Gaussian's best variance is the mean square. The rest of its loss is the same for every mean.
        half, null = objective.weight / 2, objective.evaluate(setup.dispersion.null, 2)
        rest = null.value - null.hessian[-1, -1] / 4
        shares = np.maximum((losses - rest) / half, _LEAST_SHARE)
        return rest + half * (1 + np.log(shares)), 1 / shares
    released, factors, shift = losses.copy(), np.ones(len(losses)), 0.0
    if setup.dispersion is not None:
        for index in np.flatnonzero(np.isfinite(losses)):
            shift, released[index] = setup.dispersion.released(losses[index], shift=shift)
            factors[index] = math.exp(setup.dispersion.power * shift)
    return released, factors


def _path(walker: Walker, strengths: Array, stops: list[Stop], by_fold: Array, fold_weights: Array) -> Path:
    setup, penalty, weight = walker.setup, walker.setup.penalty, walker.whole.weight
    losses, _ = _released(setup, np.array([stop.loss for stop in stops]))
    held_out, factors = _released(setup, by_fold.sum(axis=0))
    with np.errstate(invalid="ignore"):
        errors = factors * (by_fold.T / fold_weights).std(axis=1, ddof=1) / math.sqrt(len(by_fold))
    degrees = np.array([stop.degrees for stop in stops]) + (setup.dispersion is not None)
    if len(stops) == 1:
        chosen = 0
    elif penalty.choose in ("aic", "bic"):
        # The likelihood of a fit that nearly interpolates is no guide, so those past half the rows are passed over.
        scores = 2 * losses + degrees * (2 if penalty.choose == "aic" else math.log(weight))
        chosen = int(np.argmin(np.where(degrees > weight / 2, np.inf, scores)))
    else:
        chosen = int(np.argmin(np.nan_to_num(held_out, nan=np.inf)))
        if penalty.choose == "1se":
            chosen = int(np.argmax(held_out <= held_out[chosen] + weight * errors[chosen]))
    points = np.array([stop.point for stop in stops]).T
    by_predictor = setup.values(points)
    plain = [len(values) if setup.curves is None else setup.curves.plain(k) for k, values in by_predictor.items()]
    values = np.concatenate([each[:count] for each, count in zip(by_predictor.values(), plain, strict=True)]).T
    nonzero = np.count_nonzero(values, axis=1) - np.count_nonzero(points[setup.is_intercept], axis=0)
    return Path(penalty, strengths, chosen, nonzero, degrees, losses / weight, held_out / weight, errors, values)


def _model(problem: Problem, walker: Walker, path: Path, best: Stop, held_out: float) -> Model:
    setup, dispersion, values = walker.setup, walker.setup.dispersion, walker.setup.values(best.point)
    is_rotated = any(columns.rotation is not None for columns in setup.columns)
    has_groups = setup.curves is not None and setup.curves.has_groups
    has_errors = not (path.penalty.l1_ratio or is_rotated or walker.corners.switches or has_groups)
    shift = 0.0
    if dispersion is not None:
        # Where no covariance will widen the predictions, the rows held out say how far off they are.
        is_held_out = math.isfinite(held_out) and not has_errors
        shift, _ = dispersion.released(held_out) if is_held_out else dispersion.released(best.loss, best.degrees)
        values[1] = dispersion.null[-1:] + shift
    whole, point = _unpenalised(problem, setup.loss.compiled), np.concatenate(list(values.values()))
    loss = best.loss if dispersion is None else whole.objective.evaluate(point, 0).value
    uncertainty, training = None, Training(whole, point)
    if has_errors:
        uncertainty, prior_share = _ridge_uncertainty(walker, path.strength, shift, best.degrees)
        training = Shrunk(whole, point, prior_share)
    by_predictor = tuple(values.get(k) for k in range(len(problem.slots)))
    predictors: LinearPredictors = PenalisedPredictors(problem.encoders, whole.bases, problem.slots, by_predictor, path)
    if (curves := setup.curves) is not None:
        terms = tuple(term for k, span in setup.spans.items() for term in curves.described(k, best.freedom[span]))
        bases = tuple(map(without_groups, problem.encoders, whole.bases))
        predictors = AdditivePredictors(problem.encoders, bases, problem.slots, by_predictor, terms, len(point), path)
    return Model(
        problem.recipe,
        problem.likelihood,
        problem.inputs,
        problem.held,
        predictors,
        -loss,
        walker.whole.rows,
        walker.whole.weight,
        best.degrees + (dispersion is not None),
        uncertainty,
        History.of([loss / walker.whole.weight]),
        (*problem.notes, *_notes(problem, setup), *(curves.notes if curves else ()), *[_FROZEN] * best.is_frozen),
        training,
    )


def _unpenalised(problem: Problem, compiled: bool) -> Setup:
    """The problem in its own columns, for scoring rows."""
    sizes = [len(encoder.names) for encoder in problem.encoders]
    grams = tuple(np.broadcast_to(0.0, (size, size)) for size in sizes)
    hypothesis = Linear(problem.slots, grams, tuple(encoder.is_level for encoder in problem.encoders))
    objective = LikelihoodObjective(RowLoss(problem.likelihood, problem.held, hypothesis, compiled), problem.batches)
    return Setup(problem, tuple(map(Basis.unchanged, sizes)), objective, objective, np.zeros(objective.size), ())


def _ridge_uncertainty(walker: Walker, strength: float, shift: float, degrees: float) -> tuple[Uncertainty, Array]:
    """The Bayesian covariance, and the part of it that is owed to the prior."""
    setup, working, dispersion = walker.setup, walker.working, walker.setup.dispersion
    prior = walker.weights(strength).squared[working]
    inverse = Curvature(walker.follower.now.hessian + np.diag(prior)).inverse()

    def of_values(square: Array) -> Array:
        whole = np.zeros((len(working), len(working)))
        whole[np.ix_(working, working)] = square
        for _ in range(2):
            whole = np.concatenate(list(setup.values(whole).values())).T
        return whole if dispersion is None else np.pad(whole / math.exp(dispersion.power * shift), (0, 1))

    covariance, method = of_values(inverse), "Bayesian, under the ridge's Gaussian prior"
    if dispersion is not None:
        covariance[-1, -1] = 2 / dispersion.power**2 / max(walker.whole.weight - degrees, 1)
    return Uncertainty(covariance, np.zeros(len(covariance), dtype=bool), method), of_values(inverse * prior @ inverse)


def _notes(problem: Problem, setup: PenaltySetup) -> list[str]:
    if any(columns.rotation is not None for columns in setup.columns) or setup.usable.all():
        return []
    names = ((problem.encoders[slot].names, setup.spans[k]) for k, slot in setup.loss.hypothesis.used.items())
    constant = dict.fromkeys(own[j] for own, span in names for j in np.flatnonzero(~setup.usable[span]))
    return [f"{listed(constant)} never vary, so their coefficients are zero."]
