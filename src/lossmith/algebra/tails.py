"""The distribution functions of the language and their inverses, for families' closed forms."""

from __future__ import annotations

import math
from collections.abc import Callable

import mpmath

from lossmith.algebra.graph import Node, constant, where
from lossmith.algebra.loops import Loop, State, arguments, state_variables
from lossmith.algebra.primitives import (
    composite,
    exp,
    expm1,
    log,
    log1mexp,
    log1p,
    magnitude,
    maximum,
    primitive,
    shorthand,
)
from lossmith.algebra.special import HALF_LOG_TWO_PI, log_rising, stirling

primitive("normal_quantile", numpy="scipy.special.ndtri")
gamma_cdf = primitive(
    "gamma_cdf",
    arity=2,
    exact=lambda shape, x: mpmath.gammainc(shape, 0, x, regularized=True),
    numpy="scipy.special.gammainc",
)
primitive(
    "gamma_sf",
    arity=2,
    exact=lambda shape, x: mpmath.gammainc(shape, x, mpmath.inf, regularized=True),
    numpy="scipy.special.gammaincc",
)
primitive("gamma_quantile", arity=2, numpy="scipy.special.gammaincinv")
primitive("gamma_upper_quantile", arity=2, numpy="scipy.special.gammainccinv")
primitive("student_cdf", arity=2, numpy="scipy.special.stdtr")
primitive("student_quantile", arity=2, numpy="scipy.special.stdtrit")
primitive(
    "beta_cdf",
    arity=3,
    exact=lambda a, b, x: mpmath.betainc(a, b, 0, x, regularized=True),
    numpy="scipy.special.betainc",
)
primitive(
    "beta_sf",
    arity=3,
    exact=lambda a, b, x: mpmath.betainc(b, a, 0, 1 - x, regularized=True),
    numpy="scipy.special.betaincc",
)
primitive("beta_quantile", arity=3, numpy="scipy.special.betaincinv")


def _fraction(arity: int, terms: Callable[..., tuple[Node, Node, Node, Node]]) -> Loop:
    """b0 + a1 / (b1 + a2 / (b2 + ...)) by Steed's recurrence. `terms(m, *args)` gives b0, c, d and bm, with am = c d.

    Where d passes through zero the fraction ends and its derivatives do not, so the error is bounded without d.
    """
    m, bound, ratio, carry, value = state_variables("fraction", 5)
    first, c, d, b = terms(m, *arguments(arity))
    new_ratio = 1 / (b + c * d * ratio)
    change = c * d * new_ratio * carry
    shrink = magnitude(c * new_ratio * where(m > 1, ratio, 1)) * maximum(magnitude(d), 1)
    states = [
        State(m, constant(1), m + 1, False),
        State(bound, constant(1), bound * shrink, False),
        State(ratio, constant(0), new_ratio),
        State(carry, constant(1), -new_ratio * change),
        State(value, first, value + change),
    ]
    # The turns grow as the cube root of the smaller shape, and these serve up to 1e10.
    return Loop(arity, states, (m < 2) | (bound > 1e-15 * magnitude(value)), value, turns=20_000)


def _beta_terms(m: Node, a: Node, b: Node, odds: Node) -> tuple[Node, Node, Node, Node]:
    # DiDonato and Morris's form, in which nothing cancels as one shape grows without bound.
    y = 1 / (1 + odds)
    x = odds * y
    gap, share = a * y - b * x + 1, x / (a + (2 * m - 1))
    denominator = m + m * (b - m) * share + (a + m) * (gap + m * (1 + y)) / (a + (2 * m + 1))
    return a * gap / (a + 1), (a + (m - 1)) * (a + b + (m - 1)) * m * share * share, b - m, denominator


def _gamma_terms(m: Node, a: Node, x: Node) -> tuple[Node, Node, Node, Node]:
    # Below, the limit of the beta function's fraction; above, Legendre's.
    share = x / (a + (2 * m - 1))
    denominator = m + m * share + (a + m) * (a - x + (2 * m + 1)) / (a + (2 * m + 1))
    below = (a * (a - x + 1) / (a + 1), (a + (m - 1)) * m * share * share, constant(1), denominator)
    above = (x - a + 1, m, a - m, x - a + (2 * m + 1))
    first, c, d, b = (where(x < a + 2, *pair) for pair in zip(below, above, strict=True))
    return first, c, d, b


_beta_fraction, _gamma_fraction = _fraction(3, _beta_terms), _fraction(2, _gamma_terms)


