"""Formulas on PyTorch tensors: differentiable, and traceable by `torch.compile` and `torch.func`."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lossmith.algebra.backends import in_numpy
from lossmith.algebra.backends.formula import Formula

# A compiled graph can hold numbers but not our objects, so it holds their places in this list.
KEPT: list[Any] = []
_PLACES: dict[Any, int] = {}
_KEEPING = threading.Lock()


def place_of(thing: Any) -> int:
    with _KEEPING:
        if _PLACES.setdefault(thing, len(KEPT)) == len(KEPT):
            KEPT.append(thing)
    return _PLACES[thing]


def _widest(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def call(function: Callable[..., Any], settings: tuple[Any, ...], values: Sequence[Any]) -> Any:
    """`function(*settings, tensors, dtype)`, hidden from the compiler's reading of Python, which SymPy would defeat."""
    given = [value for value in values if isinstance(value, Tensor)]
    device = ([tensor for tensor in given if tensor.ndim] or given)[0].device
    floats = [tensor for tensor in given if tensor.is_floating_point()]
    dtypes = [tensor.dtype for tensor in [tensor for tensor in floats if tensor.ndim] or floats]
    dtype = functools.reduce(torch.promote_types, dtypes) if dtypes else torch.get_default_dtype()
    tensors = [_as_tensor(value, device) for value in values]
    if not torch.compiler.is_compiling():
        return function(*settings, tensors, dtype)
    from lossmith.algebra.backends import torch_tracing

    return torch_tracing.called(function, settings, tensors, dtype)


def _as_tensor(value: Any, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, int | float):
        return torch.ones((), dtype=_widest(device), device=device) * value
    return torch.tensor(
        value if torch.compiler.is_compiling() else in_numpy.as_numbers(value), dtype=_widest(device), device=device
    )


def constant(value: float, like: Tensor) -> Tensor:
    return _as_tensor(value, like.device)


def compute(formula: Formula, arrays: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    # Terms of a log-density that nearly cancel leave no digits in single precision, so the work is in double.
    wide = [array.to(_widest(array.device)) for array in arrays]
    return [output.to(dtype) for output in _Outputs.apply(formula, *wide)]


class _Outputs(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(formula: Formula, *arrays: Tensor) -> tuple[Tensor, ...]:
        # NumPy does many small steps several times faster. The stand-ins of a compiler are subclasses.
        if all(type(array) in (Tensor, torch.nn.Parameter) and array.is_cpu for array in arrays):
            return tuple(_on_host(formula, arrays))
        like = max(arrays, key=lambda array: array.ndim)
        shape = torch.broadcast_shapes(*(array.shape for array in arrays))
        scalar = functools.partial(torch.full, (), dtype=like.dtype, device=like.device)
        return tuple(output.expand(shape).clone() for output in formula.run("torch", arrays, scalar, _on_host))

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: Any) -> None:
        context.formula = inputs[0]
        context.save_for_backward(*inputs[1:])
        context.save_for_forward(*inputs[1:])
        context.set_materialize_grads(False)

    @staticmethod
    def backward(context: Any, *pulled: Tensor | None) -> tuple[Tensor | None, ...]:
        varying = [k for k, needed in enumerate(context.needs_input_grad[1:]) if needed]
        slopes = _Outputs.apply(context.formula.slopes(varying), *context.saved_tensors)
        totals = {k: _weighted(slopes[j :: len(varying)], pulled) for j, k in enumerate(varying)}
        return None, *map(totals.get, range(len(context.formula.inputs)))

    @staticmethod
    def jvp(context: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        varying = [k for k, tangent in enumerate(tangents) if tangent is not None]
        slopes = _Outputs.apply(context.formula.slopes(varying), *context.saved_tensors)
        moves = [tangents[k] for k in varying]
        return tuple(_weighted(slopes[j : j + len(varying)], moves) for j in range(0, len(slopes), len(varying)))


def _weighted(slopes: Sequence[Tensor], weights: Sequence[Tensor | None]) -> Tensor | None:
    terms = [slope * weight for slope, weight in zip(slopes, weights, strict=True) if weight is not None]
    return functools.reduce(torch.add, terms) if terms else None


def _on_host(formula: Formula, arrays: Sequence[Tensor]) -> list[Tensor]:
    return torch.ops.lossmith.in_numpy(place_of(formula), list(arrays))


def _in_numpy(place: int, arrays: list[Tensor]) -> list[Tensor]:
    outputs = in_numpy.compute(KEPT[place], [array.numpy(force=True) for array in arrays], float)
    return [torch.as_tensor(output, dtype=arrays[0].dtype, device=arrays[0].device) for output in outputs]


def _shapes_only(place: int, arrays: list[Tensor]) -> list[Tensor]:
    return [arrays[0].new_empty(torch.broadcast_shapes(*(a.shape for a in arrays))) for _ in KEPT[place].outputs]


def _mapped(_: Any, axes: tuple[Any, ...], place: int, arrays: list[Tensor]) -> tuple[list[Tensor], list[int]]:
    """Under `vmap`. The mapped axis goes last, where it broadcasts whatever the number of other axes."""
    moved = [a[..., None] if axis is None else a.movedim(axis, -1) for a, axis in zip(arrays, axes[1], strict=True)]
    outputs = torch.ops.lossmith.in_numpy(place, moved)
    return outputs, [output.ndim - 1 for output in outputs]


# As an operator, so that whatever traces tensors records the step rather than its result.
# `custom_op` would say this more briefly, and take seconds to load the compiler on its first call.
_OPERATOR = "lossmith::in_numpy"
torch.library.define(_OPERATOR, "(int place, Tensor[] arrays) -> Tensor[]")
torch.library.impl(_OPERATOR, "default", _in_numpy)
torch.library.register_fake(_OPERATOR, _shapes_only)
torch.library.register_vmap(_OPERATOR, _mapped)
