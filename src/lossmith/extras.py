"""Packages that only some features need, imported when those are used."""

from __future__ import annotations

import importlib
from types import ModuleType

from lossmith.errors import LossmithError


class MissingExtraError(LossmithError, ImportError):
    """A feature needs a package that is not installed."""


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import a module that comes with `extra`, or say how to install it. A broken installation speaks for itself."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        if (error.name or "").partition(".")[0] != package:
            raise
        raise MissingExtraError(
            f'{purpose} needs {package}, which is not installed. In a clone of lossmith, run pip install ".[{extra}]"'
        ) from None
