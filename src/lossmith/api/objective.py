"""The loss itself as a function of the coefficients, to look at or to hand to any optimiser."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from lossmith.arrays import Array
from lossmith.errors import InputError, listed, warn
from lossmith.families.family import Family
from lossmith.hypotheses.linear import Linear
from lossmith.kernels.kernel import COMPILED_FROM_ROWS
from lossmith.model.descent_fitting import NEGLIGIBLE, batch_gradients, unconverged
from lossmith.model.objective import LikelihoodObjective, RowLoss
from lossmith.model.optimise import optimise
from lossmith.model.problem import prepare
from lossmith.model.recipe import make_recipe
from lossmith.solvers.descent import Descent, Run, descend
from lossmith.tables.files.wanted import named_in
from lossmith.tables.opening import as_table


def objective(formula: str, table: Any, family: str | Family = "gaussian", **options: Any) -> Objective:
    """The negative log-likelihood that `fit` would minimise with the same arguments, summed over the rows.

    >>> J = objective("y ~ x", {"y": [1, 3], "x": [0, 1]}, sigma=1.0)
    >>> (100 * J + 5000).gradient([0, 0]).tolist()
    [-400.0, -300.0]
    """
    recipe, arrays = make_recipe(formula, family, options)
    if recipe.methods:
        raise InputError(f"An objective is the likelihood alone, and takes no {listed(recipe.methods)}.")
    rows = as_table(table, named_in(formula, options))
    problem = prepare(recipe, rows.with_columns(arrays) if arrays else rows)
    if problem.has_smooths:
        raise InputError("An objective is the likelihood alone, without the penalty of a smooth. Use bs(x, df=6).")
    for note in problem.notes:
        warn(note)
    encoders, parameters = problem.encoders, problem.family.parameters
    grams = tuple(np.zeros((len(encoder.names),) * 2) for encoder in encoders)
    hypothesis = Linear(problem.slots, grams, tuple(encoder.is_level for encoder in encoders))
    loss = RowLoss(problem.likelihood, problem.held, hypothesis, problem.batches.rows >= COMPILED_FROM_ROWS)
    names = tuple((parameters[k].name, name) for k, slot in hypothesis.used.items() for name in encoders[slot].names)
    return Objective(LikelihoodObjective(loss, problem.batches), names)


@dataclass(frozen=True, eq=False, repr=False)
class Objective:
    """`factor` times the negative log-likelihood, plus `constant`. Make these with `J + c`, `c * J` and `J / c`.

    `theta` is a vector in the order of `names`, on the scale of the links, or a fit's `coefficients`.
    """

    _likelihood: LikelihoodObjective
    names: tuple[tuple[str, str], ...]
    factor: float = 1.0
    constant: float = 0.0

    # NumPy's numbers then leave `c * J` to this class.
    __array_ufunc__ = None

    @property
    def size(self) -> int:
        return len(self.names)

    @property
    def rows(self) -> int:
        return self._likelihood.rows

    def value(self, theta: Any) -> float:
        """Infinite where `theta` puts a row outside the family's domain."""
        value = self._likelihood.evaluate(self._point(theta), 0).value
        return self.factor * (math.inf if math.isnan(value) else value) + self.constant

    __call__ = value

    def gradient(self, theta: Any) -> Array:
        return self.factor * self._likelihood.evaluate(self._point(theta), 1).gradient

    def hessian(self, theta: Any) -> Array:
        return self.factor * self._likelihood.evaluate(self._point(theta), 2).hessian

    def minimise(self, solver: Descent, start: Any = None, seed: int | None = 0) -> Run:
        """Descend as a textbook does: on these very coefficients, unscaled, from `start` or zero, for every step.

        The result has the last `point`, the `path` of points and the `history` of values.
        """
        if not isinstance(solver, Descent) or solver.validation is not None or solver.validation_share:
            raise InputError("minimise takes lossmith.GradientDescent(...) or lossmith.Adam(...), without validation.")
        if self.factor <= 0:
            raise InputError(f"{self.factor:g} times a loss has no minimum to find. Use a factor above 0.")
        first = np.zeros(self.size) if start is None else self._point(start)
        run = descend(solver, _Unscaled(self, self._likelihood), first, seed, keep_path=True)
        best = optimise(self._likelihood, run.point)
        gap = self._likelihood.evaluate(run.point, 0).value - best.value
        if (distance := math.sqrt(2 * max(gap, 0))) > NEGLIGIBLE:
            warn(unconverged(run, distance))
        return run

    def __add__(self, constant: float) -> Objective:
        if not isinstance(constant, numbers.Real):
            return NotImplemented
        return dataclasses.replace(self, constant=self.constant + float(constant))

    def __mul__(self, factor: float) -> Objective:
        if not isinstance(factor, numbers.Real):
            return NotImplemented
        return dataclasses.replace(self, factor=self.factor * float(factor), constant=self.constant * float(factor))

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, constant: float) -> Objective:
        return self + -constant

    def __truediv__(self, divisor: float) -> Objective:
        return self * (1 / divisor)

    def __neg__(self) -> Objective:
        return self * -1

    def __repr__(self) -> str:
        factor = "" if self.factor == 1 else f"{self.factor:g} * "
        constant = f" + {self.constant:g}" if self.constant else ""
        family = self._likelihood.loss.likelihood.family
        return f"<objective: {factor}{family} loss of {self.rows:,} rows{constant}, in {self.size} coefficients>"

    def _point(self, theta: Any) -> Array:
        if isinstance(theta, Mapping):  # a fit leaves out the columns that it dropped, whose coefficients are 0
            known = set(self.names)
            if strange := [name for key, values in theta.items() for name in values if (key, name) not in known]:
                raise InputError(f"This objective has no coefficient {listed(strange)}. Hold the same parameters.")
            theta = [theta.get(parameter, {}).get(name, 0.0) for parameter, name in self.names]
        try:
            point = np.array(theta, dtype=float, ndmin=1)
        except (TypeError, ValueError):
            point = np.zeros((0, 0))
        if point.shape != (self.size,):
            wanted = listed(f"{name} of {parameter}" for parameter, name in self.names)
            raise InputError(f"theta must be {self.size} numbers, for {wanted}; it is {theta!r:.60}.")
        return point


@dataclass(frozen=True, eq=False)
class _Unscaled:
    objective: Objective
    likelihood: LikelihoodObjective

    @property
    def rows(self) -> int:
        return self.objective.rows

    @property
    def slack(self) -> float:
        return 0.1 * self.objective.factor * self.likelihood.weight

    def on_all(self, point: Array) -> tuple[float, Array]:
        found, objective = self.likelihood.evaluate(point, 1), self.objective
        return objective.factor * found.value + objective.constant, objective.factor * found.gradient

    def on_some(self, batches: Iterator[Array]) -> Callable[[Array], Array]:
        return batch_gradients(self.likelihood, batches, self.objective.factor)

    def held_out(self, point: Array) -> None:
        return None

    def units(self, point: Array) -> None:
        return None

    def distance(self, gradient: Array) -> float:
        return math.inf

    def named(self, point: Array) -> Array:
        return point.copy()
