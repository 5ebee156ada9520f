"""Intervals for coefficients: Wald's, and those that follow the likelihood itself."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable

import numpy as np

from lossmith.arrays import Array
from lossmith.errors import unknown, warn
from lossmith.hypotheses.curve import Curved
from lossmith.model.fitted import Model
from lossmith.model.inference.covariance import coefficient_index
from lossmith.model.inference.propagation import critical_value, require_uncertainty
from lossmith.model.inference.revisit import Refits, revisited
from lossmith.threads import single_threaded_blas

Intervals = dict[str, dict[str, tuple[float, float]]]


class _NoOptimum(Exception):
    """With the coefficient fixed there, the solver found no optimum for the rest."""


def wald_intervals(model: Model, level: float, only: str | Iterable[str] | None = None) -> Intervals:
    reach, errors = critical_value(level, require_uncertainty(model).residual_degrees), _errors(model)
    estimates, intervals = model.coefficients, Intervals()
    for j, parameter, name in _chosen(model, only):
        estimate, margin = estimates[parameter][name], reach * float(errors[j])
        intervals.setdefault(parameter, {})[name] = (estimate - margin, estimate + margin)
    return intervals


def profile_intervals(model: Model, level: float, only: str | Iterable[str] | None = None) -> Intervals:
    """The values of each coefficient that a likelihood-ratio test does not reject. An open end is infinite."""
    refits, errors = Refits(model, revisited(model, "A profile interval")), _errors(model)
    degrees, intervals = require_uncertainty(model).residual_degrees, Intervals()
    for j, parameter, name in _chosen(model, only):
        cutoff = critical_value(level)
        if degrees < math.inf and parameter == model.family.parameters[0].name:  # the ratio at which F is critical
            cutoff = math.sqrt(model.observations * math.log1p(critical_value(level, degrees) ** 2 / degrees))
        with single_threaded_blas():
            lower, upper = (_end(refits, j, float(errors[j]), side, cutoff) for side in (-1, 1))
        if math.isnan(lower) or math.isnan(upper):
            warn(f"The profile of {name!r} of {parameter} could not be followed to its end, which is given as NaN.")
        intervals.setdefault(parameter, {})[name] = (lower, upper)
    return intervals


def _errors(model: Model) -> Array:
    by_parameter = model.std_errors(require_uncertainty(model).covariance)
    return np.array([error for errors in by_parameter.values() for error in errors.values()])


def _chosen(model: Model, only: str | Iterable[str] | None) -> list[tuple[int, str, str]]:
    """The coefficients that have one of these names, or belong to a parameter that has."""
    pairs = list(coefficient_index(model))
    known = dict.fromkeys(word for pair in pairs for word in pair)
    wanted = set(known if only is None else [only] if isinstance(only, str) else only)
    for word in wanted.difference(known):
        raise unknown("parameter or coefficient", word, known)
    return [(j, parameter, name) for j, (parameter, name) in enumerate(pairs) if wanted & {parameter, name}]


def _end(refits: Refits, j: int, error: float, side: int, cutoff: float) -> float:
    """Where, on this side of its estimate, the root of twice the loss of coefficient j rises by `cutoff`."""
    from scipy.optimize import brentq

    estimate, solved = float(refits.estimates[j]), {0.0: refits.training.point}
    unit = error if error > 0 else max(abs(estimate), 1) / 16

    @functools.cache
    def excess(distance: float) -> float:
        if distance == 0:
            return -cutoff
        near = solved[max(known for known in solved if known < distance)]
        found = refits.fixing(np.array([j]), np.array([estimate + side * distance * unit]), near)
        if found is None:
            raise _NoOptimum
        solved[distance] = found.point
        return math.sqrt(2 * max(found.value - refits.best, 0)) - cutoff

    # At a boundary the profile is level for a long way on both sides, and rises only towards and beyond zero.
    level_until = abs(estimate) / unit * 4 if not error > 0 and side * estimate < 0 else 0
    hypothesis = refits.training.setup.hypothesis
    bound = side * math.inf
    if isinstance(hypothesis, Curved):
        bound = float((hypothesis.upper if side > 0 else hypothesis.lower)[j])
    inside, step, room = 0.0, 1.05 * cutoff, abs(bound - estimate) / unit
    for _ in range(80):
        outside = min(inside + step, room)
        try:
            if excess(outside) >= 0:
                return estimate + side * unit * brentq(excess, inside, outside, xtol=1e-7)
            if outside == room or (step >= inside > level_until and abs(excess(outside) - excess(inside)) < 1e-4):
                return bound
            inside, step = outside, 2 * step
        except _NoOptimum:  # a long step can leave some row outside the support
            step /= 4
            if step < 1e-4:
                break
    return math.nan
