"""Families for several responses at once, as in `a + b ~ x`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import sympy
from numpy.random import Generator

from lossmith.arrays import Array
from lossmith.errors import InputError
from lossmith.families.catalogue.bounded import beta
from lossmith.families.catalogue.real import gaussian
from lossmith.families.family import Family, Parameter, Requirement, shared
from lossmith.families.numerics.members import Members
from lossmith.records import record

ALIASES = {"multivariate_normal": "multivariate_gaussian", "mvn": "multivariate_gaussian"}

MAX_RESPONSES = 20
# Shares that were rounded to whole percentages still count as adding up to one.
_ROUNDING_PER_SHARE = 0.005


class Multivariate(Family):
    """`outcomes` are the labels of the responses."""

    outcomes: tuple[str, ...]

    @cached_property
    def responses(self) -> tuple[sympy.Symbol, ...]:
        return tuple(self.domain.symbol(f"y[{label}]") for label in self.outcomes)

    def adapted(self, outcomes: tuple[str, ...]) -> Family:
        if not 2 <= len(set(outcomes)) == len(outcomes) <= MAX_RESPONSES:
            raise InputError(
                f"The {self.name} family takes from 2 to {MAX_RESPONSES} different responses, as in 'a + b ~ x', "
                f"and the formula gives {len(outcomes)}."
            )
        return shared(type(self)(outcomes))  # type: ignore[call-arg]

    def marginal(self, members: Members, response: int) -> Members:
        """The distribution of one response alone."""
        raise NotImplementedError

    def covariance(self, members: Members) -> Array:
        """A matrix for each row, or a single one if rows do not differ."""
        raise NotImplementedError

    def _symbols(self, option: str) -> list[sympy.Symbol]:
        return [p.symbol for p in self.parameters if p.option == option]

    def _values(self, members: Members, option: str) -> Array:
        return np.stack(np.broadcast_arrays(*map(members.shared, self._symbols(option))), axis=-1)


@record("multivariate_gaussian_family")
class MultivariateGaussian(Multivariate):
    """Each residual is a regression on the earlier ones, with slopes `phi` and standard deviation `sigma`.

    Any such values give a valid covariance, and every covariance has them (its modified Cholesky factors).
    """

    outcomes: tuple[str, ...] = ("1", "2")

    name = "multivariate_gaussian"
    support = "real"
    about = "Several responses with correlated Gaussian noise: `a + b ~ x`."

    @cached_property
    def pairs(self) -> list[tuple[int, int]]:
        """The response and the earlier one that each `phi` joins."""
        return [(later, earlier) for later in range(len(self.outcomes)) for earlier in range(later)]

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:  # type: ignore[override]
        labels = self.outcomes
        given = [labels[0], *(f"{b}|{labels[0] if j == 1 else 'earlier'}" for j, b in enumerate(labels) if j)]
        return (
            *(Parameter(f"mu[{label}]", "real", "identity", "mu") for label in labels),
            *(Parameter(f"sigma[{label}]", "positive", "log", "sigma") for label in given),
            *(Parameter(f"phi[{labels[i]},{labels[j]}]", "real", "identity", "phi", "0") for i, j in self.pairs),
        )

    @cached_property
    def log_density(self) -> sympy.Expr:
        residuals = [y - mu for y, mu in zip(self.responses, self._symbols("mu"), strict=True)]
        left = list(residuals)
        for (later, earlier), phi in zip(self.pairs, self._symbols("phi"), strict=True):
            left[later] -= phi * residuals[earlier]
        parts = zip(left, self._symbols("sigma"), strict=True)
        return sympy.Add(*(-sympy.log(2 * sympy.pi) / 2 - sympy.log(s) - (r / s) ** 2 / 2 for r, s in parts))

    def from_root(self, root: Array) -> tuple[Array, list[float]]:
        """The values of `sigma` and of `phi`, from a lower triangle whose square is the covariance."""
        slopes = -root.diagonal()[:, None] * np.linalg.inv(root)
        return np.abs(root.diagonal()), [slopes[pair] for pair in self.pairs]

    def _loadings(self, members: Members) -> Array:
        """The lower triangle that turns independent standard normals into the residuals."""
        sigma, phi, size = self._values(members, "sigma"), self._values(members, "phi"), len(self.outcomes)
        loadings = np.zeros((*np.broadcast_shapes(sigma.shape[:-1], phi.shape[:-1]), size, size))
        loadings[..., range(size), range(size)] = sigma
        for k, (later, earlier) in enumerate(self.pairs):
            loadings[..., later, :] += phi[..., k, None] * loadings[..., earlier, :]
        return loadings

    def marginal(self, members: Members, response: int) -> Members:
        sigma = np.linalg.norm(self._loadings(members)[..., response, :], axis=-1)
        return Members.at(gaussian, {"mu": members.evaluate(self._symbols("mu")[response]), "sigma": sigma})

    def covariance(self, members: Members) -> Array:
        loadings = self._loadings(members)
        return loadings @ loadings.swapaxes(-1, -2)

    def draw(self, members: Members, random: Generator) -> Array:
        noise = random.standard_normal((members.rows, len(self.outcomes)))
        return self._values(members, "mu") + np.einsum("...ij,...j->...i", self._loadings(members), noise)


@record("dirichlet_family")
class Dirichlet(Multivariate):
    """`mu[b]` is the mean of share b over that of the first. A share with mean m has variance sigma^2 m (1 - m)."""

    outcomes: tuple[str, ...] = ("1", "2", "3")

    name = "dirichlet"
    support = "unit"
    about = "Shares of a whole that add up to 1 in each row: `a + b + c ~ x`."

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:  # type: ignore[override]
        ratios = (Parameter(f"mu[{label}]", "positive", "log", "mu", "1") for label in self.outcomes[1:])
        return (*ratios, Parameter("sigma", "unit", "logit", "sigma", "1/2"))

    @cached_property
    def _means(self) -> list[sympy.Expr]:
        ratios = [sympy.S.One, *self._symbols("mu")]
        return [ratio / sympy.Add(*ratios) for ratio in ratios]

    @cached_property
    def _precision(self) -> sympy.Expr:
        (sigma,) = self._symbols("sigma")
        return (1 - sigma) * (1 + sigma) / sigma**2

    @cached_property
    def log_density(self) -> sympy.Expr:
        total, shapes = sympy.Add(*self.responses), [self._precision * mean for mean in self._means]
        parts = (
            (a - 1) * sympy.log(y / total) - sympy.loggamma(a) for a, y in zip(shapes, self.responses, strict=True)
        )
        return sympy.loggamma(self._precision) + sympy.Add(*parts)

    def requirements(self, data: Sequence[Array]) -> Iterator[Requirement]:
        is_whole = np.abs(np.asarray(sum(data)) - 1) <= _ROUNDING_PER_SHARE * len(data) + 1e-12
        remedy = "Divide each part by the row's total, or add a column for what is left."
        yield Requirement(is_whole, "what the other shares leave of 1", None, remedy)

    def marginal(self, members: Members, response: int) -> Members:
        return members.part(beta, (self._means[response], *self._symbols("sigma")))

    def covariance(self, members: Members) -> Array:
        means = np.column_stack([members.evaluate(mean) for mean in self._means])[:, None, :]
        spread = members.evaluate(self._symbols("sigma")[0] ** 2)[:, None, None]
        return spread * (np.eye(len(self.outcomes)) - means) * means.swapaxes(1, 2)

    def draw(self, members: Members, random: Generator) -> Array:
        shapes = np.column_stack([members.evaluate(self._precision * mean) for mean in self._means])
        # In logs, since a gamma of small shape underflows: it is one of the next shape times U ** (1 / shape).
        logs = np.log(random.standard_gamma(shapes + 1)) - random.standard_exponential(shapes.shape) / shapes
        parts = np.exp(logs - logs.max(axis=1, keepdims=True))
        return (parts / parts.sum(axis=1, keepdims=True)).clip(np.nextafter(0, 1), np.nextafter(1, 0))


multivariate_gaussian = MultivariateGaussian()
dirichlet = Dirichlet()
