"""A bound on symbolic work. SymPy takes exponential time over some short expressions, and has no limit of its own."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Iterator

from lossmith.errors import InputError

# About a second of SymPy. Steps are counted rather than seconds, so that a busy machine gives the same answer.
MAX_STEPS = 2_000_000


class _Spent(BaseException):
    """Not an Exception, which SymPy would catch here and there."""


@contextlib.contextmanager
def bounded(steps: int = MAX_STEPS) -> Iterator[None]:
    """Stop with an `InputError` after this many calls and returns. A profiler that is running is left in place."""
    if sys.getprofile() is not None:
        yield
        return
    taken = itertools.count()

    def count(*_: object) -> None:
        if next(taken) > steps:
            raise _Spent

    sys.setprofile(count)
    try:
        yield
    except (_Spent, RecursionError):
        raise InputError(
            "The expression is too intricate to work with. Write it with fewer functions and conditions inside others."
        ) from None
    finally:
        sys.setprofile(None)
