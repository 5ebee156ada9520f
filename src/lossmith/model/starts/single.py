"""The start of a family that is no mixture: the constants that summaries suggest, or a regression if that is better."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from lossmith.algebra.links import LINKS, Link
from lossmith.arrays import Array
from lossmith.families.family import Family
from lossmith.families.numerics.structure import symmetry_of
from lossmith.model.least_squares import regress
from lossmith.model.objective import LikelihoodObjective
from lossmith.model.problem import Batch
from lossmith.model.starts.constants import Rows, constant_predictors, further_starts, stand_in
from lossmith.model.starts.joint import joint_start
from lossmith.solvers import newton
from lossmith.solvers.objective import Restricted

_SUMMARY_ROWS = 20_000
# Limits on trying further starts: how many, on how many rows, and in a model of what size.
_MOST_TRIED, _TRIED_ROWS, _TRIED_COEFFICIENTS = 4, 5_000, 100
# With this few coefficients, a pass for the Hessian costs little more than one for the value.
_CHEAP_HESSIAN = 20


def single_start(objective: LikelihoodObjective) -> Array:
    likelihood = objective.loss.likelihood
    if len(likelihood.family.responses) > 1:
        return joint_start(objective)
    few = objective.sample(_SUMMARY_ROWS).batches.batches
    rows = _rows_of(likelihood.family, few)
    start = _first_start(objective, few, rows)
    others = [(k, value) for k in objective.loss.hypothesis.used for value in further_starts(likelihood, k, rows)]
    return _best_tried(objective, start, others[:_MOST_TRIED]) if others else start


def _rows_of(family: Family, batches: Sequence[Batch]) -> Rows:
    if len(batches) == 1:
        return Rows.standing_for(family, batches[0].data, batches[0].weights)
    data = [np.concatenate(parts) for parts in zip(*(batch.data for batch in batches), strict=True)]
    weights = np.concatenate([np.ones(batch.rows) if batch.weights is None else batch.weights for batch in batches])
    return Rows.standing_for(family, data, weights)


def _best_tried(objective: LikelihoodObjective, start: Array, others: list[tuple[int, float]]) -> Array:
    """Run Newton from the start, and from it with one predictor changed, and go on from the best maximum found."""
    if objective.size > _TRIED_COEFFICIENTS:
        return start
    sample, starts = objective.sample(_TRIED_ROWS), [start]
    for k, value in others:
        span, levels = objective.loss.hypothesis.spans[k], [0.0] * len(objective.loss.held)
        levels[k] = value
        changed = start.copy()
        changed[span] = _projected(objective, levels, with_offset=False)[span]
        # The others adjust first, or they would only pull it back.
        held = Restricted(sample, changed, np.delete(np.arange(len(start)), span))
        adjusted = newton.minimise(held, changed[held.free], tolerance=0.01 * sample.rows, steps=5, rough=True)
        starts.append(held.whole(adjusted.point))
    runs = [(newton.minimise(sample, each, tolerance=1e-3, steps=40, rough=True), each) for each in starts]
    best, origin = min(runs, key=lambda run: (not run[0].succeeded, np.nan_to_num(run[0].value, nan=np.inf)))
    if not best.succeeded:
        return start
    # A point that has run towards a boundary would leave the solver on a plateau.
    is_sound = objective.reach(best.point - origin) < 4 and np.isfinite(objective.evaluate(best.point, 0).value)
    return best.point if is_sound else origin


def _first_start(objective: LikelihoodObjective, few: Sequence[Batch], rows: Rows) -> Array:
    likelihood, is_fitted = objective.loss.likelihood, 0 in objective.loss.hypothesis.used
    if is_fitted and likelihood.family.is_location and likelihood.link_names[0] == "identity":
        return _regression_start(objective, few, rows, LINKS["identity"], 0.0)
    constants = constant_predictors(likelihood, objective.loss.held, rows)
    level = _projected(objective, constants)
    # A regression pays by what it tells of the other parameters; alone, the first is found as soon without.
    has_others = is_fitted and (len(likelihood.free) > 1 or rows.family.is_location)
    scale = _regression_scale(rows.family, likelihood.link_names[0]) if has_others else None
    if scale is None or not np.isfinite(scale.to_predictor(rows.data[0])).all():
        return level
    regression = _regression_start(objective, few, rows, scale, constants[0])
    least = objective.evaluate(level, 0).value
    # The solver begins with this very evaluation.
    value = objective.evaluate(regression, 2 if objective.size <= _CHEAP_HESSIAN else 0).value
    return regression if value < least or (math.isnan(least) and value < math.inf) else level


@functools.lru_cache(maxsize=256)
def _regression_scale(family: Family, link: str) -> Link | None:
    """What turns a typical response into the first predictor, if the first parameter is such a value."""
    if family.domain.discrete:
        return None
    if _is_log_scale(family, link):
        return LINKS["log"]
    return LINKS[link] if family.is_location or family.parameters[0].start in ("mean", "median") else None


@functools.lru_cache(maxsize=256)
def _is_log_scale(family: Family, link: str) -> bool:
    """Whether the first predictor shifts the logarithm of the response, and does nothing else."""
    if family.support != "positive" or link not in ("log", "identity"):
        return False
    symmetry = symmetry_of(family)
    is_scale = symmetry.pivot == 0 and symmetry.powers[0] == 1 and not any(symmetry.powers[1:])
    return is_scale and symmetry.logarithms[0] == (link == "identity")


def _regression_start(
    objective: LikelihoodObjective, few: Sequence[Batch], rows: Rows, scale: Link, typical: float
) -> Array:
    """Regress the response, on that scale, for the first predictor; start the others from what that leaves."""
    likelihood, hypothesis = objective.loss.likelihood, objective.loss.hypothesis
    slot, is_additive = hypothesis.used[0], scale.name == "identity" and rows.family.support == "real"

    def linked(batch: Batch) -> Array:
        values = stand_in(likelihood.family, batch.data)
        if scale.name != "identity" or values is not batch.data[0]:
            values = scale.to_predictor(values)
            values = np.where(np.isfinite(values), values, typical)
        return values if batch.offset is None else values - batch.offset

    coefficients = regress(objective, slot, linked).point
    residuals = np.concatenate([linked(batch) - batch.designs[slot] @ coefficients for batch in few])
    levelled = rows.with_response(residuals if is_additive else scale.to_parameter(typical + residuals))
    constants = constant_predictors(likelihood, objective.loss.held, levelled)
    # Least squares puts the mean of the residuals at zero, and the family may want another point there.
    shift = constants[0] - (0 if is_additive else typical) if hypothesis.is_level[slot][:1].any() else 0
    point = _projected(objective, [shift, *constants[1:]], with_offset=False)
    point[hypothesis.spans[0]] += coefficients
    return point


def _projected(objective: LikelihoodObjective, constants: list[float], with_offset: bool = True) -> Array:
    """Coefficients that bring each predictor as near to its constant as its design allows."""
    hypothesis, point = objective.loss.hypothesis, np.zeros(objective.size)
    for k, slot in hypothesis.used.items():
        gram, span = hypothesis.grams[slot], hypothesis.spans[k]
        level = constants[k] - (_typical_offset(objective) if k == 0 and with_offset else 0)
        if not (level and len(gram)):
            continue
        if hypothesis.is_level[slot][0] and abs(gram[0, 0] - 1) < 1e-12:
            point[span.start] = level
        else:
            point[span] = regress(objective, slot, functools.partial(_filled, level)).point
    return point


def _filled(value: float, batch: Batch) -> Array:
    return np.full(batch.rows, value)


def _typical_offset(objective: LikelihoodObjective) -> float:
    """The constant that does as much as the offset: under a log link, the log of the mean exposure."""
    if objective.batches.first.offset is None:
        return 0.0
    few = objective.sample(_SUMMARY_ROWS).batches.batches
    offset = np.concatenate([batch.offset for batch in few if batch.offset is not None])
    if objective.loss.likelihood.link_names[0] != "log":
        return float(offset.mean())
    return float(offset.max() + np.log(np.exp(offset - offset.max()).mean()))
