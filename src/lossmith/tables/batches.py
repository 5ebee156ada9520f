"""Rows in batches. Whatever is fitted is a sum over them, wherever they are kept."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, Protocol, Self, TypeVar

import numpy as np

from lossmith.arrays import Array

T = TypeVar("T")


class Rows(Protocol):
    """What a batch must be."""

    @property
    def rows(self) -> int: ...

    def take(self, rows: Array) -> Self: ...


B = TypeVar("B", bound=Rows)


def add(a: Any, b: Any) -> Any:
    """The sum of two numbers, arrays, Nones or tuples of those."""
    if isinstance(a, tuple):
        return tuple(map(add, a, b))
    return None if a is None else a + b


class Batches(Generic[B]):
    """Batches held in memory. Another source of rows overrides `rows`, `total`, `map` and `sample`."""

    def __init__(self, batches: Sequence[B]) -> None:
        self.batches = batches
        self.rows = sum(batch.rows for batch in batches)

    @property
    def first(self) -> B:
        """Some of the rows, at no cost."""
        return self.batches[0]

    def total(self, function: Callable[[B], T]) -> T:
        """The sum of `function` over the batches, added in their order."""
        return functools.reduce(add, map(function, self.batches))

    def map(self, function: Callable[[B], B]) -> Batches[B]:
        return Batches([function(batch) for batch in self.batches])

    def sample(self, rows: int) -> Batches[B]:
        """About `rows` rows in memory, the same each time, spread evenly since the rows may be sorted."""
        if rows >= self.rows:
            return self
        stride, random = self.rows // rows, np.random.default_rng(0)
        picks = []
        for batch in self.batches:
            starts = np.arange(0, batch.rows, stride)
            chosen = starts + random.integers(stride, size=len(starts))
            picks.append(batch.take(chosen[chosen < batch.rows]))
        return Batches(picks)
