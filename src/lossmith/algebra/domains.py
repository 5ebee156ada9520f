"""Domains: the values that a response or a parameter may take."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy

from lossmith.arrays import Array
from lossmith.errors import unknown


@dataclass(frozen=True)
class Domain:
    """An interval, open unless `closed` at its lower end, or the whole numbers in it. `link` is its default link."""

    name: str
    words: str
    lower: float
    upper: float
    link: str
    closed: bool = False
    discrete: bool = False
    periodic: bool = False

    @property
    def allows_infinity(self) -> bool:
        return self.closed and self.lower == -math.inf

    def contains(self, values: Any) -> Array:
        x = np.asarray(values)
        if self.allows_infinity:
            return ~np.isnan(x)
        if self.periodic:  # either way of counting a turn, with room for a rounded 2 pi
            return np.abs(x) <= 6.3
        if self.lower == -math.inf:
            return np.isfinite(x)
        if self.discrete and self.upper == 1:
            return (x == 0) | (x == 1)
        if not self.closed:
            return (x > self.lower) & (x < self.upper)
        inside = (x >= self.lower) & (x < self.upper)
        return inside & (x == np.floor(x)) if self.discrete else inside

    def condition(self, x: sympy.Expr) -> sympy.Basic:
        """That `x` lies between the ends, as a SymPy condition."""
        below = sympy.Le if self.closed else sympy.Lt
        above_lower = below(sympy.Rational(self.lower), x) if self.lower > -math.inf else True
        below_upper = below(x, sympy.Rational(self.upper)) if self.upper < math.inf else True
        return sympy.And(above_lower, below_upper)

    def covers(self, other: Domain) -> bool:
        return self.lower <= other.lower and other.upper <= self.upper

    def symbol(self, name: str) -> sympy.Symbol:
        """A symbol that SymPy knows to lie in this domain."""
        if self.allows_infinity:
            return sympy.Symbol(name, extended_real=True)
        if self.lower < 0:
            return sympy.Symbol(name, real=True)
        if self.closed and self.lower == 0:
            return sympy.Symbol(name, nonnegative=True)
        return sympy.Symbol(name, positive=True)


DOMAINS = {
    domain.name: domain
    for domain in (
        Domain("real", "any number", -math.inf, math.inf, "identity"),
        Domain("bound", "any number or infinity", -math.inf, math.inf, "identity", closed=True),
        Domain("positive", "above 0", 0, math.inf, "log"),
        Domain("nonnegative", "0 or above", 0, math.inf, "log", closed=True),
        Domain("unit", "strictly between 0 and 1", 0, 1, "logit"),
        Domain("unit_or_zero", "from 0 up to but not including 1", 0, 1, "logit", closed=True),
        Domain("one_to_two", "strictly between 1 and 2", 1, 2, "shifted_logit"),
        Domain("angle", "an angle in radians, from -2 pi to 2 pi", -math.pi, math.pi, "identity", periodic=True),
        Domain("count", "a whole number from 0", 0, math.inf, "log", closed=True, discrete=True),
        Domain("binary", "0 or 1", 0, 1, "logit", closed=True, discrete=True),
        Domain("classes", "a class label", 0, math.inf, "identity", closed=True, discrete=True),
    )
}
_INTERNAL = ("bound", "one_to_two", "classes")


def domain_named(name: str) -> Domain:
    if name not in DOMAINS:
        raise unknown("domain", name, [each for each in DOMAINS if each not in _INTERNAL])
    return DOMAINS[name]
