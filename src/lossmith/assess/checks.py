"""Whether the observations look like draws from their predicted distributions, in figures and in words."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.special

from lossmith.arrays import Array
from lossmith.assess.covariates import Covariate, Covariates, equal_slices
from lossmith.assess.forecast import Forecast
from lossmith.tables.folds import generator

MOST_PANELS = 12
_MOST_RESIDUALS = 200_000
_ROWS_PER_SLICE = 40
# Many things are checked at once, so a fault is named only at this many standard errors,
# and only if it is off by this share of the rarer of the two outcomes.
_FAULT, _MATTERS = 3.3, 0.2


@dataclass(frozen=True, eq=False)
class Rates:
    """In each slice of rows: the share observed, the share that the model expects, and the rows behind them."""

    observed: Array
    expected: Array
    counts: Array

    @property
    def limits(self) -> tuple[Array, Array]:
        """Wilson's 95% interval for the observed share."""
        shrink, share = 3.84 / self.counts, np.clip(self.observed, 0, 1)
        margin = np.sqrt(shrink * share * (1 - share) + shrink**2 / 4)
        low, high = ((share + shrink / 2 + sign * margin) / (1 + shrink) for sign in (-1, 1))
        return np.minimum(low, self.observed), np.maximum(high, self.observed)

    @property
    def deviations(self) -> Array:
        """How many standard errors each slice is off by, from the binomial deviance; 0 where that hardly matters."""
        share, expected = np.clip(self.observed, 0, 1), np.clip(self.expected, 0, 1)
        divergence = scipy.special.rel_entr(share, expected) + scipy.special.rel_entr(1 - share, 1 - expected)
        matters = np.abs(share - expected) > _MATTERS * np.minimum(expected, 1 - expected)
        return np.where(matters, np.sqrt(2 * self.counts * np.abs(divergence)), 0)


def rates(forecast: Forecast, observed: Array, expected: Array | float, slices: Array | None = None) -> Rates:
    weights, slices = forecast.weights, np.zeros(forecast.rows, dtype=np.intp) if slices is None else slices
    totals = np.bincount(slices, weights)
    counts = totals if forecast.counts_repeats else totals**2 / np.bincount(slices, weights**2)
    observed, expected = (np.bincount(slices, weights * values) / totals for values in (observed, expected))
    return Rates(observed, expected, counts)


