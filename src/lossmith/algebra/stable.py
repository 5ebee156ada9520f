"""Rewriting an expression, link composed in, so that it and its derivatives keep their digits."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

import sympy

from lossmith.algebra.symbolic import FUNCTIONS

sigmoid, softplus, cexpexp = FUNCTIONS["sigmoid"], FUNCTIONS["softplus"], FUNCTIONS["cexpexp"]
normal_cdf, stirling = FUNCTIONS["normal_cdf"], FUNCTIONS["stirling"]
log1p, expm1, log1mexp = FUNCTIONS["log1p"], FUNCTIONS["expm1"], FUNCTIONS["log1mexp"]
plain = FUNCTIONS["plain"]
_HALF = sympy.S.Half


def stabilise(expression: sympy.Expr, varying: Iterable[sympy.Symbol]) -> sympy.Expr:
    """An equal expression that is safe in floating point. `varying` are the symbols being estimated."""
    varying = set(varying)
    expression = expression.replace(lambda e: e.is_Add, lambda e: _complement(_log_minus_ratio(e)))
    expression = expression.replace(sympy.log, _log)
    expression = expression.replace(lambda e: e.is_Add, lambda e: _log_gammas(e, varying))
    return expression.replace(lambda e: e.is_Mul, lambda e: _zero_times_log(e, varying))


def _log_minus_ratio(total: sympy.Expr) -> sympy.Expr:
    """log(u) - u + 1, the heart of a deviance, nearly cancels where u is near 1."""
    for term in total.args:
        if isinstance(term, sympy.log) and total == term - term.args[0] + 1:
            # Left to itself, SymPy would turn expm1(log(u)) back into u - 1, and spread log(u) over the sum.
            return plain(term) - expm1(plain(term))
    return total


def _complement(total: sympy.Expr) -> sympy.Expr:
    """c - c * P(x), for a probability P whose complement is known."""
    scale, rest = total.as_coeff_Add()
    if scale == 0:
        return total
    probability = -rest / scale
    if isinstance(probability, sigmoid | normal_cdf):
        return scale * probability.func(-probability.args[0])
    if isinstance(probability, cexpexp):
        return scale * sympy.exp(-sympy.exp(probability.args[0]))
    if isinstance(probability, sympy.exp):
        return -scale * expm1(probability.args[0])
    return total


def _log(x: sympy.Expr) -> sympy.Expr:
    if x.is_number:
        return sympy.log(x)
    inner = x.args[0] if x.args else x
    if isinstance(x, sympy.exp):
        return inner
    if isinstance(x, sigmoid):
        return -softplus(-inner)
    if isinstance(x, normal_cdf):
        return FUNCTIONS["log_normal_cdf"](inner)
    if isinstance(x, sympy.gamma):
        return sympy.loggamma(inner)
    if isinstance(x, sympy.cosh):
        return softplus(2 * inner) - inner - sympy.log(2)
    if isinstance(x, softplus):
        return sympy.Piecewise((inner - sympy.exp(inner) / 2, inner < -18), (sympy.log(x), True))
    if isinstance(x, cexpexp):
        # Past 40 the value is zero in floating point, and exp(inner) would overflow in the derivatives.
        usual = log1mexp(-sympy.exp(sympy.Min(inner, 40)))
        return sympy.Piecewise((inner - sympy.exp(inner) / 2, inner < -18), (usual, True))
    if isinstance(-x, expm1):
        return log1mexp((-x).args[0])
    if x.is_Pow and (x.base.is_nonnegative or isinstance(x.base, sympy.gamma)):
        return x.exp * _log(x.base)
    if x.is_Mul:
        positive, others = sympy.sift(x.args, lambda f: bool(f.is_nonnegative), binary=True)
        if positive:
            return sympy.Add(*map(_log, positive)) + _log(sympy.Mul(*others))
    if x.is_Piecewise:
        return sympy.Piecewise(*((_log(piece), condition) for piece, condition in x.args))
    return _log_of_sum(x) if x.is_Add else sympy.log(x)


def _log_of_sum(total: sympy.Expr) -> sympy.Expr:
    one, rest = total.as_coeff_Add()
    if one == 1:
        return softplus(rest.args[0]) if isinstance(rest, sympy.exp) else log1p(rest)
    if total.has(sympy.exp) and all(term.is_positive for term in total.args):
        return FUNCTIONS["logsumexp"](*map(_log, total.args))
    return sympy.log(total)


def _log_gammas(total: sympy.Expr, varying: set[sympy.Symbol]) -> sympy.Expr:
    """Open log-gammas by Stirling's formula where their huge leading parts cancel."""
    terms = (term.as_coeff_Mul() for term in sympy.Add.make_args(total))
    gammas = [(c, g) for c, g in terms if isinstance(g, sympy.loggamma) and g.free_symbols & varying]
    for (c, upper), (d, lower) in itertools.permutations(gammas, 2):
        a, b = upper.args[0], lower.args[0]
        gap = a - b
        if c == -d and gap.is_nonnegative and (b.free_symbols & varying) - gap.free_symbols:
            rising = (b - _HALF) * log1p(gap / b) + gap * _log(a) - gap + stirling(a) - stirling(b)
            return _log_gammas(total - c * upper - d * lower + c * rising, varying)
    for c, single in gammas:
        a = single.args[0]
        if -c * a * _log(a) in total.args:
            opened = a * _log(a) - _log(a) / 2 - a + sympy.log(2 * sympy.pi) / 2 + stirling(a)
            total = total - c * single + c * opened
    return total


def _zero_times_log(product: sympy.Expr, varying: set[sympy.Symbol]) -> sympy.Expr:
    """An outcome that did not happen costs nothing, even where its probability is zero."""
    data, rest = product.as_independent(*varying, as_Add=False)
    data = data.as_coeff_Mul()[1]
    if isinstance(rest, sympy.log | log1p | sympy.exp) and data.free_symbols and data.is_zero is None:
        return sympy.Piecewise((0, sympy.Eq(data, 0)), (product, True))
    return product
