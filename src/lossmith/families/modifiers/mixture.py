"""Mixtures: each row comes from one of several members of a family, and nothing records which."""

from __future__ import annotations

import dataclasses
import itertools
import numbers
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import sympy
from numpy.random import Generator

from lossmith.algebra.emit import evaluate
from lossmith.algebra.symbolic import FUNCTIONS
from lossmith.arrays import Array
from lossmith.errors import InputError
from lossmith.families.family import Family, Known, Parameter, Requirement, shared
from lossmith.families.likelihood import Likelihood
from lossmith.families.modifiers.recorded import Censored, Truncated, underlying
from lossmith.families.numerics import laws
from lossmith.families.numerics.members import Members
from lossmith.families.numerics.sampling import draw
from lossmith.families.registry import family_named
from lossmith.records import record

MAX_COMPONENTS, MAX_RESTARTS = 30, 1_000


def mixture(family: str | Family = "gaussian", components: int = 2, *, restarts: int = 12) -> Family:
    """A family in which each row comes from one of `components` members of `family`.

    Every component has its own coefficients for each formula. The option `odds` gives a formula for the odds of
    each component against the first. The fit is the best of `restarts` starts, or of more where they disagree. The
    option `seed` repeats them.

    >>> [p.name for p in mixture("gaussian", components=2).parameters]
    ['mu[1]', 'sigma[1]', 'mu[2]', 'sigma[2]', 'odds[2]']
    """
    for option, value, most in (("components", components, MAX_COMPONENTS), ("restarts", restarts, MAX_RESTARTS)):
        if not isinstance(value, numbers.Integral) or isinstance(value, bool) or not 1 <= value <= most:
            raise InputError(f"{option} must be a whole number from 1 to {most:,}, and is {value!r:.40}.")
    return family_named(family) if components == 1 else Mixture(family_named(family), int(components), int(restarts))


