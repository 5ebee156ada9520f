"""A family with its links: the loss as a function of one predictor per parameter."""

from __future__ import annotations

import functools
from functools import cached_property

import sympy

from lossmith.algebra.domains import domain_named
from lossmith.algebra.links import LINKS, Link
from lossmith.algebra.stable import stabilise
from lossmith.families.family import Family
from lossmith.records import record

# A shape that runs to its limit in some rows, as nu does to infinity, would overflow long before the other rows
# have settled. The square of exp(350) is still finite.
LARGEST_LOG = 350.0


@record("likelihood")
class Likelihood:
    """`link_names` has one link per parameter. One that is `fixed` is its own predictor, and is not fitted."""

    family: Family
    link_names: tuple[str, ...]
    fixed: tuple[bool, ...]

    @staticmethod
    def usual(family: Family) -> Likelihood:
        """Every parameter free, under its default link."""
        return Likelihood(family, tuple(p.link for p in family.parameters), (False,) * len(family.parameters))

    @staticmethod
    @functools.lru_cache(maxsize=512)
    def shared(family: Family, link_names: tuple[str, ...], fixed: tuple[bool, ...]) -> Likelihood:
        """One object for all fits of this kind, so that what it works out is worked out once."""
        return Likelihood(family, link_names, fixed)

    @cached_property
    def links(self) -> tuple[Link, ...]:
        return tuple(LINKS[name] for name in self.link_names)

    @cached_property
    def predictors(self) -> tuple[sympy.Symbol, ...]:
        # No user's name can hold a back-tick, so these clash with none.
        return tuple(sympy.Symbol(f"`eta{k}", real=True) for k in range(len(self.links)))

    @cached_property
    def free(self) -> tuple[int, ...]:
        return tuple(k for k, fixed in enumerate(self.fixed) if not fixed)

    @cached_property
    def unit_free(self) -> tuple[bool, ...]:
        """Per predictor, whether a change of 1 is sizeable whatever the units of the response."""
        discrete = self.family.domain.discrete
        return tuple(
            link.unit_free or p.unit_free or (discrete and (p.domain == "real" or link.name == "softplus"))
            for p, link in zip(self.family.parameters, self.links, strict=True)
        )

    @cached_property
    def free_shapes(self) -> tuple[int, ...]:
        """The further predictors that are fitted and have no units."""
        parameters = self.family.parameters
        return tuple(k for k in self.free if self.unit_free[k] and parameters[k].option != parameters[0].option)

    @cached_property
    def capped(self) -> tuple[int, ...]:
        """The further predictors that are logarithms, which count as no larger than `LARGEST_LOG` either way."""
        parameters = self.family.parameters
        return tuple(
            k for k in self.free if self.link_names[k] == "log" and parameters[k].option != parameters[0].option
        )

    @cached_property
    def loss(self) -> sympy.Expr:
        """The negative log-density of a row."""
        return self.composed(-self.family.log_density)

    @cached_property
    def feasible(self) -> sympy.Basic:
        """That every parameter lies in its domain, for links that can leave it."""
        parts = zip(self.family.parameters, self.links, self.predictors, self.fixed, strict=True)
        return sympy.And(
            *(self.links[k].accepts(self.predictors[k]) for k in self.free),
            *(
                domain_named(p.domain).condition(link.inverse(eta))
                for p, link, eta, fixed in parts
                if not fixed and not domain_named(p.domain).covers(domain_named(link.reaches))
            ),
        )

    def composed(self, expression: sympy.Expr) -> sympy.Expr:
        """An expression in the family's parameters, as a stable one in their predictors."""
        return _composed(self, expression)


@functools.lru_cache(maxsize=512)
def _composed(likelihood: Likelihood, expression: sympy.Expr) -> sympy.Expr:
    linked, renamed = {}, {}
    for p, link, eta in zip(likelihood.family.parameters, likelihood.links, likelihood.predictors, strict=True):
        # An unlinked parameter keeps its own symbol meanwhile: the rewriting needs to know its sign.
        if link.name == "identity":
            renamed[p.symbol] = eta
        else:
            linked[p.symbol] = link.inverse(eta)
    return stabilise(expression.xreplace(linked), [*likelihood.predictors, *renamed]).xreplace(renamed)
