"""Cross-validation on rows that do not lie in memory together.

A row's fold follows from the row alone, so that any pass, anywhere, finds the same one. Held-out losses come back
summed into a fixed number of units.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from lossmith.arrays import Array
from lossmith.assess.candidates import Field
from lossmith.assess.validation import CHECKED_ROWS, Evidence, Folding, Trial, comparable, weights_of
from lossmith.errors import LossmithError
from lossmith.model.fitted import Model
from lossmith.tables.folds import folds
from lossmith.tables.large.partitioned import Partitioned
from lossmith.tables.large.parts import Part
from lossmith.tables.large.splits import row_keys, scrambled

_UNITS, _RUNS_IN_TIME = 8_192, 500


@dataclass(frozen=True, eq=False)
class _Rule:
    """In time order, fold k starts at `starts[k]`, and `runs` are the times at which a new unit starts."""

    folding: Folding
    salt: np.uint64
    starts: Array
    runs: Array

    def place(self, part: Part) -> tuple[Array, Array]:
        """Each row's fold and unit. In time order, the first period has the fold -1."""
        group, time = self.folding.group, self.folding.time
        if part.missing(filter(None, (group, time))):
            folds(part, group=group, time=time)  # which names the row
        if time is not None:
            moments = part.numbers(time).values
            return np.searchsorted(self.starts, moments, side="right") - 1, np.searchsorted(self.runs, moments)
        keys = row_keys(part, group, self.salt)
        return (keys % self.folding.count).astype(np.intp), ((keys >> 32) % _UNITS).astype(np.intp)

    def trains(self, fold: int, part: Part) -> Array:
        numbers = self.place(part)[0]
        return numbers != fold if self.folding.time is None else numbers < fold


def cross_validate_parts(field: Field, folding: Folding, level: float) -> tuple[list[Trial], Evidence]:
    """Fit every candidate to every fold, and then score them all in one pass."""
    table, sample, count = field.table, field.sample, folding.count
    assert isinstance(table, Partitioned)
    splits = folds(sample, count, seed=folding.seed, group=folding.group, time=folding.time)
    starts = runs = np.zeros(0)
    if folding.time is not None:
        moments = sample.numbers(folding.time).values
        starts = np.array([moments[test].min() for _, test in splits])
        runs = np.unique(np.quantile(moments, np.linspace(0, 1, _RUNS_IN_TIME), method="nearest"))
    rule = _Rule(folding, np.random.default_rng(folding.seed).integers(2**64, dtype=np.uint64), starts, runs)

    trials = [Trial(candidate) for candidate in field.candidates]
    models: dict[Trial, list[Model | None]] = {trial: [] for trial in trials}
    for fold, (kept, _) in enumerate(splits):
        train = table.filtered(functools.partial(rule.trains, fold), len(kept) / sample.rows, field.columns)
        for trial in trials:
            models[trial].append(trial.fit(trial.candidate.recipe, train))
    fitted = [trial for trial in trials if trial.failure is None]
    parts, rows = table.parts(field.columns)
    stride = max(rows // CHECKED_ROWS, 1)
    sums, rows, unscored = np.zeros((len(fitted) + 1, _UNITS)), 0, 0
    score = functools.partial(_scored, rule, [(trial, models[trial]) for trial in fitted], stride, level)
    for outcomes, units, added, scored, held in parts.each(score) if fitted else ():
        sums[:, units] += added
        rows, unscored = rows + scored, unscored + held - scored
        for trial, (checks, failure) in zip(fitted, outcomes, strict=True):
            trial.checks, trial.failure = trial.checks + checks, trial.failure or failure
    weights, used = sums[-1], sums[-1] > 0
    losses = {trial: line[used] / weights[used] for trial, line in zip(fitted, sums, strict=False)}
    return trials, Evidence(losses, weights[used], np.arange(used.sum()), rows, rows, unscored, stride > 1)


def _scored(
    rule: _Rule, fitted: list[tuple[Trial, list[Model | None]]], stride: int, level: float, part: Part
) -> tuple[list[tuple[list[tuple[float, float, float]], LossmithError | None]], Array, Array, int, int] | None:
    """Each trial's checks and failure; some units; their summed losses, over their weights; rows scored and held."""
    if not part.rows:
        return None
    weights, (numbers, units) = weights_of(fitted[0][0].candidate.recipe, part), rule.place(part)
    trials = [Trial(trial.candidate) for trial, _ in fitted]
    tests = [np.flatnonzero((numbers == fold) & (weights > 0)) for fold in range(rule.folding.count)]
    checked = scrambled(np.asarray(part.places) + 2**40, rule.salt) % stride == 0
    for fold, rows in enumerate(tests):
        test = part.take(rows)
        for trial, (_, models) in zip(trials, fitted, strict=True):
            trial.score(models[fold], test, checked[rows], level)
    if not len(held := np.concatenate(tests)):
        return None
    losses, scored = comparable(trials)
    present, places = np.unique(units[held[scored]], return_inverse=True)
    lines = [losses.get(trial, np.zeros(scored.sum())) for trial in trials] + [1]
    added = np.array([np.bincount(places, weights[held[scored]] * line, len(present)) for line in lines])
    return [(trial.checks, trial.failure) for trial in trials], present, added, int(scored.sum()), len(held)
