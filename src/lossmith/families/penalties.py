"""Penalties on coefficients. Each is the negative log of a prior: Gaussian for ridge, Laplace for the lasso."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np

from lossmith.errors import InputError, unknown
from lossmith.records import record

CHOICES = ("cv", "1se", "aic", "bic")
MAX_STEPS = 1_000


class Penalty:
    """strength * sum(l1_ratio * |b| + (1 - l1_ratio) * b**2 / 2), added to the mean loss of a row.

    The sum is over every coefficient b but the intercepts. With `standardize`, b is per standard deviation of its
    column, so that units do not matter. `strength` is a number, several to choose among, or None for a path of
    `steps`. `choose` is "cv" for the least held-out loss over `folds`, "1se" for the strongest penalty within a
    standard error of that, "aic" or "bic".
    """

    strength: Any
    l1_ratio: float
    standardize: bool
    choose: str
    folds: int
    steps: int
    name: str

    def __post_init__(self) -> None:
        if self.strength is not None:
            object.__setattr__(self, "strength", _strengths(self.strength))
        if not isinstance(self.l1_ratio, numbers.Real) or not 0 <= self.l1_ratio <= 1:
            raise InputError(f"l1_ratio must lie from 0 (ridge) to 1 (lasso), and is {self.l1_ratio!r}.")
        if self.choose not in CHOICES:
            raise unknown("way to choose a strength called", self.choose, CHOICES)
        for option, value in (("folds", self.folds), ("steps", self.steps)):
            if not isinstance(value, numbers.Integral) or not 2 <= int(value) <= MAX_STEPS:
                raise InputError(f"{option} must be a whole number from 2 to {MAX_STEPS:,}, not {value!r}.")


def _strengths(given: Any) -> float | tuple[float, ...]:
    values = np.ravel(given).tolist()
    if not 0 < len(values) <= MAX_STEPS or not all(type(v) in (int, float) and 0 < v < math.inf for v in values):
        raise InputError(
            f"The strength of a penalty is a number above zero, or up to {MAX_STEPS:,} of them, not {given!r:.60}. "
            "Leave it out to have it chosen, or leave out the penalty to have none."
        )
    distinct = sorted(set(map(float, values)), reverse=True)
    return distinct[0] if len(distinct) == 1 else tuple(distinct)


@dataclass(frozen=True)
class _Pure(Penalty):
    strength: Any = None
    standardize: bool = True
    choose: str = "cv"
    folds: int = 5
    steps: int = 100


@record("ridge")
class Ridge(_Pure):
    """strength * sum(b**2) / 2: a Gaussian prior. See `ElasticNet` for the options."""

    name = "ridge"
    l1_ratio = 0.0


@record("lasso")
class Lasso(_Pure):
    """strength * sum(|b|): a Laplace prior, which sets coefficients to zero. See `ElasticNet` for the options."""

    name = "lasso"
    l1_ratio = 1.0


@record("elastic_net")
class ElasticNet(Penalty):
    __doc__ = Penalty.__doc__

    strength: Any = None
    l1_ratio: float = 0.5
    standardize: bool = True
    choose: str = "cv"
    folds: int = 5
    steps: int = 100

    name = "elastic_net"


PENALTIES: dict[str, type[Penalty]] = {kind.name: kind for kind in (Ridge, Lasso, ElasticNet)}


def penalty_named(given: Any, **options: Any) -> Penalty:
    """A penalty as it is, or the one of that name with these options."""
    if isinstance(given, Penalty):
        return given
    if not isinstance(given, str) or (name := given.lower().replace("-", "_")) not in PENALTIES:
        raise unknown("penalty called", given, [*PENALTIES, "firth"])
    if "l1_ratio" in options and name != ElasticNet.name:
        raise InputError(f"l1_ratio belongs to the elastic_net penalty. Leave it out for {name}.")
    return PENALTIES[name](**options)
