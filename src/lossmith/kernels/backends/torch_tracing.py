"""What `torch.compile` is told about our functions. Marking them loads its tracer, so this loads only under it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from lossmith.kernels.backends.places import KEPT, place_of


def called(function: Callable[..., Any], settings: tuple[Any, ...], tensors: Sequence[torch.Tensor], dtype: Any) -> Any:
    # Asking for the id makes the compiler check that a later call has the same object.
    places = [_constant_place(part, 0 if isinstance(part, str | tuple) else id(part)) for part in (function, *settings)]
    return _call(places, list(tensors), dtype)


@torch.compiler.assume_constant_result
def _constant_place(thing: Any, _: int) -> int:
    return place_of(thing)


@torch.compiler.allow_in_graph
def _call(places: list[int], tensors: list[torch.Tensor], dtype: Any) -> Any:
    function, *settings = (KEPT[place] for place in places)
    return function(*settings, tensors, dtype)
