"""Cross-validation: every candidate is fitted without each fold, and scored on it."""

from __future__ import annotations

import dataclasses
import math
import warnings
from dataclasses import dataclass, field

import numpy as np

from lossmith.arrays import Array
from lossmith.assess.candidates import Candidate
from lossmith.assess.forecast import Forecast, are_repeats, forecast
from lossmith.assess.scores import Scores
from lossmith.errors import InputError, LossmithError, LossmithWarning
from lossmith.hypotheses.features import Factor, labels_of
from lossmith.hypotheses.formula import responses_of
from lossmith.hypotheses.learning import columns_used
from lossmith.model.fitted import Model
from lossmith.model.fitting import fit_model
from lossmith.model.inputs import Inputs, learn_sources
from lossmith.model.reading import records_in
from lossmith.model.recipe import Recipe, given_name
from lossmith.tables.folds import folds
from lossmith.tables.table import Table

# CRPS and coverage do not decide the ranking, and can cost an integral a row. They look at no more rows than this.
CHECKED_ROWS = 5_000
_SHARE = given_name("share of the weights")


@dataclass(frozen=True, eq=False)
class Fold:
    """Positions in the table, each with its weight on that side. `checked` marks test rows for CRPS and coverage."""

    train: Array
    test: Array
    train_weights: Array
    test_weights: Array
    checked: Array


@dataclass(frozen=True, eq=False)
class Plan:
    """Where the weights are `shared_out`, each counts repeated rows, which go to the folds one by one.

    Otherwise `units` numbers the sets of rows that can be taken as independent of each other.
    """

    folds: tuple[Fold, ...]
    units: Array
    shared_out: bool
    words: str

    @property
    def rows(self) -> Array:
        return np.concatenate([fold.test for fold in self.folds])

    @property
    def weights(self) -> Array:
        return np.concatenate([fold.test_weights for fold in self.folds])


@dataclass(eq=False)
class Trial:
    """What a candidate has scored so far. `losses` follow the plan's rows, with NaN where it could not predict."""

    candidate: Candidate
    losses: list[Array] = field(default_factory=list)
    masses: list[Array] = field(default_factory=list)
    checks: list[tuple[float, float, float]] = field(default_factory=list)  # weight, CRPS, coverage
    model: Model | None = None
    failure: LossmithError | None = None


def plan_folds(recipe: Recipe, table: Table, count: int, group: str | None, time: str | None, seed: int | None) -> Plan:
    sources = learn_sources({k: v for k, v in recipe.sources.items() if k == "weights"}, table)
    weights = Inputs((), (), sources).weights(table)
    weights = np.ones(table.rows) if weights is None else weights
    classes = recipe.family.support in ("binary", "classes") and group is None and time is None
    strata = columns_used(responses_of(recipe.formula)[0], table)[0] if classes else None
    shared_out = group is None and time is None and bool(weights.max() > 1) and are_repeats(weights)
    # With repeated rows, the table's own length sets no limit on the number of folds.
    rows = table if not shared_out or table.rows >= 1_000 else Table((), 1_000, table.column)
    splits = folds(rows, count, seed=seed, strata=None if shared_out else strata, group=group, time=time)
    random, sides = np.random.default_rng(seed), []
    if shared_out:
        for held in random.multinomial(weights.astype(np.int64), np.full(count, 1 / count)).T.astype(float):
            sides.append((weights - held, held))
    for split in () if shared_out else splits:
        sides.append(tuple(weights * np.bincount(side, minlength=table.rows) for side in split))
    if not all(kept.any() and held.any() for kept, held in sides):
        raise InputError(f"There are too few rows with a weight above zero for {count} folds. Use fewer folds.")
    share = CHECKED_ROWS / sum(np.count_nonzero(held) for _, held in sides)
    made = []
    for kept, held in sides:
        train, test = np.flatnonzero(kept), np.flatnonzero(held)
        checked = random.permutation(len(test)) < math.ceil(share * len(test))
        made.append(Fold(train, test, kept[train], held[test], checked))
    how = f" in order of {time!r}" if time else f" that keep each {group!r} together" if group else ""
    return Plan(tuple(made), _units(table, group, time), shared_out, f"{count} folds{how}")


