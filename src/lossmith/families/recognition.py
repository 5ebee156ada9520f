"""Finding the catalogue's family that has a given loss, by comparing values rather than spellings."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import sympy

from lossmith.algebra.domains import Domain, domain_named
from lossmith.algebra.emit import evaluate
from lossmith.algebra.links import LINKS, Link
from lossmith.algebra.stable import stabilise
from lossmith.arrays import Array
from lossmith.families.derivation import derive
from lossmith.families.family import Declared, Parameter
from lossmith.families.loss_names import scattered
from lossmith.families.registry import registered_families

Y, MU = sympy.symbols("y mu", real=True)

_NEAR_POINTS, _FAR_POINTS = 60, 3_000
# What a prediction may stand for, by the domain of the family's own parameter.
_SCALES = {
    "real": ("identity", "log"),
    "positive": ("identity", "log"),
    "unit": ("identity", "logit", "probit", "cloglog"),
}


@dataclass(frozen=True)
class Probes:
    """Responses, each with two predictions. The first `_NEAR_POINTS` are of size 1, and the others of all sizes."""

    y: Array
    first: Array
    second: Array

    @staticmethod
    def over(support: Domain, prediction: Domain, loss: sympy.Expr) -> Probes:
        rng, count = np.random.default_rng(0), _NEAR_POINTS + _FAR_POINTS
        # A loss may change its ways at any size, and above all near a number that it mentions.
        numbers = [abs(n) for n in map(float, loss.atoms(sympy.Number)) if 1e-100 < abs(n) < 1e100]
        marks = [n**power for n in numbers for power in (1, -1, 0.5, -0.5)]
        sizes = rng.choice([*np.logspace(-9, 9, 37), *marks], count) * np.exp(rng.normal(size=count))
        sizes[:_NEAR_POINTS] = 1

        def points(domain: Domain) -> Array:
            values = scattered(domain, rng, count)
            if domain.upper < np.inf:
                odds = np.clip(sizes, 1e-5, 1e5) * np.exp(rng.normal(size=count))
                return values if domain.discrete else odds / (1 + odds)
            return np.floor(values * sizes) if domain.discrete else values * sizes

        return Probes(points(support), points(prediction), points(prediction))

    @property
    def near(self) -> Probes:
        return Probes(*(values[:_NEAR_POINTS] for values in (self.y, self.first, self.second)))

    def losses(self, loss: sympy.Expr, values: dict[sympy.Symbol, float] | None = None) -> Array:
        """A line of losses for each of the two predictions."""
        return evaluate(loss, {Y: self.y, MU: np.array([self.first, self.second]), **(values or {})})


def factor_between(given: Array, other: Array) -> float | None:
    """The positive factor that takes `other` to `given`, but for terms in the response alone, if there is one."""
    with np.errstate(all="ignore"):
        change, other_change = given[0] - given[1], other[0] - other[1]
        near = np.isfinite(change[:_NEAR_POINTS]).nonzero()[0]
        factor = change[near] @ other_change[near] / (other_change[near] @ other_change[near])
        if len(near) < _NEAR_POINTS / 3 or not 0 < factor < np.inf:
            return None
        sizes = np.abs(given).sum(axis=0) + factor * np.abs(other).sum(axis=0)
        slack = 1e-8 * sizes + 1e-11 * np.median(sizes[near])
        # Far points where either side overflows say nothing; near ones must agree on where the loss exists.
        agree = ~(np.abs(change - factor * other_change) > slack)
        same_support = (np.isfinite(change) == np.isfinite(other_change))[:_NEAR_POINTS]
    return float(factor) if agree.all() and same_support.all() else None


@dataclass(frozen=True)
class Match:
    """The loss is that of `family` at `values`, with the first parameter written as `prediction`."""

    family: Declared
    prediction: sympy.Expr
    values: dict[str, float]


@dataclass(frozen=True)
class _Candidate:
    """A family's loss in Y and MU at a scale of 1. `shapes` are the parameters that it still depends on."""

    family: Declared
    loss: sympy.Expr
    shapes: tuple[Parameter, ...]


@functools.cache
def _candidate(family: Declared) -> _Candidate:
    first, *others = family.parameters
    scale = {p.name: 1.0 for p in others if p.name == "sigma" and family.is_location}
    loss = derive(family, **scale).computable.xreplace({family.responses[0]: Y, first.symbol: MU})  # type: ignore[arg-type]
    return _Candidate(family, loss, tuple(p for p in others if loss.has(p.symbol)))


def _families(support: str) -> list[Declared]:
    declared = (f for f in registered_families() if isinstance(f, Declared) and not f.known)
    return [f for f in declared if f.support == support and f.parameters[0].domain in _SCALES]


