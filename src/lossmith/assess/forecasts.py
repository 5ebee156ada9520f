"""Forecasts for a table of any size: one for rows in memory, and one for each part of rows that are not."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeVar

from lossmith.assess.forecast import Forecast, forecast, notes_on, scorable
from lossmith.model.fitted import Model
from lossmith.tables.batches import spread_sample
from lossmith.tables.large.partitioned import Partitioned, Surveyed
from lossmith.tables.large.partitions import Partitions
from lossmith.tables.large.parts import joined
from lossmith.tables.table import Table

T = TypeVar("T")


class Forecasts:
    """`rows` are those that can be scored, and `notes` word the others."""

    def __init__(self, whole: Forecast) -> None:
        self._whole, self.model, self.rows, self.notes = whole, whole.model, whole.rows, whole.notes

    def each(self, function: Callable[[Forecast], T]) -> list[T]:
        """One pass over the rows. `function` may be sent to other processes."""
        return [function(self._whole)]

    def at_most(self, rows: int) -> Forecast:
        """All the rows or, where there are more than these, a random sample."""
        return self._whole.at_most(rows)


class _InParts(Forecasts):
    def __init__(self, model: Model, parts: Partitions[Table]) -> None:
        self.model, self._parts = model.without_rows(), parts
        counts = [(0, 0, 0), *parts.each(functools.partial(_counted, self.model))]
        given, missing, self.rows = map(sum, zip(*counts, strict=True))
        self.notes = notes_on(given, missing, self.rows)

    def each(self, function: Callable[[Forecast], T]) -> list[T]:
        return [boxed[0] for boxed in self._parts.each(functools.partial(_applied, self.model, function))]

    def at_most(self, rows: int) -> Forecast:
        stride = -(-self.rows // rows)
        return forecast(self.model, joined(list(self._parts.each(functools.partial(_sampled, self.model, stride)))))


def forecasts(model: Model, table: Table) -> Forecasts:
    if isinstance(table, Surveyed):
        return _InParts(model, table.parts)
    if isinstance(table, Partitioned):
        return _InParts(model, table.parts(model.columns_read)[0])  # type: ignore[arg-type]
    return Forecasts(forecast(model, table))


def _counted(model: Model, part: Table) -> tuple[int, int, int]:
    usable, missing = scorable(model, part)
    return part.rows, missing, usable.rows


def _applied(model: Model, function: Callable[[Forecast], T], part: Table) -> tuple[T] | None:
    """The result is boxed, since a bare None means that the part is empty."""
    usable = scorable(model, part)[0]
    return (function(forecast(model, usable)),) if usable.rows else None


def _sampled(model: Model, stride: int, part: Table) -> Table | None:
    usable = scorable(model, part)[0]
    return usable.take(spread_sample(usable.rows, stride)) if usable.rows else None
