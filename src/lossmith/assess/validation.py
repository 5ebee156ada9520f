"""Cross-validation: every candidate is fitted without each fold, and scored on it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from lossmith.arrays import Array
from lossmith.assess.candidates import Candidate, Field
from lossmith.assess.forecast import CLASS_SUPPORTS, Forecast, are_repeats, forecast
from lossmith.assess.forecasts import Forecasts
from lossmith.assess.scores import Scores
from lossmith.errors import InputError, LossmithError
from lossmith.hypotheses.formulas.features import Factor, labels_of
from lossmith.hypotheses.formulas.learning import columns_used
from lossmith.hypotheses.formulas.parsing import responses_of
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


@dataclass(frozen=True)
class Folding:
    """How the rows are to be held out."""

    count: int
    group: str | None
    time: str | None
    seed: int | None

    def __str__(self) -> str:
        together = f" that keep each {self.group!r} together" if self.group else ""
        return f"{self.count} folds{f' in order of {self.time!r}' if self.time else together}"


@dataclass(eq=False)
class Trial:
    """What a candidate has scored so far, fold by fold. A row that it could not predict has NaN."""

    candidate: Candidate
    losses: list[Array] = dataclasses.field(default_factory=list)
    masses: list[Array] = dataclasses.field(default_factory=list)
    checks: list[tuple[float, float, float]] = dataclasses.field(default_factory=list)  # weight, CRPS, coverage
    model: Model | None = None
    failure: LossmithError | None = None

    def fit(self, recipe: Recipe, train: Table) -> Model | None:
        if self.failure is None:
            with self._noting_failure():
                self.model = fit_model(recipe, train).without_rows()
                if self.model.log_likelihood == math.inf:
                    raise InputError("The formula fits the rows exactly, which leaves no noise. Use fewer terms.")
                return self.model
        return None

    def score(self, model: Model | None, test: Table, checked: Array, level: float) -> None:
        """`checked` marks the rows for CRPS and coverage."""
        if model is None or self.failure is not None or not test.rows:
            return
        losses, masses = np.full((2, test.rows), np.nan)
        with self._noting_failure():
            known, predicted = _predicted(model, test)
            if predicted is not None:
                losses[known], masses[known] = predicted.losses, predicted.is_mass
            if predicted is not None and checked[known].any():
                few = predicted.take(np.flatnonzero(checked[known]))
                scores = Scores(Forecasts(few), level)
                crps, coverage = (math.nan if value is None else value for value in (scores.crps, scores.coverage))
                self.checks.append((float(few.weights.sum()), crps, coverage))
        self.losses.append(losses)
        self.masses.append(masses)

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except LossmithError as error:
            self.failure = error.with_traceback(None)


@dataclass(frozen=True, eq=False)
class Evidence:
    """The mean held-out loss of each trial on some sets of rows, which have these `weights`.

    `units` numbers those sets that can be taken as independent; without it, each weight counts independent repeats.
    They stand for `count` observations in `rows` rows, besides which `unscored` rows had no prediction.
    """

    losses: dict[Trial, Array]
    weights: Array
    units: Array | None
    count: float
    rows: int
    unscored: int
    checks_are_sampled: bool


def cross_validate(field: Field, folding: Folding, level: float) -> tuple[list[Trial], Evidence]:
    """For rows in memory. Whole weights count repeated rows, which random folds deal out one by one."""
    table, trials = field.table, [Trial(candidate) for candidate in field.candidates]
    weights = weights_of(field.candidates[0].recipe, table)
    dealt = folding.group is None and folding.time is None and bool(weights.max() > 1) and are_repeats(weights)
    sides = _dealt_out(weights, folding) if dealt else _whole_rows(field, weights, folding)
    if not all(kept.any() and held.any() for kept, held in sides):
        raise InputError(f"There are too few rows with a weight above zero for {folding.count} folds. Use fewer.")
    tests = [np.flatnonzero(held) for _, held in sides]
    share, random = CHECKED_ROWS / sum(map(len, tests)), np.random.default_rng(folding.seed)
    for (kept, held), rows in zip(sides, tests, strict=True):
        train, test = table.take(np.flatnonzero(kept)), table.take(rows)
        if dealt:
            train, test = train.with_columns({_SHARE: kept[kept > 0]}), test.with_columns({_SHARE: held[rows]})
        checked = random.permutation(len(rows)) < math.ceil(share * len(rows))
        for trial in trials:
            recipe = trial.candidate.recipe
            recipe = dataclasses.replace(recipe, sources=recipe.sources | {"weights": _SHARE}) if dealt else recipe
            trial.score(trial.fit(recipe, train), test, checked, level)
        if rows is tests[0]:
            comparable(trials)  # refuses early what it would refuse in the end
    losses, scored = comparable(trials)
    rows, weights = np.concatenate(tests), np.concatenate([held[held > 0] for _, held in sides])
    units = None if dealt else np.unique(_units(table, folding)[rows[scored]], return_inverse=True)[1]
    count, used = weights[scored].sum() if dealt else scored.sum(), len(np.unique(rows[scored]))
    return trials, Evidence(losses, weights[scored], units, count, used, len(np.unique(rows)) - used, share < 1)


def weights_of(recipe: Recipe, table: Table) -> Array:
    sources = learn_sources({k: v for k, v in recipe.sources.items() if k == "weights"}, table)
    weights = Inputs((), (), sources).weights(table)
    return np.ones(table.rows) if weights is None else weights


def _whole_rows(field: Field, weights: Array, folding: Folding) -> list[tuple[Array, Array]]:
    """For each fold, every row's weight in training and held out."""
    table, recipe, strata = field.table, field.candidates[0].recipe, None
    if recipe.family.support in CLASS_SUPPORTS and folding.group is None and folding.time is None:
        strata = columns_used(responses_of(recipe.formula)[0], table)[0]
    splits = folds(table, folding.count, seed=folding.seed, strata=strata, group=folding.group, time=folding.time)
    marks = ((np.bincount(side, minlength=table.rows) for side in split) for split in splits)
    return [(weights * kept, weights * held) for kept, held in marks]


