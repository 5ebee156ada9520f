"""Partitions that Dask keeps: on the current client's workers or, with no client, in this process."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import scipy.sparse

from lossmith.errors import InputError, LossmithError
from lossmith.extras import require
from lossmith.tables.files.description import DEFAULT_BUDGET, File
from lossmith.tables.files.reader import Reader
from lossmith.tables.files.wanted import Wanted
from lossmith.tables.large.partitioned import Partitioned
from lossmith.tables.large.partitions import Partitions, through
from lossmith.tables.large.parts import Part, part_of
from lossmith.tables.large.pieces import Piece, pieces_of
from lossmith.tables.large.streams import reader_of
from lossmith.tables.table import as_table

T = TypeVar("T")
U = TypeVar("U")

_CONNECT_SECONDS = 5
# By name, since `distributed` need not be installed.
_CONNECTION_FAULTS = ("CommClosedError", "FutureCancelledError", "FuturesCancelledError", "ClosedClientError")


def _dask() -> Any:
    return require("dask", "dask", "Fitting on a cluster")


class _Kept:
    """A part with a size that Dask can see, so that it sends the work to the part and not the part to the work."""

    def __init__(self, value: Any) -> None:
        self.value, self._bytes = value, _bytes_of(value, set())

    def __sizeof__(self) -> int:
        return self._bytes


def _bytes_of(value: Any, seen: set[int]) -> int:
    if id(value) in seen or callable(value):
        return 0
    seen.add(id(value))
    if isinstance(value, np.ndarray) or scipy.sparse.issparse(value):
        return value.nbytes if isinstance(value, np.ndarray) else 12 * value.nnz
    inside = value.values() if isinstance(value, dict) else value if isinstance(value, tuple) else None
    return sum(
        _bytes_of(item, seen) for item in (getattr(value, "__dict__", {}).values() if inside is None else inside)
    )


class _Task:
    """Opaque to Dask, which would otherwise search the arguments of a function for its own collections."""

    def __init__(self, function: Callable[[Any], Any], keep: bool) -> None:
        self.function, self.keep = function, keep

    def __call__(self, part: Any) -> Any:
        result = through((self.function,), part.value if isinstance(part, _Kept) else part)
        return _Kept(result) if self.keep else result


class OnDask(Partitions[T]):
    """The scheduler knows how each part was made, and so makes it again if its worker is lost."""

    def __init__(self, tasks: Callable[[], Sequence[Any]]) -> None:
        self._tasks = tasks

    @cached_property
    def _persisted(self) -> Sequence[Any]:
        return _dask().persist(*self._tasks())

    def map(self, function: Callable[[T], U | None]) -> Partitions[U]:
        return OnDask(lambda: _applied(function, self._persisted, keep=True))

    def each(self, function: Callable[[T], U | None]) -> Iterator[U]:
        results = _computed(_applied(function, self._persisted, keep=False))
        return (result for result in results if result is not None)


def _applied(function: Callable[[Any], Any], parts: Sequence[Any], keep: bool) -> list[Any]:
    task = _dask().delayed(_Task(function, keep), name=None, traverse=False, pure=False)
    return [task(part) for part in parts]


def _computed(tasks: Sequence[Any]) -> list[Any]:
    try:
        return list(_dask().compute(*tasks, optimize_graph=False))
    except Exception as error:
        if type(error).__name__ == "KilledWorker":
            raise LossmithError(
                "Workers keep dying at the same partition, most likely for want of memory. Give them more, or use "
                "smaller partitions."
            ) from error
        if type(error).__name__ in _CONNECTION_FAULTS:
            raise LossmithError(f"The connection to Dask's scheduler was lost ({error!s:.100}).") from error
        raise


def _counted(makers: Sequence[tuple[Callable[[Any], Part], Any]]) -> tuple[Partitions[Part], int]:
    parts: Partitions[Part] = OnDask(lambda: [_applied(make, [source], keep=True)[0] for make, source in makers])
    return parts, sum(parts.each(len))


def from_frame(frame: Any) -> Partitioned:
    """A Dask data frame as a table. Only the columns that are used are computed."""
    keys = {str(key): key for key in frame.columns}

    def opened(names: tuple[str, ...]) -> tuple[Partitions[Part], int]:
        pieces = frame[[keys[name] for name in names]].to_delayed()
        return _counted([(functools.partial(_frame_part, names, k), piece) for k, piece in enumerate(pieces)])

    return Partitioned([str(key) for key in frame.columns], opened, DEFAULT_BUDGET)


def _frame_part(names: Sequence[str], number: int, frame: Any) -> Part:
    return part_of(as_table(frame), names, f"partition {number}")


def from_files(file: File, wanted: Wanted) -> Partitioned:
    """Files that the workers read for themselves, so each must see them at the same path."""
    pieces = pieces_of(file)

    def opened(names: tuple[str, ...]) -> tuple[Partitions[Part], int]:
        return _counted([(functools.partial(_file_part, wanted, names), piece) for piece in pieces])

    return Partitioned(Reader(pieces[0].file, wanted).names, opened, file.budget)


def _file_part(wanted: Wanted, names: Sequence[str], piece: Piece) -> Part:
    reader = reader_of(piece.file, wanted, names)
    whole = reader.table() if piece.groups is None else reader.row_groups(names, piece.groups)
    return part_of(whole, names, str(piece.file), piece.start)


def on_workers(jobs: Sequence[Callable[[Any], T]], pieces: Sequence[Any]) -> list[T]:
    """The result of each job on its piece."""
    tasks = [_applied(job, [piece], keep=False)[0] for job, piece in zip(jobs, pieces, strict=True)]
    return _computed(tasks)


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
