"""The logs of any family's tail probabilities, as expressions that hold at every point and can be differentiated."""

from __future__ import annotations

import math
import sys

import sympy

from lossmith.algebra.symbolic import FUNCTIONS
from lossmith.families.family import Family
from lossmith.families.numerics.continuous import Axis
from lossmith.families.numerics.structure import corners_in, roots_in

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
    # Quadrature keeps its digits in the far tails, as a plain CDF does not, but it may miss a jump.
    cdf = family.form("cdf") if family.log_density.has(sympy.Piecewise) else None
    if cdf is not None and not cdf.has(*_WITHOUT_SLOPES):
        return sympy.log(cdf if side == _BELOW else 1 - cdf)
    return _summed(family, side) if family.domain.discrete else _integrated(family, side)


def _summed(family: Family, side: int) -> sympy.Expr:
    y, k, highest = family.responses[0], _Bound("`k", nonnegative=True), family.form("highest")
    term = family.log_density.xreplace({y: k})
    tail = FUNCTIONS["log_partial_sum"](term, k, y, side, sympy.oo if highest is None else highest)
    return tail if highest is None else sympy.Piecewise((tail, y < highest), (0 if side == _BELOW else -sympy.oo, True))


def _integrated(family: Family, side: int) -> sympy.Expr:
    """The integral is taken over the whole line, onto which the support is stretched."""
    axis, y, t = Axis(family.domain), family.responses[0], _Bound("`t", real=True)
    point, log_slope = axis.symbolic(t)
    arguments = family.log_density.xreplace({y: point}) + log_slope, t, axis.stretched(y), side
    if marks := _marks(family):
        tail = FUNCTIONS["log_integral_in_pieces"](*arguments, int(axis.ends > 0), *marks)
    else:
        tail = FUNCTIONS["log_integral"](*arguments)
    if family.domain.closed:
        return sympy.Piecewise((tail, y > _end(family.domain.lower)), (-sympy.oo if side == _BELOW else 0, True))
    return tail


def _marks(family: Family) -> list[sympy.Expr]:
    """The kinks, jumps, edges and peaks of a density, on the stretched line; none if it is one smooth hill."""
    axis, y, u = Axis(family.domain), family.responses[0], sympy.Symbol("`u", real=True)
    density, domain = family.log_density, family.domain
    stretched = density.xreplace({y: axis.symbolic(u)[0]})

    def inside(roots: list[sympy.Expr]) -> list[sympy.Expr]:
        return [axis.stretched(root) for root in roots if domain.condition(root) is not sympy.false]

    corners = [*inside(corners_in(density, y)), *corners_in(stretched, u)]
    if not corners and not _is_mixture(density, y):
        return []
    return list(dict.fromkeys([*corners, *inside(_peaks(density, y)), *_peaks(stretched, u)]))


def _peaks(density: sympy.Expr, variable: sympy.Symbol) -> list[sympy.Expr]:
    return roots_in(sympy.Tuple(*(part.args[0] for part in density.atoms(sympy.Pow, sympy.exp))), variable)


def _is_mixture(density: sympy.Expr, y: sympy.Symbol) -> bool:
    """Whether it takes the log of a sum of several terms in the response."""
    sums = [part.args[0] for part in density.atoms(sympy.log) if not part.args[0].is_polynomial(y)]
    terms = [*map(sympy.Add.make_args, sums), *(part.args for part in density.atoms(FUNCTIONS["logsumexp"]))]
    return any(sum(term.has(y) for term in each) > 1 for each in terms)
