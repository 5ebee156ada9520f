"""What every part of `Fit` stands on: the model, and the reading of new rows."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from lossmith.api.bare import are_same, is_bare, matrix_like, table_of
from lossmith.errors import InputError, listed
from lossmith.model.fitted import Model
from lossmith.model.reading import wanted_by
from lossmith.model.recipe import given_name
from lossmith.tables.columns import Matrix
from lossmith.tables.files.wanted import Wanted
from lossmith.tables.large.partitioned import gathered
from lossmith.tables.opening import as_table
from lossmith.tables.table import Table

_HINTS = dict.fromkeys(("alpha", "confidence", "coverage", "levels"), " For a 95% interval, give level=0.95.")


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
        model, added = self.model, self._added(new, given)
        if new is None:
            table = (model.training or model.require_training("Leaving out the new rows")).setup.problem.table
        elif given_name("X") in model.predictors.columns and not isinstance(new, Table):
            table = as_table({given_name("X"): self._matrix("X", new)})
        elif not model.predictors.columns and is_bare(new):
            table = table_of(new, [name for response in model.inputs.responses for name in response.columns])
        else:
            table = as_table(new, self._wanted)
        table = gathered(table, self._wanted.names) if whole else table
        return table.with_columns(added) if added else table

    def _added(self, new: Any, given: Mapping[str, Any]) -> dict[str, Any]:
        """The columns for arrays that are given by keyword."""
        if not given:
            return {}
        model = self.model
        matrices = [option for option in model.family.options if given_name(option) in model.predictors.columns]
        vectors = [option for option, source in model.recipe.sources.items() if source == given_name(option)]
        responses = [label[1:-1] for label in model.inputs.labels if re.fullmatch(r"\(y\d*\)", label)]
        if "y" in given and len(responses) > 1:
            table = table_of(given["y"], responses)
            given = {**{o: v for o, v in given.items() if o != "y"}, **{name: table.column(name) for name in responses}}
        arrays = [*matrices, *vectors, *responses]
        for option, value in given.items():
            shares_x = model.recipe.settings.get(option) == f"~ `{given_name('X')}`"
            if shares_x and not are_same(self._matrix("X", value), self._matrix("X", new)):
                raise InputError(f"{option} was X itself when the model was fitted, so it is again. Leave it out.")
            if option not in arrays and not shares_x:
                expected = f"It takes arrays for {listed(arrays)}" if arrays else "It reads all it needs from the table"
                raise InputError(f"This fit has no use for {option!r}. {expected}.{_HINTS.get(option, '')}")
        return {given_name(o): self._matrix(o, v) if o in matrices else v for o, v in given.items() if o in arrays}

    def _matrix(self, option: str, values: Any) -> Matrix:
        return matrix_like((self.model.frame_columns or {}).get(option, ()), option, values)
