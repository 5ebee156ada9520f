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

    @property
    def weight(self) -> float: ...

    def take(self, rows: Array) -> Self: ...


B = TypeVar("B", bound=Rows)


def add(a: Any, b: Any) -> Any:
    """The sum of two numbers, arrays, Nones or tuples of those."""
    if isinstance(a, tuple):
        return tuple(map(add, a, b))
    return None if a is None else a + b


class Batches(Generic[B]):
    """Batches held in memory. `PartitionedBatches` does the same for those that are not."""

    def __init__(self, batches: Sequence[B]) -> None:
        self._batches, self._rows = batches, sum(batch.rows for batch in batches)

    @property
    def batches(self) -> Sequence[B]:
        return self._batches

    @property
    def rows(self) -> int:
        return self._rows

    @property
    def weight(self) -> float:
        return sum(batch.weight for batch in self._batches)

    @property
    def first(self) -> B:
        """Some of the rows, at no cost."""
        return self._batches[0]

    def total(self, function: Callable[[B], T]) -> T:
        """The sum of `function` over the batches, added in their order."""
        return functools.reduce(add, map(function, self._batches))

    def map(self, function: Callable[[B], B]) -> Batches[B]:
        return Batches([function(batch) for batch in self._batches])

    def sample(self, rows: int) -> Batches[B]:
        """About `rows` rows in memory, the same each time."""
        if rows >= self.rows:
            return self
        return Batches([batch.take(spread_sample(batch.rows, self.rows // rows)) for batch in self._batches])


def spread_sample(rows: int, stride: int) -> Array:
    """One position at random from every `stride`, so that sorted rows are sampled evenly."""
    starts = np.arange(0, rows, stride)
    chosen = starts + (np.resize(_uniform(), len(starts)) * stride).astype(np.intp)
    return chosen[chosen < rows]


@functools.cache
def _uniform() -> Array:
    # Making a generator takes longer than using it. The count is prime, so as not to fall in step with any rows.
    return np.random.default_rng(0).random(10_007)
