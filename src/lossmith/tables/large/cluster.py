"""Partitions that Dask keeps: on the current client's workers or, with no client, in this process."""

from __future__ import annotations

import collections
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from lossmith.arrays import Array
from lossmith.errors import InputError, LossmithError
from lossmith.extras import require
from lossmith.tables.files.description import DEFAULT_BUDGET, File
from lossmith.tables.files.reader import Reader
from lossmith.tables.files.wanted import Wanted
from lossmith.tables.large.partitioned import Partitioned
from lossmith.tables.large.partitions import Partitions, reported, through
from lossmith.tables.large.parts import Part, part_of
from lossmith.tables.large.pieces import Piece, pieces_of
from lossmith.tables.large.streams import reader_of
from lossmith.tables.table import in_memory
from lossmith.threads import on_one_thread

T = TypeVar("T")
U = TypeVar("U")

_CONNECT_SECONDS = 5
# A thread has one bundle in memory at a time, where a worker has to spill the others to disk.
_BUNDLE_BYTES = 250_000_000
# By name, since `distributed` need not be installed.
_CONNECTION_FAULTS = ("CommClosedError", "FutureCancelledError", "FuturesCancelledError", "ClosedClientError")


def _dask() -> Any:
    return require("dask", "dask", "Fitting on a cluster")


class _Bundle:
    """Parts, by number, that lie on one worker. Dask sees their size, and so sends the work to them.

    Arrays that are shared with the `source` bundle count for a little only, or Dask would spill them for no reason.
    """

    def __init__(self, parts: dict[int, Any], source: _Bundle | None = None) -> None:
        shared = {_owner(array) for array in _arrays_in(source.parts, set())} if source else set()
        self.parts: dict[int, Any] = parts
        self._bytes = sum(array.nbytes // (8 if _owner(array) in shared else 1) for array in _arrays_in(parts, set()))

    def __sizeof__(self) -> int:
        return self._bytes


def _owner(array: Array) -> int:
    return id(array.base if isinstance(array.base, np.ndarray) else array)


def _arrays_in(value: Any, seen: set[int]) -> Iterator[Array]:
    if id(value) in seen or callable(value):
        return
    seen.add(id(value))
    if isinstance(value, np.ndarray):
        yield value
        return
    inside = getattr(value, "__dict__", value)
    for item in inside.values() if isinstance(inside, dict) else inside if isinstance(inside, tuple) else ():
        if not isinstance(item, str | int | float):
            yield from _arrays_in(item, seen)


class _Task:
    """Opaque to Dask, which would otherwise search the arguments of a function for its own collections."""

    def __init__(self, function: Callable[..., Any], *first: Any) -> None:
        self.function, self.first = function, first

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*self.first, *arguments)

    def delayed(self) -> Any:
        return _dask().delayed(self, name=None, traverse=False, pure=False)


class OnDask(Partitions[T]):
    """The scheduler knows how each bundle was made, and so makes it again if its worker is lost."""

    def __init__(self, bundles: Callable[[], Sequence[Any]]) -> None:
        self._bundles = bundles

    @cached_property
    def _persisted(self) -> Sequence[Any]:
        return _dask().persist(*self._bundles(), optimize_graph=False)

    def map(self, function: Callable[[T], U | None]) -> Partitions[U]:
        return OnDask(lambda: self._applied(function))

    def each(self, function: Callable[[T], U | None]) -> Iterator[U]:
        results = {k: result for bundle in _computed(self._applied(function)) for k, result in bundle.parts.items()}
        return (results[k] for k in sorted(results))

    def _applied(self, function: Callable[[Any], Any]) -> list[Any]:
        return list(map(_Task(_on_each, function).delayed(), self._persisted))


def _on_each(function: Callable[[Any], Any], bundle: _Bundle) -> _Bundle:
    results = {k: through((function,), part) for k, part in bundle.parts.items()}
    return _Bundle({k: result for k, result in results.items() if result is not None}, bundle)


def _bundled(make: Callable[[int, Any], Part], numbers: list[int], *sources: Any) -> _Bundle:
    return _Bundle({k: through((functools.partial(make, k),), s) for k, s in zip(numbers, sources, strict=True)})


