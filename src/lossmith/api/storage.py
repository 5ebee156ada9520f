"""Saving a fit and loading it again."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from lossmith.api.base import FitBase
from lossmith.model.storage.file import load_model, save_model

if TYPE_CHECKING:
    from lossmith.api.result import Fit


class StorageMethods(FitBase):
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model as JSON, without its training rows. The file appears whole or not at all."""
        save_model(self.model, path)


def load(path: str | os.PathLike[str]) -> Fit:
    """The fit that `Fit.save` wrote. Nothing in the file is run, and a damaged one is refused."""
    from lossmith.api.result import Fit

    return Fit(load_model(path))
