"""The gamma and normal functions of the language, in branch-free forms that vectorise."""

from __future__ import annotations

import functools
import math
import operator

import mpmath
import numpy as np

from lossmith.algebra.graph import ON_ARRAYS, Node, Primitive, polynomial, total, where
from lossmith.algebra.primitives import composite, exp, log, log1p, magnitude, primitive

HALF_LOG_TWO_PI = math.log(2 * math.pi) / 2

# Stirling's series is B(2k) / (2k (2k - 1) x^(2k - 1)). From x = 8, ten terms leave under 1e-17.
_SERIES = [float(mpmath.bernoulli(2 * k)) / (2 * k * (2 * k - 1)) for k in range(1, 11)]
_SHIFT = 8


def _series(x: Node, order: int) -> Node:
    """A derivative of Stirling's series, for x of at least `_SHIFT`."""
    terms = [c * math.prod(range(-2 * k - order, -2 * k)) for k, c in enumerate(_SERIES)]
    inverse = 1 / x
    return polynomial(inverse * inverse, terms) * functools.reduce(operator.mul, [inverse] * (order + 1))


def _leading(x: Node, order: int) -> Node:
    """The same derivative of the part of log-gamma that comes before the series."""
    inverse = 1 / x
    value = (x - 0.5) * log(x) - x + HALF_LOG_TWO_PI
    return [value, log(x) - 0.5 * inverse, inverse + 0.5 * inverse * inverse][order]


