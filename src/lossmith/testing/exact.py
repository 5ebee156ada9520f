"""An expression just as it was written, in as many digits as it takes: the witness for stable rewritings."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import mpmath
import sympy

from lossmith.algebra.primitives import PRIMITIVES

_OPERATIONS: dict[Any, Callable[..., Any]] = {
    sympy.Add: lambda *terms: mpmath.fsum(terms),
    sympy.Mul: lambda *factors: mpmath.fprod(factors),
    sympy.Pow: mpmath.power,
    sympy.Abs: abs,
    sympy.Max: max,
    sympy.Min: min,
    sympy.ceiling: mpmath.ceil,
    sympy.And: lambda *tests: all(tests),
    sympy.Or: lambda *tests: any(tests),
    sympy.Not: operator.not_,
    sympy.ITE: lambda test, then, otherwise: then if test else otherwise,
    sympy.Lt: operator.lt,
    sympy.Le: operator.le,
    sympy.Gt: operator.gt,
    sympy.Ge: operator.ge,
    sympy.Eq: operator.eq,
    sympy.Ne: operator.ne,
}


@functools.lru_cache(maxsize=4_096)
def _remembered(function: Callable[..., Any], bits: int, *arguments: Any) -> Any:
    # Differences move one input at a time, so most special functions meet the same arguments again.
    return function(*arguments)


def exact_value(expression: sympy.Basic, values: Mapping[sympy.Symbol, Any]) -> Any:
    """The value at mpmath's working precision, or NaN where it is not a real number."""
    found: dict[sympy.Basic, Any] = {**values, sympy.true: True, sympy.false: False, sympy.nan: mpmath.nan}

    def value(part: sympy.Basic) -> Any:
        if part not in found:
            found[part] = computed(part)
        return found[part]

    def computed(part: sympy.Basic) -> Any:
        if part.is_Atom:
            return part._to_mpmath(mpmath.mp.prec, allow_ints=False)
        if part.is_Piecewise:
            return next((value(piece) for piece, test in part.args if value(test)), mpmath.nan)
        name = part.func.__name__
        function = _OPERATIONS.get(part.func) or getattr(PRIMITIVES.get(name), "exact", None) or getattr(mpmath, name)
        try:
            result = _remembered(function, mpmath.mp.prec, *map(value, part.args))
        except (ZeroDivisionError, ValueError):
            return mpmath.nan
        return mpmath.nan if isinstance(result, mpmath.mpc) else result

    return value(expression)
