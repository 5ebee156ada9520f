"""Likelihood-ratio tests: of one fit within another, and of each term of a fit."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
import scipy.special

from lossmith.errors import ConvergenceError, InputError, warn
from lossmith.hypotheses.linear import LinearPredictors
from lossmith.model.fitted import Model
from lossmith.model.inference.nesting import lies_on_boundary
from lossmith.model.inference.propagation import require_uncertainty
from lossmith.model.inference.revisit import Refits, linear_predictors, revisited
from lossmith.threads import single_threaded_blas


@dataclass(frozen=True)
class RatioTest:
    """`statistic` is twice the gain in log-likelihood from `degrees` more coefficients. `method` gave the p-value."""

    statistic: float
    degrees: int
    p_value: float
    method: str


def ratio_test(one: Model, other: Model, nested: str | None = None) -> RatioTest:
    """Test the smaller of two fits against the larger."""
    smaller, larger = sorted((one, other), key=lambda model: model.degrees_of_freedom)
    on_boundary = lies_on_boundary(smaller, larger, nested)
    gain = larger.log_likelihood - smaller.log_likelihood
    if gain < -1e-3 - 1e-10 * abs(smaller.log_likelihood):
        raise ConvergenceError(
            f"The larger fit has a log-likelihood {-gain:.3g} below the smaller one's, so it is at a local optimum "
            "or does not contain it. Compare them by AIC, or on held-out rows."
        )
    degrees = round(larger.degrees_of_freedom - smaller.degrees_of_freedom)
    both_exact = max(require_uncertainty(model).residual_degrees for model in (smaller, larger)) < math.inf
    residual_degrees = require_uncertainty(larger).residual_degrees if both_exact else math.inf
    return _tested(gain, degrees, larger.observations, residual_degrees, on_boundary)


def _tested(
    gain: float, degrees: int, observations: float, residual_degrees: float, on_boundary: bool = False
) -> RatioTest:
    statistic = 2 * max(gain, 0.0)
    if residual_degrees < math.inf:
        p_value = scipy.special.betainc(residual_degrees / 2, degrees / 2, math.exp(-statistic / observations))
        return RatioTest(statistic, degrees, float(p_value), f"F({degrees}, {residual_degrees:g})")
    p_value = float(scipy.special.chdtrc(degrees, statistic))
    if not on_boundary:
        return RatioTest(statistic, degrees, p_value, f"chi-squared({degrees})")
    # Under the smaller model, the larger one's extra parameter stays on its boundary half of the time.
    fewer = float(scipy.special.chdtrc(degrees - 1, statistic)) if degrees > 1 else float(statistic < 1e-6)
    method = f"equal mixture of chi-squared({degrees - 1}) and chi-squared({degrees})"
    return RatioTest(statistic, degrees, (p_value + fewer) / 2, method)


def term_tests(model: Model) -> pd.DataFrame:
    """A test of each term against the fit without it. Both leave out the interactions that contain the term."""
    refits = Refits(model, revisited(model, "A test of each term"))
    if type(model.predictors) is not LinearPredictors:
        raise InputError("This fit has coefficients but no terms. Use profile intervals, or compare two fits.")
    losses: dict[frozenset[int], float] = {frozenset(): refits.best}

    def loss_without(columns: frozenset[int]) -> float:
        if columns not in losses:
            found = refits.fixing(np.array(sorted(columns)), np.zeros(len(columns)))
            losses[columns] = math.nan if found is None else found.value
        return losses[columns]

    terms, rows = _terms(model), {}
    for (option, name), (parts, columns) in terms.items():
        above = frozenset(j for key, (more, js) in terms.items() if key[0] == option and more > parts for j in js)
        with single_threaded_blas():
            gain = loss_without(above.union(columns)) - loss_without(above)
        if math.isnan(gain):
            warn(f"The fit without {name!r} in {option} did not converge, so that term has no test.")
        residual_degrees = require_uncertainty(model).residual_degrees + len(above)
        test = _tested(gain, len(columns), model.observations, residual_degrees)
        rows[option, name] = (test.statistic, test.degrees, test.p_value)
    index = pd.MultiIndex.from_tuples(list(rows), names=["parameter", "term"])
    return pd.DataFrame(list(rows.values()), index=index, columns=["statistic", "degrees", "p_value"])


def _terms(model: Model) -> dict[tuple[str, str], tuple[frozenset[str], list[int]]]:
    """By option and name, each term's parts and the places of its coefficients."""
    predictors, terms = linear_predictors(model), dict[tuple[str, str], tuple[frozenset[str], list[int]]]()
    for k, span in predictors.spans.items():
        slot, parameter = predictors.slots[k], model.family.parameters[k]
        assert slot is not None
        encoder, kept = predictors.encoders[slot], np.asarray(predictors.bases[slot].kept)
        parts = {product.term: frozenset(part.label for part in product.parts) for product in encoder.products}
        for place, name in enumerate((encoder.terms[j] for j in kept), span.start):
            if its_parts := parts.get(name, frozenset([name])):
                terms.setdefault((parameter.option or parameter.name, name), (its_parts, []))[1].append(place)
    return terms