def _neighbours(sources: Sequence[Any]) -> list[list[int]]:
    """Which of these persisted values to bundle. A task takes the scheduler as long as 100,000 rows take a worker."""
    if not (futures := _finished(sources)):
        return [[k] for k in range(len(sources))]
    client, held = futures[0].client, collections.defaultdict(list)
    with _explained():
        holders, threads = client.who_has(futures), client.nthreads()
        sizes = client.nbytes([future.key for future in futures if holders.get(future.key)], summary=False)
    for k, future in enumerate(futures):
        held[min(holders.get(future.key) or [""])].append(k)
    bundles = []
    for worker, numbers in held.items():
        size, cores = sum(sizes.get(futures[k].key, 0) for k in numbers), threads.get(worker, len(numbers))
        count = min(cores * (1 + max(size, 0) // (cores * _BUNDLE_BYTES)), len(numbers))
        bundles += [numbers[k::count] for k in range(count)]
    return bundles


def _counted(sources: Sequence[Any], make: Callable[[int, Any], Part]) -> tuple[Partitions[Part], int]:
    """The parts that `make` gives for each source and its number, and their rows."""

    def bundles() -> list[Any]:
        held = _dask().persist(*sources, optimize_graph=False)
        return [_Task(_bundled, make, near).delayed()(*(held[k] for k in near)) for near in _neighbours(held)]

    parts: Partitions[Part] = OnDask(bundles)
    return parts, sum(parts.each(len))


def _computed(tasks: Sequence[Any]) -> list[Any]:
    with _explained():
        held = _dask().persist(*tasks, optimize_graph=False)
        futures = _finished(held)
        return list(futures[0].client.gather(futures) if futures else _dask().compute(*held, scheduler="sync"))


def _finished(held: Sequence[Any]) -> list[Any]:
    """The future of each persisted value, once all are done; or none, if there is no cluster."""
    futures = _futures_of(held)
    with _explained():
        for future in reported(sys.modules["distributed"].as_completed(futures)) if futures else ():
            if future.status in ("error", "cancelled"):
                future.result()
    return futures


def _futures_of(values: Sequence[Any]) -> list[Any]:
    distributed = sys.modules.get("distributed")
    return [future for value in values for future in distributed.futures_of(value)] if distributed else []


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if type(error).__name__ == "KilledWorker":
            raise LossmithError(
                "Workers keep dying at the same partition, most likely for want of memory. Give them more, or use "
                "smaller partitions."
            ) from error
        if type(error).__name__ in _CONNECTION_FAULTS:
            raise LossmithError(f"The connection to Dask's scheduler was lost ({error!s:.100}).") from error
        raise


def from_frame(frame: Any) -> Partitioned:
    """A Dask data frame as a table. Only the columns that are used are computed."""
    keys = {str(key): key for key in frame.columns}

    def opened(names: tuple[str, ...]) -> tuple[Partitions[Part], int]:
        used = frame if len(names) == len(frame.columns) else frame[[keys[name] for name in names]]
        return _counted(_already_held(frame) or used.to_delayed(), functools.partial(_frame_part, names))

    return Partitioned([str(key) for key in frame.columns], opened, DEFAULT_BUDGET)


def _already_held(frame: Any) -> list[Any]:
    """The futures of a persisted frame's partitions, which Dask would otherwise take a task each to rename."""
    held = {future.key: future for future in _futures_of([frame])}
    keys = frame.expr.operand("keys") if type(frame.expr).__name__ == "FromGraph" else ()
    return [held[key] for key in keys] if held.keys() >= set(keys) else []


def _frame_part(names: Sequence[str], number: int, frame: Any) -> Part:
    return part_of(in_memory(frame), names, f"partition {number}")


def from_files(file: File, wanted: Wanted) -> Partitioned:
    """Files that the workers read for themselves, so each must see them at the same path."""
    pieces = pieces_of(file)

    def opened(names: tuple[str, ...]) -> tuple[Partitions[Part], int]:
        return _counted([_Task(_file_part, wanted, names, piece).delayed()() for piece in pieces], _only_part)

    return Partitioned(Reader(pieces[0].file, wanted).names, opened, file.budget)


def _file_part(wanted: Wanted, names: Sequence[str], piece: Piece) -> _Bundle:
    with on_one_thread():
        reader = reader_of(piece.file, wanted, names)
        whole = reader.table() if piece.groups is None else reader.row_groups(names, piece.groups)
        return _Bundle({0: part_of(whole, names, str(piece.file), piece.start)})


def _only_part(number: int, bundle: _Bundle) -> Part:
    return bundle.parts[0]


def on_workers(jobs: Sequence[Callable[[Any], T]], pieces: Sequence[Any]) -> list[T]:
    """The result of each job on its piece."""
    return _computed([_Task(through, (job,)).delayed()(piece) for job, piece in zip(jobs, pieces, strict=True)])


@contextmanager
def connected(address: str) -> Iterator[None]:
    """Within this block, Dask's work goes to the scheduler at `address`."""
    distributed = require("distributed", "dask", "Fitting on a cluster")
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot reach a Dask scheduler at {address!r} ({str(error).splitlines()[0]}). "
            "Check the address, or start one with: dask scheduler"
        ) from None
    with client:
        try:
            client.wait_for_workers(1, timeout=2 * _CONNECT_SECONDS)
        except TimeoutError:
            raise InputError(f"The scheduler has no workers. Start one with: dask worker {address}") from None
        yield
