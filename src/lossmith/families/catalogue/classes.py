"""Families for outcomes that are one of a few classes."""

from __future__ import annotations

from functools import cached_property

import sympy

from lossmith.algebra.symbolic import FUNCTIONS
from lossmith.errors import InputError
from lossmith.families.family import Family, Parameter, declare, parameter
from lossmith.records import record

ALIASES = {"binary": "bernoulli", "multinomial": "categorical"}

MAX_CLASSES = 100

bernoulli = declare(
    "bernoulli",
    "y*log(mu) + (1 - y)*log(1 - mu)",
    "binary",
    parameter("mu", "unit", "mean"),
    about="Yes or no.",
    mean="mu",
    variance="mu*(1 - mu)",
    cdf="where(y < 1, 1 - mu, 1)",
    quantile="where(probability > 1 - mu, 1, 0)",
)


@record("categorical_family")
class Categorical(Family):
    """Multinomial logit: `y` is the index of a class, and `mu[label]` its log-odds against the first."""

    classes: tuple[str, ...] = ("0", "1", "2")

    name = "categorical"
    support = "classes"
    about = "One of several unordered classes."

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:  # type: ignore[override]
        return tuple(Parameter(f"mu[{label}]", "real", "identity", "mu", "0") for label in self.classes[1:])

    @cached_property
    def log_density(self) -> sympy.Expr:
        (y,) = self.responses
        scores = [p.symbol for p in self.parameters]
        chosen = (sympy.Piecewise((score, sympy.Eq(y, k)), (0, True)) for k, score in enumerate(scores, 1))
        return sympy.Add(*chosen) - FUNCTIONS["logsumexp"](0, *scores)

    def adapted(self, outcomes: tuple[str, ...]) -> Family:
        if len(outcomes) > MAX_CLASSES:
            raise InputError(
                f"The response has {len(outcomes):,} classes; the limit is {MAX_CLASSES}. "
                "Merge rare classes or, if it is a measurement, choose a family for numbers."
            )
        return Categorical(outcomes)


categorical = Categorical()
