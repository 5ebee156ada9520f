"""Members of a family: one set of parameter values per row."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy

from lossmith.algebra.emit import evaluate
from lossmith.arrays import Array
from lossmith.families.family import Family, Known, Parameter
from lossmith.families.likelihood import Likelihood
from lossmith.threads import chunks

_CHUNK_CELLS = 16_384
# An array of these has a shape and no bytes.
_NOTHING = np.dtype([])


@functools.lru_cache(maxsize=1024)
def _symbols_in(expression: sympy.Basic) -> set[sympy.Basic]:
    return expression.free_symbols


def inputs_of(family: Family) -> tuple[Parameter | Known, ...]:
    """What picks one member of a family."""
    return (*family.parameters, *family.known)


@dataclass(frozen=True, eq=False)
class Members:
    """`values` are the predictors and then the known values. One that all rows share has no dimension."""

    likelihood: Likelihood
    values: tuple[Array, ...]
    rows: int

    @staticmethod
    def at(family: Family, values: Mapping[str, Any]) -> Members:
        """The members whose parameters and known values have these values, by name."""
        count = len(family.parameters)
        arrays = tuple(np.asarray(values[each.name], dtype=float) for each in inputs_of(family))
        likelihood = Likelihood.shared(family, ("identity",) * count, (False,) * count)
        return Members(likelihood, arrays, math.prod(np.broadcast_shapes(*(a.shape for a in arrays))))

    @property
    def family(self) -> Family:
        return self.likelihood.family

    @property
    def symbols(self) -> tuple[sympy.Symbol, ...]:
        return self.likelihood.predictors + self.family.data_symbols[len(self.family.responses) :]

    def take(self, rows: Array | slice) -> Members:
        count = rows.stop - rows.start if isinstance(rows, slice) else len(rows)
        return Members(self.likelihood, tuple([each[rows] if each.ndim else each for each in self.values]), count)

    def evaluate(self, expression: sympy.Expr, extra: Mapping[sympy.Symbol, Any] | None = None) -> Array:
        """An expression in the family's parameters, for each row."""
        return self.evaluate_composed(self.likelihood.composed(expression), extra)

    def shared(self, expression: sympy.Expr) -> Array:
        """The same, with no dimension if nothing in the expression differs by row."""
        composed = self.likelihood.composed(expression)
        values = zip(self.symbols, self.values, strict=True)
        return evaluate(composed, {symbol: value for symbol, value in values if symbol in _symbols_in(composed)})

    def part(self, family: Family, parameters: Sequence[sympy.Expr]) -> Members:
        """Members of another family, whose parameters are these expressions in ours."""
        names = (each.name for each in inputs_of(family))
        values = map(self.shared, (*parameters, *(known.symbol for known in family.known)))
        return dataclasses.replace(Members.at(family, dict(zip(names, values, strict=True))), rows=self.rows)

    def ends(self) -> tuple[Array, Array]:
        """The ends of the support, as far as the family states them."""
        domain, lowest, highest = self.family.domain, self.family.form("lowest"), self.family.form("highest")
        return (
            np.asarray(domain.lower, dtype=float) if lowest is None else self.shared(lowest),
            np.asarray(domain.upper, dtype=float) if highest is None else self.shared(highest),
        )

    def evaluate_composed(self, expression: sympy.Basic, extra: Mapping[sympy.Symbol, Any] | None = None) -> Array:
        return evaluate(expression, {**self.inputs(), **(extra or {})})

    def inputs(self) -> dict[Any, Array]:
        """The values by symbol, with one more that makes whatever is computed from them have a cell for each row."""
        return dict(zip((*self.symbols, None), (*self.values, np.empty(self.rows, dtype=_NOTHING)), strict=True))

    def on_grid(self, expression: sympy.Expr, symbol: sympy.Symbol, owner: Array, points: Array) -> Array:
        """A composed log-density at each line of `points`, for the rows `owner`. Minus infinity where undefined."""
        result = np.empty(points.shape)
        for part in chunks(slice(0, len(points)), max(_CHUNK_CELLS // points.shape[1], 1)):
            columns = (value[owner[part], None] if value.ndim else value for value in self.values)
            result[part] = evaluate(expression, {**dict(zip(self.symbols, columns, strict=True)), symbol: points[part]})
        result[~(result < np.inf)] = -np.inf
        return result
