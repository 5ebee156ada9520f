"""What can be read off a log-density: a mass at zero, a location, a scale, and where things happen."""

from __future__ import annotations

import functools
import itertools
import re
from dataclasses import dataclass

import numpy as np
import sympy

from lossmith.algebra.domains import Domain, domain_named
from lossmith.algebra.emit import evaluate
from lossmith.algebra.symbolic import FUNCTIONS
from lossmith.arrays import Array
from lossmith.families.family import Family
from lossmith.families.likelihood import Likelihood
from lossmith.families.numerics.members import Members
from lossmith.families.switches import switches_in

# The powers of the response's unit that a parameter is tried for, and the most parameters to try them on.
_POWERS, _MOST_PARAMETERS = (0.0, 1.0, -1.0, 2.0, -2.0, -0.5), 5
_PROBES = 48
_MOST_BARS = 3
_LOOPED = re.compile("(gamma|beta|student|tweedie)_|log_integral|log_partial_sum")


def has_atom(family: Family) -> bool:
    """Whether a family of amounts gives the value 0 a probability, rather than a density."""
    return 0 in family.atoms


@functools.lru_cache(maxsize=512)
def is_costly(form: sympy.Expr) -> bool:
    """Whether a closed form calls a function that takes a loop to compute, as the incomplete gamma function does."""
    return any(_LOOPED.search(type(call).__name__) for call in form.atoms(sympy.Function))


def roots_in(expression: sympy.Expr, variable: sympy.Symbol) -> list[sympy.Expr]:
    """Where each part that is linear in `variable` vanishes. Peaks, kinks and edges are found at such points."""
    tests = (test.lhs - test.rhs for test in expression.atoms(sympy.Rel))
    parts = (*expression.atoms(sympy.Add), *(each.args[0] for each in expression.atoms(sympy.Abs)), *tests)
    zeros = (_zeros(part, variable) for part in parts if part.has(variable))
    return sorted({each[0] for each in zeros if len(each) == 1}, key=sympy.default_sort_key)


def corners_in(expression: sympy.Expr, variable: sympy.Symbol) -> list[sympy.Expr]:
    """Where a formula may switch or end: the zeros of its switches and of what it takes logs and roots of.

    Only parts that are linear or quadratic in `variable`, between any absolute values in them, are solved.
    """
    parts = [*switches_in(expression), *(each.args[0] for each in expression.atoms(sympy.log))]
    parts += [1 + each.args[0] for each in expression.atoms(FUNCTIONS["log1p"])]
    parts += [each.base for each in expression.atoms(sympy.Pow) if not each.exp.is_integer]
    roots = set()
    for part in (part for part in parts if part.has(variable) and not part.is_positive):
        bars = [each for each in part.atoms(sympy.Abs) if each.has(variable)]
        for signs in itertools.product((1, -1), repeat=len(bars)) if len(bars) <= _MOST_BARS else ():
            branch = part.xreplace({bar: sign * bar.args[0] for bar, sign in zip(bars, signs, strict=True)})
            roots.update(_zeros(branch, variable))
    return sorted(roots, key=sympy.default_sort_key)


def _zeros(part: sympy.Expr, variable: sympy.Symbol) -> list[sympy.Expr]:
    if not part.is_polynomial(variable) or part.has(sympy.Piecewise):
        return []
    slope, zero = part.diff(variable), {variable: sympy.S.Zero}
    if not slope.has(variable):
        return [sympy.factor_terms(-part.xreplace(zero) / slope)] if slope != 0 else []
    if (bend := slope.diff(variable)).has(variable):
        return []
    vertex = sympy.factor_terms(-slope.xreplace(zero) / bend)
    square = -2 * part.xreplace({variable: vertex}) / bend
    return [] if square.is_negative else [vertex - sympy.sqrt(square), vertex + sympy.sqrt(square)]


def ordinary_values(domain: Domain, uniform: Array) -> Array:
    """Numbers between 0 and 1 as unremarkable values in a domain."""
    if domain.discrete:
        return domain.lower + np.floor(uniform * min(domain.upper - domain.lower + 1, 12))
    if np.isfinite(domain.upper - domain.lower):
        return domain.lower + (0.1 + 0.8 * uniform) * (domain.upper - domain.lower)
    return domain.lower + 0.3 * 10**uniform if np.isfinite(domain.lower) else 4 * uniform - 2


