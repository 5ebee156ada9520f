"""The compiled loops that kernels call. Each is made from its generated source when Numba first looks it up."""

from __future__ import annotations

import math
import sys
from typing import Any

import numba
import numpy as np

from lossmith.algebra.emit import SOURCES
from lossmith.kernels import vector_maths

_compiled = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **vector_maths.OPTIONS)


@_compiled
def item(results: tuple[float, ...], position: float) -> float:
    return results[int(position)]


def __getattr__(name: str) -> Any:
    if name not in SOURCES:
        raise AttributeError(name)
    scope: dict[str, Any] = {"math": math, "numpy": np, "vector_maths": vector_maths}
    scope |= {"__name__": __name__, "loop_maths": sys.modules[__name__]}
    exec(compile(SOURCES[name], "<lossmith>", "exec"), scope)
    # Kernels that were cached by different processes must not give different loops the same symbol.
    scope["loop"].__name__ = scope["loop"].__qualname__ = name
    globals()[name] = _compiled(scope["loop"])
    return globals()[name]