@record("mixture_family")
class Mixture(Family):
    """The parameters are those of each component in turn, and then the odds of the second, the third and so on."""

    component: Family
    components: int
    restarts: int = 12

    def __post_init__(self) -> None:
        if isinstance(self.component, Mixture | Censored | Truncated) or not 2 <= self.components <= MAX_COMPONENTS:
            raise InputError(
                f"A mixture has from 2 to {MAX_COMPONENTS} components of a plain family, which is not a mixture "
                "itself. Give censoring and truncation as options of the fit."
            )

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"{self.component.name}_mixture"

    @property
    def about(self) -> str:  # type: ignore[override]
        return f"Each row comes from one of {self.components} {self.component.name} components."

    @property
    def support(self) -> str:  # type: ignore[override]
        return self.component.support

    @property
    def known(self) -> tuple[Known, ...]:  # type: ignore[override]
        return self.component.known

    @cached_property
    def responses(self) -> tuple[sympy.Symbol, ...]:
        return self.component.responses

    @property
    def atoms(self) -> tuple[float, ...]:  # type: ignore[override]
        return self.component.atoms

    @property
    def classes(self) -> tuple[str, ...]:
        return self.component.classes  # type: ignore[attr-defined]

    @cached_property
    def is_location(self) -> bool:
        return False

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:  # type: ignore[override]
        labels = range(1, self.components + 1)
        own = (dataclasses.replace(p, name=f"{p.name}[{k}]") for k in labels for p in self.component.parameters)
        return (*own, *(Parameter(f"odds[{k}]", "positive", "log", "odds", "1") for k in labels[1:]))

    def span(self, k: int) -> slice:
        """Where the parameters of a component, counted from 0, lie among the mixture's."""
        count = len(self.component.parameters)
        return slice(k * count, (k + 1) * count)

    def adapted(self, outcomes: tuple[str, ...]) -> Family:
        return shared(dataclasses.replace(self, component=self.component.adapted(outcomes)))

    @cached_property
    def _odds(self) -> list[sympy.Expr]:
        return [sympy.S.One, *(p.symbol for p in self.parameters[1 - self.components :])]

    def _each(self, expression: sympy.Expr) -> list[sympy.Expr]:
        """An expression in the component's parameters, for each component."""
        symbols = [p.symbol for p in self.component.parameters]
        return [
            expression.xreplace(dict(zip(symbols, (p.symbol for p in self.parameters[self.span(k)]), strict=True)))
            for k in range(self.components)
        ]

    def _average(self, terms: list[sympy.Expr]) -> sympy.Expr:
        return sympy.Add(*(odds * term for odds, term in zip(self._odds, terms, strict=True))) / sympy.Add(*self._odds)

    def _log_average(self, expression: sympy.Expr) -> sympy.Expr:
        logs, logsumexp = [sympy.log(odds) for odds in self._odds], FUNCTIONS["logsumexp"]
        return logsumexp(*map(sympy.Add, logs, self._each(expression))) - logsumexp(*logs)

    @cached_property
    def log_density(self) -> sympy.Expr:
        density = self.component.log_density
        if self.component.form("lowest") is None and self.component.form("highest") is None:
            return self._log_average(density)
        return self._log_average(sympy.Piecewise((density, self._inside), (-sympy.oo, True)))

    @property
    def _ends(self) -> list[sympy.Expr]:
        stated = map(self.component.form, ("lowest", "highest"))
        return [far if end is None else end for end, far in zip(stated, (-sympy.oo, sympy.oo), strict=True)]

    @property
    def _inside(self) -> sympy.Basic:
        return sympy.And(self._ends[0] <= self.responses[0], self.responses[0] <= self._ends[1])

    def _form(self, name: str) -> sympy.Expr | None:
        own = self.component.form(name)
        if name == "crps" and self.component.log_density == family_named("gaussian").log_density:
            return self._gaussian_crps()
        if own is None or name in ("quantile", "crps") or (self.domain.periodic and name in ("mean", "variance")):
            return None
        if name in ("lowest", "highest"):
            return (sympy.Min if name == "lowest" else sympy.Max)(*self._each(own), evaluate=False)
        # A component's tails hold only between its own ends.
        beyond = {"cdf": (0, 1), "log_cdf": (-sympy.oo, 0), "log_sf": (0, -sympy.oo)}.get(name)
        if beyond and self._inside is not sympy.true:
            own = sympy.Piecewise(
                (own, self._inside), (beyond[0], self.responses[0] < self._ends[0]), (beyond[1], True)
            )
        if name in ("log_cdf", "log_sf"):
            return self._log_average(own)
        if name != "variance":
            return self._average(self._each(own)) if name in ("cdf", "mean") else None
        if (mean := self.component.form("mean")) is None or own.has(sympy.oo, sympy.nan):
            return None
        whole = self._average(self._each(mean))
        return self._average([v + (m - whole) ** 2 for v, m in zip(self._each(own), self._each(mean), strict=True)])

    def _gaussian_crps(self) -> sympy.Expr:
        """E|Y - y| - E|Y - Y'| / 2, in which every difference is Gaussian."""

        def distance(gap: sympy.Expr, std: sympy.Expr) -> sympy.Expr:
            z = abs(gap) / (std * sympy.sqrt(2))
            return abs(gap) * FUNCTIONS["erf"](z) + std * sympy.sqrt(2 / sympy.pi) * sympy.exp(-(z**2))

        named = {p.name: self._each(p.symbol) for p in self.component.parameters}
        parts, total = list(zip(self._odds, named["mu"], named["sigma"], strict=True)), sympy.Add(*self._odds)
        within = (odds**2 * sigma / sympy.sqrt(sympy.pi) for odds, _, sigma in parts)
        pairs = itertools.combinations(parts, 2)
        between = (a * b * distance(m - n, sympy.sqrt(s**2 + t**2)) for (a, m, s), (b, n, t) in pairs)
        from_y = self._average([distance(self.responses[0] - mu, sigma) for _, mu, sigma in parts])
        return from_y - sympy.Add(*within, *between) / total**2

    def members_of(self, members: Members, k: int) -> Members:
        """One component of each row, counted from 0."""
        span, whole = self.span(k), members.likelihood
        likelihood = dataclasses.replace(
            whole, family=self.component, link_names=whole.link_names[span], fixed=whole.fixed[span]
        )
        return Members(likelihood, (*members.values[span], *members.values[len(self.parameters) :]), members.rows)

    def log_odds(self, members: Members) -> Array:
        return np.column_stack([members.evaluate(sympy.log(odds)) for odds in self._odds])

    def shares(self, members: Members) -> Array:
        """The probability of each component before the response is seen, a column for each."""
        return _normalised(self.log_odds(members))

    def draw(self, members: Members, random: Generator) -> Array:
        chosen = (random.random((members.rows, 1)) > self.shares(members).cumsum(axis=1)[:, :-1]).sum(axis=1)
        drawn = np.empty((members.rows, len(self.responses)))
        for k in np.unique(chosen):
            rows = np.flatnonzero(chosen == k)
            drawn[rows] = draw(self.members_of(members, k).take(rows), random).reshape(len(rows), -1)
        return drawn if len(self.responses) > 1 else drawn[:, 0]

    def ends(self, data: Sequence[Array]) -> tuple[Array | float, Array | float]:
        return self.component.ends(data)

    def requirements(self, data: Sequence[Array]) -> Iterator[Requirement]:
        return self.component.requirements(data)

    def marginal(self, members: Members, response: int) -> Members:
        parts = [self.component.marginal(self.members_of(members, k), response) for k in range(self.components)]  # type: ignore[attr-defined]
        family = dataclasses.replace(self, component=parts[0].family)
        values = [*(value for part in parts for value in part.values), *map(members.evaluate, self._odds[1:])]
        return Members.at(family, dict(zip((p.name for p in family.parameters), values, strict=True)))

    def covariance(self, members: Members) -> Array:
        parts, component = [self.members_of(members, k) for k in range(self.components)], self.component
        responses, shares = range(len(self.responses)), self.shares(members).T[:, :, None]
        means = np.array([np.column_stack([laws.mean(component.marginal(p, j)) for j in responses]) for p in parts])  # type: ignore[attr-defined]
        gaps = means - (shares * means).sum(axis=0)
        spreads = (component.covariance(p) + g[:, :, None] * g[:, None, :] for p, g in zip(parts, gaps, strict=True))  # type: ignore[attr-defined]
        return sum((share[:, :, None] * spread for share, spread in zip(shares, spreads, strict=True)), np.zeros(()))


