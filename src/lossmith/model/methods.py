"""The options that say how a model is fitted, checked before any row is read."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

from lossmith.errors import InputError, listed
from lossmith.families.penalties import penalty_named
from lossmith.hypotheses.flexible.settings import hypothesis_named
from lossmith.solvers.descent import Descent

# Each of these options brings a way of fitting, so no two go together.
_WAYS = {
    "start": "A curve is fitted by a solver of its own",
    "hypothesis": "A network or a set of trees is trained in its own way",
    "penalty": "A penalised model is fitted by a solver of its own",
    "solver": "A descent follows the likelihood alone",
}


def way_of_fitting(methods: Mapping[str, Any]) -> str | None:
    """The option that decides how to fit, or "firth", or None for the usual way. Misfits are refused."""
    if not methods:
        return None
    seed = methods.get("seed", 0)
    if isinstance(seed, bool) or not isinstance(seed, numbers.Integral) or int(seed) < 0:
        raise InputError(f"seed must be a whole number from 0, and is {seed!r:.60}.")
    if "bounds" in methods and "start" not in methods:
        raise InputError(
            "bounds is for the parameters of a curve, which needs start too. Use fit_curve, or leave it out."
        )
    given = [option for option in _WAYS if option in methods]
    if not given:
        return None
    way, value, others = given[0], methods[given[0]], given[1:]
    if others:
        raise InputError(f"{_WAYS[way]}, and takes no {listed(others)}. Leave out {' and '.join(others)}, or {way}.")
    if way == "solver" and not isinstance(value, Descent):
        raise InputError(
            f"solver must be lossmith.GradientDescent(...) or lossmith.Adam(...), not {value!r:.60}. "
            "Leave it out for Newton's method."
        )
    if way == "hypothesis":
        hypothesis_named(value)
    if way == "penalty":
        if isinstance(value, str) and value == "firth":
            return "firth"
        penalty_named(value)
    return way