def _dealt_out(weights: Array, folding: Folding) -> list[tuple[Array, Array]]:
    folds(Table((), int(min(weights.sum(), 10_000)), str), folding.count, seed=folding.seed)  # which checks both
    random = np.random.default_rng(folding.seed)
    shares = random.multinomial(weights.astype(np.int64), np.full(folding.count, 1 / folding.count))
    return [(weights - held, held) for held in shares.T.astype(float)]


def _units(table: Table, folding: Folding) -> Array:
    if folding.group is not None:
        return labels_of(table, folding.group).codes
    if folding.time is None:
        return np.arange(table.rows)
    # Neighbours in time have alike errors, so runs of them count as one.
    moments = labels_of(table, folding.time)
    return moments.codes // max(math.isqrt(len(moments.levels)) // 2, 1)


def comparable(trials: list[Trial]) -> tuple[dict[Trial, Array], Array]:
    """The losses of the trials that still stand, on the held-out rows that the mask marks.

    A row that one of them cannot predict, or that all rule out, says nothing about which is better.
    """
    standing = [trial for trial in trials if trial.failure is None]
    if not standing:
        return {}, np.zeros(0, dtype=np.intp)
    _refuse_mixed_measures(standing)
    losses = np.array([np.concatenate(trial.losses) for trial in standing])
    scored = ~np.isnan(losses).any(axis=0) & np.isfinite(losses).any(axis=0)
    return dict(zip(standing, losses[:, scored], strict=True)), scored


def _predicted(model: Model, test: Table) -> tuple[Array, Forecast | None]:
    """A mask of the rows that the model can predict, and its forecast for those."""
    try:
        return np.ones(test.rows, dtype=bool), forecast(model, test)
    except InputError:
        known = ~has_new_level(model, test)
        return known, forecast(model, test.take(known)) if known.any() else None


def has_new_level(model: Model, test: Table) -> Array:
    """The rows that the model refuses because it never met their level, or their class."""
    refused = np.zeros(test.rows, dtype=bool)
    parts = records_in((model.predictors, model.inputs))
    for factor in dict.fromkeys(part for part in parts if isinstance(part, Factor)):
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
