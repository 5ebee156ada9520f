"""Formulas on PyTorch tensors: differentiable, and traceable by `torch.compile` and `torch.func`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import has_torch_function

from lossmith.algebra.formula import Formula
from lossmith.kernels.backends import in_numba, in_numpy
from lossmith.kernels.backends.places import KEPT, place_of

# A loss that is being differentiated will be computed many times. One of very many classes takes too long to compile.
_COMPILED_FROM_ROWS, _COMPILED_INPUTS = 100, 24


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
    from lossmith.kernels.backends import torch_tracing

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


def compute(formula: Formula, arrays: Sequence[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
    if _are_on_host(arrays) and not (has_torch_function(arrays) or torch._C._are_functorch_transforms_active()):
        return _Eager.apply(formula, dtype, torch.is_grad_enabled(), *arrays)
    return _Traceable.apply(formula, dtype, False, *arrays)


def _are_on_host(arrays: Sequence[Tensor]) -> bool:
    """The stand-ins of a compiler are subclasses."""
    return all(type(array) in (Tensor, torch.nn.Parameter) and array.is_cpu for array in arrays)


class _Outputs(torch.autograd.Function):
    """A formula's outputs from the formula, their dtype, whether to make their slopes at once, and its inputs.

    Terms of a log-density that nearly cancel leave no digits in single precision, so the work is in double.
    """

    @staticmethod
    def backward(context: Any, *pulled: Tensor | None) -> tuple[Tensor | None, ...]:
        varying, slopes = _varying(context), context.saved_tensors[len(context.formula.inputs) :]
        if not slopes or torch.is_grad_enabled():  # those that were made at once cannot be differentiated again
            slopes = _slopes(context, varying)
        totals = {k: _weighted(slopes[j :: len(varying)], pulled) for j, k in enumerate(varying)}
        return None, None, None, *map(totals.get, range(len(context.formula.inputs)))

    @staticmethod
    def jvp(context: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        moves = {k: tangent for k, tangent in enumerate(tangents[3:]) if tangent is not None}
        slopes = _slopes(context, [*moves])
        changes = (_weighted(slopes[j : j + len(moves)], [*moves.values()]) for j in range(0, len(slopes), len(moves)))
        return tuple(change if change is None else change.to(context.dtype) for change in changes)


class _Traceable(_Outputs):
    generate_vmap_rule = True

    @staticmethod
    def forward(formula: Formula, dtype: torch.dtype, _: bool, *arrays: Tensor) -> tuple[Tensor, ...]:
        wide = [array.to(_widest(array.device)) for array in arrays]
        if _are_on_host(arrays):  # NumPy does many small steps several times faster
            return tuple(output.to(dtype) for output in _on_host(formula, wide))
        like, shape = max(wide, key=lambda array: array.ndim), torch.broadcast_shapes(*(array.shape for array in wide))
        scalar = functools.partial(torch.full, (), dtype=like.dtype, device=like.device)
        outputs = formula.run("torch", wide, scalar, _on_host)
        return tuple(output.expand(shape).to(dtype, copy=True) for output in outputs)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _keep(context, inputs[0], inputs[1], inputs[3:])


class _Eager(_Outputs):
    """For plain tensors on a CPU: outputs and slopes in one pass, since they share most of their work."""

    @staticmethod
    def forward(context: Any, formula: Formula, dtype: torch.dtype, trains: bool, *arrays: Tensor) -> Any:
        varying, count = _varying(context) if trains else [], len(formula.outputs)
        values = [(array.float() if array.dtype == torch.bfloat16 else array).numpy(force=True) for array in arrays]
        compiles = varying and len(values) <= _COMPILED_INPUTS and max(v.size for v in values) >= _COMPILED_FROM_ROWS
        kind = np.float64 if dtype == torch.float64 else np.float32
        found = (in_numba if compiles else in_numpy).compute(formula.with_slopes(varying), values, kind)
        results = [torch.from_numpy(np.asarray(result)) for result in found]
        _keep(context, formula, dtype, [*arrays, *results[count:]])
        return tuple([result if result.dtype == dtype else result.to(dtype) for result in results[:count]])


def _keep(context: Any, formula: Formula, dtype: torch.dtype, tensors: Sequence[Tensor]) -> None:
    context.formula, context.dtype = formula, dtype
    context.save_for_backward(*tensors)
    context.save_for_forward(*tensors)
    context.set_materialize_grads(False)


def _varying(context: Any) -> list[int]:
    return [k for k, needed in enumerate(context.needs_input_grad[3:]) if needed]


def _slopes(context: Any, varying: Sequence[int]) -> Sequence[Tensor]:
    formula, dtype = context.formula, torch.promote_types(context.dtype, torch.float32)
    return compute(formula.slopes(varying), context.saved_tensors[: len(formula.inputs)], dtype)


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
