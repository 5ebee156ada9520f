"""Finding the catalogue's family that has a given loss, by comparing values rather than spellings."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy

from lossmith.algebra.domains import Domain, domain_named
from lossmith.algebra.emit import evaluate
from lossmith.algebra.links import LINKS, Link
from lossmith.algebra.stable import stabilise
from lossmith.arrays import Array
from lossmith.errors import InputError
from lossmith.families.derivation.loss_names import scattered
from lossmith.families.derivation.to_loss import derive
from lossmith.families.family import Declared, Family, Parameter
from lossmith.families.modifiers.zeros import WithZeros
from lossmith.families.registry import registered_families

Y, MU = sympy.symbols("y mu", real=True)
TESTS_FOR_ZERO = (sympy.Eq(Y, 0), sympy.Ne(Y, 0), Y > 0)

_NEAR_POINTS, _FAR_POINTS = 60, 3_000
# The links on whose scale a loss may take its prediction, by the domain of the family's own parameter.
_LINKS = {"real": ("log",), "positive": ("log",), "unit": ("logit", "probit", "cloglog"), "angle": ()}


@dataclass(frozen=True)
class Probes:
    """Responses, each with two predictions. The first `_NEAR_POINTS` are of size 1, and the others of all sizes."""

    y: Array
    first: Array
    second: Array

    @staticmethod
    def over(support: Domain, prediction: Domain, loss: sympy.Expr, seed: int = 0) -> Probes:
        rng, count = np.random.default_rng(seed), _NEAR_POINTS + _FAR_POINTS
        # A loss may change its ways at any size, and above all near a number that it mentions.
        numbers = [abs(n) for n in map(float, loss.atoms(sympy.Number)) if 1e-100 < abs(n) < 1e100]
        marks = [n**power for n in numbers for power in (1, -1, 0.5, -0.5)]
        sizes = rng.choice([*np.logspace(-9, 9, 37), *marks], count) * np.exp(rng.normal(size=count))
        sizes[:_NEAR_POINTS] = 1

        def points(domain: Domain) -> Array:
            values = scattered(domain, rng, count)
            if domain.upper < np.inf:
                odds = np.clip(sizes, 1e-5, 1e5) * np.exp(rng.normal(size=count))
                return values if domain.discrete else domain.lower + (domain.upper - domain.lower) * odds / (1 + odds)
            return np.floor(values * sizes) if domain.discrete else values * sizes

        return Probes(points(support), points(prediction), points(prediction))

    @property
    def near(self) -> Probes:
        return Probes(*(values[:_NEAR_POINTS] for values in (self.y, self.first, self.second)))

    def losses(self, loss: sympy.Expr, values: dict[sympy.Symbol, Any] | None = None) -> Array:
        """A line of losses for each of the two predictions."""
        return evaluate(loss, {Y: self.y, MU: np.array([self.first, self.second]), **(values or {})})


def factor_between(given: Array, other: Array) -> float | None:
    """The positive factor that takes `other` to `given`, but for terms in the response alone, if there is one."""
    with np.errstate(all="ignore"):
        change, other_change = given[0] - given[1], other[0] - other[1]
        near = np.isfinite(change[:_NEAR_POINTS]).nonzero()[0]
        factor = change[near] @ other_change[near] / (other_change[near] @ other_change[near])
        if len(near) < _NEAR_POINTS / 6 or not 0 < factor < np.inf:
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

    family: Family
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
    return [f for f in declared if f.support == support and f.parameters[0].domain in _LINKS]


def recognised(loss: sympy.Expr, supports: list[str]) -> Match | None:
    """The simplest family whose loss this is, up to terms in the response and a positive factor."""
    families = [f for support in supports for f in sorted(_families(support), key=_preference)]
    for shapes, linked in itertools.product((0, 1), (False, True)):
        for candidate in (_candidate(family) for family in families if len(family.parameters) <= 2 + shapes):
            first = candidate.family.parameters[0]
            for link in _LINKS[first.domain] if linked else ["identity"]:
                for reading in _readings(first, LINKS[link]) if len(candidate.shapes) == shapes else ():
                    if match := _match(loss, candidate, *reading):
                        return match
    return None


def recognised_by_name(loss: sympy.Expr, support: str | None) -> Match | None:
    """The same for a loss that is written in a family's own names, such as `sigma`, `trials` or `mu[2]`."""
    given = {symbol.name: symbol for symbol in loss.free_symbols}
    if "n" in given and "trials" not in given:
        given["trials"] = given.pop("n")
    families = [f for family in registered_families() for f in _sized(family, given)]
    if loss.has(*TESTS_FOR_ZERO):
        families += [WithZeros(f, hurdle) for f in families if _takes_zeros(f) for hurdle in (True, False)]
    for family in sorted(families, key=_preference):
        names = {symbol.name for symbol in (*family.data_symbols, *(p.symbol for p in family.parameters))}
        if support in (None, family.support) and given.keys() <= names and _is_loss_of(family, loss, given):
            return Match(family, MU, {})
    return None


def _preference(family: Family) -> tuple[bool, bool, int]:
    """Of two families with one loss, the one that assumes less comes first: hurdle_gamma, gamma, exponential."""
    base = family.base if isinstance(family, WithZeros) else family
    return base is family, len(base.parameters) != 2, len(base.parameters)


