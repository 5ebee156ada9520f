"""Fitting under a ridge, lasso or elastic net, at a strength that is given or chosen along a path."""

from __future__ import annotations

import math

import numpy as np

from lossmith.arrays import Array
from lossmith.errors import ConvergenceError, InputError, listed
from lossmith.families.modifiers.mixture import Mixture
from lossmith.families.modifiers.recorded import underlying
from lossmith.families.penalties import penalty_named
from lossmith.hypotheses.designs.conditioning import Basis
from lossmith.hypotheses.linear import Linear
from lossmith.hypotheses.path import Path, PenalisedPredictors
from lossmith.model.fitted import Model, Training, Uncertainty
from lossmith.model.inference.shrinkage import Shrunk
from lossmith.model.objective import LikelihoodObjective, RowLoss
from lossmith.model.penalties.path import Stop, Walker
from lossmith.model.penalties.setup import PenaltySetup, set_up_penalty
from lossmith.model.problem import Problem
from lossmith.model.setup import Setup
from lossmith.solvers.curvature import Curvature
from lossmith.solvers.history import History
from lossmith.tables.batches import Batches
from lossmith.tables.folds import folds
from lossmith.tables.large.partitioned import Surveyed
from lossmith.tables.large.partitions import needs_memory

# The weakest strength of a lasso's path, as a share of the strongest: with more rows than columns, and with fewer.
_TALL_RANGE, _WIDE_RANGE = 1e-4, 1e-3
# A ridge's path, in multiples of the curvature of a row's loss in one coefficient.
_RIDGE_RANGE = (1e3, 1e-5)
# On the way to a strength that was given, each rung is this share of the last.
_RUNG = 0.3

_FROZEN = (
    "At this strength the mean fits some rows so closely that the scale has no estimate. The other parameters are "
    "those of the last strength at which it had one."
)


def fit_penalised(problem: Problem) -> Model:
    """The mode of the posterior under the prior that the recipe's penalty stands for."""
    penalty = penalty_named(problem.recipe.methods["penalty"])
    problem.refuse_smooths()
    if isinstance(underlying(problem.family), Mixture):
        raise InputError(
            "A mixture has many maxima, and a path of penalties would follow a poor one. "
            "Choose the columns with a single component, then fit the mixture without a penalty."
        )
    if all(not product.parts for encoder in problem.encoders for product in encoder.products):
        raise InputError(
            "The model has only intercepts, which are never penalised. Add terms, or leave out the penalty."
        )
    is_validated = penalty.choose in ("cv", "1se") and not isinstance(penalty.strength, float)
    if is_validated and isinstance(problem.table, Surveyed):
        raise needs_memory("Cross-validating a penalty, unlike choose='bic' or a given strength,")
    setup = set_up_penalty(problem, penalty)
    walker = Walker(setup, setup.batches)
    rungs, strengths = _strengths(walker)
    stops = _walk(walker, rungs, strengths)
    if not stops and len(strengths) > 1:
        raise _no_optimum(problem, strengths[0])
    held_out = np.full((penalty.folds, len(stops)), np.nan), np.ones(penalty.folds)
    if is_validated:
        held_out = _cross_validate(problem, setup, rungs, strengths[: len(stops)])
    path = _path(walker, strengths[: len(stops)], stops, *held_out) if stops else None
    if path is None or (best := walker.polished(path.strength, stops[path.chosen])) is None:
        raise _no_optimum(problem, strengths[0] if path is None else path.strength)
    return _model(problem, walker, path, best, float(held_out[0][:, path.chosen].sum()))


def _no_optimum(problem: Problem, strength: float) -> ConvergenceError:
    return ConvergenceError(
        f"The {problem.family.name} fit has no optimum within reach at a strength of {strength:g}: the rows are fitted "
        "so closely that the likelihood is unbounded. Use a greater strength, or hold the scale at a number."
    )


def _strengths(walker: Walker) -> tuple[Array, Array]:
    """Rungs that only lead to the path, and the path."""
    setup, weight = walker.setup, walker.whole.weight
    penalty, penalised = setup.penalty, setup.usable & ~setup.is_intercept
    if not penalised.any():
        raise InputError("No column varies, so there is nothing to penalise. Check the table.")
    if penalty.l1_ratio:
        top = float(np.max(np.abs(walker.gradient()[penalised]) / setup.per_row.absolute[penalised])) / weight or 1
        bottom = top * (_TALL_RANGE if walker.whole.rows > penalised.sum() else _WIDE_RANGE)
        top *= 1 + 1e-9
    else:
        spreads = (
            setup.joined("spreads") if setup.is_intercept.any() else np.hypot(*map(setup.joined, ("spreads", "means")))
        )
        curvatures = np.concatenate([spreads[span] ** 2 / setup.units[k] ** 2 for k, span in setup.spans.items()])
        curvatures[next(iter(setup.spans.values()))] *= _information(walker)
        ratios = curvatures[penalised] / setup.per_row.squared[penalised]
        top, bottom = _RIDGE_RANGE[0] * ratios.max(), _RIDGE_RANGE[1] * np.quantile(ratios, 0.1)
    if penalty.strength is None:
        return np.zeros(0), np.geomspace(top, bottom, penalty.steps)
    given = np.atleast_1d(penalty.strength)
    needs_rungs = walker.is_screened or len(setup.spans) > 1
    count = math.ceil(math.log(max(given[0], bottom) / top, _RUNG)) if needs_rungs else 0
    return top * _RUNG ** np.arange(1, count), given


