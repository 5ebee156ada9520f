"""A fitted model: what was estimated, how sure that is, and the distribution it gives new rows."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse

from lossmith.algebra.domains import domain_named
from lossmith.arrays import Array
from lossmith.errors import InputError, unknown
from lossmith.families.derivation.to_loss import Derivation, derive
from lossmith.families.family import Family
from lossmith.families.likelihood import LARGEST_LOG, Likelihood
from lossmith.families.modifiers.mixture import component_likelihood
from lossmith.hypotheses.flexible.learned import LearnedPredictors
from lossmith.hypotheses.linear import LinearPredictors
from lossmith.model.distribution import Distribution
from lossmith.model.inputs import Inputs
from lossmith.model.recipe import Recipe, given_name
from lossmith.model.setup import Setup
from lossmith.records import record, transient
from lossmith.solvers.history import History
from lossmith.tables.columns import Matrix
from lossmith.tables.table import Table

ByParameter = dict[str, dict[str, float]]


class _NoCoefficient(InputError, KeyError):
    __str__ = BaseException.__str__  # a KeyError would quote its message


class Coefficients(dict[str, float]):
    """Values by name, which say what to ask for when a name is not among them."""

    def __init__(self, pairs: Iterable[tuple[str, float]] = (), terms: dict[str, str] | None = None) -> None:
        super().__init__(pairs)
        self._terms = terms or {}

    def __missing__(self, name: str) -> float:
        if term := self._terms.get(name):
            raise _NoCoefficient(
                f"{name!r} has no single coefficient, as it enters by {term}. See fit.effect({term!r})."
            )
        raise _NoCoefficient(str(unknown("coefficient", name, self)))


@record("uncertainty")
class Uncertainty:
    """The covariance of the solver's coefficients, by the method that suits the model, which `method` words.

    Where that is the observed information scaled by n / (n - p), `residual_degrees` is n - p, and tests use t.
    Coefficients at a boundary are `undetermined`.
    """

    covariance: Array
    undetermined: Array
    method: str = "observed information"
    residual_degrees: float = math.inf


@dataclass(frozen=True, eq=False)
class Training:
    """The rows and the optimum, for inference that has to look at them again."""

    setup: Setup
    point: Array


@record("model")
class Model:
    """`observations` is the sum of the weights, and `degrees_of_freedom` what AIC counts."""

    recipe: Recipe
    likelihood: Likelihood
    inputs: Inputs
    held: tuple[float | None, ...]
    predictors: LinearPredictors | LearnedPredictors
    log_likelihood: float
    rows: int
    observations: float
    degrees_of_freedom: float
    uncertainty: Uncertainty | None
    history: History
    notes: tuple[str, ...]
    training: Training | None = transient()
    # Where `fit_arrays` was given a data frame, its columns' names by option, so that new frames are read by name.
    frame_columns: dict[str, tuple[str, ...]] | None = None

    @property
    def family(self) -> Family:
        return self.likelihood.family

    @property
    def aic(self) -> float:
        return 2 * (self.degrees_of_freedom - self.log_likelihood)

    @property
    def bic(self) -> float:
        return math.log(self.observations) * self.degrees_of_freedom - 2 * self.log_likelihood

    @cached_property
    def assumed(self) -> Likelihood:
        """The likelihood that was maximised. For an ensemble it is each member's, and not their mixture's."""
        is_ensemble = isinstance(self.predictors, LearnedPredictors) and len(self.predictors.members) > 1
        return component_likelihood(self.likelihood, truncated=True) if is_ensemble else self.likelihood

    @cached_property
    def derivation(self) -> Derivation:
        """The loss for the parameters that vary by row; the first counts even where it does not."""
        parameters = self.assumed.family.parameters
        varying = [
            p.name
            for k, p in enumerate(parameters)
            if self.held[k] is None and (p.option == parameters[0].option or self.predictors.varies(k))
        ]
        pairs = zip(parameters, self.held, strict=False)
        held: dict[str, Any] = {p.name: value for p, value in pairs if value is not None}
        return derive(self.assumed.family, varying or None, **held)

    def require_training(self, purpose: str) -> Training:
        if self.training is None:
            raise InputError(
                f"{purpose} needs the training rows, which a saved or pickled fit does not keep. Fit it again."
            )
        return self._dense_training

    @cached_property
    def _dense_training(self) -> Training:
        assert self.training is not None
        setup = self.training.setup
        return Training(setup.densified(), self.training.point) if setup.hypothesis.is_sparse else self.training

    def without_rows(self) -> Model:
        """The same model, small enough to keep or to send to other processes."""
        return dataclasses.replace(self, training=None)

    @property
    def columns_read(self) -> list[str]:
        """The columns that it takes to score a row: the responses, those of the options, and the predictors."""
        responses = (name for feature in self.inputs.responses for name in feature.columns)
        return [*responses, *self.inputs.columns(self.inputs.sources), *self.predictors.columns]

    def by_parameter(self, values: dict[int, Array]) -> ByParameter:
        """One array per free predictor, keyed by the parameter's name and then by the coefficient's."""
        parameters = self.family.parameters
        return {
            parameters[k].name: Coefficients(
                zip(self.predictors.names(k), part.tolist(), strict=True), self.predictors.curved_columns(k)
            )
            for k, part in values.items()
        }

    @property
    def coefficients(self) -> ByParameter:
        return self.by_parameter({k: self.predictors.coefficients(k) for k in self.predictors.spans})

    def std_errors(self, covariance: Array) -> ByParameter:
        """Standard errors from a covariance of the solver's coefficients. NaN for those at a boundary."""
        assert self.uncertainty is not None
        assert isinstance(self.predictors, LinearPredictors)
        errors = {}
        for k, span in self.predictors.spans.items():
            variances = self.predictors.variances(k, covariance)
            errors[k] = np.where(self.uncertainty.undetermined[span], np.nan, np.sqrt(np.abs(variances)))
        return self.by_parameter(errors)

    @cached_property
    def predictive(self) -> Likelihood:
        return Likelihood.shared(self.family.predictive, self.likelihood.link_names, self.likelihood.fixed)

    @cached_property
    def _needed(self) -> dict[str, str | None]:
        """The columns that a prediction reads, with the option that names each; None for those of the formulas."""
        options = ["offset", *(known.name for known in self.family.predictive.known)]
        named = {name: option for option in options for name in self.inputs.columns([option])}
        return {**dict.fromkeys(self.predictors.columns), **named}

    @cached_property
    def _unbounded(self) -> list[str]:
        return self.inputs.columns(k.name for k in self.family.known if domain_named(k.domain).allows_infinity)

    def complete_rows(self, table: Table, also: Iterable[str] = ()) -> Array | None:
        """A mask of the rows that have all that a prediction needs, and the columns `also`; None if all do."""
        return self._without_gaps(table, [*self._needed, *also])

    def _without_gaps(self, table: Table, names: list[str]) -> Array | None:
        for name in [name for name in names if name not in table]:
            if name.startswith("("):
                raise InputError(
                    f"The fit was given an array for {name[1:-1]}. Give one for the new rows too: {name[1:-1]}=..."
                )
            if option := self._needed.get(name):
                raise InputError(
                    f"The model needs its {option} for new rows too. {unknown('column', name, table.names)}"
                )
        gaps = table.missing(names, may_be_infinite=self._unbounded)
        return ~functools.reduce(operator.or_, gaps.values()) if gaps else None

    def _free_if_complete(self, table: Table) -> dict[int, Array] | None:
        """The free predictors, if they show that no row has a gap. Most columns then need no search of their own."""
        telltale = self.predictors.telltale
        searched = [name for name, option in self._needed.items() if option or not (name in telltale and name in table)]
        if not telltale or self._without_gaps(table, searched) is not None:
            return None
        try:
            with np.errstate(all="ignore"):
                free = self.predictors.predict(table)
        except InputError:  # perhaps in a row with a gap, whose other values do not matter
            return None
        return free if all(np.count_nonzero(np.isfinite(each)) == each.size for each in free.values()) else None

    def predictor_values(self, table: Table) -> list[Array]:
        """Every parameter's predictor at complete rows, offset included. A constant one has a single value."""
        return self._with_held(self.predictors.predict(table), table)

    def _with_held(self, free: dict[int, Array], table: Table) -> list[Array]:
        for k in self.likelihood.capped:
            free[k] = np.clip(free[k], -LARGEST_LOG, LARGEST_LOG) if free[k].ndim else free[k]
        values = [free[k] if held is None else np.asarray(held) for k, held in enumerate(self.held)]
        if (offset := self.inputs.offset(table)) is not None:
            shifted = [p.option == self.family.options[0] for p in self.family.parameters]  # an ensemble has several
            values = [value + offset if moves else value for value, moves in zip(values, shifted, strict=True)]
        return values

    def distribution(self, table: Table) -> Distribution:
        """One distribution per row of the table, with NaN parameters where the row has a gap."""
        complete, _, found = self.at_complete_rows(table)
        if complete is None:
            return found
        predictors, known = (tuple(spread(part, complete) for part in each) for each in (found.predictors, found.known))
        return Distribution(self.predictive, predictors, known, table.rows, found.classes)

    def at_complete_rows(self, table: Table) -> tuple[Array | None, Table, Distribution]:
        """`complete_rows`, those rows, and their distribution."""
        complete, used, free = None, table, self._free_if_complete(table)
        if free is None:
            complete = self.complete_rows(table)
            used = table if complete is None else table.take(complete)
            free = self.predictors.predict(used)
        values, known = self._with_held(free, used), self.inputs.known_values(used, self.family.predictive)
        return complete, used, Distribution(self.predictive, tuple(values), known, used.rows, self.inputs.classes)

    def mean(self, table: Table) -> Array:
        """E[y] by row. After `fit_arrays`, the matrix of a parameter that plays no part in it may be left out."""
        absent = [(name, width) for name, width in self._idle_matrices.items() if name not in table]
        blanks = {name: Matrix(scipy.sparse.csr_array((table.rows, width))) for name, width in absent}
        return self.distribution(table.with_columns(blanks) if blanks else table).mean()

    @cached_property
    def _idle_matrices(self) -> dict[str, int]:
        """The width of each given matrix that plays no part in the mean."""
        form, predictors = self.family.predictive.form("mean"), self.predictors
        if form is None or not isinstance(predictors, LinearPredictors):
            return {}
        return {
            name: np.size(values) - 1  # type: ignore[arg-type]
            for parameter, values in zip(self.family.parameters, predictors.values, strict=True)
            if (name := given_name(parameter.option or "")) in predictors.columns and not form.has(parameter.symbol)
        }


def spread(values: Array, complete: Array) -> Array:
    """Values for the complete rows, each back in its place, with NaN between."""
    whole = np.full((len(complete), *values.shape[1:]), np.nan)
    whole[complete] = values
    return whole
