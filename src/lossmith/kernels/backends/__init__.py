"""Graphs computed on the arrays of NumPy, PyTorch or JAX. The last two load only when their arrays appear."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from lossmith.errors import InputError


def backend_for(values: Sequence[Any]) -> Any:
    """The module for these values, which has the functions `call`, `constant` and `compute`."""
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    has_torch = torch is not None and any(isinstance(value, torch.Tensor) for value in values)
    has_jax = jax is not None and any(isinstance(value, jax.Array) for value in values)
    if has_torch and has_jax:
        raise InputError("Got both PyTorch tensors and JAX arrays. Convert one kind to the other.")
    if has_torch:
        from lossmith.kernels.backends import in_torch

        return in_torch
    if has_jax:
        from lossmith.kernels.backends import in_jax

        return in_jax
    from lossmith.kernels.backends import in_numpy

    return in_numpy
