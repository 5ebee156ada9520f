"""Standard errors for a loss with kinks: the sandwich H^-1 J H^-1, which is what a bootstrap estimates.

A kink has all of its curvature at one point, where almost no row lies. So H takes each row's change of slope
across a window, a few standard errors of its fitted value wide. Rows that the fit has put on a kink would
overstate how many lie near it, and count as if their window spanned the whole noise.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from lossmith.arrays import Array
from lossmith.model.kinks.corners import find_corners, probes_of
from lossmith.model.kinks.probe import Pair, Probe, Switch, median, over_pieces
from lossmith.model.objective import LikelihoodObjective
from lossmith.solvers.curvature import Curvature

# The half-width of a window in standard errors is this times (rows per coefficient) ** (1/6), so that it shrinks
# like rows ** (-1/3), the rate that is best for the coverage of intervals (Hall and Sheather, 1988).
_WINDOW = 1.25
# The widest window, in median distances from the kink. Laplace noise then gives a row its expected curvature.
_WIDEST = 2 / np.log(2)
# Of the rows that the fit put on a kink, about this share would otherwise have lain outside the window.
_EXCESS = 0.25
_INFLUENTIAL = 0.1
# Set by simulation, so that 95% intervals hold about that often from 60 rows and out to the 98% quantile.
_FOR_NOISE, _FOR_LEAN, _MOST_DOUBT = 1.5, 4.5, 2.0
_SAMPLE_ROWS, _EXACT_CELLS = 2_000, 20_000_000


def sandwich_parts(
    objective: LikelihoodObjective,
    point: Array,
    pilot: LikelihoodObjective | None = None,
    switches: Sequence[Switch] | None = None,
) -> tuple[Array, Array]:
    """H, the smoothed Hessian of the summed loss, and J, the sum of the outer products of the rows' gradients."""
    switches = find_corners(objective, point).switches if switches is None else switches
    with np.errstate(all="ignore"):
        spans = objective.loss.hypothesis.spans
        moving = sorted({k for switch in switches for k in switch.moving if spans[k].stop > spans[k].start})
        windows = [_choose_window(objective, pilot or objective, point, tuple(switches), k) for k in moving]
    work = functools.partial(_sums, windows)
    return objective.batches.total(functools.partial(over_pieces, objective.loss, point, work))


def information(hessian: Array, products: Array) -> Array:
    """The matrix whose inverse is the sandwich."""
    found = hessian @ Curvature(products).inverse() @ hessian
    return (found + found.T) / 2


def spread_directions(covariance: Array, most: int) -> Array:
    """Up to `most` steps, whose squared effects on any linear function add up to about its variance."""
    scale = np.sqrt(np.abs(covariance.diagonal()))
    scale = np.where(scale > 0, scale, 1)
    values, vectors = np.linalg.eigh(covariance / scale / scale[:, None])
    root = scale[:, None] * (vectors * np.sqrt(np.abs(values))) @ vectors.T
    if len(root) <= most:
        return root
    return root @ np.linalg.qr(np.random.default_rng(0).normal(size=(len(root), most)))[0] * np.sqrt(len(root) / most)


@dataclass(frozen=True, eq=False)
class _Window:
    """How far predictor k is moved in each row.

    The first half of `directions` gives a row's standard error if the model is right, and the second what that
    would be for noise of unit size. A window is `narrow` times the first, but at most `wide` times their ratio.
    Rows within `touching` of a kink are on it, and the share `placed` of them were put there by the fit.
    The curvature is divided by `doubt`.
    """

    k: int
    switches: tuple[Switch, ...]
    directions: Array
    touching: float
    narrow: float = 1.0
    wide: float = 1.0
    placed: float = 1.0
    doubt: float = 1.0

    def scales(self, probe: Probe) -> tuple[Array, Array]:
        squares = probe.squared_moves(self.k, self.directions)
        errors, unit = (np.sqrt(half.sum(axis=0)) for half in np.split(squares, 2))
        return errors, np.where(unit > 0, errors / unit, 0)

    def may_reach_kink(self, probe: Probe, gradient: Array) -> Array:
        """Elsewhere a row's own Hessian will do. The margin is for curved switches and for the flanks of cusps."""
        variances = probe.squared_moves(self.k, np.split(self.directions, 2, axis=1)[0]).sum(axis=0)
        reaches = probe.distance(self.switches, self.k) ** 2 <= (2 * self.narrow) ** 2 * variances + self.touching**2
        return reaches | (variances * gradient**2 > _INFLUENTIAL)

    def on_kink(self, probe: Probe) -> Array:
        return probe.distance(self.switches, self.k) <= self.touching + 64 * probe.blur(self.k)


