"""Partitions that Dask keeps: on the current client's workers or, with no client, in this process."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import scipy.sparse

from lossmith.errors import InputError
from lossmith.extras import require
from lossmith.tables.files import DEFAULT_BUDGET, File
from lossmith.tables.partitioned import Partitioned
from lossmith.tables.partitions import Partitions, through
from lossmith.tables.parts import Part, part_of
from lossmith.tables.table import as_table
from lossmith.tables.wanted import Wanted

T = TypeVar("T")
U = TypeVar("U")

_CONNECT_SECONDS = 5
# A Parquet file is cut into runs of about this many rows.
_PARTITION_ROWS = 1_000_000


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
        results = _dask().compute(*_applied(function, self._persisted, keep=False), optimize_graph=False)
        return (result for result in results if result is not None)


def _applied(function: Callable[[Any], Any], parts: Sequence[Any], keep: bool) -> list[Any]:
    task = _dask().delayed(_Task(function, keep), name=None, traverse=False, pure=False)
    return [task(part) for part in parts]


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
    from lossmith.tables.reader import Parquet, Reader
    from lossmith.tables.streams import files_of, whole_file

    readers = [Reader(each, wanted) for each in files_of(file)]

    def opened(names: tuple[str, ...]) -> tuple[Partitions[Part], int]:
        makers: list[tuple[Callable[[Any], Part], Any]] = []
        for reader in readers:
            located = File(**{**vars(reader.file), "path": str(Path(reader.file.path).expanduser().absolute())})
            if isinstance(reader.source, Parquet):
                runs = reader.source.runs(_PARTITION_ROWS)
                makers += [(functools.partial(_parquet_part, located, wanted, names, *run), 0) for run in runs]
            else:
                makers.append((functools.partial(lambda f, _: whole_file(f, wanted, names), located), 0))
        return _counted(makers)

    return Partitioned(readers[0].names, opened, file.budget)


def _parquet_part(file: File, wanted: Wanted, names: Sequence[str], start: int, groups: range, _: Any) -> Part:
    from lossmith.tables.streams import reader_of

    return part_of(reader_of(file, wanted, names).row_groups(names, groups), names, str(file), start)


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
