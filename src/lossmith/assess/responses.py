"""What kind of thing a response is, and so which families are worth trying for it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from lossmith.arrays import Array
from lossmith.errors import InputError, LossmithError
from lossmith.families.modifiers.recorded import CENSORING
from lossmith.families.registry import family_named
from lossmith.hypotheses.formulas.features import Factor
from lossmith.hypotheses.formulas.learning import learn, learn_scalar
from lossmith.hypotheses.formulas.parsing import responses_of
from lossmith.model.fitting import fit_model
from lossmith.model.recipe import make_recipe
from lossmith.tables.columns import Labels
from lossmith.tables.table import Table

_REAL = ("gaussian", "laplace", "student_t", "logistic", "gumbel", "sinh_arcsinh")
_POSITIVE = ("gamma", "lognormal", "inverse_gaussian", "weibull", "gaussian", "laplace", "student_t")
_LIFETIMES = ("weibull", "lognormal", "gamma", "log_logistic", "exponential")
_CENSORED_REAL = ("gaussian", "logistic", "student_t", "gumbel")
_COUNTS = ("poisson", "negative_binomial")
_EXTRA_ZEROS = ("zero_inflated_poisson", "zero_inflated_negative_binomial", "hurdle_negative_binomial")
_EXACT_ZEROS = ("tweedie", "hurdle_gamma", "hurdle_lognormal")

# Whole numbers that all reach the first figure, or whose median reaches the second, may be rounded measurements.
_FAR_FROM_ZERO, _LARGE = 10, 500
_CLEAR_AIC = 6
# Whole numbers with no more values than this, each in at least as many rows, may be the grades of a scale.
_GRADES = 10


@dataclass(frozen=True)
class Reading:
    """`words` completes "The response was read as ...". Each of `families` is a name, or options of `fit`."""

    words: str
    families: tuple[str | dict[str, Any], ...]


def read_response(formula: str, table: Table, options: Mapping[str, Any]) -> Reading:
    """The families that suit the response of `formula`. The table has no gaps in the columns used."""
    sources = responses_of(formula)
    if len(sources) > 1:
        if _are_shares([learn_scalar(source, table).values(table) for source in sources]):
            return Reading("shares of a whole", ("dirichlet",))
        return Reading("several real numbers", ("multivariate_gaussian",))
    if "trials" in options:
        return Reading("successes in a known number of trials", ("binomial", "beta_binomial"))
    if isinstance(feature := learn(sources[0], table), Factor):
        column = table.column(feature.columns[0])
        ordered = not isinstance(column, Labels) or column.declared
        if len(feature.levels) <= 2:
            return _yes_or_no(options)
        return Reading("classes", ("categorical", "ordinal") if ordered else ("categorical",))
    y = learn_scalar(sources[0], table).values(table)
    if y.min() == y.max() and not any(option in options for option in ("offset", *CENSORING)):
        raise InputError(f"The response {sources[0].text!r} is {y[0]:g} in every row, so it has no noise to describe.")
    if np.isin(y, (0, 1)).all() and not any(option in options for option in CENSORING):
        reading = _yes_or_no(options)
        # An offset may be the log of an exposure, too short for a second event.
        return Reading("yes or no, or rare counts", (*reading.families, "poisson")) if "offset" in options else reading
    if _are_counts(y, formula, table, options):
        return _counted(y, options)
    if any(option in options for option in CENSORING):
        return _censored(y, options)
    return _measured(y)


def _are_shares(columns: list[Array]) -> bool:
    """Whether the Dirichlet family takes these rows, which it does even if they were rounded."""
    family = family_named("dirichlet").adapted(tuple(f"y{k}" for k in range(len(columns))))
    inside = all(family.domain.contains(values).all() for values in columns)
    return inside and all(requirement.holds.all() for requirement in family.requirements(columns))


def _yes_or_no(options: Mapping[str, Any]) -> Reading:
    others = () if "link" in options else ({"family": "bernoulli", "link": link} for link in ("probit", "cloglog"))
    return Reading("yes or no", ("bernoulli", *others))


def _counted(y: Array, options: Mapping[str, Any]) -> Reading:
    families, rows = _COUNTS + (_EXTRA_ZEROS if y.min() == 0 else ()), np.unique(y, return_counts=True)[1]
    if not (1 < len(rows) <= _GRADES <= rows.min() and options.keys() <= {"weights", "sigma"}):
        return Reading("counts", families)
    if len(rows) == 2:  # as where 1 and 2 stand for no and yes
        return Reading("counts or two classes", (*families, "categorical"))
    return Reading("counts or grades", (*families, "ordinal"))


def _measured(y: Array) -> Reading:
    if y.min() < 0:
        return Reading("real numbers", _REAL)
    if y.max() == 1:
        words = "amounts, since beta allows no share of exactly 1 (for successes, give their count and the trials)"
        return Reading(words, _POSITIVE if y.min() > 0 else _EXACT_ZEROS)
    if y.min() == 0:
        if y.max() < 1:
            return Reading("shares with exact zeros", ("hurdle_beta", *_EXACT_ZEROS))
        return Reading("amounts with exact zeros", _EXACT_ZEROS)
    if y.max() < 1:
        return Reading("shares", ("beta", *_POSITIVE))
    return Reading("positive amounts", _POSITIVE)


def _censored(y: Array, options: Mapping[str, Any]) -> Reading:
    # An interval may start at 0, but a lower limit of 0 has no probability under a family for positive amounts.
    if y.min() > 0 or (y.min() == 0 and "upper" in options and "censor_below" not in options):
        timed = "event" in options or "upper" in options
        return Reading("censored positive amounts", _LIFETIMES + (() if timed else ("gaussian", "student_t")))
    return Reading("censored real numbers", _CENSORED_REAL)


def _are_counts(y: Array, formula: str, table: Table, options: Mapping[str, Any]) -> bool:
    """Whether these are whole numbers that count something, rather than heights or prices written without decimals."""
    if y.min() < 0 or y.max() > 2**53 or (y != np.floor(y)).any():
        return False
    # A count is never below zero, so whoever censors there has in mind an amount that can be.
    if "event" in options or "upper" in options or options.get("censor_below") == 0:
        return False
    if "offset" in options or not y.any():
        return True
    if np.gcd.reduce(y.astype(np.int64)) > 1 and len(np.unique(y)) > 3:
        return False
    large = np.median(y[y > 0]) >= _LARGE
    if y.min() < _FAR_FROM_ZERO and not large:
        return True
    # This far from zero, a density is near enough the probability of rounding to that number to settle the reading.
    poisson, spread, gaussian = (_aic(formula, table, family, options) for family in (*_COUNTS, "gaussian"))
    # Large counts that vary far more than Poisson's are a gamma in all but name.
    return not (gaussian + _CLEAR_AIC < min(poisson, spread) or (large and spread + len(y) < poisson))


def _aic(formula: str, table: Table, family: str, options: Mapping[str, Any]) -> float:
    try:
        return fit_model(make_recipe(formula, family, {"weights": options.get("weights")})[0], table).aic
    except LossmithError:
        return math.inf