def slice_count(forecast: Forecast, most: int) -> int:
    return int(np.clip(forecast.effective_rows // _ROWS_PER_SLICE, 2, most))


def by_slice(
    forecast: Forecast, covariate: Covariate, observed: Array, expected: Array | float
) -> tuple[Rates, list[str]]:
    """The rates in a few slices of a covariate, and the slices' names."""
    count = min(slice_count(forecast, 7), 4 + int(forecast.effective_rows // 500))
    slices, names = covariate.slices(forecast.weights, count)
    return rates(forecast, observed, expected, slices), names


def class_calibration(forecast: Forecast, most: int = 8) -> dict[str, Rates]:
    """For the commonest classes, how often each occurred among rows that were given a like probability of it."""
    probabilities = forecast.class_probabilities
    return {
        name: rates(
            forecast,
            forecast.y == k,
            probabilities[:, k],
            equal_slices(probabilities[:, k], forecast.weights, slice_count(forecast, 10)),
        )
        for k, name in shown_classes(forecast, most).items()
    }


def shown_classes(forecast: Forecast, most: int = 8) -> dict[int, str]:
    """Names by index: of the second of two classes, or else of the commonest."""
    classes = forecast.model.inputs.classes or (0, 1)
    if len(classes) == 2:
        return {1: f"{forecast.label} = {classes[1]}"}
    totals = np.bincount(forecast.y.astype(np.intp), forecast.weights, len(classes))
    return {int(k): str(classes[k]) for k in sorted(np.argsort(-totals, kind="stable")[:most])}


def drawn_ranks(forecast: Forecast, rows: Array, random: np.random.Generator) -> Array:
    """For these rows, uniform draws between their `ranks`, kept just inside 0 and 1."""
    low, high = (ranks[rows] for ranks in forecast.ranks)
    return np.clip(low + (high - low) * random.random(len(rows)), 1e-16, 1 - 1e-16)


def quantile_residuals(forecast: Forecast, seed: int | None) -> Array:
    """Residuals in rising order, standard Gaussian under a right model. Rows recur in proportion to their weight."""
    random = generator(seed)
    count, ends = int(np.clip(round(forecast.effective_rows), 1, _MOST_RESIDUALS)), np.cumsum(forecast.weights)
    rows = np.searchsorted(ends, (np.arange(count) + 0.5) / count * ends[-1])
    return np.sort(scipy.special.ndtri(drawn_ranks(forecast, rows, random)))


@dataclass(frozen=True)
class Finding:
    words: str
    is_fault: bool


def findings(forecast: Forecast, level: float) -> list[Finding]:
    """What the checks say, a sentence or two each."""
    if forecast.has_classes:
        return [_calibration_finding(forecast), *_class_slice_findings(forecast)]
    if len(parts := forecast.by_response) == 1:
        return _findings(forecast, level)
    return [Finding(f"{part.label}: {f.words}", f.is_fault) for part in parts for f in _findings(part, level)]


def _findings(forecast: Forecast, level: float) -> list[Finding]:
    overall = rates(forecast, forecast.share_within(level), level)
    words = f"Its {100 * level:g}% intervals cover {overall.observed[0]:.1%} of rows"
    is_off = bool(overall.deviations[0] > _FAULT)
    side = ", so they are too " + ("narrow" if overall.observed[0] < level else "wide") if is_off else ""
    if forecast.is_mass.any():
        side += " (a row that straddles the end of its interval counts in part)"
    return [Finding(f"{words}{side}.", is_off), *_slice_findings(forecast, level), _shape_finding(forecast)]


def _slice_findings(forecast: Forecast, level: float) -> list[Finding]:
    """Whether the middle, and then the spread, is right all along each predictor."""
    covariates = Covariates(forecast).leading(MOST_PANELS)
    middle = [
        f"The formula misses something in {name}. The share of rows below their predicted median is {words}."
        for name, words in _uneven(forecast, covariates, forecast.share_below(0.5), 0.5)
    ]
    spread = [
        f"Coverage depends on {name}: it is {words}."
        for name, words in _uneven(forecast, covariates, forecast.share_within(level), level)
    ]
    sound = Finding("The middle and the coverage are about right across the slices of each predictor.", False)
    return [Finding(words, True) for words in middle + spread] or [sound] * bool(covariates)


def _uneven(forecast: Forecast, covariates: list[Covariate], observed: Array, share: float) -> list[tuple[str, str]]:
    """Up to three covariates over which a rate that should be `share` varies, worst first, with its range in words."""
    faults = []
    for covariate in covariates:
        found, names = by_slice(forecast, covariate, observed, share)
        if found.deviations.max() > _FAULT and np.ptp(found.observed) > 2 * _MATTERS * (1 - share):
            low, high = (int(end(found.observed)) for end in (np.argmin, np.argmax))
            words = f"{found.observed[low]:.0%} where that is {names[low]}, "
            words += f"and {found.observed[high]:.0%} where it is {names[high]}"
            faults.append((-found.deviations.max(), covariate.name, words))
    return [fault[1:] for fault in sorted(faults)[:3]]


def _class_slice_findings(forecast: Forecast) -> list[Finding]:
    faults = []
    for covariate in Covariates(forecast).leading(MOST_PANELS):
        for k, label in shown_classes(forecast).items():
            found, names = by_slice(forecast, covariate, forecast.y == k, forecast.class_probabilities[:, k])
            if found.deviations[j := int(found.deviations.argmax())] > _FAULT:
                words = f"The formula misses something in {covariate.name}. Where that is {names[j]}, {label} "
                words += f"occurred in {found.observed[j]:.1%} of rows, against a predicted {found.expected[j]:.1%}."
                faults.append((found.deviations[j], words))
    return [Finding(max(faults)[1], True)] if faults else []


def _shape_finding(forecast: Forecast) -> Finding:
    cuts = {0.01: "below their 1st", 0.1: "below their 10th", 0.25: "below their 25th", 0.5: "below their 50th"}
    cuts |= {0.75: "above their 75th", 0.9: "above their 90th", 0.99: "above their 99th"}
    found = {}
    for cut, words in cuts.items():
        below = forecast.share_below(cut)
        found[words] = rates(forecast, below, cut) if cut <= 0.5 else rates(forecast, 1 - below, 1 - cut)
    words, worst = max(found.items(), key=lambda pair: pair[1].deviations[0])
    if worst.deviations[0] <= _FAULT:
        return Finding("The middle and both tails hold about as many rows as they should.", False)
    shares = f"{worst.observed[0]:.1%} of rows lie {words} centile, where {worst.expected[0]:.0%} should"
    return Finding(f"The shape is off: {shares}.", True)


def _calibration_finding(forecast: Forecast) -> Finding:
    name, worst = max(class_calibration(forecast).items(), key=lambda pair: pair[1].deviations.max())
    if worst.deviations[k := int(worst.deviations.argmax())] <= _FAULT:
        return Finding("Classes occur about as often as their predicted probabilities say.", False)
    words = f"Where the probability of {name} was about {worst.expected[k]:.1%}, it occurred in {worst.observed[k]:.1%}"
    return Finding(f"{words} of rows.", True)
