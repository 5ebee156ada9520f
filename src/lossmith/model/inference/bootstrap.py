"""The parametric bootstrap: the model fitted again to responses that were drawn from itself."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from lossmith.arrays import Array
from lossmith.errors import ConvergenceError, InputError, LossmithError, warn
from lossmith.model.distribution import Distribution
from lossmith.model.fitted import ByParameter, Model
from lossmith.model.fitting import fit_problem
from lossmith.model.inference.covariance import coefficient_index
from lossmith.model.inference.profile import Intervals
from lossmith.model.inference.propagation import critical_value, require_uncertainty
from lossmith.model.inference.revisit import only_batch, original_table
from lossmith.model.problem import Batch
from lossmith.tables.batches import Batches
from lossmith.tables.folds import generator
from lossmith.threads import chunks, single_threaded_blas

_PURPOSE = "The bootstrap"
_MAX_OBSERVATIONS, _DRAWN_AT_ONCE = 20_000_000, 200_000
_UNKNOWN_CENSORING = {
    "event": "when the rows that had their event would have been censored",
    "upper": "into which intervals other responses would have fallen",
}


@dataclass(frozen=True, eq=False)
class Bootstrap:
    """`draws` has a row per replicate and a column per coefficient. `failures` counts the replicates left out.

    A coefficient that ran to a boundary is infinite in that replicate.
    """

    draws: pd.DataFrame
    estimates: Array
    failures: int

    def __repr__(self) -> str:
        return f"<bootstrap of {self.draws.shape[1]} coefficients: {len(self.draws):,} replicates>"

    def std_errors(self) -> ByParameter:
        """The standard deviation of each coefficient's draws, which is NaN if some of them are infinite."""
        errors = ByParameter()
        for (parameter, name), draws in self.draws.items():
            errors.setdefault(parameter, {})[name] = float(draws.std()) if np.isfinite(draws).all() else math.nan
        return errors

    def intervals(self, level: float = 0.95) -> Intervals:
        """Percentile intervals, corrected for the bias that the draws show about the estimate."""
        reach, count, intervals = critical_value(level), len(self.draws), Intervals()
        for ((parameter, name), draws), estimate in zip(self.draws.items(), self.estimates, strict=True):
            ordered = np.sort(draws.to_numpy())
            below = ((ordered < estimate).sum() + (ordered == estimate).sum() / 2 + 0.5) / (count + 1)
            places = np.round((count + 1) * ndtr(2 * ndtri(below) + np.array([-reach, reach]))).astype(int)
            lower, upper = ordered[np.clip(places, 1, count) - 1].tolist()
            intervals.setdefault(parameter, {})[name] = (lower, upper)
        return intervals


def bootstrap(model: Model, replicates: int, seed: int | None) -> Bootstrap:
    if not isinstance(replicates, numbers.Integral) or replicates < 2:
        raise InputError(f"replicates must be a whole number from 2, such as 999, and is {replicates!r}.")
    require_uncertainty(model)
    problem = model.require_training(_PURPOSE).setup.problem
    batch = only_batch(problem.batches, _PURPOSE)
    for option in _UNKNOWN_CENSORING.keys() & model.recipe.sources.keys():
        raise InputError(
            f"The bootstrap cannot repeat the censoring that `{option}` records: the data do not say "
            f"{_UNKNOWN_CENSORING[option]}. Use profile intervals."
        )
    batch, truth = _one_row_each(batch, model.distribution(original_table(model, _PURPOSE)))
    random, index, draws = generator(seed), coefficient_index(model), []
    with single_threaded_blas():
        for y in _responses(truth, replicates, random):
            drawn = dataclasses.replace(batch, data=_as_recorded(model, batch, y))
            try:
                draws.append(_coefficients(fit_problem(dataclasses.replace(problem, batches=Batches([drawn])))))
            except LossmithError as error:
                cause = error
    failures = replicates - len(draws)
    if 2 * failures >= replicates:
        raise ConvergenceError(f"{failures} of {replicates} replicates could not be fitted. The last said: {cause}")
    if failures:
        warn(f"{failures} of {replicates} replicates could not be fitted and are left out. The last said: {cause}")
    return Bootstrap(pd.DataFrame(np.array(draws), columns=index), _coefficients(model), failures)


def _one_row_each(batch: Batch, truth: Distribution) -> tuple[Batch, Distribution]:
    """A row of weight w stands for w observations, and each gets a response of its own."""
    if batch.weights is None:
        return batch, truth
    if (batch.weights != np.round(batch.weights)).any() or batch.weight > _MAX_OBSERVATIONS:
        raise InputError(
            "The bootstrap draws a response for each observation, so the weights must be whole numbers that add up "
            f"to at most {_MAX_OBSERVATIONS:,}. Use profile intervals or robust errors."
        )
    rows = np.repeat(np.arange(batch.rows), batch.weights.astype(int))
    return dataclasses.replace(batch.take(rows), weights=None), truth.take(rows)


def _responses(truth: Distribution, replicates: int, random: np.random.Generator) -> Iterator[Array]:
    """Many replicates are drawn at once, since a numerical sampler's cost is mostly in setting up."""
    for part in chunks(slice(0, replicates), max(_DRAWN_AT_ONCE // truth.rows, 1)):
        yield from truth.sample(part.stop - part.start, random)


def _as_recorded(model: Model, batch: Batch, y: Array) -> tuple[Array, ...]:
    count = len(model.family.responses)
    known = dict(zip((each.name for each in model.family.known), batch.data[count:], strict=True))
    if model.family.support == "classes":
        y = pd.Index(model.inputs.classes, dtype=object).get_indexer(y).astype(float)
    lowest, highest = known.get("censor_below", -np.inf), known.get("censor_above", np.inf)
    if model.family.domain.discrete:
        lowest, highest = np.floor(lowest), np.ceil(highest)
    y = np.clip(y, lowest, highest)
    return (*(y.T if count > 1 else [y]), *known.values())


def _coefficients(model: Model) -> Array:
    values = np.array([value for values in model.coefficients.values() for value in values.values()])
    lost = np.zeros(len(values), dtype=bool) if model.uncertainty is None else model.uncertainty.undetermined
    return np.where(lost, np.copysign(np.inf, values), values)