def mixture_in(family: Family) -> Mixture:
    """The mixture under any censoring and truncation."""
    if not isinstance(found := underlying(family), Mixture):
        raise InputError(f"The {family.name} family has no components. Fit mixture({family.name!r}, components=2).")
    return found


def component_likelihood(whole: Likelihood, truncated: bool) -> Likelihood:
    """One component, censored as the mixture is. Truncating each is only near to truncating the mixture."""

    def inner(family: Family) -> Family:
        if isinstance(family, Truncated) and not truncated:
            return inner(family.base)
        if isinstance(family, Censored | Truncated):
            return dataclasses.replace(family, base=inner(family.base))
        return mixture_in(family).component

    span = mixture_in(whole.family).span(0)
    return Likelihood(inner(whole.family), whole.link_names[span], whole.fixed[span])


def membership(likelihood: Likelihood, predictors: Sequence[Array], data: Sequence[Array]) -> Array:
    """The probability of each component given each row's data, which follow the family's `data_symbols`."""
    family, component = mixture_in(likelihood.family), component_likelihood(likelihood, truncated=False)
    values = dict(zip(likelihood.family.data_symbols, data, strict=True))
    losses = [
        evaluate(component.loss, values | dict(zip(component.predictors, predictors[family.span(k)], strict=True)))
        for k in range(family.components)
    ]
    members = Members(likelihood, (*predictors, *data[len(family.responses) :]), len(data[0]))
    with np.errstate(all="ignore"):
        return _normalised(family.log_odds(members) - np.fmin(np.column_stack(losses), np.inf))


def _normalised(logs: Array) -> Array:
    weights = np.exp(logs - logs.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)
