"""A function written for NumPy, as text in the expression language."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from lossmith.algebra.parser import MAX_LENGTH
from lossmith.errors import InputError

_INFIX = {
    **{"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "power": "**", "remainder": "%"},
    **{"less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">=", "equal": "==", "not_equal": "!="},
    **{"bitwise_and": "&", "logical_and": "&", "bitwise_or": "|", "logical_or": "|"},
}
# The functions that the language spells otherwise. The rest go by their own names.
_SPELLINGS = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _INFIX.items()},
    "absolute": "abs({0})",
    "binom": "choose({0}, {1})",
    "betaln": "lbeta({0}, {1})",
    "clip": "min(max({0}, {1}), {2})",
    "invert": "not {0}",
    "log_expit": "-softplus(-{0})",
    "log_ndtr": "log_normal_cdf({0})",
    "logaddexp": "logsumexp({0}, {1})",
    "logical_not": "not {0}",
    "ndtr": "normal_cdf({0})",
    "negative": "-{0}",
    "positive": "{0}",
    "psi": "digamma({0})",
    "reciprocal": "1/{0}",
    "square": "{0}**2",
    "xlog1py": "{0}*log1p({1})",
    "xlogy": "{0}*log({1})",
}


class _Term(NDArrayOperatorsMixin):
    """Stands in for an array, and writes down what is done to it."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_LENGTH:
            raise InputError(f"The log-density, written out, has more than {MAX_LENGTH:,} characters, the limit.")
        self.text = text

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> _Term:
        return _applied(ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}", inputs)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> _Term:
        return _applied(function.__name__, (*args, *options.values()))

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError("A log-density cannot call scipy.stats. Write its formula, with NumPy and scipy.special.")

    def __bool__(self) -> NoReturn:
        raise InputError("A log-density cannot branch with if, and, or, min or max. Use np.where(test, a, b), & and |.")

    def __float__(self) -> NoReturn:
        raise InputError("A log-density needs the functions of NumPy or scipy.special: np.log, not math.log.")


def _text(value: Any) -> str:
    if isinstance(value, _Term):
        return value.text
    if not isinstance(value, numbers.Real):
        raise InputError(f"A log-density is made of numbers and its own arguments, not of {type(value).__name__}.")
    return f"({int(value) if isinstance(value, numbers.Integral) else float(value)!r})"


def _applied(name: str, arguments: Sequence[Any]) -> _Term:
    texts = [_text(argument) for argument in arguments]
    return _Term(f"({_SPELLINGS[name].format(*texts)})" if name in _SPELLINGS else f"{name}({', '.join(texts)})")


def traced(function: Callable[..., Any], names: Sequence[str]) -> str:
    """What the function returns, in terms of arguments with these names."""
    return _text(function(*(_Term(f"`{name}`") for name in names)))
