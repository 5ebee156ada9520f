"""Whether one fit is a special case of another, on the same rows, so that their likelihoods may be tested."""

from __future__ import annotations

import functools

import numpy as np

from lossmith.arrays import Array
from lossmith.errors import InputError, unknown
from lossmith.hypotheses.designs.design import Design
from lossmith.hypotheses.designs.sums import normal_equations
from lossmith.hypotheses.linear import LinearPredictors
from lossmith.model.fitted import Model
from lossmith.model.inference.revisit import (
    is_firth,
    is_unchanged,
    linear_predictors,
    original_table,
    scored,
    surveyed_with,
)
from lossmith.model.problem import Batch, encode
from lossmith.solvers.curvature import Curvature
from lossmith.tables.batches import add
from lossmith.tables.large.partitioned import Surveyed
from lossmith.tables.table import Table

_PURPOSE = "A likelihood-ratio test"

# A family, and those that become it when their further parameters take certain values or reach a limit.
_INTERIOR = {
    "exponential": ("gamma", "weibull"),
    "geometric": ("negative_binomial",),
    "gumbel": ("gev",),
    "cauchy": ("student_t",),
    "gaussian": ("skew_normal", "sinh_arcsinh", "generalized_normal"),
    "student_t": ("skew_t",),
    "lognormal": ("generalized_gamma",),
    "gamma": ("generalized_gamma",),
    "weibull": ("generalized_gamma",),
}
_BOUNDARY = {
    "poisson": ("negative_binomial", "poisson_inverse_gaussian", "zero_inflated_poisson"),
    "negative_binomial": ("zero_inflated_negative_binomial",),
    "zero_inflated_poisson": ("zero_inflated_negative_binomial",),
    "binomial": ("beta_binomial",),
    "gaussian": ("student_t",),
    "skew_normal": ("skew_t",),
    "box_cox_normal": ("box_cox_t",),
}
_RENAMED = {("zero_inflated_poisson", "zero_inflated_negative_binomial"): {"sigma": "nu"}}


def lies_on_boundary(smaller: Model, larger: Model, nested: str | None = None) -> bool:
    """Whether `smaller` lies on the edge of `larger` rather than inside it. Anything else is an error.

    With `nested`, which is "interior" or "boundary", the user vouches for the models and only the rows are checked.
    """
    if nested not in (None, "interior", "boundary"):
        raise unknown("kind of nesting", nested, ["interior", "boundary"])
    if is_firth(smaller) or is_firth(larger):
        raise InputError("Firth's penalty differs between two models, so they do not compare. Use fit.term_tests().")
    small, large = _same_rows(smaller, larger)
    if smaller.degrees_of_freedom == larger.degrees_of_freedom:
        raise _not_nested("they have equally many coefficients")
    if nested is not None:
        return nested == "boundary"
    if not all(type(model.predictors) is LinearPredictors for model in (smaller, larger)):
        raise InputError("Whether one curve contains another cannot be checked. If it does, give nested='interior'.")
    pair = (smaller.family.name, larger.family.name)
    on_boundary = pair[1] in _BOUNDARY.get(pair[0], ())
    if smaller.family != larger.family and not on_boundary and pair[1] not in _INTERIOR.get(pair[0], ()):
        raise _not_nested(
            f"{smaller.family.name} is not known to be a special case of {larger.family.name} for which the test "
            "holds (if it is, give nested='interior' or nested='boundary')"
        )
    places = {parameter.name: k for k, parameter in enumerate(larger.family.parameters)}
    for k, parameter in enumerate(smaller.family.parameters):
        place = places.pop(_RENAMED.get(pair, {}).get(parameter.name, parameter.name), None)
        if place is None or not _contains(smaller, small, k, larger, large, place):
            raise _not_nested(f"the larger fit cannot give {parameter.name} every form that the smaller can")
    for name, k in places.items():
        if larger.held[k] is not None:
            raise _not_nested(f"the larger fit holds {name} at a number")
        if on_boundary and larger.predictors.names(k) != ["Intercept"]:
            raise InputError(
                f"Under the {pair[0]} family the terms of {name} have no meaning, so the test does not hold. "
                f"Test against {name}='~ 1' first, and that fit against this one."
            )
    return on_boundary


