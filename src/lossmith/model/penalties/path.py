"""Walking down a path of penalty strengths, each fit starting from the last."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lossmith.arrays import Array
from lossmith.errors import InputError
from lossmith.hypotheses.formulas.encoder import MAX_COEFFICIENTS
from lossmith.model.kinks.corners import find_corners, typical_widths, with_widths
from lossmith.model.objective import LikelihoodObjective
from lossmith.model.penalties.setup import PenaltySetup
from lossmith.model.problem import Batch
from lossmith.model.squares import SquaresObjective, by_squares
from lossmith.solvers.proximal import Follower, Weights, along_quadratic, freedom
from lossmith.tables.batches import Batches

# Up to this many coefficients, all are in the Hessian. With more, only those that are not zero or soon may not be.
_ALL_WORKING, _SPARE = 300, 60
_STEPS, _WORTH_A_PASS = 400, 0.8
# Kinks are rounded over these shares of the rows' typical distance from them: the first on a path, and all at its end.
_ROUNDING = (0.05, *10.0 ** -np.arange(2, 9))
# Squared distances from the optimum, in standard errors, from which one last step is enough.
_EXACT, _SMALL, _LARGE, _ROUGH = 1e-12, 1e-8, 1e-3, 1e-2
# A shape this far from its start is on a plateau, from which no gradient would bring it back.
_PLATEAU = 6.0
_STALLED = 0.01


@dataclass(frozen=True)
class Stop:
    """The optimum at one strength, with the sum of its rows' losses and each coefficient's degrees of freedom.

    With `is_frozen`, only the mean's coefficients were free to move: the scale had begun to collapse.
    """

    point: Array
    loss: float
    freedom: Array
    is_frozen: bool

    @property
    def degrees(self) -> float:
        return float(self.freedom.sum())


class Walker:
    """The state of one walk over these rows: the last optimum, and the coefficients that are being worked on.

    With `is_rough`, as for a fold, each optimum is wanted only to a small part of a standard error.
    """

    _slopes: Array

    def __init__(self, setup: PenaltySetup, batches: Batches[Batch], is_rough: bool = False) -> None:
        self.setup, self.whole = setup, LikelihoodObjective(setup.loss, batches)
        self.point, self.corners = setup.null, find_corners(self.whole, setup.null)
        self.distances = typical_widths(self.whole, self.point, self.corners) if self.corners.switches else np.zeros(0)
        self.widths, self.degrees = _ROUNDING[0] * self.distances, 0.0
        self.is_frozen, self.tolerance = False, _ROUGH if is_rough else _LARGE if setup.loss.compiled else _SMALL
        self.is_screened = bool(setup.penalty.l1_ratio) and setup.usable.sum() > _ALL_WORKING
        self._work_on(setup.is_free | (self.point != 0) if self.is_screened else setup.usable)

    @property
    def is_quadratic(self) -> bool:
        """Whether one Hessian tells the loss at every strength."""
        return isinstance(self.objective, SquaresObjective) and len(self.setup.spans) == 1 and not self.is_screened

    def gradient(self) -> Array:
        """In all the coefficients, working or not."""
        if not self.is_screened and np.array_equal(self.follower.point, self.point[self.working]):
            return self.spread(self.follower.now.gradient)
        return with_widths(self.whole, self.corners, self.widths).evaluate(self.point, 1).gradient

    def spread(self, values: Array) -> Array:
        """Values for the working coefficients, each in its place among all."""
        whole = np.zeros(len(self.working))
        whole[self.working] = values
        return whole

    def _stop(self, loss: float, weights: Weights) -> Stop:
        degrees = freedom(self.follower.now.hessian, self.point[self.working], weights[self.working])
        return Stop(self.point, loss, self.spread(degrees), self.is_frozen)

    def weights(self, strength: float) -> Weights:
        per_row, total = self.setup.per_row_at(self.point), strength * self.whole.weight
        return Weights(total * per_row.absolute, total * per_row.squared + self.setup.precision)

    def walk(self, strengths: Sequence[float]) -> Iterator[Stop]:
        """The optimum at each strength, for as long as there is one."""
        if self.is_quadratic:
            yield from self._along_quadratic(np.array(strengths))
            return
        for strength in strengths:
            self._round(_ROUNDING[0])
            last, tolerance = self.point, self.tolerance
            stop = self.solve(strength, tolerance)
            if stop is None and self.setup.follows_scale and not self.is_frozen:
                self._return_to(last, is_frozen=True)
                stop = self.solve(strength, tolerance)
            if stop is None:
                return
            yield stop

    def _along_quadratic(self, strengths: Array) -> Iterator[Stop]:
        follower = self.follower
        points = along_quadratic(follower.now, follower.point, lambda at: self.weights(at)[self.working], strengths)
        for strength, point in zip(strengths, points, strict=True):
            self.point = self.spread(point)
            yield self._stop(follower.expected(point), self.weights(strength))

    def _return_to(self, point: Array, is_frozen: bool) -> None:
        self.point, self.is_frozen = point, is_frozen
        if self.is_screened:
            self._work_on(self.setup.is_free | (point != 0))
        else:
            self.follower.move_to(point[self.working])

    def polished(self, strength: float, near: Stop) -> Stop | None:
        """The optimum to full precision, after which a ridge's follower has its exact Hessian."""
        if near.point is not self.point or self.is_quadratic:
            self._return_to(near.point, near.is_frozen)
        if self.corners.switches:
            return self._sharpened(strength)
        if (stop := self._past_inflections(strength)) is None or not self.weights(strength).squared.any():
            return stop
        self.follower.move_to(stop.point[self.working])
        return self._stop(stop.loss, self.weights(strength))

    def _past_inflections(self, strength: float) -> Stop | None:
        """A skew that the columns turn the other way can stall at zero, where its information vanishes."""
        setup, likelihood = self.setup, self.setup.loss.likelihood
        if (stop := self.solve(strength, _EXACT)) is None or self.is_frozen:
            return stop
        for k in likelihood.free[2:]:
            place, is_real = setup.spans[k].start, likelihood.family.parameters[k].domain == "real"
            if is_real and setup.is_intercept[place] and abs(self.point[place]) < _STALLED < abs(setup.null[place]):
                stalled, weights = self.point, self.weights(strength)
                self._return_to(np.where(np.arange(len(stalled)) == place, -np.sign(setup.null), stalled), False)
                other = self.solve(strength, _EXACT)
                if other is None or other.loss + weights(other.point) > stop.loss + weights(stalled):
                    self._return_to(stalled, False)
                else:
                    stop = other
        return stop

    def _sharpened(self, strength: float) -> Stop | None:
        """Ever less rounding, for as long as float64 can follow. The degrees of freedom are those of the most."""
        stops = []
        for share in _ROUNDING:
            self._round(share)
            if (stop := self.solve(strength, 100 * _SMALL * share)) is None:
                break
            stops.append(stop)
        if len(stops) < len(_ROUNDING) // 2:
            return None
        is_shrunk = self.weights(strength).squared.any()
        return dataclasses.replace(stops[-1], freedom=stops[0 if is_shrunk else -1].freedom)

    def _round(self, share: float) -> None:
        if self.corners.switches:
            # Each coefficient can put a row on a kink, and with many the typical distance is no longer the noise's.
            if 4 * self.degrees < self.whole.rows:
                distances = typical_widths(self.exact, self.point[self.working], self.corners)
                self.distances = np.maximum(distances, self.distances / 2)
            self.widths = share * self.distances
            self._follow()

    def _follow(self) -> None:
        self.objective = by_squares(self.exact) or with_widths(self.exact, self.corners, self.widths)
        self.follower = Follower(self.objective, self.point[self.working])

    def solve(self, strength: float, tolerance: float) -> Stop | None:
        if not self.is_frozen:
            self._leave_plateaus()
        self._admit(self.weights(strength))
        while (loss := self._minimise(strength, tolerance)) is not None:
            self._slopes, weights = self.gradient() if self.is_screened else self._slopes, self.weights(strength)
            if not self._admit(weights):
                loss = self.exact.evaluate(self.point[self.working], 0).value if self.corners.switches else loss
                stop = self._stop(loss, weights)
                self.degrees = stop.degrees
                return stop
        return None

    def _minimise(self, strength: float, tolerance: float) -> float | None:
        """Move to the optimum in the working coefficients, and give its loss. The mean and a scale take turns."""
        follower, places = self.follower, np.flatnonzero(self.working)
        first = places < self.setup.spans[0].stop if self.setup.follows_scale else places >= 0
        others = ~first | self.setup.is_intercept[places]  # the mean's level and a skew can hardly be told apart
        takes_turns = self.setup.follows_scale and not self.is_frozen
        budget, share, last = follower.steps + _STEPS, 1.0, 0.0
        while follower.steps < budget:
            before, start, self.point = follower.point, self.point, self.point.copy()
            for movable in (first, others) if takes_turns else (first,):
                # A last, short step is left untaken by the follower, and its share in the mean's level is kept.
                untaken = (self.point[places] - follower.point) * (first & others) * (movable is others)
                if (found := follower.minimise(self.weights(strength)[places], tolerance, movable)) is None:
                    return None
                self.point[places[movable]] = (found + untaken)[movable]
            if follower.point is before or not takes_turns:
                return follower.expected(self.point[places])
            # Under a robust loss a smaller scale shrinks the mean, which enlarges the scale. A secant ends the swings.
            move = self.setup.mean_log_scale(self.point - start)
            share, last = max(min(share / (1 - move / last), 1), 0.1) if move * last < last**2 else 1.0, move
            if share < _WORTH_A_PASS:
                self.point[places[~first]] -= (1 - share) * (self.point - start)[places[~first]]
                follower.move_to(self.point[places])
            else:
                share = 1.0
        return None

    def _admit(self, weights: Weights) -> bool:
        """If a zero outside the working coefficients wants to move, bring it in with others that are near to."""
        if not self.is_screened:
            return False
        zero = self.setup.usable & ~self.setup.is_free & (self.point == 0)
        pressure = np.where(zero, np.abs(self._slopes), 0) / np.where(zero, weights.absolute, 1)
        if not (pressure[~self.working] > 1 + 1e-9).any():
            return False
        working = self.setup.is_free | (self.point != 0)
        best = np.argsort(-pressure)[: _SPARE + working.sum() // 2]
        working[best[pressure[best] > 0]] = True
        self._work_on(working)
        return True

    def _work_on(self, working: Array) -> None:
        if working.sum() > MAX_COEFFICIENTS:
            raise InputError(
                f"The penalty leaves over {MAX_COEFFICIENTS:,} coefficients that are not zero, which is the limit. "
                "Use a lasso of greater strength, or fewer columns."
            )
        self.working, self.exact = working, self.setup.objective(self.whole.batches, working)
        self._follow()
        self._slopes = self.gradient() if self.is_screened else np.zeros(0)

    def _leave_plateaus(self) -> None:
        setup, point = self.setup, self.point.copy()
        for span in (setup.spans[k] for k in setup.loss.likelihood.free_shapes):
            if setup.is_intercept[span].sum() == 1 and not point[span][1:].any():
                place = np.count_nonzero(self.working[: span.start])
                if abs(self.follower.now.hessian[place, place]) < 1e-3 * min(self.whole.weight / self.whole.rows, 1):
                    cold = setup.cold[span.start]
                    point[span.start] = np.clip(point[span.start], cold - _PLATEAU, cold + _PLATEAU)
        if not np.array_equal(point, self.point):
            self.point = point
            self.follower.move_to(point[self.working])