def _steps(x: Node, order: int) -> Node:
    """The same derivative of lgamma(x + _SHIFT) - lgamma(x), from four pairs (x + k)(x + 7 - k)."""
    first = x * (x + (_SHIFT - 1))
    pairs = [first + k * (_SHIFT - 1 - k) for k in range(_SHIFT // 2)]
    if order == 0:
        return log(functools.reduce(operator.mul, pairs))
    slope, inverses = 2 * x + (_SHIFT - 1), [1 / pair for pair in pairs]
    if order == 1:
        return slope * total(inverses)
    return 2 * total(inverses) - slope * slope * total([inverse * inverse for inverse in inverses])


def _log_gamma(x: Node, order: int, leading: bool = True) -> Node:
    """A derivative of log-gamma for x >= 0, or of what is left of it without the leading part."""
    small = x < _SHIFT
    shifted = where(small, x + _SHIFT, x)
    if leading:
        rest = _leading(shifted, order) - where(small, _steps(x, order), 0)
    else:
        rest = where(small, _leading(shifted, order) - _steps(x, order) - _leading(x, order), 0)
    return where(x >= 0, _series(shifted, order) + rest, math.nan)


trigamma = primitive("trigamma", None, lambda x: _log_gamma(x, 2), exact=lambda x: mpmath.psi(1, x))
digamma = primitive(
    "digamma", lambda x: [trigamma(x)], lambda x: _log_gamma(x, 1), exact=mpmath.digamma, numpy="scipy.special.digamma"
)
lgamma = primitive("lgamma", lambda x: [digamma(x)], lambda x: _log_gamma(x, 0), numpy=f"{ON_ARRAYS}.lgamma")
gamma: Primitive = primitive(
    "gamma", lambda x: [gamma(x) * digamma(x)], lambda x: exp(lgamma(x)), numpy="scipy.special.gamma"
)

_stirling_curvature = primitive("_stirling_curvature", None, lambda x: _log_gamma(x, 2, leading=False))
_stirling_slope = primitive(
    "_stirling_slope", lambda x: [_stirling_curvature(x)], lambda x: _log_gamma(x, 1, leading=False)
)
# What Stirling's formula leaves of log-gamma. It is small where log-gamma is huge, so nothing cancels.
stirling = primitive(
    "stirling",
    lambda x: [_stirling_slope(x)],
    lambda x: _log_gamma(x, 0, leading=False),
    exact=lambda x: mpmath.loggamma(x) - (x - 0.5) * mpmath.log(x) + x - mpmath.log(2 * mpmath.pi) / 2,
)

_ERFCX_PIVOT = 3.75


@functools.cache
def _erfcx_coefficients() -> list[float]:
    """(1 + 2x) erfcx(x) is nearly flat in t = (x - pivot) / (x + pivot), so one polynomial serves x >= 0."""
    with mpmath.workdps(40):

        def flattened(t: mpmath.mpf) -> mpmath.mpf:
            if t == 1:
                return 2 / mpmath.sqrt(mpmath.pi)
            x = _ERFCX_PIVOT * (1 + t) / (1 - t)
            return (1 + 2 * x) * mpmath.erfc(x) * mpmath.exp(x * x)

        return list(np.array(mpmath.chebyfit(flattened, [-1, 1], 24)[::-1], dtype=float))


# exp(x^2) erfc(x), for x >= 0.
_erfcx = primitive(
    "_erfcx",
    None,
    lambda x: polynomial(1 - 2 * _ERFCX_PIVOT / (x + _ERFCX_PIVOT), _erfcx_coefficients()) / (1 + 2 * x),
    numpy="scipy.special.erfcx",
)


def _scaled_tail(x: Node) -> Node:
    return 0.5 * _erfcx(magnitude(x) * math.sqrt(0.5))


def _half_square(x: Node) -> Node:
    return 0.5 * (x * x)


def _tail(x: Node) -> Node:
    return _scaled_tail(x) * exp(-_half_square(x))


def _normal_density(x: Node) -> Node:
    return exp(-_half_square(x)) * math.exp(-HALF_LOG_TWO_PI)


normal_cdf = primitive(
    "normal_cdf",
    lambda x: [_normal_density(x)],
    lambda x: where(x < 0, _tail(x), 1 - _tail(x)),
    exact=mpmath.ncdf,
    numpy="scipy.special.ndtr",
)
# The normal density over its CDF.
_mills: Primitive = primitive(
    "_mills",
    lambda x: [-_mills(x) * (x + _mills(x))],
    lambda x: (
        where(x < 0, math.exp(-HALF_LOG_TWO_PI), _normal_density(x)) / where(x < 0, _scaled_tail(x), 1 - _tail(x))
    ),
)
log_normal_cdf = primitive(
    "log_normal_cdf",
    lambda x: [_mills(x)],
    lambda x: where(x < 0, log(_scaled_tail(x)) - _half_square(x), log1p(-_tail(x))),
    exact=lambda x: mpmath.log(mpmath.ncdf(x)) if x < 0 else mpmath.log1p(-mpmath.ncdf(-x)),
)
erfc = primitive(
    "erfc",
    lambda x: [-2 / math.sqrt(math.pi) * exp(-(x * x))],
    lambda x: 2 * normal_cdf(-math.sqrt(2) * x),
    numpy="scipy.special.erfc",
)
erf = primitive("erf", lambda x: [2 / math.sqrt(math.pi) * exp(-(x * x))], numpy="scipy.special.erf", numba="math.erf")

_I0_SERIES = [1 / math.factorial(k) ** 2 for k in range(40)]
_I0_ASYMPTOTIC = [math.prod(range(1, 2 * k, 2)) ** 2 / (math.factorial(k) * 8**k) for k in range(28)]


def _log_i0e(x: Node) -> Node:
    large = log(polynomial(1 / x, _I0_ASYMPTOTIC)) - 0.5 * log(x) - HALF_LOG_TWO_PI
    return where(x < 20, log(polynomial(x * x / 4, _I0_SERIES)) - x, large)


# log(I0(x)) - x, for x >= 0.
composite("log_bessel_i0e", _log_i0e, exact=lambda x: mpmath.log(mpmath.besseli(0, x)) - x)

# log(a (a + 1) ... (a + n - 1)), without the huge parts of two log-gammas that cancel where a is large.
log_rising = composite(
    "log_rising",
    lambda a, n: (a - 0.5) * log1p(n / a) + n * (log(a + n) - 1) + (stirling(a + n) - stirling(a)),
    arity=2,
    exact=lambda a, n: mpmath.loggamma(a + n) - mpmath.loggamma(a),
)
