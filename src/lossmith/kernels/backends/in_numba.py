"""Formulas on NumPy arrays, as one compiled loop. That repays its wait when the same one is computed many times."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lossmith.algebra.emit import emit
from lossmith.algebra.formula import Formula
from lossmith.arrays import Array
from lossmith.kernels.kernel import STRIDE, loop_source
from lossmith.loading import collector_paused
from lossmith.threads import chunks, over_spans

_CHUNK_ROWS, _THREADS_FROM_ROWS = 16_384, 100_000


def compute(formula: Formula, arrays: Sequence[Array], dtype: Any) -> list[Array]:
    shape = np.broadcast(*arrays).shape
    lines = [(a if a.size == 1 or a.shape == shape else np.broadcast_to(a, shape)).reshape(-1) for a in arrays]
    loop = _loop(formula, tuple(len(line) == 1 for line in lines))
    results = [np.empty(math.prod(shape), dtype) for _ in formula.outputs]

    @np.errstate(over="ignore")
    def fill(span: slice) -> None:
        cells = np.empty((len(lines) + len(results), STRIDE))
        for rows in chunks(span, _CHUNK_ROWS):
            count = rows.stop - rows.start
            for k, line in enumerate(lines):
                cells[k, : min(count, len(line))] = line if len(line) == 1 else line[rows]
            loop(cells.reshape(-1), count)
            for k, result in enumerate(results, len(lines)):
                result[rows] = cells[k, :count]

    over_spans(fill, len(results[0]), len(results[0]) >= _THREADS_FROM_ROWS)
    return [result.reshape(shape) for result in results]


@functools.lru_cache(maxsize=256)
def _loop(formula: Formula, scalar: tuple[bool, ...]) -> Callable[..., None]:
    code = emit(formula.outputs, {node: f"x{k}" for k, node in enumerate(formula.inputs)}, "numba")
    with collector_paused():
        from lossmith.kernels.cache import compile_kernel

        return compile_kernel(loop_source(code, list(scalar)), code.modules)