def recognised(loss: sympy.Expr, supports: list[str]) -> Match | None:
    """The simplest family whose loss this is, up to terms in the response and a positive factor."""
    candidates = [_candidate(family) for support in supports for family in _families(support)]
    # Of two families with one loss, the one with a free dispersion assumes less: gamma, not exponential.
    candidates.sort(key=lambda c: (len(c.shapes), -len(c.family.parameters)))
    for shapes, group in itertools.groupby(candidates, key=lambda c: len(c.shapes)):
        views = [(k, c, link) for c in group for k, link in enumerate(_SCALES[c.family.parameters[0].domain])]
        for _, candidate, link in sorted(views, key=lambda view: view[0]) if shapes <= 2 else ():
            for prediction, domain, fitted_link in _readings(candidate.family.parameters[0], LINKS[link]):
                if match := _match(loss, candidate, prediction, domain, fitted_link):
                    return match
    return None


def recognised_by_name(loss: sympy.Expr, supports: list[str]) -> Match | None:
    """The same for a loss that mentions further parameters, under the names that the family gives them."""
    names = {symbol.name: symbol for symbol in loss.free_symbols - {Y, MU}}
    families = (family for support in supports for family in _families(support))
    for family in sorted(families, key=lambda family: len(family.parameters)):
        first, *others = family.parameters
        if set(names) <= {p.name for p in others}:
            own = derive(family).computable.xreplace({family.responses[0]: Y, first.symbol: MU})
            probes, rng = Probes.over(family.domain, domain_named(first.domain), loss), np.random.default_rng(0)
            settings = ({p: scattered(domain_named(p.domain), rng, 1, reach=0.7)[0] for p in others} for _ in range(3))
            symbols = ({s: v for p, v in each.items() for s in (p.symbol, names.get(p.name))} for each in settings)
            if all(factor_between(probes.losses(loss, values), probes.losses(own, values)) for values in symbols):
                return Match(family, MU, {})
    return None


def _readings(parameter: Parameter, link: Link) -> Iterator[tuple[sympy.Expr, str, str]]:
    """What the family's first parameter may be in terms of MU, the domain of MU, and the link to fit with."""
    if link.name == "identity":
        yield MU, parameter.domain, parameter.link
        return
    yield link.inverse(MU), "real", link.name
    if parameter.domain == "real":
        yield link.forward(MU), link.reaches, parameter.link


def _match(loss: sympy.Expr, candidate: _Candidate, prediction: sympy.Expr, domain: str, link: str) -> Match | None:
    family = candidate.family
    probes, given = _probed(loss, family.support, domain)
    if np.isfinite(given[:, :_NEAR_POINTS]).mean() < 0.5:
        return None
    own = stabilise(candidate.loss.xreplace({MU: prediction}), [MU])
    for values in _shapes(given[:, :_NEAR_POINTS], own, candidate.shapes, probes.near):
        factor = factor_between(given, probes.losses(own, {p.symbol: value for p, value in values.items()}))
        if factor is not None:
            first, *others = family.parameters
            held = (dataclasses.replace(p, held=values.get(p, p.held)) for p in others)
            found = dataclasses.replace(family, parameters=(dataclasses.replace(first, link=link), *held))
            return Match(family if found == family else found, prediction, {p.name: v for p, v in values.items()})
    return None


@functools.lru_cache(maxsize=16)
def _probed(loss: sympy.Expr, support: str, prediction: str) -> tuple[Probes, Array]:
    probes = Probes.over(domain_named(support), domain_named(prediction), loss)
    return probes, probes.losses(loss)


def _shapes(
    given: Array, own: sympy.Expr, shapes: tuple[Parameter, ...], probes: Probes
) -> Iterator[dict[Parameter, float]]:
    """Values of the shape parameters at which the two losses are proportional near size 1, round numbers first."""
    if not shapes:
        yield {}
        return
    from scipy.optimize import least_squares

    with np.errstate(all="ignore"):
        target = given[0] - given[1]
    usable = np.isfinite(target)

    def values(predictors: Array) -> dict[Parameter, float]:
        return {p: float(LINKS[p.link].to_parameter(eta)) for p, eta in zip(shapes, predictors, strict=True)}

    def misfit(predictors: Array) -> Array:
        losses = probes.losses(own, {p.symbol: value for p, value in values(predictors).items()})[:, usable]
        with np.errstate(all="ignore"):
            change = losses[0] - losses[1]
            gap = change / np.linalg.norm(change) - target[usable] / np.linalg.norm(target[usable])
        return np.nan_to_num(gap, nan=1)

    grid = np.array(list(itertools.product([-6.1, -3.1, -1.1, -0.3, 0.2, 0.9, 3.1, 6.1], repeat=len(shapes))))
    start = min(grid, key=lambda point: float(np.abs(misfit(point)).sum()))
    with np.errstate(all="ignore"):
        best = least_squares(misfit, start, method="lm", xtol=1e-15, ftol=1e-4, gtol=1e-15, max_nfev=80)
    exact = values(best.x)
    if np.abs(best.fun).max() < 1e-7 and all(domain_named(p.domain).contains(v) for p, v in exact.items()):
        for digits in (7, 12):
            rounded = {p: float(f"{value:.{digits}g}") for p, value in exact.items()}
            if (
                digits == 12
                or np.abs(misfit(np.array([LINKS[p.link].to_predictor(v) for p, v in rounded.items()]))).max() < 1e-13
            ):
                yield rounded
