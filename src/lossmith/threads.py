"""Splitting rows over threads, with BLAS held to one thread meanwhile."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from lossmith.errors import InputError

T = TypeVar("T")

# Below this many rows a thread costs more to start than it saves.
_LEAST_ROWS_PER_THREAD = 5_000

_alone = ContextVar("alone", default=False)
_lock = threading.Lock()
_holders = 0
_unlimited: list[tuple[Any, int]] = []


def thread_count() -> int:
    """The cores that this process may use, or `LOSSMITH_THREADS`."""
    wanted = os.environ.get("LOSSMITH_THREADS")
    if not wanted:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if not wanted.isdecimal() or int(wanted) < 1:
        raise InputError(f"LOSSMITH_THREADS is {wanted!r}. Set it to a whole number from 1, or unset it.")
    return int(wanted)


@functools.cache
def _blas_libraries() -> list[Any]:
    import scipy.linalg  # noqa: F401  (brings a BLAS of its own, which the controller must see)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas").lib_controllers


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Idle BLAS threads spin and would starve ours. The last holder to leave lifts the limit."""
    global _holders, _unlimited
    with _lock:
        if _holders == 0:
            # threadpoolctl's own `limit` would be a tenth of a small fit.
            _unlimited = [(library, library.get_num_threads()) for library in _blas_libraries()]
            for library, _ in _unlimited:
                library.set_num_threads(1)
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            for library, threads in () if _holders else _unlimited:
                library.set_num_threads(threads)


@contextmanager
def on_one_thread() -> Iterator[None]:
    """Within this block the current thread starts no others, as it is one of many already."""
    token = _alone.set(True)
    try:
        with single_threaded_blas():
            yield
    finally:
        _alone.reset(token)


def over_spans(
    work: Callable[[slice], T], rows: int, threaded: bool = True, least: int = _LEAST_ROWS_PER_THREAD
) -> list[T]:
    """Run `work` on consecutive spans of rows. Results come in row order, so their sum is repeatable.

    A thread has at least `least` rows.
    """
    count = min(thread_count(), rows // least) if threaded and not _alone.get() else 1
    if count <= 1:
        return [work(slice(0, rows))]
    spans = [slice(rows * k // count, rows * (k + 1) // count) for k in range(count)]
    with single_threaded_blas():
        others = [_pool(os.getpid()).submit(work, span) for span in spans[1:]]
        try:
            return [work(spans[0]), *(other.result() for other in others)]
        finally:
            wait(others)


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """A forked process has none of its parent's threads. They start on need, so work within work never waits."""
    return ThreadPoolExecutor(4096, thread_name_prefix="lossmith")


def chunks(span: slice, size: int) -> Iterator[slice]:
    """Consecutive pieces of a span, none longer than `size`."""
    for start in range(span.start, span.stop, size):
        yield slice(start, min(start + size, span.stop))
