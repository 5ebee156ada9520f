"""The training loop: forward pass, loss, update."""

from __future__ import annotations

import math
import numbers
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Protocol

import numpy as np

from lossmith.arrays import Array
from lossmith.errors import ConvergenceError, InputError
from lossmith.records import record, transient
from lossmith.solvers.history import History

_FULL_STEPS, _EPOCHS = 20_000, 100
# Distances from the optimum, in standard errors, at which a run on all rows or on mini-batches stops.
_FULL_TOLERANCE, _BATCH_TOLERANCE = 1e-6, 5e-3
# Entries without a new lowest loss before the rate is halved, on all rows and on mini-batches.
_FULL_PLATEAU, _BATCH_PLATEAU, _MOST_HALVINGS = 25, 2, 30
_ENTRIES_ABOVE_START, _LEAST_ENTRIES = 10, 4
# Neighbouring rows are read much faster than scattered ones, so a large batch is drawn as this many short runs.
_RUNS_PER_BATCH, _LONGEST_RUN = 256, 16


@dataclass(frozen=True)
class Progress:
    """What a callback is given at each entry of the history. `held_out` is None if no rows are held out."""

    step: int
    loss: float
    held_out: float | None
    coefficients: Any


class Landscape(Protocol):
    """A loss to descend, over `rows` rows. A rise of up to `slack` above the first loss is not divergence."""

    @property
    def rows(self) -> int: ...

    @property
    def slack(self) -> float: ...

    def on_all(self, point: Array) -> tuple[float, Array]:
        """The loss and its gradient."""

    def on_some(self, batches: Iterator[Array]) -> Callable[[Array], Array]:
        """A function from a point to what the next batch of rows suggests that the gradient is."""

    def held_out(self, point: Array) -> float | None: ...

    def units(self, point: Array) -> Array | None:
        """A matrix whose columns are the steps of length 1, or None to take the coefficients as they are."""

    def distance(self, gradient: Array) -> float:
        """Roughly how many standard errors away the optimum is, from a gradient in those units."""

    def named(self, point: Array) -> Any:
        """The coefficients as the user knows them."""


@dataclass(frozen=True)
class Descent:
    """The options that `GradientDescent` and `Adam` share.

    - `steps` or `epochs`: the most updates, or passes over the rows. By default 20,000 steps, or 100 epochs of
      mini-batches. A run stops sooner once it is within about `tolerance` standard errors of the optimum.
    - `batch_size`: rows per update, shuffled by the fit's `seed`. By default every update uses all rows.
    - `validation`: a share of the rows, or a table, whose loss is recorded and never trained on.
    - `patience`: stop when the held-out loss has not fallen for this many entries, and keep the best entry.
    - `callbacks`: functions called with a `Progress` at each entry. One that returns True ends the run.

    The rate is halved whenever the training loss has stopped falling.
    """

    learning_rate: float
    steps: int | None = None
    batch_size: int | None = None
    _: KW_ONLY
    epochs: int | None = None
    tolerance: float | None = None
    patience: int | None = None
    validation: Any = transient()  # noqa: RUF009 (a field)
    callbacks: Any = transient()  # noqa: RUF009 (a field)
    validation_share: float | None = None

    def __post_init__(self) -> None:
        _require("learning_rate", self.learning_rate, numbers.Real, 0, math.inf, "a number above 0")
        for name in ("steps", "epochs", "batch_size", "patience"):
            if getattr(self, name) is not None:
                _require(name, getattr(self, name), numbers.Integral, 0, math.inf, "a whole number from 1")
        if self.tolerance is not None and self.tolerance != 0:
            _require("tolerance", self.tolerance, numbers.Real, 0, math.inf, "0 or more")
        if self.steps is not None and self.epochs is not None:
            raise InputError("Give steps or epochs, not both.")
        if isinstance(self.validation, numbers.Real):
            _require("validation", self.validation, numbers.Real, 0, 1, "a share between 0 and 1, or a table")
            vars(self).update(validation_share=float(self.validation), validation=None)
        callbacks = self.callbacks if isinstance(self.callbacks, Sequence | None) else [self.callbacks]
        if not all(map(callable, callbacks or ())):
            raise InputError("callbacks must be functions of one argument, or a list of them.")
        vars(self).update(callbacks=tuple(callbacks or ()))

    def direction(self) -> Callable[[Array], Array]:
        """A function from each gradient in turn to the step against it, for a learning rate of 1."""
        raise NotImplementedError


