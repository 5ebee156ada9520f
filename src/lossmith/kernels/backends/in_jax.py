"""Formulas on JAX arrays, for use under `jit`, `grad` and `vmap`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from lossmith.algebra.formula import Formula
from lossmith.kernels.backends import in_numpy


def call(function: Callable[..., Any], settings: tuple[Any, ...], values: Sequence[Any]) -> Any:
    floats = [value for value in values if isinstance(value, Array) and jnp.issubdtype(value.dtype, jnp.floating)]
    arrays = [value if isinstance(value, Array) else jnp.asarray(in_numpy.as_numbers(value)) for value in values]
    return function(*settings, arrays, jnp.result_type(*floats, float))


def constant(value: float, like: Array) -> Array:
    return jnp.asarray(value)


def compute(formula: Formula, arrays: Sequence[Array], dtype: Any) -> list[Array]:
    return list(_function(formula, dtype)(*arrays))


@functools.lru_cache(maxsize=512)
def _function(formula: Formula, dtype: Any) -> Callable[..., tuple[Array, ...]]:
    @jax.custom_jvp
    def outputs(*arrays: Array) -> tuple[Array, ...]:
        shape = jnp.broadcast_shapes(*(array.shape for array in arrays))
        # Terms of a log-density that nearly cancel leave no digits in single precision, so the work is in double.
        with jax.enable_x64(jax.default_backend() in ("cpu", "gpu")):
            wide = [array.astype(float) for array in arrays]
            results = formula.run("jax", wide, functools.partial(jnp.full, (), dtype=float), _on_host)
            return tuple(jnp.broadcast_to(result, shape).astype(dtype) for result in results)

    def pushed(arrays: Sequence[Array], tangents: Sequence[Any]) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
        varying = [k for k, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]
        count = len(formula.outputs)
        both = compute(formula.with_slopes(varying), arrays, dtype)
        slopes = iter(both[count:])
        changes = (
            sum((next(slopes) * tangents[k].astype(dtype) for k in varying), jnp.zeros_like(v)) for v in both[:count]
        )
        return tuple(both[:count]), tuple(changes)

    outputs.defjvp(pushed, symbolic_zeros=True)
    return jax.jit(outputs)


def _on_host(formula: Formula, arrays: Sequence[Array]) -> list[Array]:
    # A callback would round doubles to singles unless 64-bit mode is on globally, so they travel as their bytes.
    dtype, shape = arrays[0].dtype, jnp.broadcast_shapes(*(array.shape for array in arrays))

    def step(*parts: Any) -> Any:
        values = [np.ascontiguousarray(part).view(dtype) for part in parts]
        return in_numpy.compute(formula, values, dtype)[0].view(np.uint8)

    parts = [jax.lax.bitcast_convert_type(jnp.broadcast_to(array, shape), jnp.uint8) for array in arrays]
    kind = jax.ShapeDtypeStruct(parts[0].shape, jnp.uint8)
    return [jax.lax.bitcast_convert_type(jax.pure_callback(step, kind, *parts, vmap_method="broadcast_all"), dtype)]
