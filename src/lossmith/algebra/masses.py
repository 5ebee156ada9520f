"""The tails of any density, on the log scale, by rules that are fixed and so can be differentiated."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from lossmith.algebra.graph import (
    Node,
    Operand,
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
    sigmoid,
    sinh,
    softplus,
)
from lossmith.algebra.series import EMPTY, log_series, matters, running_sum
from lossmith.algebra.special import normal_cdf
from lossmith.algebra.tails import log_student_cdf

_QUADRATURE_STEP = 1 / 14
_SEGMENT_STEP, _SEGMENT_REACH = 1 / 32, 3.25
# A stride is used from this many strides off the nearer end of a sum. The terms then reach to about 1e14.
_STRIDES, _MOST_COUNTS = 256, 26_000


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


def _log_downhill(density: _Density, limit: Node, direction: Operand, inputs: Sequence[Node], probe: Node) -> Node:
    """The log of the integral from the limit onwards, in a direction in which the density falls at `probe`."""
    slope = _Density(derivative(density.graph, density.point), density.point)
    given = dict(zip(density.inputs, inputs, strict=True))
    guess = direction * minimum(3 / magnitude(slope(probe, *(given[each] for each in slope.inputs))), 1e150)
    # The nodes lie densest a few widths out, and that is where a density may fall off a cliff.
    width = frozen(_width(density)(probe, guess, *inputs)) / 8
    total = log_series(_Spread(density), (limit, width, *inputs), 0, _QUADRATURE_STEP, -math.inf, math.inf)
    return total + log(magnitude(width))


def _log_integral(graph: Node, point: Node, limit: Node, side: Node) -> Node:
    """The tail that runs downhill from the limit is integrated, and the other is what that leaves."""
    density = _Density(graph, point)
    downhill = where(substituted(derivative(graph, point), {point: limit}) < 0, 1, -1)
    tail = _log_downhill(density, limit, downhill, density.inputs, limit)
    return where(equal(downhill, side), tail, log1mexp(tail))


@functools.lru_cache(maxsize=256)
def _segment(density: _Density) -> Loop:
    """The log of the integral between two points, by the tanh-sinh rule, which minds nothing at the ends."""
    low, high, *inputs = args = arguments(len(density.inputs) + 2)
    (x,) = state_variables("segment", 1)
    odds = math.pi * sinh(x)
    point = where(x < 0, low + (high - low) * sigmoid(odds), high - (high - low) * sigmoid(-odds))
    value = density(point, *inputs) - softplus(odds) - softplus(-odds)
    top, total = running_sum(value, magnitude(value) < math.inf, cosh(x))
    scale = (high - low) * math.pi * _SEGMENT_STEP
    result = where(total.variable > 0, top.variable + log(scale * total.variable), EMPTY)
    states = [State(x, constant(-_SEGMENT_REACH), x + _SEGMENT_STEP, False), top, total]
    return Loop(len(args), states, x <= _SEGMENT_REACH, result, round(2 * _SEGMENT_REACH / _SEGMENT_STEP) + 2)


def _sorted(values: Sequence[Node]) -> list[Node]:
    found: list[Node] = []
    for value in values:
        for place, other in enumerate(found):
            found[place], value = where(value < other, value, other), where(value < other, other, value)
        found.append(value)
    return found


def _log_integral_in_pieces(graph: Node, point: Node, limit: Node, side: Node, unit: Node, *marks: Node) -> Node:
    """As `_log_integral`, cut at the marks. A point is known only to the rounding of itself or of `unit`."""
    density, slope = _Density(graph, point), derivative(graph, point)
    cuts = _sorted([where(magnitude(mark) < math.inf, mark, limit) for mark in marks])

    def tail(direction: int) -> tuple[Node, Node]:
        """The log of the mass on one side, and whether the density falls beyond the last cut on that side."""
        further = maximum if direction > 0 else minimum
        points = [limit, *(further(limit, cut) for cut in cuts[::direction])]
        pieces = (pair[::direction] for pair in itertools.pairwise(points))
        parts = [where(low < high, _segment(density)(low, high, *density.inputs), EMPTY) for low, high in pieces]
        # At a cut itself the formula of either side may hold, so the outermost piece is probed a hair inside.
        hair = 1e-13 * magnitude(points[-1]) + 1e-11 * (cuts[-1] - cuts[0] + unit) + 1e-200
        probe = {point: frozen(points[-1] + direction * hair)}
        outer = _log_downhill(density, points[-1], direction, density.inputs, probe[point])
        has_mass = substituted(graph, probe) > EMPTY
        falls = where(has_mass & (direction * substituted(slope, probe) > 0), 0, 1)
        return logsumexp(*parts, where(has_mass, outer, EMPTY)), falls

    (below, falls_below), (above, falls_above) = tail(-1), tail(1)
    # The smaller tail has the more digits, unless its rule had to climb to a peak.
    better = where(equal(falls_below, falls_above), where(below < above, -1, 1), falls_above - falls_below)
    found = where(better < 0, below, above)
    exact = where(equal(better, side), where(found > EMPTY / 2, found, -math.inf), log1mexp(found))
    return where(maximum(below, above) > EMPTY / 2, exact, math.nan)


@functools.lru_cache(maxsize=256)
def _counted(density: _Density) -> Loop:
    """The log of the sum of the terms from `first` to `first + span`, which may be infinite.

    Far from both ends, every third term stands for three, then every ninth for nine. One stride fades into the
    next along a normal CDF, so that each sums a smooth bump, for which the trapezoid rule is exact.
    """
    first, span, *inputs = args = arguments(len(density.inputs) + 2)
    done, stride = state_variables("counted", 2)
    value, coarse = density(first + done, *inputs), 3 * stride
    near, far = (normal_cdf((gap / coarse - _STRIDES) / 2 + 10) for gap in (done, span - done))
    weight = stride * (1 - near * far) + where(equal(floor(done / coarse) * coarse, done), coarse * near * far, 0)
    top, total = running_sum(value, (magnitude(value) < math.inf) & (weight > 0), weight)
    following = done + stride
    room = minimum(following, span - following) / _STRIDES
    next_stride = where(room >= coarse, coarse, where((room < stride) & (stride > 1), stride / 3, stride))
    # A finite range is summed to its end, where a second peak may lie, as extra zeros do.
    goes_on = (span < math.inf) | matters(value + log1p(done))
    states = [
        State(done, constant(0), where(goes_on, following, math.nan), False),
        State(stride, constant(1), next_stride, False),
        top,
        total,
    ]
    result = where(total.variable > 0, top.variable + log(total.variable), math.nan)
    return Loop(len(args), states, done <= span, result, _MOST_COUNTS)


def _log_partial_sum(graph: Node, point: Node, limit: Node, side: Node, highest: Node) -> Node:
    """The sum up to the limit is finite, so the upper tail is summed only where its complement would blur it."""
    density = _Density(graph, point)
    last, following = (density(frozen(k), *density.inputs) for k in (limit, limit + 1))
    # From this far out, strides would step over the peak.
    is_remote = (last < -1_000) & (following < last)
    below = where(is_remote, 0, _counted(density)(0, frozen(where(is_remote, -1, limit)), *density.inputs))
    is_blurred = below > -1e-4
    span = where(is_blurred, highest - limit - 1, -1)
    above = _counted(density)(frozen(limit + 1), frozen(span), *density.inputs)
    summed = is_blurred & ((above < 0) | is_remote)
    return where(side < 0, where(summed, log1mexp(above), below), where(summed, above, log1mexp(minimum(below, 0))))


# Each takes a log-density, its variable, a limit and a side, and gives the log of the mass up to the limit
# (side -1) or beyond it (side 1). No text can call them, since it has no way to bind a variable.
OVER_A_VARIABLE = (
    shorthand("log_integral", _log_integral, arity=4).name,
    shorthand("log_integral_in_pieces", _log_integral_in_pieces, arity=None).name,
    shorthand("log_partial_sum", _log_partial_sum, arity=5).name,
)


def _log_skew_student_cdf(z: Node, slant: Node, nu: Node) -> Node:
    """The short tail of Azzalini's skew t is a wedge of the round t law in the plane, as in Owen's integral."""
    t, square, degrees = (variable(("wedge", k)) for k in range(3))
    wedge = _Density(-0.5 * degrees * log1p(square * cosh(t) * cosh(t) / degrees) - log(cosh(t)), t)
    inputs = [{square: z * z, degrees: nu}[each] for each in wedge.inputs]
    inward = where(z < 0, slant, -slant)
    limit = asinh(where(inward < 0, -inward, inward))
    short = _log_downhill(wedge, limit, 1, inputs, limit) - math.log(math.pi)
    both = math.log(2) + log_student_cdf(nu, where(z < 0, z, -z))
    tail = where(inward < 0, both + log1mexp(short - both), short)
    return where(z < 0, tail, log1mexp(tail))


shorthand("log_skew_student_cdf", _log_skew_student_cdf, arity=3)
