"""`fit_distribution`."""

from __future__ import annotations

from typing import Any

from lossmith.api.bare import table_of
from lossmith.api.fitting import fit
from lossmith.api.result import Fit
from lossmith.errors import InputError, listed
from lossmith.families.family import Family
from lossmith.families.registry import family_named


def fit_distribution(values: Any, family: str | Family = "gaussian", **options: Any) -> Fit:
    """Fit one distribution to `values`: a vector or, for several responses, a matrix or a table of them.

    The options are those of `fit`, such as `weights`, `event`, `seed`, or a number at which to hold a parameter.

    >>> round(fit_distribution([2, 3, 1, 6], "poisson").parameters["mu"], 6)
    3.0
    """
    family, table = family_named(family), table_of(values)
    names = [name for name in table.names if not any(isinstance(v, str) and v == name for v in options.values())]
    if not names or (len(names) > 1 and len(family.responses) == 1):
        raise InputError(
            f"The {family.name} family is for one column of values, and these have {len(names)} ({listed(names, 5)}). "
            "Pick one, or use family='multivariate_gaussian'."
        )
    if odd := [name for name in names if "`" in name]:
        raise InputError(f"The column {listed(odd)} has a back-tick in its name. Rename it.")
    return fit(" + ".join(f"`{name}`" for name in names) + " ~ 1", table, family, **options)
