"""Giving more splines to a smooth whose number of them was not the user's choice, for as long as it needs them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import numpy as np
import scipy.special

from lossmith.arrays import Array
from lossmith.hypotheses.designs.design import Design
from lossmith.hypotheses.designs.sums import normal_equations
from lossmith.hypotheses.formulas.encoder import Encoder, Part, Product
from lossmith.hypotheses.formulas.features import Factor
from lossmith.hypotheses.smooths import Smooth, most_splines
from lossmith.model.problem import encode
from lossmith.model.smooths.setup import Piece, SmoothSetup
from lossmith.solvers.curvature import Curvature
from lossmith.tables.batches import spread_sample
from lossmith.tables.large.partitioned import Surveyed
from lossmith.tables.table import Table

# A smooth grows until one curve would have more coefficients than this (by margins), or all its curves together.
_MOST, _MOST_IN_ALL = {1: 160, 2: 600}, 1_200
# Residuals show a pattern at this many standard deviations, and finer splines explain them at this p-value.
_PATTERN, _EXPLAINED = 4.0, 2e-3
# A margin that uses this share of its freedom is kept smooth by its few splines, rather than by its prior.
_SATURATED = 0.75
_CHECKED_ROWS, _ENCODING, _POOLED = 10_000, 12, 5


def grown(setup: SmoothSetup, point: Array, degrees: Array, is_pinched: bool) -> tuple[tuple[Encoder, ...], list[str]]:
    """The encoders with more splines where they are needed, and notes on the smooths that can have no more.

    With `is_pinched`, monotone curves need them to turn sharply without overshooting.
    """
    problem, curves = setup.whole.problem, dict[tuple[int, Smooth], list[Piece]]()
    for piece in setup.pieces:
        if isinstance(piece.feature, Smooth) and piece.feature.grows:
            curves.setdefault((piece.predictor, piece.feature), []).append(piece)
    if not curves:
        return problem.encoders, []
    saturated = {key: np.any([_saturated(p, degrees) for p in pieces], axis=0) for key, pieces in curves.items()}
    table, scores = _scores(setup, point, any(marks.any() for marks in saturated.values()))
    encoders, notes, has_mean_grown = list(problem.encoders), [], False
    for (k, smooth), pieces in curves.items():
        # What the mean misses shows in every other parameter too, so the mean grows first.
        if k and has_mean_grown:
            break
        times, own = (
            2 ** (saturated[k, smooth] / max(saturated[k, smooth].sum(), 1)),
            sum(degrees[piece.mixed].sum() for piece in pieces),
        )
        is_coarse = times.max() > 1 and _explains(
            smooth.finer(table, times), table, scores[k], own, degrees[setup.owners == k].sum(), setup.layout.compiled
        )
        if not is_coarse:
            times = np.full(len(times), 2 ** (1 / len(times)))
            is_coarse = _pattern(smooth, table, scores[k]) > _PATTERN
        if not (is_coarse or (is_pinched and smooth.direction)):
            continue
        finer, slot = smooth.finer(problem.table, times), setup.hypothesis.used[k]
        if finer.size > _MOST[len(times)] or finer.size * len(pieces) > _MOST_IN_ALL:
            notes += [_note(problem.encoders[slot], smooth)] * bool(is_coarse)
        elif smooth.size < finer.size <= most_splines(problem.table):
            encoders[slot], has_mean_grown = _replaced(encoders[slot], smooth, finer), has_mean_grown or not k
    return tuple(encoders), list(dict.fromkeys(notes))


def _saturated(piece: Piece, degrees: Array) -> Sequence[bool]:
    """For each margin, whether its shapes are hardly shrunk, beside the smoothest shape of the other."""
    shares = []
    for roughness in piece.roughness:
        levels, places = np.unique(roughness, return_inverse=True)
        most = np.zeros(len(levels))
        np.maximum.at(most, places, degrees[piece.mixed])
        shares.append(most[levels > 0].mean())
    return [share > _SATURATED for share in shares]


def _scores(setup: SmoothSetup, point: Array, is_close: bool) -> tuple[Table, dict[int, Array]]:
    """Some rows, with their scores. A fit to many rows is wrong by its own standards long before a few show it."""
    problem, objective = setup.whole.problem, setup.objective
    table = problem.table.sampled if isinstance(problem.table, Surveyed) else problem.table
    stride, raw = table.rows // max(_CHECKED_ROWS, is_close * table.rows // 8), objective.to_raw(point)
    rows = spread_sample(table.rows, stride) if stride > 1 else slice(None)
    # Scoring a row costs far less than encoding it again.
    if table is problem.table and stride <= _ENCODING:
        scores = objective.raw.loss.by_row(raw, 2, objective.raw.batches.first)[1]
        return table.take(rows), {k: each[rows] for k, each in scores.items()}
    table = table.take(rows)
    batch = setup.layout(encode(table, problem.family, problem.inputs, problem.encoders))
    return table, objective.raw.loss.by_row(raw, 2, batch)[1]


def _explains(finer: Smooth, table: Table, scores: Array, own: float, in_all: float, compiled: bool) -> bool:
    """The F test of the scores' regression on finer splines, after `own` of `in_all` degrees have been spent."""
    if finer.size * len(finer.curves("")) > 2 * _MOST_IN_ALL:
        return False
    splines, scores = finer.matrix(table), scores / (np.abs(scores).max() or 1)
    design = Design((splines,), np.arange(splines.shape[1]), table.rows)
    _, sums, gram = cast(
        tuple[float, Array, Array], normal_equations(design, None, scores, None, gram=True, compiled=compiled)
    )
    new = np.count_nonzero(gram.diagonal()) - own
    explained = sums @ Curvature(gram + np.diag(1e-9 * gram.diagonal() + (gram.diagonal() == 0))).solve(sums)
    left, spare = max(scores @ scores - explained, 1e-12), len(scores) - new - in_all
    return bool(min(new, spare) >= 1 and scipy.special.fdtrc(new, spare, explained / new * spare / left) < _EXPLAINED)