def _units(table: Table, group: str | None, time: str | None) -> Array:
    if group is not None:
        return labels_of(table, group).codes
    if time is None:
        return np.arange(table.rows)
    # Neighbours in time have alike errors, so runs of them count as one.
    moments = labels_of(table, time)
    return moments.codes // max(math.isqrt(len(moments.levels)) // 2, 1)


def cross_validate(candidates: tuple[Candidate, ...], table: Table, plan: Plan, level: float) -> list[Trial]:
    trials = [Trial(candidate) for candidate in candidates]
    with warnings.catch_warnings():
        # Held-out rows are bound to lie beyond a spline's range, and the like. The final fit gives its own warnings.
        warnings.simplefilter("ignore", LossmithWarning)
        for number, fold in enumerate(plan.folds):
            train, test = table.take(fold.train), table.take(fold.test)
            if plan.shared_out:
                train = train.with_columns({_SHARE: fold.train_weights})
                test = test.with_columns({_SHARE: fold.test_weights})
            for trial in (trial for trial in trials if trial.failure is None):
                recipe = trial.candidate.recipe
                if plan.shared_out:
                    recipe = dataclasses.replace(recipe, sources=recipe.sources | {"weights": _SHARE})
                try:
                    _score(trial, fit_model(recipe, train), test, fold.checked, level)
                except LossmithError as error:
                    trial.failure = error.with_traceback(None)
            if number == 0 or number == len(plan.folds) - 1:
                _refuse_mixed_measures([trial for trial in trials if trial.failure is None])
    return trials


def _score(trial: Trial, model: Model, test: Table, checked: Array, level: float) -> None:
    if model.log_likelihood == math.inf:
        raise InputError("The formula fits the rows exactly, which leaves no noise to describe. Use fewer terms.")
    losses, masses, known = np.full(test.rows, np.nan), np.full(test.rows, np.nan), np.ones(test.rows, dtype=bool)
    predicted: Forecast | None
    try:
        predicted = forecast(model, test)
    except InputError:
        known = ~has_new_level(model, test)
        predicted = forecast(model, test.take(known)) if known.any() else None
    if predicted is not None:
        losses[known], masses[known] = predicted.losses, predicted.is_mass
        if checked[known].any():
            few = predicted.take(np.flatnonzero(checked[known]))
            scores = Scores(few, level)
            crps, coverage = (math.nan if value is None else value for value in (scores.crps, scores.coverage))
            trial.checks.append((float(few.weights.sum()), crps, coverage))
    trial.losses.append(losses)
    trial.masses.append(masses)
    trial.model = dataclasses.replace(model, training=None)


def has_new_level(model: Model, test: Table) -> Array:
    """The rows that the model refuses because it never met their level, or their class."""
    refused = np.zeros(test.rows, dtype=bool)
    for factor in dict.fromkeys(
        part for part in records_in((model.predictors, model.inputs)) if isinstance(part, Factor)
    ):
        column, met = labels_of(test, factor.source), set(factor.levels)
        new = np.array([level not in met for level in column.levels])[column.codes] & ~refused
        if new.any():
            try:  # some terms, such as random intercepts, do have an answer for a new level
                forecast(model, test.take(np.flatnonzero(new)[:1]))
            except InputError:
                refused |= new
    return refused


def _refuse_mixed_measures(trials: list[Trial]) -> None:
    """A density changes with the units of the response and a probability does not, so either could be made to win."""
    masses = [np.concatenate(trial.masses) for trial in trials]
    for trial, own in zip(trials[1:], masses[1:], strict=True):
        if (differs := np.abs(own - masses[0]) == 1).any():
            pair = [trials[0].candidate.family, trial.candidate.family]
            mass, density = pair if masses[0][differs.argmax()] else reversed(pair)
            raise InputError(
                f"The {mass} family gives a probability to values where {density} gives a density, and the two "
                "cannot be ranked. Compare families for counts, for amounts with exact zeros, or for continuous "
                "values, each among themselves."
            )
