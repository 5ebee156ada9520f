"""Sums of exp(term) on the log scale, and the two special series that families need."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import mpmath
import numpy as np
from scipy.special import digamma, gammaln, zeta

from lossmith.algebra.graph import (
    Node,
    Operand,
    as_node,
    constant,
    frozen,
    node,
    where,
)
from lossmith.algebra.loops import Loop, Order, State, arguments, on_demand, state_variables
from lossmith.algebra.primitives import (
    composite,
    exp,
    floor,
    log,
    log1p,
    logsumexp,
    maximum,
    minimum,
    shorthand,
    sqrt,
)
from lossmith.algebra.special import HALF_LOG_TWO_PI, lgamma, stirling
from lossmith.algebra.tails import gamma_cdf, log_gamma_sf

Term = Callable[..., Node]

# A term this far below the largest, on the log scale, is lost in the rounding of the sum.
_NEGLIGIBLE = 37
_MOST_TERMS = 5_000
# The log of a sum of nothing. Minus infinity would spoil the derivatives of whatever it is added to.
EMPTY = -1e308


def running_sum(value: Node, counts: Node, weight: Operand = 1) -> tuple[State, State]:
    """The states that add up weight * exp(value) wherever it `counts`: the sum is exp(first) * second."""
    top, total = state_variables("sum", 2)
    new_top = where(counts & (value > top), frozen(value), top)
    added = total * exp(top - new_top) + weight * exp(value - new_top)
    return State(top, constant(EMPTY), new_top, False), State(total, constant(0), where(counts, added, total))


def matters(value: Node) -> Node:
    """Whether a term is large enough to change a `running_sum`."""
    return value > state_variables("sum", 1)[0] - _NEGLIGIBLE


def log_series(
    term: Term, args: Sequence[Node], centre: Operand, stride: Operand, lowest: Operand, highest: Operand
) -> Node:
    """The log of stride times the sum of exp(term(k, *args)), over k = centre + a multiple of stride.

    The sum goes outwards from the centre, each way until the terms are negligible or the range ends.
    It is NaN if that takes thousands of terms.
    """
    return _series(term, len(args))(*args, *(frozen(as_node(x)) for x in (centre, stride, lowest, highest)))


@functools.cache
def _series(term: Term, count: int) -> Loop:
    *args, centre, stride, lowest, highest = arguments(count + 4)
    k, direction = state_variables("series", 2)
    value = term(k, *args)
    top, total = running_sum(value, matters(value))
    following = k + direction * stride
    goes_on = matters(value) & (following >= lowest) & (following <= highest) & node("!=", following, k)
    turned = where((direction > 0) & (centre - stride >= lowest), -1, 0)
    states = [
        State(k, centre, where(goes_on, following, centre - stride), False),
        State(direction, constant(1), where(goes_on, direction, turned), False),
        top,
        total,
    ]
    result = where(total.variable > 0, top.variable + log(stride * total.variable), math.nan)
    return Loop(count + 4, states, node("!=", direction, 0), result, _MOST_TERMS)


def _bell(term: Term, args: Sequence[Node], peak: Node, variance: Node, lowest: float, highest: Operand) -> Node:
    """A sum over whole numbers. Sampling a wide bell at under half its deviation loses less than 1e-17."""
    centre = minimum(maximum(floor(peak + 0.5), lowest), highest)
    return log_series(term, args, centre, maximum(floor(sqrt(variance) / 2.2), 1), lowest, highest)


def _poisson_exponent(j: Node, log_mean: Node) -> Node:
    """log P(j) of a Poisson law, but for the terms of Stirling's formula that do not grow with j."""
    mean = exp(log_mean)
    return j * where(mean > 1, log1p((mean - j) / j), log_mean - log(j)) + (j - mean)


def _tweedie_term(j: Node, log_events: Node, shape: Node) -> Node:
    return (1 + shape) * _poisson_exponent(j, log_events) - stirling(j) - stirling(j * shape)