def _pattern(smooth: Smooth, table: Table, scores: Array) -> float:
    """By how many standard deviations the sums of scores are too large, in cells a quarter the size of its own."""
    cells, parts = np.zeros(table.rows, np.intp), 4 // len(smooth.margins)
    if isinstance(smooth.by, Factor):
        cells += smooth.by.codes(table)
    elif smooth.by is not None:
        scores = scores * smooth.by.values(table)
    for margin in smooth.margins:
        piece, position = margin.located(margin.inner.values(table))
        cells = cells * parts * (len(margin.knots) + 1) + (parts * (piece + position)).astype(np.intp)
    is_filled = np.bincount(cells) > 0
    counts, sums, squares = (np.bincount(cells, values)[is_filled] for values in (None, scores, scores**2))
    # A few skewed scores misjudge their own variance, so it is pooled with that of the cells around them.
    around = np.ones(2 * _POOLED + 1)
    near, rows = (np.convolve(part, around)[_POOLED:-_POOLED] for part in (squares, counts))
    used = near > 0
    ratios = sums[used] ** 2 / (counts * near / rows)[used]
    return float((ratios - 1).sum() / np.sqrt(2 * max(len(ratios), 1)))


def _replaced(encoder: Encoder, old: Smooth, new: Smooth) -> Encoder:
    return Encoder(
        tuple(
            Product((Part(p.term, new),)) if p.is_penalised and p.parts[0].feature == old else p
            for p in encoder.products
        )
    )


def _note(encoder: Encoder, smooth: Smooth) -> str:
    label = next(part.label for part, _ in encoder.penalised if part.feature == smooth)
    return (
        f"{label} has {smooth.size} splines, the most that it takes by itself, and its residuals still have a "
        "pattern. Give it more with k=, or give a jump or corner a term of its own, such as I(x > 5)."
    )
