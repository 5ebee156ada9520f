"""Families for outcomes that are one of a few classes."""

from __future__ import annotations

from functools import cached_property

import sympy

from lossmith.algebra.symbolic import FUNCTIONS
from lossmith.errors import InputError
from lossmith.families.family import Family, Parameter, declare, parameter, shared
from lossmith.records import record

ALIASES = {"binary": "bernoulli", "multinomial": "categorical", "proportional_odds": "ordinal"}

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
    crps="where(y < 1, mu, 1 - mu)**2",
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
        return shared(Categorical(_few(outcomes)))


@record("ordinal_family")
class Ordinal(Family):
    """Proportional odds: the class says between which cuts mu plus logistic noise fell.

    The first cut is at 0, so mu keeps its intercept, and `width[label]` is the distance between a class's cuts.
    """

    classes: tuple[str, ...] = ("0", "1", "2")

    name = "ordinal"
    support = "classes"
    about = "One of several ordered classes, by proportional odds; a larger mu favours later classes."

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:  # type: ignore[override]
        def cut(k: int) -> str:
            return f"logit(average(y <= {k}))"

        inner = enumerate(self.classes[1:-1], 1)
        widths = (
            Parameter(f"width[{label}]", "positive", "log", None, f"{cut(k)} - {cut(k - 1)}") for k, label in inner
        )
        return (Parameter("mu", "real", "identity", "mu", f"-{cut(0)}"), *widths)

    @cached_property
    def log_density(self) -> sympy.Expr:
        (y,), (mu, *widths) = self.responses, (p.symbol for p in self.parameters)

        def when(condition: sympy.Basic, value: sympy.Expr) -> sympy.Expr:
            return sympy.Piecewise((value, condition), (0, True))

        low = sympy.Add(*(when(y > k, width) for k, width in enumerate(widths, 1)))
        high = sympy.Add(*(when(y >= k, width) for k, width in enumerate(widths, 1)))
        # sigmoid(b) - sigmoid(a) = sigmoid(b) sigmoid(-a) (1 - exp(a - b)), in which nothing cancels.
        inner = (when(sympy.Eq(y, k), FUNCTIONS["log1mexp"](-width)) for k, width in enumerate(widths, 1))
        softplus = FUNCTIONS["softplus"]
        return sympy.Add(*inner) - when(y > 0, softplus(low - mu)) - when(y <= len(widths), softplus(mu - high))

    def adapted(self, outcomes: tuple[str, ...]) -> Family:
        return shared(Ordinal(_few(outcomes)))


def _few(classes: tuple[str, ...]) -> tuple[str, ...]:
    if len(classes) > MAX_CLASSES:
        raise InputError(
            f"The response has {len(classes):,} classes; the limit is {MAX_CLASSES}. "
            "Merge rare classes or, if it is a measurement, choose a family for numbers."
        )
    return classes


categorical = Categorical()
ordinal = Ordinal()
