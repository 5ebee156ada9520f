"""Formulas on NumPy arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lossmith.algebra.emit import evaluate_graphs
from lossmith.algebra.formula import Formula
from lossmith.arrays import Array
from lossmith.errors import InputError


def as_numbers(value: Any) -> Array:
    try:
        array = np.asarray(value)
        if array.dtype.kind in "biufO":
            return array.astype(float) if array.dtype.kind == "O" else array
    except (TypeError, ValueError):
        pass
    raise InputError(f"Expected numbers, with classes as indices from 0, and got {value!r:.60}.")


def call(function: Callable[..., Any], settings: tuple[Any, ...], values: Sequence[Any]) -> Any:
    arrays = [as_numbers(value) for value in values]
    floats = [array.dtype for array in arrays if array.dtype.kind == "f" and array.ndim]
    return function(*settings, arrays, np.result_type(*floats or [np.dtype(float)]))


def compute(formula: Formula, arrays: Sequence[Array], dtype: Any) -> list[Array]:
    values = {node.label: array for node, array in zip(formula.inputs, arrays, strict=True)}
    with np.errstate(over="ignore"):
        return [output.astype(dtype, copy=False)[()] for output in evaluate_graphs(formula.outputs, values)]


def constant(value: float, like: Array) -> Array:
    return np.asarray(value)
