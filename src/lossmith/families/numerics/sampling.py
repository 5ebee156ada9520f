"""Random responses: from NumPy's own generator where it has the family, and otherwise by the quantile."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.random import Generator

from lossmith.arrays import Array
from lossmith.families.numerics import laws
from lossmith.families.numerics.members import Members, inputs_of
from lossmith.families.registry import registered_families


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


# Only families whose quantile is costly. Each takes the generator, the rows, the parameters and the known values.
_GENERATORS: dict[str, Callable[..., Any]] = {
    "beta": _beta,
    "beta_binomial": _beta_binomial,
    "binomial": lambda random, rows, mu, trials: random.binomial(trials.astype(np.int64), mu, rows),
    "gamma": lambda random, rows, mu, sigma: mu * sigma**2 * random.standard_gamma(sigma**-2.0, rows),
    "gaussian": lambda random, rows, mu, sigma: mu + sigma * random.standard_normal(rows),
    "geometric": lambda random, rows, mu: np.floor(random.standard_exponential(rows) / np.log1p(1 / mu)),
    "inverse_gaussian": lambda random, rows, mu, sigma: random.wald(mu, sigma**-2.0, rows),
    "negative_binomial": _negative_binomial,
    "poisson": lambda random, rows, mu: random.poisson(mu, rows),
    "poisson_inverse_gaussian": lambda random, rows, mu, sigma: random.poisson(mu * random.wald(1, 1 / sigma, rows)),
    "student_t": lambda random, rows, mu, sigma, nu: mu + sigma * random.standard_t(np.minimum(nu, 1e300), rows),
    "tweedie": _tweedie,
}


def draw(members: Members, random: Generator) -> Array:
    """One response for each row, all of which have parameters; several responses are columns."""
    family = members.family
    if isinstance(family, Sampled):
        return family.draw(members, random)
    drawn = None
    if family.name in _GENERATORS and family in registered_families():
        values = [members.shared(each.symbol) for each in inputs_of(family)]
        try:
            with np.errstate(all="ignore"):
                drawn = np.asarray(_GENERATORS[family.name](random, members.rows, *values), dtype=float)
        except ValueError:  # a parameter at its limit, or a count beyond 64 bits
            drawn = None
    if drawn is None:
        drawn = laws.quantile(members, np.maximum(random.random(members.rows), 2.0**-54))
    domain = family.domain
    # A draw that rounds to an open end of the support could not be fitted.
    return drawn if domain.closed else drawn.clip(np.nextafter(domain.lower, 1), np.nextafter(domain.upper, 0))
