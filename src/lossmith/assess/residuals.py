"""How far each row lies from its prediction."""

from __future__ import annotations

import dataclasses

import numpy as np
from scipy.special import ndtri

from lossmith.arrays import Array
from lossmith.assess.checks import drawn_ranks
from lossmith.assess.forecast import Forecast, forecast_of_all
from lossmith.errors import InputError, unknown
from lossmith.model.fitted import Model, spread
from lossmith.tables.folds import generator
from lossmith.tables.table import Table

KINDS = ("quantile", "response", "pearson")


def residuals(model: Model, table: Table, kind: str, seed: int | None) -> Array:
    """One for each row, NaN where it has a gap; a column for each of several responses or classes."""
    if kind not in KINDS:
        raise unknown("kind of residual", kind, KINDS)
    if model.family.support == "classes" and kind != "response":
        raise InputError("Classes have only kind='response': for each class, 1 or 0 less its probability.")
    # No residual depends on the weights, so new rows need none.
    sources = {option: source for option, source in model.inputs.sources.items() if option != "weights"}
    model = dataclasses.replace(model, inputs=dataclasses.replace(model.inputs, sources=sources))
    complete, random = model.complete_rows(table, also=model.columns_read), generator(seed)
    parts = forecast_of_all(model, table if complete is None else table.take(complete)).by_response
    columns = [_of_response(part, kind, random) for part in parts]
    found = columns[0] if len(columns) == 1 else np.column_stack(columns)
    return found if complete is None else spread(found, complete)


def _of_response(forecast: Forecast, kind: str, random: np.random.Generator) -> Array:
    distribution, y = forecast.distribution, forecast.y
    if kind == "quantile":
        return ndtri(drawn_ranks(forecast, np.arange(forecast.rows), random))
    mean = distribution.mean()
    if mean.ndim == 2:
        return (y[:, None] == np.arange(mean.shape[1])) - mean
    with np.errstate(all="ignore"):
        return np.where(forecast.censored, np.nan, (y - mean) / (distribution.std() if kind == "pearson" else 1))
