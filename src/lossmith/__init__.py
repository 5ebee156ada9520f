"""A loss is a likelihood: say how the data are noisy, and get the loss, its derivation and the fit."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from lossmith.loading import collector_paused

if TYPE_CHECKING:
    from lossmith.api.public import *  # noqa: F403

__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    # The public names load on first use, so that `lossmith --help` need not import NumPy.
    if name == "__all__" or not name.startswith("_"):
        with collector_paused():
            public = importlib.import_module("lossmith.api.public")
        if name == "__all__" or name in public.__all__:
            globals()[name] = getattr(public, name)
            return globals()[name]
    raise AttributeError(f"module 'lossmith' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__getattr__("__all__"))