def _takes_zeros(family: Family) -> bool:
    return isinstance(family, Declared) and family.support in ("count", "positive", "unit")


def _sized(family: Family, names: Collection[str]) -> Iterator[Family]:
    """A family of classes or of several responses, for the labels that the names have in brackets."""
    found = {label for name in names for label in re.findall(r"^(?:y|mu|width)\[(.*)\]$", name)}
    labels = tuple(sorted(found, key=lambda label: (int(label) if label.isdecimal() else -1, label)))
    if bool(labels) != (family.support == "classes" or len(family.responses) > 1):
        return
    if not labels:
        yield family
        return
    # The first class has no parameter of its own, and under `ordinal` neither has the last.
    for outcomes in (labels, ("first", *labels), ("first", *labels, "last")):
        with contextlib.suppress(InputError):
            yield family.adapted(outcomes)


def _is_loss_of(family: Family, loss: sympy.Expr, given: Mapping[str, sympy.Symbol]) -> bool:
    """Whether the two agree at three settings of the further parameters, each with a factor of its own."""
    predictions = [p for p in family.parameters if p.option == family.options[0]]
    rng, values = np.random.default_rng(0), dict[sympy.Symbol, Any]()
    for seed, response in enumerate(family.responses):
        values[response] = Probes.over(family.domain, family.domain, loss, seed).y
    for seed, p in enumerate(predictions):
        probes = Probes.over(family.domain, domain_named(p.domain), loss, seed)
        values[p.symbol] = np.array([probes.first, probes.second])
    for known in family.known:  # trials, of which there are never fewer than successes
        values[known.symbol] = values[family.responses[0]] + rng.integers(4, size=len(probes.y))
    own = stabilise(-family.log_density, [p.symbol for p in predictions])
    for _ in range(3):
        further = (p for p in family.parameters if p not in predictions)
        values |= {p.symbol: scattered(domain_named(p.domain), rng, 1, reach=0.7)[0] for p in further}
        renamed = {given[symbol.name]: value for symbol, value in values.items() if symbol.name in given}
        if not factor_between(evaluate(loss, renamed), evaluate(own, values)):
            return False
    return True


def _readings(parameter: Parameter, link: Link) -> Iterator[tuple[sympy.Expr, str, str]]:
    """What the family's first parameter may be in terms of MU, the domain of MU, and the link to fit with."""
    if link.name == "identity":
        yield MU, parameter.domain, parameter.link
        return
    yield link.inverse(MU), "real", link.name
    if parameter.domain == "real":
        yield link.forward(MU), link.reaches, parameter.link


def _match(loss: sympy.Expr, candidate: _Candidate, prediction: sympy.Expr, domain: str, link: str) -> Match | None:
    family, own = candidate.family, _composed(candidate.loss, prediction)
    probes, given = _probed(loss, family.support, domain)
    values = {shape: _shape(given[:, :_NEAR_POINTS], own, shape, probes.near) for shape in candidate.shapes}
    if None in values.values() or not factor_between(
        given, probes.losses(own, {p.symbol: v for p, v in values.items()})
    ):
        return None
    first, *others = family.parameters
    held = (dataclasses.replace(p, held=values.get(p, p.held)) for p in others)
    found = dataclasses.replace(family, parameters=(dataclasses.replace(first, link=link), *held))
    return Match(found, prediction, {p.name: value for p, value in values.items() if value is not None})


@functools.cache
def _composed(loss: sympy.Expr, prediction: sympy.Expr) -> sympy.Expr:
    return stabilise(loss.xreplace({MU: prediction}), [MU])


@functools.lru_cache(maxsize=16)
def _probed(loss: sympy.Expr, support: str, prediction: str) -> tuple[Probes, Array]:
    probes = Probes.over(domain_named(support), domain_named(prediction), loss)
    return probes, probes.losses(loss)


def _shape(given: Array, own: sympy.Expr, shape: Parameter, probes: Probes) -> float | None:
    """The value of a shape parameter at which the two losses are proportional near size 1, if there is one."""
    link = LINKS[shape.link]

    def misfit(values: Array) -> Array:
        losses = probes.losses(own, {shape.symbol: values[:, None, None]})
        with np.errstate(all="ignore"):
            changes = [both[..., 0, :] - both[..., 1, :] for both in (given, losses)]
            usable = np.isfinite(changes[0])
            wanted, found = (c[..., usable] / np.linalg.norm(c[..., usable], axis=-1, keepdims=True) for c in changes)
            return np.nan_to_num(np.linalg.norm(found - wanted, axis=-1), nan=2)

    # Each grid is laid over the best cell of the last. A shape far from any fit is given up early.
    centre, reach = 0.0, 12.0
    for _ in range(12):
        grid = centre + reach * np.linspace(-1, 1, 49)
        misfits = misfit(link.to_parameter(grid))
        centre, reach = grid[misfits.argmin()], reach / 24
        if misfits.min() > 1e-10 + 10 * reach:
            return None
    best = float(link.to_parameter(centre))
    short = float(f"{best:.6g}")
    value = short if misfit(np.array([short]))[0] < 1e-13 + 2 * misfits.min() else float(f"{best:.13g}")
    return value if domain_named(shape.domain).contains(value) else None
