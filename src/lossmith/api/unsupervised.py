"""The methods of `Fit` for a distribution fitted to values alone, and for mixtures."""

from __future__ import annotations

from typing import Any

from lossmith.api.base import FitBase
from lossmith.arrays import Array
from lossmith.families.modifiers.mixture import membership
from lossmith.model.fitted import Model, spread
from lossmith.tables.table import Table


class UnsupervisedMethods(FitBase):
    @property
    def parameters(self) -> dict[str, float]:
        """The parameters that are the same in every row, on their natural scale."""
        model, coefficients, found = self.model, self.model.coefficients, {}
        for k, (parameter, link) in enumerate(zip(model.family.parameters, model.likelihood.links, strict=True)):
            values = coefficients.get(parameter.name, {})
            if (held := model.held[k]) is not None:
                found[parameter.name] = held
            elif list(values) == ["Intercept"] and (k or "offset" not in model.inputs.sources):
                found[parameter.name] = float(link.to_parameter(values["Intercept"]))
        return found

    def membership(self, new: Any = None, **arrays: Any) -> Array:
        """For a mixture, the probability that each row came from each component, given its response.

        Without predictors, `new` may be the values themselves. A row with a missing value gives NaN.
        """
        return membership_of(self.model, self._table(new, arrays))


def membership_of(model: Model, table: Table) -> Array:
    observed = [name for response in model.inputs.responses for name in response.columns]
    complete = model.complete_rows(table, also=[*observed, *model.inputs.columns(k.name for k in model.family.known)])
    used = table if complete is None else table.take(complete)
    data = (*model.inputs.response_values(used, model.family), *model.inputs.known_values(used, model.family))
    found = membership(model.likelihood, model.predictor_values(used), data)
    return found if complete is None else spread(found, complete)