@record("gradient_descent")
class GradientDescent(Descent):
    """Steps of `learning_rate` times the gradient, plus `momentum` times the step before.

    In `fit` the columns are decorrelated and each predictor is scaled by its curvature, so a rate means the same
    in any units: near 1 is bold, and above 2 diverges. The other options are those of `Descent`.
    """

    learning_rate: float = 0.3
    momentum: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_memory("momentum", self.momentum)

    def direction(self) -> Callable[[Array], Array]:
        velocity: Any = 0.0

        def along(gradient: Array) -> Array:
            nonlocal velocity
            velocity = self.momentum * velocity + gradient
            return velocity

        return along


@record("adam")
class Adam(Descent):
    """Steps along a running mean of the gradient, divided by its running root mean square (Kingma and Ba, 2015).

    In `fit` a step moves each predictor by up to about `learning_rate` times the noise of one row, per coefficient.
    The other options are those of `Descent`.
    """

    learning_rate: float = 0.05
    beta1: float = 0.9
    beta2: float = 0.999

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_memory("beta1", self.beta1)
        _require_memory("beta2", self.beta2)

    def direction(self) -> Callable[[Array], Array]:
        mean: Any = 0.0
        square: Any = 0.0
        count = 0

        def along(gradient: Array) -> Array:
            nonlocal mean, square, count
            count += 1
            mean = self.beta1 * mean + (1 - self.beta1) * gradient
            square = self.beta2 * square + (1 - self.beta2) * gradient**2
            size = np.sqrt(square / (1 - self.beta2**count))
            # The usual floor of 1e-8, but relative, so that it holds for a loss of any size.
            return mean / (1 - self.beta1**count) / (size + 1e-8 * size.max(initial=0) + 1e-300)

        return along


def _require(name: str, value: Any, kind: type, above: float, below: float, words: str) -> None:
    if isinstance(value, bool) or not (isinstance(value, kind) and above < value < below):  # type: ignore[operator]
        raise InputError(f"{name} must be {words}, and is {value!r:.60}.")


def _require_memory(name: str, value: Any) -> None:
    if value != 0:
        _require(name, value, numbers.Real, 0, 1, "at least 0 and below 1")


@dataclass(frozen=True, eq=False)
class Run:
    """`path` has the point at each entry of the history, if it was kept. `ending` says what stopped the run."""

    point: Array
    history: History
    ending: str
    path: Array

    @property
    def loss(self) -> float:
        return self.history[-1 if self.history.best is None else self.history.best]


@np.errstate(all="ignore")
def descend(solver: Descent, landscape: Landscape, start: Array, seed: int | None = 0, keep_path: bool = False) -> Run:
    """With mini-batches, each entry is for the mean of the recent points, which evens out their noise."""
    in_batches = solver.batch_size is not None and solver.batch_size < landscape.rows
    per_epoch = math.ceil(landscape.rows / solver.batch_size) if solver.batch_size else 1
    steps = solver.steps or per_epoch * (solver.epochs or (_EPOCHS if in_batches else _FULL_STEPS))
    interval = min(per_epoch, math.ceil(steps / _LEAST_ENTRIES))
    tolerance = (_BATCH_TOLERANCE if in_batches else _FULL_TOLERANCE) if solver.tolerance is None else solver.tolerance
    log = _Log(solver, landscape, _BATCH_PLATEAU if in_batches else _FULL_PLATEAU, keep_path)
    direction, on_next = solver.direction(), landscape.on_some(_shuffled(landscape.rows, per_epoch, seed))
    point, recent, units, rescaled_at = start, deque([start], maxlen=per_epoch), None, 0
    for step in range(steps + 1):
        if step >= rescaled_at:  # curvature changes fast at first, as the noise that is left shrinks
            units, rescaled_at = landscape.units(point), step + 1 + step // 20
        if step % interval == 0 or step == steps:
            mean = np.mean([*recent][-math.ceil(0.75 * step) :], axis=0)
            loss, gradient = landscape.on_all(mean)
            ending = log.add(step, mean, loss, is_last=step == steps)
            if landscape.distance(gradient if units is None else gradient @ units) < tolerance:
                ending = "converged"
            if ending:
                break
        if in_batches:
            gradient = on_next(point)
        change = log.rate * direction(gradient if units is None else gradient @ units)
        point = point - (change if units is None else units @ change)
        if not np.isfinite(point).all():
            raise log.divergence(step + 1, math.inf)
        recent.append(point)
    return log.run(ending or "step limit")


