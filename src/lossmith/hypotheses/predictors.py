"""What a fitted model needs of any hypothesis."""

from __future__ import annotations

from lossmith.arrays import Array
from lossmith.errors import InputError
from lossmith.hypotheses.designs.design import Design
from lossmith.tables.table import Table

NO_COEFFICIENTS = "Networks and trees have no coefficients to read, and no standard errors."


class Predictors:
    """Fitted predictors, numbered as the family's parameters are. Subclasses are records.

    The defaults are those of a hypothesis that has no coefficients.
    """

    is_penalised = False

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns of a table that it reads."""
        raise NotImplementedError

    def predict(self, table: Table) -> dict[int, Array]:
        """Each free predictor at complete rows; one that is the same in every row has a single value."""
        raise NotImplementedError

    @property
    def telltale(self) -> frozenset[str]:
        """The columns in which a value that is not finite does no harm to `predict`, and shows in what it gives."""
        return frozenset()

    def varies(self, k: int) -> bool:
        """Whether a free predictor differs between rows."""
        return self.names(k) != ["Intercept"]

    @property
    def spans(self) -> dict[int, slice]:
        """Where each free predictor's coefficients lie among the solver's."""
        return {}

    def names(self, k: int) -> list[str]:
        raise InputError(NO_COEFFICIENTS)

    def curved_columns(self, k: int) -> dict[str, str]:
        """For each column or label that has a smooth or group effects in predictor k, that term's label."""
        return {}

    def coefficients(self, k: int) -> Array:
        raise InputError(NO_COEFFICIENTS)

    def expand(self, k: int, rows: Array) -> Array:
        """Rows that follow the solver's coefficients of predictor k, as rows that follow `names(k)`."""
        raise InputError(NO_COEFFICIENTS)

    def jacobians(self, table: Table) -> dict[int, tuple[slice, Design]]:
        """For each free predictor, the solver's coefficients that it depends on, and its slopes in them."""
        raise InputError(NO_COEFFICIENTS)
