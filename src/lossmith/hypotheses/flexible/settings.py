"""The settings of hypotheses that learn their own shape: networks, boosted trees and users' JAX functions."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lossmith.errors import InputError
from lossmith.hypotheses.formulas.bases import require_whole
from lossmith.records import record

MAX_ENSEMBLE = 30


def _require_number(option: str, value: Any, below: float = math.inf, zero: bool = False) -> None:
    if not isinstance(value, numbers.Real) or not (0 <= float(value) < below and (zero or value != 0)):
        bound = f" and below {below:g}" if below < math.inf else ""
        raise InputError(f"{option} must be a number {'from' if zero else 'above'} 0{bound}, not {value!r:.40}.")


def _check_training(settings: MLP | JaxFunction) -> None:
    for option in ("epochs", "batch_size", "patience"):
        if (value := getattr(settings, option)) is not None:
            require_whole(option, value, 1, 10**9)
    _require_number("learning_rate", settings.learning_rate)
    _require_number("validation", settings.validation, below=1, zero=True)


@record("mlp")
class MLP:
    """A neural network with one output for each parameter that has a formula. Those with the same formula share it.

    - `hidden`: the widths of its hidden layers
    - `ensemble`: how many are trained, each from its own start and held-out rows. The prediction is their mixture.
    - `validation`: the share of rows held out to stop early. With 0 it trains for all the `epochs`.
    - `epochs`, `batch_size`, `patience` (epochs without a better held-out loss): by default these suit the rows
    """

    hidden: tuple[int, ...] = (64, 64)
    ensemble: int = 1
    learning_rate: float = 0.005
    weight_decay: float = 0.01
    validation: float = 0.1
    epochs: int | None = None
    batch_size: int | None = None
    patience: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(
            self, "hidden", tuple(self.hidden) if isinstance(self.hidden, list | tuple) else (self.hidden,)
        )
        for width in self.hidden:
            require_whole("The width of a hidden layer", width, 1, 8_192)
        require_whole("ensemble", self.ensemble, 1, MAX_ENSEMBLE)
        _require_number("weight_decay", self.weight_decay, zero=True)
        _check_training(self)


@dataclass(frozen=True)
class JaxFunction:
    """Any differentiable `function(weights, X)`, trained from the pytree `start`. The rest is as for `MLP`.

    `X` has the formula's columns as they are, without the intercept. The function returns a column for each parameter
    that has this formula, on the scale of its link. A fit that holds a function cannot be saved.
    """

    function: Callable[[Any, Any], Any]
    start: Any
    learning_rate: float = 0.01
    validation: float = 0.0
    epochs: int | None = None
    batch_size: int | None = None
    patience: int | None = None

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise InputError(f"JaxFunction takes a function of (weights, X), not {self.function!r:.40}.")
        _check_training(self)


@record("boosting")
class Boosting:
    """Gradient-boosted trees, by LightGBM, for each parameter that has a formula.

    - `rounds`: the most that are tried; it stops after `patience` rounds without a better held-out loss
    - `leaves`, `least_leaf_rows`: the size of a tree, and of a leaf, which by default suits the number of rows
    - `folds`: how many models are grown side by side, each with its own held-out rows, and averaged.
      The default is 5, or 1 above 20,000 rows. Up to as many again are added to set the spread.
    """

    rounds: int = 3_000
    learning_rate: float = 0.1
    leaves: int = 31
    least_leaf_rows: int | None = None
    patience: int = 30
    folds: int | None = None

    def __post_init__(self) -> None:
        require_whole("rounds", self.rounds, 1, 100_000)
        require_whole("leaves", self.leaves, 2, 4_096)
        require_whole("patience", self.patience, 1, 100_000)
        require_whole("least_leaf_rows", 1 if self.least_leaf_rows is None else self.least_leaf_rows, 1, 10**9)
        require_whole("folds", 1 if self.folds is None else self.folds, 1, 20)
        _require_number("learning_rate", self.learning_rate, below=1.000001)


def hypothesis_named(given: Any) -> MLP | JaxFunction | Boosting:
    named = {"mlp": MLP, "boosting": Boosting}.get(given.lower()) if isinstance(given, str) else None
    if named is not None:
        return named()
    if not isinstance(given, MLP | JaxFunction | Boosting):
        raise InputError(
            "hypothesis must be 'mlp', 'boosting', lossmith.MLP(...), lossmith.Boosting(...) or "
            f"lossmith.JaxFunction(function, start), not {given!r:.60}."
        )
    return given
