"""What every part of `Fit` stands on: the model, and the reading of new rows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lossmith.errors import unknown
from lossmith.model.fitted import Model
from lossmith.model.recipe import given_name
from lossmith.tables.columns import as_matrix
from lossmith.tables.table import Table, as_table


class FitBase:
    def __init__(self, model: Model) -> None:
        self.model = model

    def _table(self, new: Any, given: Mapping[str, Any]) -> Table:
        """New rows as a table. `given` has arrays for the options that were arrays when the model was fitted."""
        model = self.model
        matrices = [o for o in model.family.options if given_name(o) in model.predictors.columns]
        vectors = [o for o, source in model.recipe.sources.items() if source == given_name(o)]
        responses = ["y"] if model.inputs.labels == (given_name("y"),) else []
        for option in given:
            if option not in (*matrices, *vectors, *responses):
                raise unknown("array to give called", option, [*matrices[1:], *vectors, *responses] or ["(none)"])
        added = {given_name(o): as_matrix(o, value) if o in matrices else value for o, value in given.items()}
        if not matrices:
            table = as_table(self._training_table() if new is None else new)
        elif new is None:
            table = self._training_table()
        else:
            table = as_table({given_name(matrices[0]): as_matrix("X", new)})
        return table.with_columns(added) if added else table

    def _training_table(self) -> Table:
        return self.model.require_training("Leaving out the new rows").setup.problem.table
