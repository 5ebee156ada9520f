"""Checking that the parts of a loaded model agree, so that a bad file fails at once and not in use."""

from __future__ import annotations

import numpy as np

from lossmith.hypotheses.encoder import MAX_COEFFICIENTS, Encoder
from lossmith.hypotheses.features import Block
from lossmith.model.codec import Malformed
from lossmith.model.fitted import Model
from lossmith.model.reading import records_in
from lossmith.model.summary import summarise
from lossmith.tables.columns import Column, Matrix, Numbers
from lossmith.tables.table import as_table


def require_sound(model: Model) -> None:
    """Bound what takes memory, then use the model once. Any exception means that it is unsound."""
    parts = list(records_in(model))
    for encoder in (part for part in parts if isinstance(part, Encoder)):
        if sum(product.size for product in encoder.products) > MAX_COEFFICIENTS:
            raise Malformed(f"it has more than {MAX_COEFFICIENTS:,} coefficients")
    columns: dict[str, Column] = dict.fromkeys(model.predictors.columns, Numbers(np.zeros(0)))
    columns |= dict.fromkeys(model.inputs.columns(model.inputs.sources), Numbers(np.zeros(0)))
    columns |= {part.name: Matrix(np.zeros((0, part.width))) for part in parts if isinstance(part, Block)}
    with np.errstate(all="ignore"):
        model.distribution(as_table(columns))
        summarise(model)