def _choose_window(
    objective: LikelihoodObjective, pilot: LikelihoodObjective, point: Array, switches: tuple[Switch, ...], k: int
) -> _Window:
    probes, span = probes_of(pilot, point, _SAMPLE_ROWS), objective.loss.hypothesis.spans[k]
    size, weight = span.stop - span.start, objective.weight
    # Weights count rows, but a few heavy rows say no more about the shape of the noise than a few light ones.
    count = float(np.clip(weight, objective.rows, 4 * objective.rows))
    typical = float(np.median([probe.typical(probe.distance(switches, k), k) for probe in probes]))
    rough = _Window(k, switches, np.zeros(0), 0.01 * typical / count)
    work = functools.partial(_rough_sums, rough, typical)
    products, gram, tied = pilot.batches.total(functools.partial(over_pieces, pilot.loss, point, work))
    factor, most = count / pilot.weight, size if objective.rows * size**2 <= _EXACT_CELLS / 10 else 4
    directions = [spread_directions(Curvature(factor * m[span, span]).inverse(), most) for m in (products, gram)]
    window = _Window(k, switches, np.hstack(directions), rough.touching)

    scales, apart = [window.scales(probe) for probe in probes], [~window.on_kink(probe) for probe in probes]
    distances = np.concatenate([p.distance(switches, k) / noise for p, (_, noise) in zip(probes, scales, strict=True)])
    weights = np.concatenate([probe.weights for probe in probes])
    usable = np.concatenate(apart) & np.isfinite(distances)
    wide = _WIDEST * median(distances[usable], weights[usable]) if usable.any() else _WIDEST
    own = [probe.derivatives(1) for probe in probes]

    @functools.cache
    def shares(narrow: float) -> Array:
        """What each row tells of the curvature. Rows on a kink have no say."""
        found = (
            _slopes(probe, at.loss, k, np.minimum(narrow * errors, wide * noise))[k] * errors**2 * rows
            for probe, at, (errors, noise), rows in zip(probes, own, scales, apart, strict=True)
        )
        return np.concatenate(list(found))

    def standard_errors(narrow: float) -> float:
        """How many of its true standard errors a window spans."""
        return narrow * float(weights @ shares(narrow)) * count / weights.sum() / size

    wanted = _WINDOW * (count / size) ** (1 / 6)
    narrow = _solve(standard_errors, wanted, wide, 100 * count)
    placed = _EXCESS * min(1, size / (factor * tied)) if tied else 0
    scores = np.concatenate([at.gradient[k] * noise for at, (_, noise) in zip(own, scales, strict=True)])
    doubt = _doubt(shares(narrow)[usable], scores[usable], weights[usable] * (count / weights.sum()))
    return _Window(k, switches, window.directions, window.touching, narrow, wide, placed, doubt)


def _doubt(shares: Array, scores: Array, weights: Array) -> float:
    """By how much standard errors must grow, for the few rows in a window, so that intervals keep their level.

    A noisy curvature calls for Student's t. In a tail it is worse: an estimate that falls short lies among more rows,
    and so seems surer. `lean` is (1 - 2 q)^2 for the quantile q.
    """
    variance = weights @ shares**2 / (weights @ shares) ** 2
    lean = 1 - (weights @ np.abs(scores)) ** 2 / (weights.sum() * (weights @ scores**2))
    return min(1 + float(np.nan_to_num(variance * (_FOR_NOISE + _FOR_LEAN * lean))), _MOST_DOUBT)


