"""Random responses: from NumPy's own generator where it has the family, and otherwise by the quantile."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.random import SFC64, Generator

from lossmith.arrays import Array
from lossmith.families.family import Family
from lossmith.families.numerics import laws
from lossmith.families.numerics.members import Members, inputs_of
from lossmith.families.registry import family_named
from lossmith.threads import over_spans

_BLOCK_ROWS = 32_768


@runtime_checkable
class Sampled(Protocol):
    """A family that draws for itself."""

    def draw(self, members: Members, random: Generator) -> Array: ...


def _negative_binomial(random: Generator, rows: int, mu: Array, sigma: Array) -> Array:
    return random.poisson(mu * sigma * random.standard_gamma(1 / sigma, rows))


def _tweedie(random: Generator, rows: int, mu: Array, sigma: Array, nu: Array) -> Array:
    claims = random.poisson(mu ** (2 - nu) / (sigma * (2 - nu)), rows)
    return sigma * (nu - 1) * mu ** (nu - 1) * random.standard_gamma(claims * (2 - nu) / (nu - 1))


def _beta(random: Generator, rows: int, mu: Array, sigma: Array) -> Array:
    precision = (1 - sigma) * (1 + sigma) / sigma**2
    return random.beta(mu * precision, (1 - mu) * precision, rows)


def _beta_binomial(random: Generator, rows: int, mu: Array, sigma: Array, trials: Array) -> Array:
    return random.binomial(trials.astype(np.int64), random.beta(mu / sigma, (1 - mu) / sigma, rows))


def _skew_normal(random: Generator, rows: int, nu: Array) -> Array:
    return (nu * np.abs(random.standard_normal(rows)) + random.standard_normal(rows)) / np.hypot(1, nu)


def _skew_t(random: Generator, rows: int, mu: Array, sigma: Array, nu: Array, tau: Array) -> Array:
    return mu + sigma * _skew_normal(random, rows, nu) * np.sqrt(tau / random.chisquare(tau, rows))


def _generalized_normal(random: Generator, rows: int, mu: Array, sigma: Array, nu: Array) -> Array:
    # A uniform share of a gamma of one shape more, which does not underflow where nu is large.
    return mu + sigma * random.uniform(-1, 1, rows) * random.standard_gamma(1 + 1 / nu, rows) ** (1 / nu)


# Only families whose quantile is costly. Each takes the generator, the rows, the parameters and the known values.
_GENERATORS: dict[str, Callable[..., Any]] = {
    "beta": _beta,
    "beta_binomial": _beta_binomial,
    "binomial": lambda random, rows, mu, trials: random.binomial(trials.astype(np.int64), mu, rows),
    "gamma": lambda random, rows, mu, sigma: mu * sigma**2 * random.standard_gamma(sigma**-2.0, rows),
    "gaussian": lambda random, rows, mu, sigma: mu + sigma * random.standard_normal(rows),
    "generalized_normal": _generalized_normal,
    "geometric": lambda random, rows, mu: np.floor(random.standard_exponential(rows) / np.log1p(1 / mu)),
    "inverse_gaussian": lambda random, rows, mu, sigma: random.wald(mu, sigma**-2.0, rows),
    "negative_binomial": _negative_binomial,
    "poisson": lambda random, rows, mu: random.poisson(mu, rows),
    "poisson_inverse_gaussian": lambda random, rows, mu, sigma: random.poisson(mu * random.wald(1, 1 / sigma, rows)),
    "skew_normal": lambda random, rows, mu, sigma, nu: mu + sigma * _skew_normal(random, rows, nu),
    "skew_t": _skew_t,
    "student_t": lambda random, rows, mu, sigma, nu: mu + sigma * random.standard_t(np.minimum(nu, 1e300), rows),
    "tweedie": _tweedie,
    "von_mises": lambda random, rows, mu, sigma: (
        (mu + np.pi + random.vonmises(0, sigma**-2.0, rows)) % math.tau - np.pi
    ),
}


def draw(members: Members, random: Generator) -> Array:
    """One response for each row, all of which have parameters; several responses are columns."""
    family = members.family
    if isinstance(family, Sampled):
        return family.draw(members, random)
    drawn = None
    if _has_generator(family):
        with contextlib.suppress(ValueError):  # a parameter at its limit, or a count beyond 64 bits
            drawn = _generated(_GENERATORS[family.name], members, random)
    if drawn is None:
        drawn = laws.quantile(members, np.maximum(random.random(members.rows), 2.0**-54))
    domain = family.domain
    # A draw that rounds to an open end of the support could not be fitted.
    if not domain.closed and (domain.lower > -math.inf or not np.isfinite(drawn).all()):
        drawn.clip(math.nextafter(domain.lower, 1), math.nextafter(domain.upper, 0), out=drawn)
    return drawn


@functools.lru_cache(maxsize=256)
def _has_generator(family: Family) -> bool:
    """A saved family may state other closed forms than today's of its name, and a user's may only share the name."""
    if family.name not in _GENERATORS:
        return False
    ours = family_named(family.name)
    return family.log_density == ours.log_density and _symbols(family) == _symbols(ours)


def _symbols(family: Family) -> list[Any]:
    return [each.symbol for each in inputs_of(family)]


def _generated(generator: Callable[..., Any], members: Members, random: Generator) -> Array:
    """Each block of rows after the first has a stream of its own, so that threads can share them out."""
    inputs, drawn = _symbols(members.family), np.empty(members.rows)

    @np.errstate(all="ignore")
    def fill(start: int, stream: Generator) -> None:
        some = members.take(rows := slice(start, min(start + _BLOCK_ROWS, members.rows)))
        drawn[rows] = generator(stream, some.rows, *map(some.shared, inputs))

    def fill_later(seed: list[int], span: slice) -> None:
        for block in range(1 + math.ceil(span.start / _BLOCK_ROWS), 1 + math.ceil(span.stop / _BLOCK_ROWS)):
            fill(block * _BLOCK_ROWS, Generator(SFC64([*seed, block])))

    fill(0, random)
    if members.rows > _BLOCK_ROWS:
        over_spans(functools.partial(fill_later, random.integers(2**63, size=2).tolist()), members.rows - _BLOCK_ROWS)
    return drawn