def _few_events(log_events: Any, shape: Any, *_: Any) -> dict[Order, Any]:
    """Under one shape for all rows the series is a power series, and its moments are one product of matrices.

    The limits keep what cancels in that form under 1e-10.
    """
    events = np.exp(log_events)
    if np.ndim(shape) or not (0.01 < shape < 30 and (most := events.max()) < 100):
        return {}
    j, power = np.arange(1.0, most + 9 * math.sqrt(most) + 20), 1 + shape
    level = (j * shape - 0.5) * math.log(shape) - gammaln(j + 1) - gammaln(j * shape) + 2 * HALF_LOG_TWO_PI
    slope = j * (math.log(shape) + 1 - digamma(j * shape)) - 0.5 / shape
    bend = j / shape - j * j * zeta(2, j * shape) + 0.5 / shape**2
    terms = j[:, None] * (power * log_events)
    terms += level[:, None]
    terms -= (top := terms.max(axis=0))
    total, *sums = np.array([j**0, j, slope, j * j, j * slope, slope**2 + bend]) @ np.exp(terms, out=terms)
    count, pull, squares, products, bends = sums / total
    spread, joint = squares - count**2, products - count * pull
    return {
        (): top + np.log(total) - power * events,
        (0,): power * (count - events),
        (1,): log_events * count - events + pull,
        (0, 0): power * (power * spread - events),
        (0, 1): count - events + power * (log_events * spread + joint),
        (1, 1): log_events * (log_events * spread + 2 * joint) + bends - pull**2,
    }


_series(_tweedie_term, 2).shortcut = _few_events


@functools.partial(on_demand, 2)
def _many_events(log_events: Node, shape: Node) -> Node:
    """Among many events the sum's derivatives blur, and Laplace's method is exact but for 1 / events^2."""
    events = exp(log_events)
    variance = 1 / ((1 + shape) * events)
    counts = (events * (1 + variance / 2 + side * sqrt(variance)) for side in (-1, 1))
    rest = logsumexp(*(-stirling(j) - stirling(j * shape) for j in counts)) - math.log(2)
    return 0.5 * (log_events - log1p(shape)) + HALF_LOG_TWO_PI - variance / 24 + rest


def _tweedie_series(log_events: Node, shape: Node) -> Node:
    events = exp(log_events)
    total = _bell(_tweedie_term, (log_events, shape), events, events / (1 + shape), 1, math.inf)
    return where(events < 1e6, total, _many_events(log_events, shape)) + 0.5 * log(shape) - 2 * HALF_LOG_TWO_PI


def _exact_tweedie_series(log_events: mpmath.mpf, shape: mpmath.mpf) -> mpmath.mpf:
    events = mpmath.exp(log_events)
    rate = log_events + shape * (log_events + mpmath.log(shape))
    reach = 25 * mpmath.sqrt(events) + 80
    stride = max(int(mpmath.sqrt(events / (1 + shape)) / 6), 1)
    counts = range(max(int(events - reach), 1), int(events + reach), stride)
    terms = (mpmath.exp(j * rate - mpmath.loggamma(j + 1) - mpmath.loggamma(j * shape)) for j in counts)
    return mpmath.log(stride * mpmath.fsum(terms)) - (1 + shape) * events


# log(y f(y)) at its own mean y, for a sum of a Poisson number of gamma amounts: the log of that number's mean
# and the amounts' shape are the arguments.
composite("tweedie_series", _tweedie_series, arity=2, exact=_exact_tweedie_series)


def _tweedie_tail(tail: Callable[[Node, Node], Node], nearer: Callable[[Node, Node], Node]) -> Term:
    def term(j: Node, log_events: Node, shape: Node, x: Node) -> Node:
        poisson = _poisson_exponent(j, log_events) - 0.5 * log(j) - HALF_LOG_TWO_PI - stirling(j)
        return poisson + tail(j * shape, x)

    def summed(log_events: Node, shape: Node, x: Node) -> Node:
        events = exp(log_events)
        peak = nearer(events, exp((log_events + shape * log(x / shape)) / (1 + shape)))
        return _bell(term, (log_events, shape, x), peak, peak / (1 + shape), 1, math.inf)

    return summed


# log P(0 < Y <= x) and log P(Y > x) of that sum, for amounts of scale 1.
shorthand("tweedie_below", _tweedie_tail(lambda a, x: log(maximum(gamma_cdf(a, x), 1e-320)), minimum), arity=3)
shorthand("tweedie_above", _tweedie_tail(log_gamma_sf, maximum), arity=3)


def _bessel_term(k: Node, n: Node, log_twice: Node) -> Node:
    return lgamma(n + k + 1) - lgamma(k + 1) - lgamma(n - k + 1) - k * log_twice


def _bessel_series(n: Node, x: Node) -> Node:
    peak = n * n / (x + sqrt(x * x + n * n))
    variance = 1 / (1 / (peak + 1) + 1 / (n - peak + 1))
    return _bell(_bessel_term, (n, log(2 * x)), peak, variance, 0, n)


# log(K(n + 1/2, x) / K(1/2, x)), a finite sum for whole n.
composite(
    "bessel_series",
    _bessel_series,
    arity=2,
    exact=lambda n, x: mpmath.log(mpmath.besselk(n + 0.5, x) / mpmath.besselk(0.5, x)),
)