def _solve(function: Callable[[float], float], wanted: float, guess: float, span: float) -> float:
    """Where a function that is roughly proportional to its argument reaches `wanted`, within `span` times `guess`."""
    low, high = guess / span, guess * span
    for attempt in range(14):
        found = function(guess)
        if abs(found - wanted) < 0.05 * wanted:
            return guess
        low, high = (low, guess) if found >= wanted else (guess, high)
        proportional = guess * wanted / found if found > 0 else 4 * guess
        guess = proportional if attempt < 5 and low < proportional < high else float(np.sqrt(low * high))
    return high


def _rough_sums(window: _Window, typical: float, probe: Probe) -> tuple[Array, Array, float]:
    k, on_kink = window.k, window.on_kink(probe)
    squares = probe.moved(k, typical * on_kink).derivatives(1).gradient[k] ** 2
    products, gram = (probe.pulled_back({}, {(k, k): line})[1] for line in (squares, np.ones(len(squares))))
    return products, gram, float(probe.weights @ on_kink)


def _slopes(probe: Probe, loss: Array, k: int, widths: Array) -> dict[int, Array]:
    """The change in each row's gradient, per unit of predictor k, averaged over a window. `loss` is the row's own."""
    above, below = probe.moved(k, widths).derivatives(1), probe.moved(k, -widths).derivatives(1)
    slopes = {b: (above.gradient[b] - below.gradient[b]) / (2 * widths) for b in above.gradient}
    # The second difference of the loss averages over a triangle, which is steadier, unless rounding swamps it.
    bend = above.loss + below.loss - 2 * loss
    slopes[k] = np.where(np.abs(bend) > 1e-12 * np.abs(loss), bend / widths**2, slopes[k])
    for slope in slopes.values():
        slope[~np.isfinite(slope)] = 0
    return slopes


def _sums(windows: Sequence[_Window], probe: Probe) -> tuple[Array, Array]:
    found, moving = probe.derivatives(2), [window.k for window in windows]
    pairs = itertools.combinations_with_replacement(found.gradient, 2)
    products = {(a, b): found.gradient[a] * found.gradient[b] for a, b in pairs}
    close = np.flatnonzero(np.any([each.may_reach_kink(probe, found.gradient[each.k]) for each in windows], axis=0))
    if not len(close):
        return probe.pulled_back({}, found.hessian)[1], probe.pulled_back({}, products)[1]
    near, loss, smoothed = probe.take(close), found.loss[close], dict[Pair, Array]()
    for window in windows:
        k, (errors, noise) = window.k, window.scales(near)
        slopes = _slopes(near, loss, k, np.minimum(window.narrow * errors, window.wide * noise))
        rows = np.flatnonzero(window.on_kink(near))
        on, widest, places = near.take(rows), window.wide * noise[rows], close[rows]
        if len(rows):
            for pair, line in (*products.items(), *found.hessian.items()):
                line[places] = np.where(np.isfinite(line[places]) & (k not in pair), line[places], 0)
            # Such a row is on neither side. It is as likely to have come from one as from the other.
            above, below = (on.moved(k, sign * widest / 6).derivatives(1).gradient[k] for sign in (1, -1))
            products[k, k][places] = np.nan_to_num((above**2 + below**2) / 2)
        # A small level may have no row in any window. So influential rows get a little of the usual curvature.
        squares = np.nan_to_num(products[k, k][close], posinf=0)
        leverages = np.minimum(errors**2 * squares, 1)
        slopes[k] += _INFLUENTIAL * leverages * 2 * np.sqrt(squares) / (window.wide * np.where(noise > 0, noise, 1))
        if len(rows):
            for b, slope in _slopes(on, loss[rows], k, widest).items():
                slopes[b][rows] += window.placed * (slope - slopes[b][rows])
        slopes[k] /= window.doubt
        smoothed |= {(min(k, b), max(k, b)): slopes[b] for b in slopes if b >= k or b not in moving}
    for pair in smoothed.keys() & found.hessian.keys():
        found.hessian[pair][close] = 0
    hessian = probe.pulled_back({}, found.hessian)[1] + near.pulled_back({}, smoothed)[1]
    return hessian, probe.pulled_back({}, products)[1]
