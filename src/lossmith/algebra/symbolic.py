"""The language's functions as SymPy sees them, and the lowering of SymPy expressions to graphs."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import mpmath
import sympy
from sympy.codegen.cfunctions import expm1, log1p

from lossmith.algebra import graph, special, tails  # noqa: F401  (they add their primitives)
from lossmith.algebra.graph import Node, Primitive
from lossmith.algebra.primitives import PRIMITIVES, magnitude, maximum, minimum, power, sqrt
from lossmith.errors import InputError

_SYMPY_KNOWS = "exp log sqrt sign floor sin cos tan asin acos atan atanh sinh cosh tanh asinh gamma erf erfc"
_POSITIVE = {"sigmoid", "softplus", "cexpexp", "normal_cdf"}


class _PrimitiveFunction(sympy.Function):
    """A primitive that SymPy does not know: opaque to algebra, and evaluated by mpmath."""

    is_real = True

    def _eval_evalf(self, bits: int) -> sympy.Expr | None:
        exact = PRIMITIVES[type(self).__name__].exact
        if exact is None or not all(arg.is_number for arg in self.args):
            return None
        with mpmath.workprec(bits + 20):
            return sympy.Expr._from_mpmath(exact(*(arg._to_mpmath(bits + 20) for arg in self.args)), bits)


def _unknown_to_sympy(name: str) -> type:
    return type(name, (_PrimitiveFunction,), {"is_positive": True} if name in _POSITIVE else {})


FUNCTIONS: dict[str, Any] = {
    **{name: _unknown_to_sympy(name) for name in PRIMITIVES if not name.startswith("_")},
    **{name: getattr(sympy, name) for name in _SYMPY_KNOWS.split()},
    "abs": sympy.Abs,
    "ceil": sympy.ceiling,
    "expm1": expm1,
    "lgamma": sympy.loggamma,
    "log1p": log1p,
    "pow": sympy.Pow,
}
_PRIMITIVE_OF: dict[Any, Primitive] = {function: PRIMITIVES[name] for name, function in FUNCTIONS.items()}

_OPERATIONS: dict[Any, Any] = {
    sympy.Add: lambda *terms: graph.total(terms),
    sympy.Abs: magnitude,
    sympy.Max: lambda *args: functools.reduce(maximum, args),
    sympy.Min: lambda *args: functools.reduce(minimum, args),
    sympy.And: lambda *args: functools.reduce(operator.and_, args),
    sympy.Or: lambda *args: functools.reduce(operator.or_, args),
    sympy.Not: lambda condition: graph.equal(graph.where(condition, 1, 0), 0),
    sympy.ITE: lambda test, a, b: (test & a) | (graph.equal(graph.where(test, 1, 0), 0) & b),
    sympy.Lt: operator.lt,
    sympy.Le: operator.le,
    sympy.Gt: operator.gt,
    sympy.Ge: operator.ge,
    sympy.Eq: graph.equal,
    sympy.Ne: lambda a, b: graph.node("!=", a, b),
}


@functools.lru_cache(maxsize=4096)
def lower(expression: sympy.Basic) -> Node:
    """The graph that computes `expression`. Each symbol becomes the input `graph.variable(symbol)`."""
    if expression.is_Symbol:
        return graph.variable(expression)
    if expression in (sympy.true, sympy.false):
        return graph.equal(0, 0 if expression else 1)
    if expression.is_Atom or (expression.is_number and not expression.has(_PrimitiveFunction)):
        return graph.constant(float(expression) if expression.is_extended_real else math.nan)
    if expression.is_Mul or expression.is_Pow:
        return _quotient(expression)
    if expression.is_Piecewise:
        value = graph.constant(math.nan)
        for piece, condition in reversed(expression.args):
            always = condition is sympy.true
            value = lower(piece) if always else graph.where(lower(condition), lower(piece), value)
        return value
    operation = _OPERATIONS.get(expression.func) or _PRIMITIVE_OF.get(expression.func)
    if operation is None:
        raise InputError(f"The expression needs {expression.func.__name__}, which lossmith cannot compute.")
    return operation(*map(lower, expression.args))


def _quotient(product: sympy.Expr) -> Node:
    coefficient, product = product.as_coeff_Mul()
    above, below = graph.ONE, graph.ONE
    for factor in sympy.Mul.make_args(product):
        if not factor.is_Pow:
            above *= lower(factor)
        elif factor.exp.is_Number and factor.exp < 0:
            below *= _power(lower(factor.base), -factor.exp)
        else:
            above *= _power(lower(factor.base), factor.exp)
    value = lower(abs(coefficient)) * (above / below)
    return -value if coefficient.is_negative else value


def _power(base: Node, exponent: sympy.Expr) -> Node:
    if exponent == 1:
        return base
    if exponent == 2:
        return base * base
    return sqrt(base) if exponent == sympy.S.Half else power(base, lower(exponent))
