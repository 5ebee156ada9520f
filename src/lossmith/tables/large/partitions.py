"""Rows that do not lie in memory together: parts that are visited in turn, or kept by the workers of a cluster."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from functools import cached_property
from typing import Any, Generic, TypeVar

from lossmith.errors import InputError
from lossmith.tables.batches import B, Batches, add
from lossmith.threads import on_one_thread, thread_count

T = TypeVar("T")
U = TypeVar("U")

# Told how many parts a pass has been through, for a display of progress.
watcher: ContextVar[Callable[[int], None] | None] = ContextVar("watcher", default=None)


def reported(parts: Iterable[T]) -> Iterator[T]:
    for count, part in enumerate(parts, start=1):
        if (tell := watcher.get()) is not None:
            tell(count)
        yield part


def needs_memory(purpose: str = "This") -> InputError:
    return InputError(
        f"{purpose} needs all the rows in memory, and these are streamed or on a cluster. Use a sample of them or, "
        "for files, allow more memory with --memory 16GB (in Python, ls.File(path, memory='16GB'))."
    )


class Partitions(Generic[T]):
    """Parts in a fixed order. A function that returns None makes its part empty, and later ones pass it over."""

    def map(self, function: Callable[[T], U | None]) -> Partitions[U]:
        """The parts that `function` makes of these. Nothing is done until they are needed."""
        raise NotImplementedError

    def each(self, function: Callable[[T], U | None]) -> Iterator[U]:
        """One pass: the results in the order of the parts. `function` runs where its part lies."""
        raise NotImplementedError


class Streamed(Partitions[T]):
    """Parts that `read` yields afresh for every pass. Each thread works on one at a time."""

    def __init__(self, read: Callable[[], Iterator[Any]], steps: tuple[Callable[[Any], Any], ...] = ()) -> None:
        self._read, self._steps = read, steps

    def map(self, function: Callable[[T], U | None]) -> Partitions[U]:
        return Streamed(self._read, (*self._steps, function))

    def each(self, function: Callable[[T], U | None]) -> Iterator[U]:
        return (result for result in self._results((*self._steps, function)) if result is not None)

    def _results(self, steps: tuple[Callable[[Any], Any], ...]) -> Iterator[Any]:
        threads = thread_count()
        running: collections.deque[Future[Any]] = collections.deque()
        with ThreadPoolExecutor(threads) as pool:
            for part in reported(self._read()):
                running.append(pool.submit(through, steps, part))
                if len(running) > threads:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()


def through(steps: tuple[Callable[[Any], Any], ...], part: Any) -> Any:
    """A part after each step in turn. Other parts keep the other cores busy."""
    with on_one_thread():
        for step in steps:
            part = None if part is None else step(part)
    return part


class PartitionedBatches(Batches[B]):
    """Batches that are parts. Samples are drawn from `sampled`, which is in memory, and are never larger."""

    def __init__(self, parts: Partitions[B], sampled: Batches[B], size: tuple[int, float] | None) -> None:
        self.parts, self.sampled, self._known_size = parts, sampled, size

    @cached_property
    def _size(self) -> tuple[int, float]:
        return self._known_size or self.total(_size_of)

    @property
    def batches(self) -> Any:
        raise needs_memory()

    @property
    def rows(self) -> int:
        return self._size[0]

    @property
    def weight(self) -> float:
        return self._size[1]

    @property
    def first(self) -> B:
        return self.sampled.first

    def total(self, function: Callable[[B], T]) -> T:
        return functools.reduce(add, self.parts.each(function))

    def map(self, function: Callable[[B], B]) -> Batches[B]:
        sampled = self.sampled.map(function)
        # Most functions keep every row and its weight, which spares a pass to count them.
        kept = (sampled.rows, sampled.weight) == (self.sampled.rows, self.sampled.weight)
        return PartitionedBatches(self.parts.map(function), sampled, self._size if kept else None)

    def sample(self, rows: int) -> Batches[B]:
        return self.sampled.sample(rows)


def _size_of(batch: Any) -> tuple[int, float]:
    return batch.rows, batch.weight
