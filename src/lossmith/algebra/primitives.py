"""The elementary and logistic functions of the language, each with its derivative and a stable form."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import mpmath

from lossmith.algebra.graph import ON_ARRAYS, Node, Operand, Primitive, equal, polynomial, self_contained, total, where

PRIMITIVES: dict[str, Primitive] = {}


def primitive(
    name: str,
    slopes: Callable[..., Sequence[Operand | None]] | None = None,
    expansion: Callable[..., Node] | None = None,
    *,
    arity: int | None = 1,
    exact: Callable[..., Any] | None = None,
    **native: str,
) -> Primitive:
    """Add a function to the language. One whose name starts with an underscore is internal."""
    PRIMITIVES[name] = Primitive(name, arity, slopes, expansion, native, exact)
    return PRIMITIVES[name]


def shorthand(
    name: str, expansion: Callable[..., Node], *, arity: int | None = 1, exact: Callable[..., Any] | None = None
) -> Primitive:
    """Add a function that is differentiated through the way it is computed."""
    PRIMITIVES[name] = Primitive(name, arity, None, expansion, {}, exact, inline=True)
    return PRIMITIVES[name]


def composite(
    name: str, expansion: Callable[..., Node], *, arity: int = 1, exact: Callable[..., Any] | None = None
) -> Primitive:
    """Add a long function that is differentiated through the way it is computed, in its own arguments."""
    PRIMITIVES[name] = self_contained(name, arity, expansion, exact)
    return PRIMITIVES[name]


def _elementary(name: str, slope: Callable[[Node], Operand], numpy: str = "", numba: str = "") -> Primitive:
    ufunc = f"numpy.{numpy or name}"
    return primitive(name, lambda x: [slope(x)], numpy=ufunc, numba=numba or ufunc)


exp: Primitive = _elementary("exp", lambda x: exp(x), numba="vector_maths.exp")
log = _elementary("log", lambda x: 1 / x, numba="vector_maths.log")
expm1 = _elementary("expm1", exp, numba="vector_maths.expm1")
log1p = _elementary("log1p", lambda x: 1 / (1 + x), numba="vector_maths.log1p")
sqrt: Primitive = _elementary("sqrt", lambda x: 0.5 / sqrt(x))
sign = _elementary("sign", lambda x: 0.0)
absolute = _elementary("abs", sign)
floor = _elementary("floor", lambda x: 0.0)
ceiling = _elementary("ceil", lambda x: 0.0)
sin: Primitive = _elementary("sin", lambda x: cos(x))
cos: Primitive = _elementary("cos", lambda x: -sin(x))
tan: Primitive = _elementary("tan", lambda x: 1 + tan(x) * tan(x))
asin = _elementary("asin", lambda x: 1 / sqrt((1 - x) * (1 + x)), "arcsin")
acos = _elementary("acos", lambda x: -1 / sqrt((1 - x) * (1 + x)), "arccos")
atan = _elementary("atan", lambda x: 1 / (1 + x * x), "arctan")
atanh = _elementary("atanh", lambda x: 1 / ((1 - x) * (1 + x)), "arctanh")


def magnitude(x: Node) -> Node:
    """|x|, as one node for x and -x."""
    return absolute(x.args[0] if x.op == "negative" else x)


def maximum(a: Node, b: Operand) -> Node:
    return where(a < b, b, a)


def minimum(a: Node, b: Operand) -> Node:
    return where(a > b, b, a)


def _asinh(x: Node) -> Node:
    a = magnitude(x)
    return sign(x) * where(a > 1e150, log(a) + math.log(2), log1p(a + a * a / (1 + sqrt(1 + a * a))))


def _tanh(x: Node) -> Node:
    fall = expm1(-2 * magnitude(x))
    return -sign(x) * fall / (2 + fall)


sinh: Primitive = primitive("sinh", lambda x: [cosh(x)], lambda x: (expm1(x) - expm1(-x)) / 2, numpy="numpy.sinh")
cosh: Primitive = primitive("cosh", lambda x: [sinh(x)], lambda x: (exp(x) + exp(-x)) / 2, numpy="numpy.cosh")
tanh = primitive("tanh", lambda x: [4 * sigmoid(2 * x) * sigmoid(-2 * x)], _tanh, numpy="numpy.tanh")
asinh = primitive("asinh", lambda x: [1 / sqrt(1 + x * x)], _asinh, numpy="numpy.arcsinh")


def _power(a: Node, b: Node) -> Node:
    size = where(equal(b, 0), 1, exp(b * log(magnitude(a))))
    signed = where(equal(b, 2 * floor(b / 2)), size, where(equal(b, floor(b)), -size, math.nan))
    return where(a < 0, signed, size)


power: Primitive = primitive(
    "pow",
    # 0**b does not move with b, though log(0) is infinite.
    lambda a, b: [b * power(a, b - 1), where(equal(a, 0), 0, power(a, b) * log(a))],
    _power,
    arity=2,
    numpy="numpy.power",
)


def _sigmoid(x: Node) -> Node:
    small = exp(-magnitude(x))
    return where(x < 0, small, 1) * (1 / (1 + small))


sigmoid: Primitive = primitive(
    "sigmoid",
    lambda x: [sigmoid(x) * sigmoid(-x)],
    _sigmoid,
    exact=lambda x: 1 / (1 + mpmath.exp(-x)),
    numpy=f"{ON_ARRAYS}.sigmoid",
)
softplus = primitive(
    "softplus",
    lambda x: [sigmoid(x)],
    lambda x: maximum(x, 0) + log1p(exp(-magnitude(x))),
    exact=lambda x: mpmath.log1p(mpmath.exp(x)),
)
# log(1 - exp(x)). Each side of log(1/2) has its own accurate form.
log1mexp: Primitive = primitive(
    "log1mexp",
    lambda x: [-exp(x - log1mexp(x))],
    lambda x: where(x > -math.log(2), log(-expm1(x)), log1p(-exp(x))),
    exact=lambda x: mpmath.log(-mpmath.expm1(x)) if x > -1 else mpmath.log1p(-mpmath.exp(x)),
)
# 1 - exp(-exp(x)), the inverse of the complementary log-log link.
cexpexp = primitive(
    "cexpexp", lambda x: [exp(x - exp(x))], lambda x: -expm1(-exp(x)), exact=lambda x: -mpmath.expm1(-mpmath.exp(x))
)


def _logsumexp(*terms: Node) -> Node:
    largest = functools.reduce(maximum, terms)
    shift = where(magnitude(largest) < math.inf, largest, 0)
    return shift + log(total([exp(term - shift) for term in terms]))


logsumexp: Primitive = primitive(
    "logsumexp",
    lambda *terms: [exp(term - logsumexp(*terms)) for term in terms],
    _logsumexp,
    arity=None,
    exact=lambda *terms: mpmath.log(mpmath.fsum(map(mpmath.exp, terms))),
)


def _removable(name: str, direct: Callable[[Node], Node], series: list[float], exact: Callable[..., Any]) -> Primitive:
    """A ratio that is 0/0 at zero, where its power series takes over."""
    return composite(name, lambda x: where(magnitude(x) < 0.1, polynomial(x, series), direct(x)), exact=exact)


# (exp(x) - 1) / x, then 2 (exp(x) - 1 - x) / x^2, then log(1 + x) / x. Each is 1 at zero.
exprel = _removable(
    "exprel", lambda x: expm1(x) / x, [1 / math.factorial(k + 1) for k in range(12)], lambda x: mpmath.hyp1f1(1, 2, x)
)
exprel2 = _removable(
    "exprel2",
    lambda x: 2 * (expm1(x) - x) / (x * x),
    [2 / math.factorial(k + 2) for k in range(12)],
    lambda x: mpmath.hyp1f1(1, 3, x),
)
logrel = _removable(
    "logrel",
    lambda x: log1p(x) / x,
    [(-1) ** k / (k + 1) for k in range(17)],
    lambda x: mpmath.log1p(x) / x if x else mpmath.mpf(1),
)
