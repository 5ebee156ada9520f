"""Sums and integrals of exp(term), on the log scale: two special series, and the tails of any density."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import mpmath

from lossmith.algebra.graph import (
    Node,
    Operand,
    as_node,
    constant,
    derivative,
    equal,
    frozen,
    in_order,
    node,
    substituted,
    variable,
    where,
)
from lossmith.algebra.loops import Loop, State, arguments, state_variables
from lossmith.algebra.primitives import (
    asinh,
    cosh,
    exp,
    floor,
    log,
    log1mexp,
    log1p,
    logsumexp,
    magnitude,
    maximum,
    minimum,
    shorthand,
    sqrt,
)
from lossmith.algebra.special import HALF_LOG_TWO_PI, lgamma, stirling
from lossmith.algebra.tails import gamma_cdf, log_gamma_sf, log_student_cdf

Term = Callable[..., Node]

# A term this far below the largest, on the log scale, is lost in the rounding of the sum.
_NEGLIGIBLE = 37
_MOST_COUNTS = 200_000
_QUADRATURE_STEP = 1 / 14


def log_series(
    term: Term,
    args: Sequence[Node],
    centre: Operand,
    stride: Operand,
    lowest: Operand,
    highest: Operand,
    most: int = 5_000,
) -> Node:
    """The log of stride times the sum of exp(term(k, *args)), over k = centre + a multiple of stride.

    The sum goes outwards from the centre, each way until the terms are negligible or the range ends.
    It is NaN if that takes more than `most` terms.
    """
    return _series(term, len(args), most)(*args, *(frozen(as_node(x)) for x in (centre, stride, lowest, highest)))


@functools.lru_cache(maxsize=256)
def _series(term: Term, count: int, most: int) -> Loop:
    *args, centre, stride, lowest, highest = arguments(count + 4)
    k, direction, top, total = state_variables("series", 4)
    value = term(k, *args)
    counts = value > top - _NEGLIGIBLE
    new_top = where(value > top, frozen(value), top)
    following = k + direction * stride
    goes_on = counts & (following >= lowest) & (following <= highest) & node("!=", following, k)
    turned = where((direction > 0) & (centre - stride >= lowest), -1, 0)
    states = [
        State(k, centre, where(goes_on, following, centre - stride), False),
        State(direction, constant(1), where(goes_on, direction, turned), False),
        State(top, constant(-1e308), new_top, False),
        State(total, constant(0), where(counts, total * exp(top - new_top) + exp(value - new_top), total)),
    ]
    result = where(total > 0, top + log(stride * total), math.nan)
    return Loop(count + 4, states, node("!=", direction, 0), result, most)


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


def _tweedie_series(log_events: Node, shape: Node) -> Node:
    events = exp(log_events)
    total = _bell(_tweedie_term, (log_events, shape), events, events / (1 + shape), 1, math.inf)
    # Among many events the sum's derivatives blur, and Laplace's method is exact but for 1 / events^2.
    variance = 1 / ((1 + shape) * events)
    counts = (events * (1 + variance / 2 + side * sqrt(variance)) for side in (-1, 1))
    rest = logsumexp(*(-stirling(j) - stirling(j * shape) for j in counts)) - math.log(2)
    many = 0.5 * (log_events - log1p(shape)) + HALF_LOG_TWO_PI - variance / 24 + rest
    return where(events < 1e6, total, many) + 0.5 * log(shape) - 2 * HALF_LOG_TWO_PI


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
shorthand("tweedie_series", _tweedie_series, arity=2, exact=_exact_tweedie_series)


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
shorthand(
    "bessel_series",
    _bessel_series,
    arity=2,
    exact=lambda n, x: mpmath.log(mpmath.besselk(n + 0.5, x) / mpmath.besselk(0.5, x)),
)


@dataclass(frozen=True)
class _Density:
    """A graph as a function of its input `point`, and then of its other `inputs`."""

    graph: Node
    point: Node

    @property
    def inputs(self) -> list[Node]:
        return [each for each in in_order([self.graph]) if each.op == "input" and each is not self.point]

    def __call__(self, point: Node, *inputs: Node) -> Node:
        return substituted(self.graph, {self.point: point, **dict(zip(self.inputs, inputs, strict=True))})


@dataclass(frozen=True)
class _Spread:
    """A density from `limit` outwards, under a map that makes the trapezoid rule converge double-exponentially."""

    density: _Density

    def __call__(self, x: Node, limit: Node, width: Node, *inputs: Node) -> Node:
        log_distance = x - exp(-x)
        return self.density(limit + width * exp(log_distance), *inputs) + log_distance + log1p(exp(-x))


@functools.lru_cache(maxsize=256)
def _width(density: _Density) -> Loop:
    """Shrinks a first guess until the density falls by no more than exp(5) over that distance."""
    limit, guess, *inputs = args = arguments(len(density.inputs) + 2)
    (width,) = state_variables("width", 1)
    is_near = density(limit + width, *inputs) > density(limit, *inputs) - 5
    go_on = equal(where(is_near, 1, 0), 0) & node("!=", limit + width, limit) & (magnitude(limit + width) < math.inf)
    return Loop(len(args), [State(width, guess, width / 4, False)], go_on, width, turns=600)


def _log_downhill(density: _Density, limit: Node, direction: Operand, inputs: Sequence[Node]) -> Node:
    """The log of the integral from the limit onwards, in a direction in which the density falls."""
    slope = _Density(derivative(density.graph, density.point), density.point)
    given = dict(zip(density.inputs, inputs, strict=True))
    guess = direction * minimum(3 / magnitude(slope(limit, *(given[each] for each in slope.inputs))), 1e150)
    # The nodes lie densest a few widths out, and that is where a density may fall off a cliff.
    width = frozen(_width(density)(limit, guess, *inputs)) / 8
    total = log_series(_Spread(density), (limit, width, *inputs), 0, _QUADRATURE_STEP, -math.inf, math.inf)
    return total + log(magnitude(width))


def _log_integral(graph: Node, point: Node, limit: Node, side: Node) -> Node:
    """The tail that runs downhill from the limit is integrated, and the other is what that leaves."""
    density = _Density(graph, point)
    downhill = where(substituted(derivative(graph, point), {point: limit}) < 0, 1, -1)
    tail = _log_downhill(density, limit, downhill, density.inputs)
    return where(equal(downhill, side), tail, log1mexp(tail))


def _log_partial_sum(graph: Node, point: Node, limit: Node, side: Node) -> Node:
    """The sum up to the limit is finite, so the upper tail is summed only where its complement would blur it."""
    density = _Density(graph, point)
    below = log_series(density, density.inputs, limit, 1, 0, limit, _MOST_COUNTS)
    is_blurred = below > -1e-4
    above = log_series(
        density, density.inputs, where(is_blurred, limit + 1, math.nan), 1, limit + 1, math.inf, _MOST_COUNTS
    )
    summed = is_blurred & (above < 0)
    return where(side < 0, where(summed, log1mexp(above), below), where(summed, above, log1mexp(minimum(below, 0))))


# (log-density, its variable, limit, side): the log of the mass up to the limit (side -1) or beyond it (side 1).
shorthand("log_integral", _log_integral, arity=4)
shorthand("log_partial_sum", _log_partial_sum, arity=4)


def _log_skew_student_cdf(z: Node, slant: Node, nu: Node) -> Node:
    """The short tail of Azzalini's skew t is a wedge of the round t law in the plane, as in Owen's integral."""
    t, square, degrees = (variable(("wedge", k)) for k in range(3))
    wedge = _Density(-0.5 * degrees * log1p(square * cosh(t) * cosh(t) / degrees) - log(cosh(t)), t)
    inputs = [{square: z * z, degrees: nu}[each] for each in wedge.inputs]
    inward = where(z < 0, slant, -slant)
    short = _log_downhill(wedge, asinh(where(inward < 0, -inward, inward)), 1, inputs) - math.log(math.pi)
    both = math.log(2) + log_student_cdf(nu, where(z < 0, z, -z))
    tail = where(inward < 0, both + log1mexp(short - both), short)
    return where(z < 0, tail, log1mexp(tail))


shorthand("log_skew_student_cdf", _log_skew_student_cdf, arity=3)