def _near_gamma_tail(a: Node, x: Node) -> Node:
    """The log of the tail on the side of the mean where x lies."""
    excess = log(x / a)
    return a * (excess - expm1(excess)) + 0.5 * log(a) - HALF_LOG_TWO_PI - stirling(a) - log(_gamma_fraction(a, x))


def _exact_log(probability: mpmath.mpf, complement: mpmath.mpf) -> mpmath.mpf:
    return mpmath.log(probability) if probability < complement else mpmath.log1p(-complement)


def _exact_gamma_tails(a: mpmath.mpf, x: mpmath.mpf) -> tuple[mpmath.mpf, mpmath.mpf]:
    return mpmath.gammainc(a, 0, x, regularized=True), mpmath.gammainc(a, x, mpmath.inf, regularized=True)


log_gamma_cdf = composite(
    "log_gamma_cdf",
    lambda a, x: where(x < a + 2, _near_gamma_tail(a, x), log1mexp(_near_gamma_tail(a, x))),
    arity=2,
    exact=lambda a, x: _exact_log(*_exact_gamma_tails(a, x)),
)
log_gamma_sf = composite(
    "log_gamma_sf",
    lambda a, x: where(x < a + 2, log1mexp(_near_gamma_tail(a, x)), _near_gamma_tail(a, x)),
    arity=2,
    exact=lambda a, x: _exact_log(*_exact_gamma_tails(a, x)[::-1]),
)


def _log_beta_cdf(a: Node, b: Node, odds: Node) -> Node:
    powers = a * (log1p(b / a) - log1p(1 / odds)) + b * (log1p(a / b) - log1p(odds))
    rest = 0.5 * log(a * b / (a + b)) - HALF_LOG_TWO_PI + (stirling(a + b) - stirling(a) - stirling(b))
    low = odds < (a + 1) / (b + 1)
    near = powers + rest - log(_beta_fraction(where(low, a, b), where(low, b, a), where(low, odds, 1 / odds)))
    return where(low, near, log1mexp(near))


def _exact_log_beta_cdf(a: mpmath.mpf, b: mpmath.mpf, odds: mpmath.mpf) -> mpmath.mpf:
    below = mpmath.betainc(a, b, 0, odds / (1 + odds), regularized=True)
    return _exact_log(below, mpmath.betainc(b, a, 0, 1 / (1 + odds), regularized=True))


# The log of the beta law's CDF at x, given as the odds x / (1 - x) so that both ends keep their digits.
composite("log_beta_cdf", _log_beta_cdf, arity=3, exact=_exact_log_beta_cdf)


def _log_student_cdf(nu: Node, z: Node) -> Node:
    a, odds = nu / 2, z * z / nu
    log_density = log_rising(a, 0.5) - 0.5 * log(math.pi * nu) - (a + 0.5) * log1p(odds)
    central = odds < 1.5 / (a + 1)
    fraction = _beta_fraction(where(central, 0.5, a), where(central, a, 0.5), where(central, odds, 1 / odds))
    tail = where(odds < math.inf, log_density + log(magnitude(z) / (2 * fraction)), -math.inf * odds)
    return where(central, log(0.5 + z * exp(log_density) / (2 * fraction)), where(z < 0, tail, log1mexp(tail)))


def _exact_log_student_cdf(nu: mpmath.mpf, z: mpmath.mpf) -> mpmath.mpf:
    tail = mpmath.betainc(nu / 2, 0.5, 0, nu / (nu + z * z), regularized=True) / 2
    return mpmath.log(tail) if z < 0 else mpmath.log1p(-tail)


log_student_cdf = composite("log_student_cdf", _log_student_cdf, arity=2, exact=_exact_log_student_cdf)


def _log_between(cdf_low: Node, cdf_high: Node, sf_low: Node, sf_high: Node) -> Node:
    use_upper = sf_low < cdf_high
    larger, smaller = where(use_upper, sf_low, cdf_high), where(use_upper, sf_high, cdf_low)
    return where(smaller > -math.inf, larger + log1mexp(smaller - larger), larger + exp(smaller))


def _exact_log_between(*logs: mpmath.mpf) -> mpmath.mpf:
    cdf_low, cdf_high, sf_low, sf_high = map(mpmath.exp, logs)
    return mpmath.log(sf_low - sf_high if sf_low < cdf_high else cdf_high - cdf_low)


# log P(a < Y <= b), from log F(a), log F(b), log S(a) and log S(b), by whichever pair is further from 1.
shorthand("log_between", _log_between, arity=4, exact=_exact_log_between)
# The value itself, with what SymPy assumes of its sign forgotten.
shorthand("plain", lambda x: x, exact=lambda x: x)
