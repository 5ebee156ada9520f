"""Links: the maps between a parameter and its unconstrained predictor."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import sympy

from lossmith.algebra.emit import evaluate
from lossmith.algebra.symbolic import FUNCTIONS
from lossmith.arrays import Array
from lossmith.errors import unknown

_X = sympy.Symbol("x", real=True)


@dataclass(frozen=True)
class Link:
    """`forward` takes a parameter to its predictor and `inverse` back; `reaches` names the values it gives.

    Under a `unit_free` link a change of 1 in the predictor is sizeable whatever the data's units.
    """

    name: str
    forward: Callable[[sympy.Expr], sympy.Expr]
    inverse: Callable[[sympy.Expr], sympy.Expr]
    reaches: str
    unit_free: bool
    accepts: Callable[[sympy.Expr], sympy.Basic] = lambda x: sympy.true

    def to_predictor(self, values: Any) -> Array:
        return evaluate(self._expressions[0], {_X: values})

    def to_parameter(self, predictors: Any) -> Array:
        return evaluate(self._expressions[1], {_X: predictors})

    @cached_property
    def _expressions(self) -> tuple[sympy.Expr, sympy.Expr]:
        return self.forward(_X), sympy.Piecewise((self.inverse(_X), self.accepts(_X)), (sympy.nan, True))


_log1p = FUNCTIONS["log1p"]


def _shifted_sigmoid(x: sympy.Expr) -> sympy.Expr:
    return 1 + FUNCTIONS["sigmoid"](x)


LINKS = {
    link.name: link
    for link in (
        Link("identity", lambda x: x, lambda x: x, "real", False),
        Link("log", sympy.log, sympy.exp, "positive", True),
        Link("logit", lambda p: sympy.log(p) - _log1p(-p), FUNCTIONS["sigmoid"], "unit", True),
        Link("shifted_logit", lambda p: sympy.log((p - 1) / (2 - p)), _shifted_sigmoid, "one_to_two", True),
        Link("probit", FUNCTIONS["normal_quantile"], FUNCTIONS["normal_cdf"], "unit", True),
        Link("cloglog", lambda p: sympy.log(-_log1p(-p)), FUNCTIONS["cexpexp"], "unit", True),
        Link("inverse", lambda x: 1 / x, lambda x: 1 / x, "real", False),
        # A negative predictor is out of the domain, not a mirror image of a positive one.
        Link("sqrt", sympy.sqrt, lambda x: x**2, "positive", False, accepts=lambda x: x > 0),
        Link("softplus", lambda x: x + FUNCTIONS["log1mexp"](-x), FUNCTIONS["softplus"], "positive", False),
    )
}


def link_named(name: str) -> Link:
    if str(name).lower() not in LINKS:
        raise unknown("link", name, LINKS)
    return LINKS[name.lower()]
