"""The methods of `Fit` for a distribution fitted to values alone, and for mixtures."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import narwhals as nw
import numpy as np

from lossmith.api.base import FitBase
from lossmith.arrays import Array
from lossmith.errors import InputError
from lossmith.families.mixture import membership
from lossmith.model.fitted import spread
from lossmith.tables.table import Table, as_table


def is_bare(values: Any) -> bool:
    """Whether these are values, rather than a table with named columns."""
    series = nw.from_native(values, series_only=True, pass_through=True) if hasattr(values, "dtype") else None
    return isinstance(values, np.ndarray | list | tuple | range) or isinstance(series, nw.Series)


def table_of(values: Any, names: Sequence[str] | None = None) -> Table:
    """A table from a vector or a matrix of responses. Unless `names` are given they are y, or y1, y2 and so on."""
    if not is_bare(values):
        return as_table(values)
    try:
        dimensions = np.ndim(values)
    except ValueError:  # rows of unequal length
        dimensions = 0
    if dimensions not in (1, 2):
        raise InputError("Give the values as a vector, or as a matrix with a row per observation.")
    columns = [values] if dimensions == 1 else list(np.asanyarray(values).T)
    names = names or (["y"] if len(columns) == 1 else [f"y{j + 1}" for j in range(len(columns))])
    if len(names) != len(columns):
        raise InputError(f"The fit has {len(names)} response(s), and the values have {len(columns)} column(s).")
    return as_table(dict(zip(names, columns, strict=True)))


class UnsupervisedMethods(FitBase):
    @property
    def parameters(self) -> dict[str, float]:
        """The parameters that are the same in every row, on their natural scale."""
        model, found = self.model, {}
        for k, (parameter, link) in enumerate(zip(model.family.parameters, model.likelihood.links, strict=True)):
            values = self.coefficients.get(parameter.name, {})  # type: ignore[attr-defined]
            if (held := model.held[k]) is not None:
                found[parameter.name] = held
            elif list(values) == ["Intercept"] and (k or "offset" not in model.inputs.sources):
                found[parameter.name] = float(link.to_parameter(values["Intercept"]))
        return found

    def membership(self, new: Any = None, **arrays: Any) -> Array:
        """For a mixture, the probability that each row came from each component, given its response.

        Without predictors, `new` may be the values themselves. A row with a missing value gives NaN.
        """
        model = self.model
        observed = [name for response in model.inputs.responses for name in response.columns]
        table = self._table(table_of(new, observed) if is_bare(new) and not model.predictors.columns else new, arrays)
        complete = model.complete_rows(
            table, also=[*observed, *model.inputs.columns(k.name for k in model.family.known)]
        )
        used = table if complete is None else table.take(complete)
        data = (*model.inputs.response_values(used, model.family), *model.inputs.known_values(used, model.family))
        found = membership(model.likelihood, model.predictor_values(used), data)
        return found if complete is None else spread(found, complete)
