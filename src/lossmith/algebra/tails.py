"""The distribution functions of the language and their inverses, for families' closed forms."""

from __future__ import annotations

import mpmath

from lossmith.algebra.primitives import primitive

primitive("normal_quantile", numpy="scipy.special.ndtri")
primitive(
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