def _information(walker: Walker) -> float:
    """The curvature of a row's loss in the first predictor, measured in that predictor's own unit."""
    setup = walker.setup
    if not (setup.is_intercept[0] and setup.loss.likelihood.unit_free[0]):
        return 1.0
    return abs(float(walker.follower.now.hessian[0, 0])) / walker.whole.weight or 1.0


def _walk(walker: Walker, rungs: Array, strengths: Array) -> list[Stop]:
    """The optima along the path, which ends early once there are nearly as many coefficients as rows."""
    setup, stops = walker.setup, []
    # A lasso past half the rows is seldom wanted, and slow where the scale has to be fitted beside it.
    most = walker.whole.rows * (0.5 if setup.follows_scale and setup.penalty.l1_ratio else 0.99)
    for index, stop in enumerate(walker.walk([*rungs, *strengths])):
        if index >= len(rungs):
            stops.append(stop)
            if setup.penalty.strength is None and stop.degrees > most:
                break
    return stops


def _cross_validate(problem: Problem, setup: PenaltySetup, rungs: Array, strengths: Array) -> tuple[Array, Array]:
    """The held-out loss by fold and strength, NaN where a fold's path has ended, and the weight of each fold."""
    table, label, count = problem.table, problem.inputs.labels[0], setup.penalty.folds
    strata = label if problem.family.domain.discrete and label in table else None
    losses, weights, (batch,) = np.full((count, len(strengths)), np.nan), np.empty(count), setup.batches.batches
    for fold, (train, test) in enumerate(
        folds(table, count, seed=problem.recipe.methods.get("seed", 0), strata=strata)
    ):
        held_out = LikelihoodObjective(setup.loss, Batches([batch.take(test)]))
        stops = list(Walker(setup, Batches([batch.take(train)])).walk([*rungs, *strengths]))[len(rungs) :]
        losses[fold, : len(stops)], weights[fold] = (
            [held_out.evaluate(s.point, 0).value for s in stops],
            held_out.weight,
        )
    return losses, weights


def _released(setup: PenaltySetup, losses: Array) -> tuple[Array, Array]:
    """The losses with any dispersion at its best for each, and by how much that multiplies their differences."""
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
    values = np.array([np.concatenate(list(_values(setup, stop.point).values())) for stop in stops])
    nonzero = np.count_nonzero(values, axis=1) - np.array(
        [np.count_nonzero(s.point[setup.is_intercept]) for s in stops]
    )
    return Path(penalty, strengths, chosen, nonzero, degrees, losses / weight, held_out / weight, errors, values)


def _values(setup: PenaltySetup, point: Array) -> dict[int, Array]:
    return {k: setup.columns[slot].values(point[setup.spans[k]]) for k, slot in setup.loss.hypothesis.used.items()}


def _model(problem: Problem, walker: Walker, path: Path, best: Stop, held_out: float) -> Model:
    setup, dispersion, values = walker.setup, walker.setup.dispersion, _values(walker.setup, best.point)
    is_rotated = any(columns.rotation is not None for columns in setup.columns)
    has_errors = not (path.penalty.l1_ratio or is_rotated or walker.corners.switches)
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
    return Model(
        problem.recipe,
        problem.likelihood,
        problem.inputs,
        problem.held,
        PenalisedPredictors(problem.encoders, whole.bases, problem.slots, by_predictor, path),
        -loss,
        walker.whole.rows,
        walker.whole.weight,
        best.degrees + (dispersion is not None),
        uncertainty,
        History.of([loss / walker.whole.weight]),
        (*problem.notes, *_notes(problem, setup), *[_FROZEN] * best.is_frozen),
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
            whole = np.concatenate(list(_values(setup, whole).values())).T
        return whole if dispersion is None else np.pad(whole / math.exp(dispersion.power * shift), (0, 1))

    covariance, method = of_values(inverse), "Bayesian, under the ridge's Gaussian prior"
    if dispersion is not None:
        covariance[-1, -1] = 2 / dispersion.power**2 / max(walker.whole.weight - degrees, 1)
    return Uncertainty(covariance, np.zeros(len(covariance), dtype=bool), method), of_values(inverse * prior @ inverse)


def _notes(problem: Problem, setup: PenaltySetup) -> list[str]:
    names = [problem.encoders[slot].names for slot in setup.loss.hypothesis.used.values()]
    if any(columns.rotation is not None for columns in setup.columns) or setup.usable.all():
        return []
    constant = dict.fromkeys(np.concatenate(names)[~setup.usable].tolist())
    return [f"{listed(constant)} never vary, so their coefficients are zero."]
