"""The full loss of each row, on the arrays of NumPy, PyTorch or JAX."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from lossmith.algebra import graph
from lossmith.algebra.domains import Domain, domain_named
from lossmith.algebra.formula import Formula, rebuilt
from lossmith.algebra.graph import Node, equal, frozen, where
from lossmith.algebra.links import LINKS
from lossmith.algebra.primitives import floor, log, magnitude, maximum
from lossmith.algebra.symbolic import lower
from lossmith.errors import InputError, listed, unknown
from lossmith.families.family import Family, Parameter
from lossmith.families.likelihood import Likelihood
from lossmith.families.modifiers.recorded import CENSORING, TRUNCATION, observed
from lossmith.families.registry import family_named
from lossmith.kernels.backends import backend_for, in_numpy

# exp of less than minus this is zero in floating point.
_NEGLIGIBLE = 1000
# Probabilities may have been rounded for print.
_SUM_SLACK = 0.01
# A censored row records a limit, which may lie outside the support.
_IS_CENSORED: dict[str, Callable[[Node, Node], Node]] = {
    "event": lambda _, e: equal(e, 0),
    "upper": operator.lt,
    "censor_below": operator.le,
    "censor_above": operator.ge,
}


def nll(family: str | Family, y: Any, **given: Any) -> Any:
    """The negative log-likelihood of each row, all constants included, as the kind of array that was given.

    Give each parameter by name (`sigma=s`) or, to keep more digits, on the scale of a link (`log_sigma=`,
    `logit_mu=`). Classes are indices from 0, with `logits=` or `probabilities=` holding a column per class.
    `trials`, `event`, `upper` and the other options for censoring and truncation are as for `fit`.

    A response that the family cannot produce costs infinity. A parameter outside its domain is an error with
    NumPy, and gives NaN with PyTorch and JAX, where a check would break compilation.

    >>> nll("laplace", [1.0, 3.0], mu=1.0, sigma=0.5)
    array([0., 4.])
    """
    given = {name: value for name, value in given.items() if value is not None}
    values = [y, *given.values()]
    return backend_for(values).call(named_losses, (family, tuple(given)), values)


def row_losses(likelihood: Likelihood, data: Sequence[Any], predictors: Sequence[Any]) -> Any:
    """The loss of each row from one array per data symbol and per predictor, differentiable where the arrays are."""
    values = [*data, *predictors]
    return backend_for(values).call(_losses, (likelihood,), values)


def _losses(likelihood: Likelihood, arrays: Sequence[Any], dtype: Any) -> Any:
    return _computed(_formula(likelihood), arrays, dtype)


def _computed(formula: Formula, arrays: Sequence[Any], dtype: Any) -> Any:
    shapes = [tuple(array.shape) for array in arrays if array.ndim]
    if any(shape != shapes[0] for shape in shapes):
        _require_matching(shapes)
    return backend_for(arrays).compute(formula, arrays, dtype)[0]


def _require_matching(shapes: Sequence[tuple[int, ...]]) -> None:
    for shape in shapes:
        if len(shape) == 2 and shape[1] == 1 and shape[0] != 1 and any(other == shape[:1] for other in shapes):
            raise InputError(
                f"One argument has shape {shape} and another {shape[:1]}, which would pair every row with every "
                "other. Drop the last axis of the first, as with x[:, 0]."
            )
    for axis in range(1, max(map(len, shapes)) + 1):
        sizes = [shape[-axis] for shape in shapes if len(shape) >= axis and shape[-axis] != 1]
        if any(size != sizes[0] for size in sizes):
            raise InputError(f"The shapes {listed(shapes)} do not match. Give one value, or one per row.")


def _within(x: Node, domain: Domain, closed: bool) -> Node:
    if domain.allows_infinity:
        return equal(x, x)
    if domain.periodic:
        return magnitude(x) < math.inf
    above = x >= domain.lower if closed and domain.lower > -math.inf else x > domain.lower
    inside = above & (x <= domain.upper if closed and domain.upper < math.inf else x < domain.upper)
    return inside & equal(x, floor(x)) if domain.discrete else inside


@functools.lru_cache(maxsize=256)
def _formula(likelihood: Likelihood) -> Formula:
    family, loss = likelihood.family, lower(likelihood.loss)
    inputs = tuple(map(graph.variable, (*family.data_symbols, *likelihood.predictors)))
    for y in inputs[: len(family.responses)]:
        possible = _within(y, family.domain, family.domain.closed)
        if family.support == "classes":
            possible &= y < len(classes_of(family))
        if (highest := family.predictive.form("highest")) is not None and family.domain.discrete:
            possible &= y <= lower(likelihood.composed(highest))
        for known in family.known:
            if known.name in CENSORING:
                possible |= _IS_CENSORED[known.name](y, graph.variable(known.symbol))
        loss = where(possible, loss, frozen(magnitude(y)) + math.inf)  # NaN for a missing response
    for known in family.known:
        domain = domain_named(known.domain)
        loss = where(_within(graph.variable(known.symbol), domain, domain.closed), loss, math.nan)
    for p, link, eta in zip(family.parameters, likelihood.links, likelihood.predictors, strict=True):
        if link.accepts(eta).free_symbols:
            loss = where(lower(link.accepts(eta)), loss, math.nan)
        # The ends are let through: a probability that has rounded to 1 may still have a finite loss.
        if not domain_named(p.domain).covers(domain_named(link.reaches)):
            loss = where(_within(lower(link.inverse(eta)), domain_named(p.domain), True), loss, math.nan)
    return Formula((loss,), inputs)


def classes_of(family: Family) -> tuple[str, ...]:
    return getattr(family, "classes", ())


@functools.lru_cache(maxsize=256)
def with_outcomes(family: Family, count: int) -> Family:
    """The family for this many classes or responses."""
    if family.support == "classes":
        if count < 2:
            raise InputError("Classes need a last axis with a column for each of two or more.")
        return family if count == len(classes_of(family)) else family.adapted(tuple(map(str, range(count))))
    return family if count == len(family.responses) else family.adapted(tuple(str(k + 1) for k in range(count)))


def columns(array: Any, count: int, name: str) -> list[Any]:
    """One array for each of `count` quantities that lie along the last axis. A single number serves for all."""
    if count == 1 or array.ndim == 0:
        return [array] * count
    if array.shape[-1] != count:
        raise InputError(f"{name} needs a last axis of {count}, and has shape {tuple(array.shape)}.")
    # PyTorch would pull each column's gradient back into a whole matrix of its own.
    return list(array.unbind(-1)) if hasattr(array, "unbind") else [array[..., k] for k in range(count)]


def named_losses(name: str | Family, names: tuple[str, ...], arrays: Sequence[Any], dtype: Any) -> Any:
    family, y, given = family_named(name), arrays[0], dict(zip(names, arrays[1:], strict=True))
    if len(family.responses) > 1:
        family = with_outcomes(family, y.shape[-1] if y.ndim else 1)
    if family.name == "categorical" and not all(p.name in given for p in family.parameters):
        return _class_losses(family, y, given, dtype)
    if family.name == "ordinal" and "width" in given and given["width"].ndim:
        family = with_outcomes(family, given["width"].shape[-1] + 2)
        given["width"] = given["width"] if given["width"].shape[-1] > 1 else given["width"][..., 0]
    if family.support == "binary" and "logits" in given:
        given[f"logit_{family.options[0]}"] = given.pop("logits")
    backend, (family, formula, assigned) = backend_for(arrays), _plan(family, tuple(given))
    values: dict[str, Any] = {}
    for name, (_, group) in assigned.items():
        values.update(zip([p.name for p in group], columns(given[name], len(group), name), strict=True))
    data = [*columns(y, len(family.responses), "y"), *(given[known.name] for known in family.known)]
    predictors = [values[p.name] if p.name in values else backend.constant(p.held, y) for p in family.parameters]
    losses = _computed(formula, [*data, *predictors], dtype)
    if backend is in_numpy and np.isnan(losses).any():
        for p in (p for link, group in assigned.values() if link == "identity" for p in group):
            _require(p.name, domain_named(p.domain), values[p.name])
        for known in family.known:
            _require(known.name, domain_named(known.domain), given[known.name])
    return losses


def _require(name: str, domain: Domain, values: Any) -> None:
    outside = np.ravel(~domain.contains(values) & ~np.isnan(values))
    if outside.any():
        place = f" at position {outside.argmax()}" if values.ndim else ""
        raise InputError(f"{name} must be {domain.words}, and is {values.flat[outside.argmax()]:.15g}{place}.")


@functools.lru_cache(maxsize=256)
def _plan(family: Family, names: tuple[str, ...]) -> tuple[Family, Formula, dict[str, tuple[str, list[Parameter]]]]:
    """The family as these arguments observe it, its loss, and by argument the link and the parameters that it gives."""
    family, groups = observed(family, names), dict[str, list[Parameter]]()
    for p in family.parameters:
        groups.setdefault(p.option or p.name.partition("[")[0], []).append(p)
    groups |= {p.name: [p] for p in family.parameters}
    assigned, links, known = {}, dict[Parameter, str](), [each.name for each in family.known]
    for name in (name for name in names if name not in known):
        link = next((link for link in LINKS if name not in groups and name.startswith(f"{link}_")), "identity")
        rest = name if name in groups else name.removeprefix(f"{link}_")
        if rest not in groups:
            raise unknown(
                f"argument of the {family.name} family called", name, [*groups, *known, *CENSORING, *TRUNCATION]
            )
        if twice := [p for p in groups[rest] if p in links]:
            raise InputError(f"{twice[0].name} was given twice. Leave out {name}.")
        assigned[name] = link, groups[rest]
        links |= dict.fromkeys(groups[rest], link)
    missing = [p.option or p.name for p in family.parameters if p not in links and p.held is None]
    if missing := [*dict.fromkeys(missing), *(name for name in known if name not in names)]:
        raise InputError(f"The {family.name} family also needs {listed(missing)}: a number, or one per row.")
    link_names = tuple(links.get(p, "identity") for p in family.parameters)
    return family, _formula(Likelihood(family, link_names, (False,) * len(link_names))), assigned


def _class_losses(family: Family, y: Any, given: Mapping[str, Any], dtype: Any) -> Any:
    if list(given) not in (["logits"], ["probabilities"]):
        raise InputError("The categorical family takes either logits= or probabilities=, with a column per class.")
    ((name, scores),) = given.items()
    family = with_outcomes(family, scores.shape[-1] if scores.ndim else 1)
    if y.ndim == scores.ndim > 1 and y.shape[-1] == scores.shape[-1]:
        raise InputError("y holds the index of each row's class, not a column per class. Use y.argmax(-1).")
    if name == "probabilities" and isinstance(scores, np.ndarray) and (abs(scores.sum(-1) - 1) > _SUM_SLACK).any():
        raise InputError("Each row of probabilities must add up to 1. For scores that need not, use logits=.")
    formula = _class_formula(family, name == "probabilities")
    return _computed(formula, [y, *columns(scores, len(formula.inputs) - 1, name)], dtype)


@functools.lru_cache(maxsize=64)
def _class_formula(family: Family, probabilities: bool) -> Formula:
    """From a score for every class, where the family's own predictors are differences from the first."""
    (loss,), (y, *differences) = (usual := _formula(Likelihood.usual(family))).outputs, usual.inputs
    inputs = [graph.variable(k) for k in range(len(differences) + 1)]
    first, *others = map(log, inputs) if probabilities else inputs
    # A first class that is masked by a huge negative score would swamp the differences. Raising it changes no sum.
    first = where(equal(y, 0), first, maximum(first, floor(functools.reduce(maximum, others)) - _NEGLIGIBLE))
    scores = dict(zip(differences, (score - first for score in others), strict=True))
    loss = rebuilt([loss], scores.get)[0]
    return Formula((loss,), (y, *inputs))
