"""Checks that fit a family to rows drawn from itself."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import chdtri

from lossmith.algebra.links import LINKS
from lossmith.arrays import Array
from lossmith.errors import LossmithError
from lossmith.families.family import Family
from lossmith.families.registry import family_named
from lossmith.model.fitted import Model
from lossmith.model.fitting import fit_model
from lossmith.model.recipe import make_recipe
from lossmith.tables.batches import Batches
from lossmith.tables.opening import as_table
from lossmith.testing.examples import Typical, distribution_at, example_values, require
from lossmith.testing.probability import CHANCE

_ROWS, _SLOPE = 1_200, 0.3


@dataclass(frozen=True, eq=False)
class _Simulation:
    """Rows in which the first parameter's predictor rises with x, and the log-likelihood of that truth."""

    family: Family
    columns: dict[str, Array]
    options: dict[str, Any]
    truth: float

    def fit(self, rows: Array | slice = slice(None), **options: Any) -> Model:
        formula = " + ".join(name for name in self.columns if name != "x") + " ~ x"
        recipe, arrays = make_recipe(formula, self.family, self.options | options)
        try:
            return fit_model(recipe, as_table({name: values[rows] for name, values in self.columns.items()} | arrays))
        except LossmithError as error:
            raise AssertionError(f"rows drawn from the family could not be fitted: {error}") from error

    @cached_property
    def model(self) -> Model:
        return self.fit()


@functools.lru_cache(maxsize=4)
def _simulated(family: Family, at: tuple[tuple[str, float], ...]) -> _Simulation:
    values: dict[str, Any] = {name: each[0] for name, each in example_values(family, dict(at), 1).items()}
    options = {each.name: float(values[each.name]) for each in family.known}
    options |= {p.option: float(values[p.name]) for p in family.parameters if p.held is not None and p.option}
    x, first = np.random.default_rng(0).uniform(-1, 1, _ROWS), family.parameters[0]
    link = LINKS[first.link]
    size = abs(values[first.name]) if link.name == "identity" and first.domain != "real" else 1
    values[first.name] = link.to_parameter(link.to_predictor(values[first.name]) + _SLOPE * size * x)
    distribution = distribution_at(family, values)
    y = distribution.sample(seed=1)
    responses = {f"y{j}": column for j, column in enumerate(y.astype(float).reshape(_ROWS, -1).T)}
    return _Simulation(family, {**responses, "x": x}, options, float(distribution.log_prob(y).sum()))


def _simulation(family: str | Family, at: Typical) -> _Simulation:
    return _simulated(family_named(family), tuple((at or {}).items()))


def _estimates(model: Model) -> Array:
    return np.array([value for values in model.coefficients.values() for value in values.values()])


def check_recovery(family: str | Family, at: Typical = None) -> None:
    """A fit to simulated rows is at least as likely as the truth, and by no more than chance explains."""
    simulation = _simulation(family, at)
    ratio = 2 * (simulation.model.log_likelihood - simulation.truth)
    require(ratio >= 0, f"the fit ends {-ratio / 2:.4g} below the log-likelihood of the true parameters")
    limit = chdtri(simulation.model.degrees_of_freedom, CHANCE)
    require(ratio <= limit, f"the fit rejects the true parameters, with a likelihood-ratio statistic of {ratio:.4g}")


def check_weights(family: str | Family, at: Typical = None) -> None:
    """A row of whole weight w counts as w copies of it."""
    simulation, weights = _simulation(family, at), np.random.default_rng(2).integers(0, 4, _ROWS)
    weighted, repeated = simulation.fit(weights=weights), simulation.fit(np.repeat(np.arange(_ROWS), weights))
    require(
        np.isclose(weighted.log_likelihood, repeated.log_likelihood, rtol=1e-9, atol=1e-6),
        f"the log-likelihood is {weighted.log_likelihood} with weights and {repeated.log_likelihood} with copies",
    )
    assert repeated.uncertainty is not None
    errors = repeated.std_errors(repeated.uncertainty.covariance)
    gaps = np.abs(_estimates(weighted) - _estimates(repeated)) / [e for each in errors.values() for e in each.values()]
    # With a kink the optimum can be a flat stretch, a small part of a standard error long.
    require(~(gaps > 0.1), f"weights and copies give coefficients {np.nanmax(gaps):.2g} standard errors apart")


def check_batches(family: str | Family, at: Typical = None) -> None:
    """The loss and its derivatives are sums over batches of rows, however the rows are cut."""
    training = _simulation(family, at).model.require_training("This check")
    whole = training.setup.objective
    pieces = [whole.batches.first.take(rows) for rows in np.split(np.arange(whole.rows), [1, 40, 700])]
    one, other = (
        each.evaluate(training.point, 2) for each in (whole, dataclasses.replace(whole, batches=Batches(pieces)))
    )
    unit = np.sqrt(np.abs(one.hessian.diagonal())) + np.abs(one.gradient)
    for name, size in (("value", abs(one.value)), ("gradient", unit + 1), ("hessian", np.outer(unit + 1, unit + 1))):
        gap = np.abs(getattr(one, name) - getattr(other, name))
        require(gap <= 1e-9 * size, f"the {name} differs by {np.max(gap):.3g} when the rows come in batches")
