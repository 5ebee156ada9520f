"""The rows that each model does not train on, and setting the further parameters' levels by them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
import scipy.special

from lossmith.arrays import Array
from lossmith.errors import InputError
from lossmith.model.flexible.derivatives import RowDerivatives, newton_terms
from lossmith.model.flexible.setup import Flexible

_LEAST_ROWS, _LEAST_DISTINCT_SHARE = 20, 0.25
_LEVEL_STEPS = 8
# The most that a level moves at once, in its predictor's units.
_LONGEST_SHIFT = 0.5


def hold_out(
    flexible: Flexible,
    matrices: Sequence[Array],
    models: int,
    share: float,
    random: np.random.Generator,
    times: int = 1,
) -> Array:
    """A mask of the rows for each model. As far as the rows go, one that is held out is so by `times` models."""
    rows = flexible.batch.rows
    masks = np.zeros((models, rows), dtype=bool)
    if not share:
        return masks
    if rows < _LEAST_ROWS:
        raise InputError(f"There are {rows} rows, too few to hold any out. Use a linear hypothesis.")
    count = min(max(math.ceil(share * rows), 2), rows - 2)
    dealt = _shuffled(flexible, matrices, random)[: math.ceil(count * models / min(times, models))]
    for model, mask in enumerate(masks):
        mask[dealt.take(model * count + np.arange(count), mode="wrap")] = True
    return masks


def _shuffled(flexible: Flexible, matrices: Sequence[Array], random: np.random.Generator) -> Array:
    """The rows in random order, with copies of a row side by side.

    A copy that is held out from its twin is predicted exactly, which would reward a spread of zero. Where the
    response is discrete, or most rows are copies, ties are what the data are like.
    """
    batch = flexible.batch
    if not flexible.problem.family.domain.discrete:
        parts = [pd.DataFrame(values) for values in (*batch.data, *matrices) if values.size]
        codes, distinct = pd.factorize(pd.util.hash_pandas_object(pd.concat(parts, axis=1), index=False))
        if len(distinct) >= _LEAST_DISTINCT_SHARE * batch.rows:
            return random.permutation(len(distinct))[codes].argsort(kind="stable")
    return random.permutation(batch.rows)


def holders(held: Array) -> tuple[Array, Array]:
    """For each row, the first and the last model that held it out."""
    return held.argmax(axis=0), len(held) - 1 - held[::-1].argmax(axis=0)


def level_step(flexible: Flexible, found: RowDerivatives, rows: Array | slice, levels: Sequence[int]) -> Array:
    """Newton's step on these rows for these predictors' levels. They pull on each other, so they share one step."""
    steps = np.zeros(len(flexible.start))
    for k in levels:
        gradient, hessian = newton_terms(found, k, flexible.weights, flexible.units[k])
        steps[k] = -gradient[rows].sum() / hessian[rows].sum()
    return np.clip(steps / len(levels), -_LONGEST_SHIFT, _LONGEST_SHIFT)


def best_levels(flexible: Flexible, rows: Array, *outputs: Array) -> Array:
    """What to add to the further outputs, so that the equal mixture of the models that gave them suits these rows."""
    batch = flexible.batch.take(np.flatnonzero(rows))
    some, moves = dataclasses.replace(flexible, batch=batch), np.zeros(len(flexible.start))
    outputs = tuple(each[:, rows] for each in outputs)
    for _ in range(_LEVEL_STEPS):
        found = [some.derivatives(each + moves[:, None]) for each in outputs]
        shares = scipy.special.softmax([-each.losses / some.weights for each in found], axis=0)[:, None]
        slopes = (shares * [each.slopes for each in found]).sum(axis=0)
        bends = (shares * [each.bends for each in found]).sum(axis=0)
        moves += level_step(some, RowDerivatives(found[0].losses, slopes, bends), slice(None), flexible.further)
    return moves
