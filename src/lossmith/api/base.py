"""What every part of `Fit` stands on: the model, and the reading of new rows."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from lossmith.errors import InputError, listed
from lossmith.model.fitted import Model
from lossmith.model.reading import wanted_by
from lossmith.model.recipe import given_name
from lossmith.tables.columns import as_matrix
from lossmith.tables.partitioned import gathered
from lossmith.tables.table import Table, as_table
from lossmith.tables.wanted import Wanted


class FitBase:
    def __init__(self, model: Model) -> None:
        self.model = model

    @cached_property
    def _wanted(self) -> Wanted:
        return wanted_by(self.model)

    def _table(self, new: Any, given: Mapping[str, Any], whole: bool = True) -> Table:
        """New rows as a table. `given` has arrays for the options that were arrays when the model was fitted.

        Unless it is wanted `whole`, a table that is streamed or on a cluster stays so.
        """
        model = self.model
        matrices = [option for option in model.family.options if given_name(option) in model.predictors.columns]
        vectors = [option for option, source in model.recipe.sources.items() if source == given_name(option)]
        arrays = [*matrices, *vectors, *(["y"] if model.inputs.labels == (given_name("y"),) else [])]
        if unexpected := [option for option in given if option not in arrays]:
            expected = f"It takes arrays for {listed(arrays)}" if arrays else "It reads all it needs from the table"
            raise InputError(f"This fit has no use for {listed(unexpected)}. {expected}.")
        if new is None:
            table = model.require_training("Leaving out the new rows").setup.problem.table
        elif given_name("X") in model.predictors.columns and not isinstance(new, Table):
            table = as_table({given_name("X"): as_matrix("X", new)})
        else:
            table = as_table(new, self._wanted)
        table = gathered(table, self._wanted.names) if whole else table
        added = {given_name(o): as_matrix(o, value) if o in matrices else value for o, value in given.items()}
        return table.with_columns(added) if added else table
