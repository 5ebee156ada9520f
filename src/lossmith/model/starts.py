"""Start values: the best constant model that summaries suggest, or a regression where that is better."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import sympy

from lossmith.algebra.domains import domain_named
from lossmith.algebra.emit import evaluate
from lossmith.algebra.parser import called_name, syntax_tree, translate
from lossmith.arrays import Array
from lossmith.families.likelihood import Likelihood
from lossmith.model.least_squares import regress
from lossmith.model.objective import LikelihoodObjective
from lossmith.model.problem import Batch

_SUMMARIES = {name: sympy.Symbol(name, real=True) for name in ("mean", "sd", "median", "mad")}
_SUMMARY_ROWS = 20_000


def start_values(objective: LikelihoodObjective) -> Array:
    """Coefficients from which to minimise. The objective may be on a sample."""
    few = objective.sample(_SUMMARY_ROWS).batches.batches
    likelihood = objective.loss.likelihood
    y = np.concatenate([batch.data[0] for batch in few])
    weights = np.concatenate([np.ones(b.rows) if b.weights is None else b.weights for b in few])
    constants = _constant_predictors(likelihood, y, weights)
    regression = _regression_start(objective, few, y, weights, constants)
    if regression is not None and likelihood.family.is_location and likelihood.link_names[0] == "identity":
        return regression
    candidates = [_projected(objective, constants), *([] if regression is None else [regression])]
    if len(candidates) == 1:
        return candidates[0]
    return min(candidates, key=lambda point: np.nan_to_num(objective.evaluate(point, 0).value, nan=np.inf))


def _regression_start(
    objective: LikelihoodObjective, few: Sequence[Batch], y: Array, weights: Array, constants: list[float]
) -> Array | None:
    """Regress the linked response for the first predictor; start the others from what that leaves."""
    likelihood, hypothesis = objective.loss.likelihood, objective.loss.hypothesis
    family, link = likelihood.family, likelihood.links[0]
    if 0 not in hypothesis.used or family.domain.discrete or len(family.responses) > 1:
        return None
    if family.parameters[0].start not in ("mean", "median") or not np.isfinite(link.to_predictor(y)).all():
        return None
    slot = hypothesis.used[0]

    def linked(batch: Batch) -> Array:
        values = np.nan_to_num(
            link.to_predictor(batch.data[0]), nan=constants[0], neginf=constants[0], posinf=constants[0]
        )
        return values if batch.offset is None else values - batch.offset

    coefficients = regress(objective, slot, linked).point
    residuals = np.concatenate([linked(batch) - batch.designs[slot] @ coefficients for batch in few])
    levelled = (
        residuals
        if link.name == "identity" and family.support == "real"
        else link.to_parameter(constants[0] + residuals)
    )
    point = _projected(objective, _constant_predictors(likelihood, levelled, weights), skip=0)
    point[hypothesis.spans[0]] = coefficients
    return point


def _constant_predictors(likelihood: Likelihood, y: Array, weights: Array) -> list[float]:
    with np.errstate(all="ignore"):
        mean, median = y @ weights / weights.sum(), np.median(y)
        spreads = (np.sqrt((y - mean) ** 2 @ weights / weights.sum()), np.abs(y - median) @ weights / weights.sum())
    summary = dict(zip(_SUMMARIES.values(), (mean, spreads[0], median, spreads[1]), strict=True))
    predictors = []
    for parameter, link in zip(likelihood.family.parameters, likelihood.links, strict=True):
        domain = domain_named(parameter.domain)
        value = _stated(parameter.start, summary, y, weights) if parameter.start else np.nan
        predictor = link.to_predictor(value)
        if not (domain.contains(value) and np.isfinite(predictor)):
            inside = 0.5 if domain.upper == 1 or link.reaches == "unit" else max(domain.lower, 0) + (spreads[0] or 1)
            predictor = link.to_predictor(inside)
        predictors.append(float(predictor))
    return predictors


def _stated(text: str, summary: dict[sympy.Symbol, float], y: Array, weights: Array) -> Array:
    names = {**_SUMMARIES, "y": sympy.Symbol("y", real=True), "trials": y.max()}

    def resolve(node):
        if called_name(node) == "average":
            values = evaluate(translate(node.args[0], names, resolve), {**summary, names["y"]: y})
            return sympy.Float(values @ weights / weights.sum())
        return None

    return evaluate(translate(syntax_tree(text), names, resolve), summary)


def _projected(objective: LikelihoodObjective, constants: list[float], skip: int | None = None) -> Array:
    """Coefficients that bring each predictor as near to its constant as its design allows."""
    hypothesis, point = objective.loss.hypothesis, np.zeros(objective.size)
    for k, slot in hypothesis.used.items():
        gram, span = hypothesis.grams[slot], hypothesis.spans[k]
        if k == skip or not len(gram):
            continue
        level = constants[k] - (_typical_offset(objective) if k == 0 else 0)
        if hypothesis.is_level[slot][0] and abs(gram[0, 0] - 1) < 1e-12:
            point[span.start] = level
        else:
            point[span] = regress(objective, slot, functools.partial(_filled, level)).point
    return point


def _filled(value: float, batch: Batch) -> Array:
    return np.full(batch.rows, value)


def _typical_offset(objective: LikelihoodObjective) -> float:
    """The constant that does as much as the offset: under a log link, the log of the mean exposure."""
    offsets = [batch.offset for batch in objective.sample(_SUMMARY_ROWS).batches.batches if batch.offset is not None]
    if not offsets:
        return 0.0
    offset = np.concatenate(offsets)
    if objective.loss.likelihood.link_names[0] != "log":
        return float(offset.mean())
    return float(offset.max() + np.log(np.exp(offset - offset.max()).mean()))
