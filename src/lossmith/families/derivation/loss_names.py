"""The usual names of losses. A loss is recognised by its values, so its spelling does not matter."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from types import SimpleNamespace

import numpy as np
import scipy.special
import sympy

from lossmith.algebra.domains import Domain, domain_named
from lossmith.algebra.emit import evaluate
from lossmith.arrays import Array
from lossmith.families.family import Family

_POINTS = 400
_AGREEMENT = 1e-9


def _softmax_loss(y: Array, scores: Array) -> Array:
    scores = np.vstack([np.zeros_like(y), scores])
    return np.logaddexp.reduce(scores) - (scores * (np.arange(len(scores))[:, None] == y)).sum(axis=0)


# Each loss is a positive combination of its parts. `ys` and `mus` have a line per response and per prediction.
_PARTS: dict[str, Callable[[SimpleNamespace], list[Array]]] = {
    "squared error": lambda v: [(v.y - v.mu) ** 2],
    "absolute error": lambda v: [abs(v.y - v.mu)],
    "pinball loss": lambda v: [np.maximum(v.y - v.mu, 0), np.maximum(v.mu - v.y, 0)],
    "expectile loss": lambda v: [np.maximum(v.y - v.mu, 0) ** 2, np.maximum(v.mu - v.y, 0) ** 2],
    "cross-entropy": lambda v: [
        _softmax_loss(v.y, v.mus) if v.classes else -v.y * np.log(v.mu) - (v.trials - v.y) * np.log1p(-v.mu)
    ],
    "Poisson deviance": lambda v: [v.mu - v.y * np.log(v.mu)],
    "gamma deviance": lambda v: [np.log(v.mu) + v.y / v.mu],
    "inverse Gaussian deviance": lambda v: [(v.y / v.mu - 1) ** 2 / v.y],
    "Tweedie deviance": lambda v: [v.mu ** (2 - v.nu) / (2 - v.nu) - v.y * v.mu ** (1 - v.nu) / (1 - v.nu)],
    "squared error of logs": lambda v: [(np.log(v.y) - v.mu) ** 2],
    "Huber loss": lambda v: [scipy.special.huber(v.nu * v.sigma, v.y - v.mu)],
    "log-cosh loss": lambda v: [np.log(np.cosh((v.y - v.mu) / (2 * v.sigma)))],
    "Cauchy loss": lambda v: [np.log1p((v.y - v.mu) ** 2 / (v.nu * v.sigma**2))],
}
_JOINT_PARTS: dict[str, Callable[[SimpleNamespace], list[Array]]] = {
    "summed squared error": lambda v: [((v.ys - v.mus) ** 2).sum(axis=0)],
    "squared Mahalanobis distance": lambda v: [
        a * b for a, b in itertools.combinations_with_replacement(v.ys - v.mus, 2)
    ],
}


def scattered(domain: Domain, rng: np.random.Generator, count: int, reach: float = 1.5) -> Array:
    """Points inside a domain, of sizes from exp(-reach) to exp(reach)."""
    size = np.exp(rng.uniform(-reach, reach, count))
    if domain.upper < np.inf:
        values = domain.lower + (domain.upper - domain.lower + domain.discrete) * size / (1 + size)
    else:
        values = domain.lower + size if domain.lower > -np.inf else size * rng.choice([-1, 1], count)
    return np.floor(values) if domain.discrete else values


def _weights(target: Array, parts: Sequence[Array]) -> Array | None:
    """The weights with which the parts add up to the target at every point, if there are any."""
    basis = np.column_stack(parts)
    if not (np.isfinite(basis).all() and np.isfinite(target).all()):
        return None
    # Rows count equally, so that a difference among small values is not lost beside large ones.
    size = np.abs(basis).sum(axis=1) + np.median(np.abs(basis))
    if not size.all():
        return None
    basis, target = basis / size[:, None], target / size
    weights = np.linalg.lstsq(basis, target)[0]
    agrees = np.abs(basis @ weights - target).max() <= _AGREEMENT * np.abs(target).max()
    return weights if agrees else None


def usual_name(family: Family, loss: sympy.Expr, estimate: Sequence[str], held: dict[str, float]) -> str | None:
    """The name of a loss in the family's predictions, whatever constant and factor it carries."""
    predictions = [p for p in family.parameters if p.name in estimate]
    if any(p.option != family.options[0] for p in predictions):
        return None
    rng = np.random.default_rng(0)
    values = {symbol: scattered(family.domain, rng, _POINTS) for symbol in family.responses}
    values |= {k.symbol: scattered(domain_named(k.domain), rng, _POINTS) for k in family.known}
    for p in family.parameters:
        values[p.symbol] = np.full(_POINTS, held.get(p.name, scattered(domain_named(p.domain), rng, 1)[0]))
    # The change between two predictions is free of the constant.
    ends = [values | {p.symbol: scattered(domain_named(p.domain), rng, _POINTS) for p in predictions} for _ in range(2)]
    views = []
    for end in ends:
        ys, mus = np.array([end[y] for y in family.responses]), np.array([end[p.symbol] for p in predictions])
        named = {"trials": 1, "nu": 1.0, "sigma": 1.0} | {symbol.name: value for symbol, value in end.items()}
        named |= {"y": ys[0], "mu": mus[0], "ys": ys, "mus": mus, "classes": family.support == "classes"}
        views.append(SimpleNamespace(**named))
    with np.errstate(all="ignore"):
        change = evaluate(loss, ends[0]) - evaluate(loss, ends[1])
        joint = len(family.responses) == len(predictions) > 1
        for name, parts in (_JOINT_PARTS if joint else _PARTS).items():
            weights = _weights(change, list(np.subtract(parts(views[0]), parts(views[1]))))
            if weights is not None and (joint or weights.min() > _AGREEMENT * weights.max()):
                return name
    return None
