"""Features: what one factor of a formula means, with all that it learned from the training rows."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import sympy

from lossmith.algebra.emit import evaluate
from lossmith.algebra.parser import parse
from lossmith.arrays import Array
from lossmith.errors import InputError, listed
from lossmith.records import record
from lossmith.tables.columns import Labels, Level, Matrix, Numbers
from lossmith.tables.table import Table


class Feature:
    """A function of some columns of a table."""

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that it reads."""
        return self.inner.columns  # type: ignore[attr-defined]


class Scalar(Feature):
    """A feature with one number per row."""

    def values(self, table: Table) -> Array:
        raise NotImplementedError


class Vector(Feature):
    """A feature with several numbers per row."""

    def names(self, label: str) -> list[str]:
        raise NotImplementedError

    def matrix(self, table: Table) -> Any:
        """A row per row of the table, dense or CSR."""
        raise NotImplementedError


@record("column")
class Plain(Scalar):
    """A numeric column as it is. Dates count days from 1970."""

    name: str
    is_date: bool = False

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.name,)

    def values(self, table: Table) -> Array:
        column = table.numbers(self.name)
        if (column.kind == "date") != self.is_date and not np.isnan(column.values).all():
            raise InputError(
                f"Column {self.name!r} held {'dates' if self.is_date else 'numbers'} when the model was fitted, "
                f"but has {column.as_level(column.values[0])!r} in {table.describe_row(0)}. Convert it back"
                f"{'; in a spreadsheet, format the cells as dates' if self.is_date else ''}."
            )
        return column.values


@record("arithmetic")
class Arithmetic(Scalar):
    """An expression in the names v0, v1, ..., which stand for `inputs`. `label` is how the user wrote it."""

    label: str
    expression: str
    inputs: tuple[Scalar, ...]

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for feature in self.inputs for name in feature.columns))

    @cached_property
    def _parsed(self) -> tuple[list[sympy.Symbol], sympy.Expr]:
        symbols = [sympy.Symbol(f"v{k}", real=True) for k in range(len(self.inputs))]
        return symbols, parse(self.expression, {symbol.name: symbol for symbol in symbols})

    def values(self, table: Table) -> Array:
        symbols, expression = self._parsed
        inputs = [feature.values(table) for feature in self.inputs]
        values = np.broadcast_to(evaluate(expression, dict(zip(symbols, inputs, strict=True))), table.rows)
        if not np.isfinite(values).all():
            row = int(np.argmin(np.isfinite(values)))
            given = " and ".join(f"{listed(f.columns)} is {x[row]:g}" for f, x in zip(self.inputs, inputs, strict=True))
            raise InputError(
                f"{self.label} is {'undefined' if np.isnan(values[row]) else 'infinite'} in "
                f"{table.describe_row(row)}{', where ' if given else ''}{given}. "
                "Correct or remove that row, or use another transformation."
            )
        return values


@record("matches")
class Matches(Scalar):
    """1 where a column has a given label."""

    name: str
    level: str

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.name,)

    def values(self, table: Table) -> Array:
        column = labels_of(table, self.name)
        return np.array([str(level) == self.level for level in column.levels], dtype=float)[column.codes]


@record("standardised")
class Standardised(Scalar):
    inner: Scalar
    center: float
    scale: float

    def values(self, table: Table) -> Array:
        return (self.inner.values(table) - self.center) / self.scale


@record("matrix")
class Block(Vector):
    """A matrix that was given whole."""

    name: str
    width: int

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.name,)

    def names(self, label: str) -> list[str]:
        return [f"x{k}" for k in range(self.width)]

    def matrix(self, table: Table) -> Any:
        column = table.column(self.name)
        if not isinstance(column, Matrix) or column.values.shape[1] != self.width:
            found = column.values.shape[1] if isinstance(column, Matrix) else 1
            raise InputError(f"{self.name} had {self.width} columns when the model was fitted, and now has {found}.")
        return column.values


@record("factor")
class Factor(Feature):
    """A column, or a computed value, whose distinct values are levels. The first is the reference."""

    source: str | Scalar
    levels: tuple[Level, ...]

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.source,) if isinstance(self.source, str) else self.source.columns

    @cached_property
    def _index(self) -> dict[Level, int]:
        return {level: code for code, level in enumerate(self.levels)}

    def codes(self, table: Table, allow_unseen: bool = False) -> Array:
        """Each row's level. An unseen one is an error or, where allowed, -1."""
        column = labels_of(table, self.source)
        if column.levels == self.levels:
            return column.codes
        codes = np.array([self._index.get(level, -1) for level in column.levels], dtype=np.intp)[column.codes]
        if (codes < 0).any() and not (allow_unseen and _same_kind(column.present, self.levels)):
            row = int(np.argmax(codes < 0))
            raise InputError(
                f"Column {listed(self.columns)} has the value {column.levels[column.codes[row]]!r} in "
                f"{table.describe_row(row)}, which is not one of its levels ({listed(self.levels)}). "
                "Correct the value or its type, or fit again with rows that include it."
            )
        return codes


def _same_kind(levels: tuple[Level, ...], others: tuple[Level, ...]) -> bool:
    """Numbers that have become text are not new levels."""
    return {isinstance(level, str) for level in levels} <= {isinstance(level, str) for level in others}


def labels_of(table: Table, source: str | Scalar) -> Labels:
    column = table.column(source) if isinstance(source, str) else Numbers(source.values(table))
    if isinstance(column, Matrix):
        raise InputError(f"{source} is a matrix, and cannot be used as a factor.")
    return column.labels
