"""`fit_curve`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lossmith.api.fitting import fit
from lossmith.api.result import Fit
from lossmith.families.family import Family


def fit_curve(
    formula: str,
    table: Any,
    start: Mapping[str, float | None] | None = None,
    family: str | Family = "gaussian",
    *,
    bounds: Mapping[str, tuple[float | None, float | None]] | None = None,
    **options: Any,
) -> Fit:
    """Fit a curve: right of the ~ stands arithmetic in columns and in the parameters that `start` names.

    The curve is the family's first parameter itself, unless `link` names a link. A parameter that enters linearly is
    solved for, so its start may be poor, or None. `bounds` gives some parameters a lowest and a highest value, with
    None for no bound. The other options are those of `fit`.

    >>> rows = {"c": [0.02, 0.06, 0.11, 0.22, 0.56, 1.1], "rate": [62, 102, 131, 155, 196, 204]}
    >>> round(fit_curve("rate ~ top * c / (k + c)", rows, start={"top": 200, "k": 0.1}).coefficients["mu"]["top"])
    213
    """
    return fit(formula, table, family, start={} if start is None else start, bounds=bounds, **options)