@dataclass(frozen=True)
class Symmetry:
    """How parameters follow the response: one shifts with it, and each carries a power of its unit.

    A parameter in `logarithms` is the log of something in the response's unit. `pivot` sets the scale.
    """

    location: int | None = None
    pivot: int | None = None
    powers: tuple[float, ...] = ()
    logarithms: tuple[bool, ...] = ()


@functools.lru_cache(maxsize=256)
def symmetry_of(family: Family) -> Symmetry:
    """Found by trial over many orders of magnitude, which sees through any spelling of the density."""
    if family.domain.discrete or family.known or np.isfinite(family.domain.upper) or has_atom(family):
        return Symmetry()
    random, domains = np.random.default_rng(0), [domain_named(p.domain) for p in family.parameters]
    symbols = (family.responses[0], *(p.symbol for p in family.parameters))
    y, *values = (ordinary_values(domain, random.random(_PROBES)) for domain in (family.domain, *domains))
    factors = 10 ** np.linspace(-12, 12, _PROBES)

    def log_density(*point: Array) -> Array:
        return evaluate(family.log_density, dict(zip(symbols, point, strict=True)))

    def agrees(other: Array) -> Array:
        same = np.isclose(other, base, rtol=1e-8, atol=1e-8) | ~(np.isfinite(base) | np.isfinite(other))
        return np.asarray(same.all(axis=-1))

    base = log_density(y, *values)
    if np.isfinite(base).sum() < _PROBES // 4:
        return Symmetry()
    on_line = family.domain.lower == -np.inf
    shift = np.resize([1, -1], _PROBES) * 10 ** np.linspace(-1, 5, _PROBES)
    shifting = (
        k
        for k, domain in enumerate(domains)
        if on_line and domain.name == "real"
        if agrees(log_density(y + shift, *(value + shift * (j == k) for j, value in enumerate(values))))
    )
    location = next(shifting, None)
    if len(domains) > _MOST_PARAMETERS:
        return Symmetry(location)
    logarithms = tuple(domain.name == "real" and not on_line for domain in domains)
    choices = [_POWERS if d.upper == np.inf and d.lower in (0, -np.inf) else (0.0,) for d in domains]
    trials = np.array(list(itertools.product(*choices)))
    scaled = map(_rescaled, values, [factors] * len(values), trials.T[:, :, None], logarithms)
    for powers in trials[agrees(log_density(y * factors, *scaled) + np.log(factors))]:
        for k, power in enumerate(powers):
            if power and (logarithms[k] or domains[k].name == "positive"):
                return Symmetry(location, k, tuple(powers), logarithms)
    return Symmetry(location)


def _rescaled(value: Array, factor: Array, power: Array | float, logarithm: bool) -> Array:
    return value + power * np.log(factor) if logarithm else value * factor**power


def standardised(members: Members) -> tuple[Members, Array, Array]:
    """Members of location 0 and scale 1, with the shift and the scale that turn their responses into ours.

    Rows then often differ in nothing, or in one shape, and the units of the response no longer matter.
    """
    symmetry, likelihood = symmetry_of(members.family), members.likelihood
    shift, scale = np.zeros(()), np.ones(())
    changed = {}

    def natural(k: int) -> Array:
        return likelihood.links[k].to_parameter(members.values[k])

    if symmetry.location is not None:
        shift, changed[symmetry.location] = natural(symmetry.location), np.zeros(())
    if (pivot := symmetry.pivot) is not None:
        size, is_logarithm = natural(pivot), symmetry.logarithms[pivot]
        scale = np.exp(size / symmetry.powers[pivot]) if is_logarithm else size ** (1 / symmetry.powers[pivot])
        changed[pivot] = np.asarray(0.0 if is_logarithm else 1.0)
        for k, power in enumerate(symmetry.powers):
            if power and k not in changed:
                changed[k] = np.asarray(_rescaled(natural(k), scale, -power, symmetry.logarithms[k]))
    links = tuple("identity" if k in changed else name for k, name in enumerate(likelihood.link_names))
    values = tuple(changed.get(k, value) for k, value in enumerate(members.values))
    return Members(Likelihood.shared(members.family, links, likelihood.fixed), values, members.rows), shift, scale
