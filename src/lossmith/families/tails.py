"""The logs of any family's tail probabilities, as expressions that hold at every point and can be differentiated."""

from __future__ import annotations

import math
import sys

import sympy

from lossmith.algebra.symbolic import FUNCTIONS
from lossmith.families.family import Family

_BELOW, _ABOVE = -1, 1
_WITHOUT_SLOPES = [FUNCTIONS[name] for name in ("gamma_cdf", "gamma_sf", "beta_cdf", "beta_sf", "student_cdf")]


class _Bound(sympy.Symbol):
    """The variable of a sum or an integral, which is not free outside it."""

    @property
    def free_symbols(self) -> set[sympy.Symbol]:
        return set()


def log_cdf(family: Family, at: sympy.Expr | None = None) -> sympy.Expr:
    """log P(Y <= at). By default `at` is the response."""
    return _log_tail(family, at, _BELOW)


def log_sf(family: Family, at: sympy.Expr | None = None) -> sympy.Expr:
    """log P(Y > at). By default `at` is the response."""
    return _log_tail(family, at, _ABOVE)


def log_between(family: Family, low: sympy.Expr, high: sympy.Expr) -> sympy.Expr:
    """log P(low < Y <= high)."""
    return FUNCTIONS["log_between"](*(tail(family, at) for tail in (log_cdf, log_sf) for at in (low, high)))


def _log_tail(family: Family, at: sympy.Expr | None, side: int) -> sympy.Expr:
    domain, y = family.domain, family.responses[0]
    at = y if at is None else at
    inside = _inside(family, side).xreplace({y: sympy.floor(at) if domain.discrete else at})
    # SymPy takes the response to lie in the support, where the end of an interval need not.
    value = FUNCTIONS["plain"](at) if at.has(y) and domain.lower > -math.inf else at
    before = value < _end(domain.lower) if domain.closed else value <= _end(domain.lower)
    none, whole = -sympy.oo, sympy.S.Zero
    first, last = (none, whole) if side == _BELOW else (whole, none)
    return sympy.Piecewise((first, before), (last, value >= _end(domain.upper)), (inside, True))


def _end(value: float) -> sympy.Expr:
    """The largest number stands for infinity, which SymPy knows that no response reaches."""
    return sympy.Rational(value) if math.isfinite(value) else sympy.Float(math.copysign(sys.float_info.max, value))


def _inside(family: Family, side: int) -> sympy.Expr:
    own, other = ("log_cdf", "log_sf") if side == _BELOW else ("log_sf", "log_cdf")
    if (stated := family.form(own)) is not None:
        return stated
    if (stated := family.form(other)) is not None:
        return FUNCTIONS["log1mexp"](stated)
    # Quadrature keeps its digits in the far tails, as a plain CDF does not, but it cannot see a jump.
    cdf = family.form("cdf") if family.log_density.has(sympy.Piecewise) else None
    if cdf is not None and not cdf.has(*_WITHOUT_SLOPES):
        return sympy.log(cdf if side == _BELOW else 1 - cdf)
    return _summed(family, side) if family.domain.discrete else _integrated(family, side)


def _summed(family: Family, side: int) -> sympy.Expr:
    y, k = family.responses[0], _Bound("`k", nonnegative=True)
    term, highest = family.log_density.xreplace({y: k}), family.form("highest")
    if highest is not None:
        term = sympy.Piecewise((term, k <= highest), (-sympy.oo, True))
    tail = FUNCTIONS["log_partial_sum"](term, k, y, side)
    return tail if highest is None else sympy.Piecewise((tail, y < highest), (0 if side == _BELOW else -sympy.oo, True))


def _integrated(family: Family, side: int) -> sympy.Expr:
    """The integral is taken over the whole line, onto which the support is stretched."""
    domain, y, t = family.domain, family.responses[0], _Bound("`t", real=True)
    point, log_slope, limit = t, sympy.S.Zero, y
    if domain.lower > -math.inf:
        low, softplus = _end(domain.lower), FUNCTIONS["softplus"]
        point, log_slope, limit = low + sympy.exp(t), t, sympy.log(y - low)
        if domain.upper < math.inf:
            span = _end(domain.upper) - low
            point = low + span * FUNCTIONS["sigmoid"](t)
            log_slope, limit = sympy.log(span) - softplus(t) - softplus(-t), limit - sympy.log(low + span - y)
    tail = FUNCTIONS["log_integral"](family.log_density.xreplace({y: point}) + log_slope, t, limit, side)
    if domain.closed:
        return sympy.Piecewise((tail, y > _end(domain.lower)), (-sympy.oo if side == _BELOW else 0, True))
    return tail