def _shuffled(rows: int, count: int, seed: int | None) -> Iterator[Array]:
    """Batches of nearly equal size, since a short last one would give a wild step."""
    random, length = np.random.default_rng(seed), int(np.clip(rows // count // _RUNS_PER_BATCH, 1, _LONGEST_RUN))
    while True:
        for firsts in np.array_split(length * random.permutation(math.ceil(rows / length)), count):
            chosen = np.add.outer(np.sort(firsts), np.arange(length)).ravel()
            yield chosen[chosen < rows]


class _Log:
    """Keeps the history, and from it decides on the rate and on when to stop."""

    def __init__(self, solver: Descent, landscape: Landscape, plateau: int, keep_path: bool) -> None:
        self.solver, self.landscape, self.plateau, self.keep_path = solver, landscape, plateau, keep_path
        self.steps, self.training, self.held_out, self.path = list[int](), list[float](), list[float](), list[Array]()
        self.lowest, self.stale, self.halvings, self.above_start = math.inf, 0, 0, 0
        self.best = 0
        self.last = self.kept = np.zeros(0)

    @property
    def rate(self) -> float:
        return self.solver.learning_rate / 2**self.halvings

    def add(self, step: int, point: Array, loss: float, is_last: bool) -> str | None:
        """Record an entry. The result is the reason to stop, if there is one."""
        if not self.training and not math.isfinite(loss):
            raise ConvergenceError("The loss is not finite at the start values. Use the default link or another start.")
        has_risen = bool(self.training) and not loss <= self.training[0] + self.landscape.slack
        self.above_start = self.above_start + 1 if has_risen else 0
        if not math.isfinite(loss) or self.above_start >= (1 if is_last else _ENTRIES_ABOVE_START):
            raise self.divergence(step, loss)
        self.steps.append(step)
        self.training.append(loss)
        self.last = point
        self.path += [point] * self.keep_path
        self.lowest, self.stale = (loss, 0) if loss < self.lowest else (self.lowest, self.stale + 1)
        if self.stale >= self.plateau and not has_risen:
            self.stale, self.halvings = 0, self.halvings + 1
        if (held_out := self.landscape.held_out(point)) is not None:
            self.held_out.append(held_out if held_out < math.inf else math.inf)
            if len(self.held_out) == 1 or held_out < self.held_out[self.best]:
                self.best, self.kept = len(self.held_out) - 1, point
        elif self.solver.patience:
            raise InputError("patience counts entries of the held-out loss, so it needs validation, such as 0.2.")
        if self.solver.callbacks:
            progress = Progress(step, loss, held_out, self.landscape.named(point))
            answers = [callback(progress) for callback in self.solver.callbacks]
            if any(answer is True or answer is np.True_ for answer in answers):
                return "callback"
        if self.solver.patience and len(self.held_out) - 1 - self.best >= self.solver.patience:
            return "early stopping"
        return "plateau" if self.halvings > _MOST_HALVINGS else None

    def divergence(self, step: int, loss: float) -> ConvergenceError:
        rate, now = self.solver.learning_rate, f"{loss:.6g}" if math.isfinite(loss) else "infinity"
        return ConvergenceError(
            f"The descent diverged: at the learning rate {rate:g}, the loss went from {self.training[0]:.6g} to {now} "
            f"by step {step:,}. Lower learning_rate, to {rate / 10:g} or less.",
            self.landscape.named(self.last),
        )

    def run(self, ending: str) -> Run:
        best = self.best if self.solver.patience else None
        history = History(tuple(self.training), tuple(self.steps), tuple(self.held_out), best)
        return Run(self.last if best is None else self.kept, history, ending, np.array(self.path))
