"""Formulas on PyTorch tensors: differentiable, and traceable by `torch.compile` and `torch.func`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lossmith.algebra.backends.formula import Formula, on_host
from lossmith.algebra.backends.in_numpy import as_numbers
from lossmith.algebra.graph import Primitive

# A compiled graph can hold numbers but not our objects, so it holds their places in this list.
KEPT: list[Any] = []


def place_of(thing: Any) -> int:
    if thing not in KEPT:
        KEPT.append(thing)
    return KEPT.index(thing)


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
        value if torch.compiler.is_compiling() else as_numbers(value), dtype=_widest(device), device=device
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


def _on_host(primitive: Primitive, arrays: Sequence[Tensor]) -> Tensor:
    return _host_step(place_of(primitive), torch.stack(torch.broadcast_tensors(*arrays), dim=-1))


@torch.library.custom_op("lossmith::host_step", mutates_args=())
def _host_step(place: int, stacked: Tensor) -> Tensor:
    columns = [column.numpy() for column in stacked.detach().cpu().double().unbind(-1)]
    return torch.from_numpy(on_host(KEPT[place], len(columns))(*columns)).to(stacked)


_host_step.register_fake(lambda _, stacked: stacked.new_empty(stacked.shape[:-1]))
_host_step.register_vmap(lambda _, axes, place, stacked: (_host_step(place, stacked.movedim(axes[1], 0)), 0))