def _not_nested(reason: str) -> InputError:
    return InputError(f"Neither fit is nested in the other: {reason}. Compare them by AIC, or with lossmith.compare.")


def _same_rows(smaller: Model, larger: Model) -> tuple[Batch, Batch]:
    """The rows that both were fitted to or, where they are streamed, a sample of them, as each encodes them."""
    models = (smaller, larger)
    tables = [original_table(model, _PURPOSE) for model in models]
    if smaller.rows != larger.rows:
        raise InputError(
            f"The fits are to different rows ({smaller.rows:,} and {larger.rows:,}), so their likelihoods do not "
            "compare. Where missing values are the cause, drop those rows before making both fits."
        )
    for model, other, table in zip(models, models[::-1], tables, strict=True):
        if isinstance(table, Surveyed):  # the other fit has the same rows if it has the same likelihood on these
            both = surveyed_with(model, table, other.columns_read)
            sums = both.parts.each(functools.partial(_loss, other.without_rows()))
            same = both.tally.rows == other.rows and is_unchanged(other, *functools.reduce(add, sums))
            small, large = (encode(both, each.family, each.inputs, linear_predictors(each).encoders) for each in models)
            break
    else:
        first, second = (table.positions for table in tables)
        same = first is None or second is None or np.array_equal(first, second)
        small, large = (model.require_training(_PURPOSE).setup.problem.batches.first for model in models)
    weights = [np.ones(batch.rows) if batch.weights is None else batch.weights for batch in (small, large)]
    symbols = [[symbol.name for symbol in model.family.data_symbols] for model in models]
    same = same and np.array_equal(weights[0], weights[1]) and symbols[0] == symbols[1]
    if not (same and all(map(np.array_equal, small.data, large.data))):
        raise InputError(
            "The fits differ in their rows, responses, weights or censoring, so their likelihoods do not compare. "
            "Make both from the same table, with the same response and options."
        )
    return small, large


def _loss(model: Model, table: Table) -> tuple[float, float]:
    return scored(model, table)[0]


def _contains(smaller: Model, small: Batch, k: int, larger: Model, large: Batch, place: int) -> bool:
    """Whether the larger model can reproduce parameter k of the smaller, tried at coefficients chosen at random."""
    few, many = linear_predictors(smaller), linear_predictors(larger)
    slot, other = few.slots[k], many.slots[place]
    if other is None:
        return smaller.held[k] == larger.held[place]
    link, design = larger.likelihood.links[place], many.bases[other].apply(large.designs[other])
    offsets = [0.0 if batch.offset is None or j else batch.offset for batch, j in ((small, k), (large, place))]
    if slot is None:
        return _spans(design, np.full(small.rows, link.to_predictor(smaller.held[k])) - offsets[1])
    columns = few.bases[slot].apply(small.designs[slot])
    sizes = np.sqrt(smaller.require_training(_PURPOSE).setup.hypothesis.grams[slot].diagonal())
    values = columns @ (np.random.default_rng(0).uniform(1, 2, columns.size) / sizes)
    if link.name != smaller.likelihood.links[k].name:  # only a constant is the same under every link
        return columns.is_constant and not np.any(offsets[0]) and not np.any(offsets[1]) and _spans(design, values)
    return _spans(design, values) and _spans(design, np.zeros(small.rows) + offsets[0] - offsets[1])


def _spans(design: Design, values: Array) -> bool:
    total, moments, gram = normal_equations(design, None, values, None, gram=True, compiled=False)
    residuals = values - design @ Curvature(np.asarray(gram)).solve(moments)
    return bool(residuals @ residuals <= 1e-12 * total)
