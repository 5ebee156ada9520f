"""What generated NumPy code calls where the library's own function is slow, on many rows or on one number."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np
import scipy.special

from lossmith.arrays import Array

_TABLED = 4_096
# With fewer values, seeing whether they are whole costs more than looking them up saves.
_WORTH_LOOKING_UP = 256


class _Unanimous(NamedTuple):
    holds: bool
    shape: tuple[int, ...]


def polled(condition: Any) -> Any:
    """A condition for `where`. Guards against rare cases mostly hold in every row or in none."""
    if type(condition) is np.ndarray and (count := np.count_nonzero(condition)) in (0, condition.size):
        return _Unanimous(bool(count), condition.shape)
    return condition


def where(condition: Any, then: Any, otherwise: Any) -> Any:
    """Among single numbers `numpy.where` takes as long as twenty products, and its array slows what follows."""
    if type(condition) is _Unanimous:
        chosen = then if condition.holds else otherwise
        return chosen if getattr(chosen, "ndim", 0) else np.full(condition.shape, chosen)
    if type(condition) is np.bool_ and isinstance(then, float) and isinstance(otherwise, float):
        return np.float64(then if condition else otherwise)
    return np.where(condition, then, otherwise)


def sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


def lgamma(x: Any) -> Any:
    """The factorials of counts are looked up."""
    if type(x) is np.ndarray and x.size >= _WORTH_LOOKING_UP and x.item(0) % 1 == 0:
        whole = x.astype(np.intp)
        if whole.view(np.uintp).max() < _TABLED and (whole == x).all():
            return _log_gammas().take(whole)
    return scipy.special.gammaln(x)


@functools.cache
def _log_gammas() -> Array:
    return scipy.special.gammaln(np.arange(_TABLED))
