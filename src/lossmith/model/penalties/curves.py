"""Smooths and group effects beside a penalty. That falls on the plain columns, while they keep priors of their own."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from lossmith.arrays import Array
from lossmith.errors import ConvergenceError, InputError
from lossmith.hypotheses.additive import GroupTerm, Term
from lossmith.hypotheses.designs.design import Design
from lossmith.hypotheses.formulas.encoder import Encoder
from lossmith.hypotheses.linear import LinearPredictors
from lossmith.hypotheses.smooths import Groups, Smooth
from lossmith.model.fitted import Model
from lossmith.model.problem import Batch, Problem
from lossmith.model.smooths.fitting import Chosen, choose_smoothness
from lossmith.model.smooths.setup import with_encoders

# Smoothness is chosen beside the plain columns if each has this many rows, and they are no more than this.
_ROWS_PER_COLUMN, _MOST_BESIDE = 5, 500
# Here group effects are in a dense Hessian.
MAX_EFFECTS = 2_000


@dataclass(frozen=True, eq=False)
class Curve:
    """A term's `columns` in its encoder, times `mixing` unless they are groups, have a prior of this `precision`."""

    label: str
    columns: slice
    mixing: Array | None
    precision: Array


@dataclass(frozen=True, eq=False)
class Curves:
    """`problem` has the final splines, and `terms` are by predictor. They were chosen at this `log_scale`, if any."""

    problem: Problem
    terms: dict[int, list[Curve]]
    log_scale: float
    notes: list[str]

    @property
    def mixed(self) -> Problem:
        """The problem whose designs have the plain columns, and then a column for each entry of a precision."""
        users = map(self.problem.slots.index, range(len(self.problem.encoders)))
        by_slot = [(self.plain(k), self.terms[k]) for k in users]
        return dataclasses.replace(self.problem, batches=self.problem.batches.map(functools.partial(_mixed, by_slot)))

    @property
    def has_groups(self) -> bool:
        return any(term.mixing is None for terms in self.terms.values() for term in terms)

    def plain(self, k: int) -> int:
        """How many of a predictor's columns are plain."""
        return len(self.problem.encoders[cast(int, self.problem.slots[k])].plain.names)

    def precision(self, k: int) -> Array:
        return np.concatenate([np.zeros(0), *(term.precision for term in self.terms[k])])

    def _parts(self, k: int, whole: Array) -> list[Array]:
        ends = np.cumsum([self.plain(k), *(len(term.precision) for term in self.terms[k])])
        return np.split(whole, ends[:-1])

    def values(self, k: int, coefficients: Array) -> Array:
        """Coefficients of the mixed columns as those of the encoder's."""
        plain, *parts = self._parts(k, coefficients)
        own = (part if t.mixing is None else t.mixing @ part for t, part in zip(self.terms[k], parts, strict=True))
        return np.concatenate([plain, *own])

    def described(self, k: int, freedom: Array) -> list[Term]:
        terms = list[Term]()
        for term, part in zip(self.terms[k], self._parts(k, freedom)[1:], strict=True):
            used, span = max(float(part.sum()), 0), term.columns
            basics = (k, term.label, span.start, span.stop, used, len(part), math.nan, math.nan)
            if term.mixing is None:
                terms.append(
                    GroupTerm(*basics, float(term.precision[0]) ** -0.5, np.full(len(part), np.nan), 0, None, 0)
                )
            else:
                terms.append(Term(*basics))
        return terms


def _mixed(by_slot: list[tuple[int, list[Curve]]], batch: Batch) -> Batch:
    designs = []
    for (plain, terms), design in zip(by_slot, batch.designs, strict=True):
        first = design.select(slice(plain))
        blocks: list[Any] = [*first.blocks]
        for term in terms:
            own = design.select(term.columns)
            blocks.append(own.blocks[0] if term.mixing is None else own @ term.mixing)
        width = sum(block.shape[1] for block in blocks)
        designs.append(Design(tuple(blocks), np.r_[first.columns, first.width : width], design.rows))
    return dataclasses.replace(batch, designs=tuple(designs))


def curves_of(problem: Problem, first: Model | None = None) -> Curves:
    """With a `first` penalised fit, smoothness is chosen beside the plain terms that it kept."""
    features = [(part.feature, span) for encoder in problem.encoders for part, span in encoder.penalised]
    if any(isinstance(feature, Smooth) and feature.direction for feature, _ in features):
        raise InputError("A monotone smooth cannot stand beside a penalty. Leave out monotone, or the penalty.")
    if (effects := sum(s.stop - s.start for feature, s in features if isinstance(feature, Groups))) > MAX_EFFECTS:
        raise InputError(
            f"Beside a penalty re() can have {MAX_EFFECTS:,} groups, and has {effects:,}. Leave out the penalty, "
            "or write the groups as a factor, which the penalty then shrinks."
        )
    chosen = _chosen(problem if first is None else with_encoders(problem, _kept(first)))
    setup, precision = chosen.setup, chosen.mode.posterior.precision
    # Under a kinked loss, smoothness is chosen on rows that have been weighted down.
    precision = precision * (setup.whole.objective.weight / setup.objective.weight)
    inner = setup.whole.problem.encoders
    encoders = tuple(
        Encoder((*encoder.plain.products, *other.products[len(other.plain.products) :]))
        for encoder, other in zip(problem.encoders, inner, strict=True)
    )
    terms: dict[int, list[Curve]] = {k: [] for k in setup.hypothesis.used}
    for piece in sorted(setup.pieces, key=lambda piece: piece.columns.start):
        slot = setup.hypothesis.used[piece.predictor]
        shift = len(encoders[slot].names) - len(inner[slot].names)
        columns = slice(piece.columns.start + shift, piece.columns.stop + shift)
        mixing = None if isinstance(piece.feature, Groups) else setup.mixing_of(piece)
        terms[piece.predictor].append(Curve(piece.label, columns, mixing, precision[piece.mixed]))
    scale = setup.objective.to_raw(chosen.mode.solution.point)[setup.hypothesis.spans.get(1, slice(0))]
    return Curves(with_encoders(problem, encoders), terms, float(scale[:1].sum()), chosen.notes)


def _kept(model: Model) -> tuple[Encoder, ...]:
    predictors, encoders = cast(LinearPredictors, model.predictors), []
    for slot, encoder in enumerate(predictors.encoders):
        sharing = (values for values, own in zip(predictors.values, predictors.slots, strict=True) if own == slot)
        used = np.array(list(sharing)).any(axis=0)
        parts = np.split(used, np.cumsum([product.size for product in encoder.products]))
        kept = (
            p for p, part in zip(encoder.products, parts, strict=False) if part.any() or p.is_penalised or not p.parts
        )
        encoders.append(Encoder(tuple(kept)))
    return tuple(encoders)


def is_wide(problem: Problem) -> bool:
    plain = sum(len(problem.encoders[slot].plain.names) for slot in problem.slots if slot is not None)
    return plain > min(problem.batches.rows / _ROWS_PER_COLUMN, _MOST_BESIDE)


def _chosen(problem: Problem) -> Chosen:
    """The smoothness of the fit without the penalty or, where there is none to be had, without the plain columns."""
    if not is_wide(problem):
        with contextlib.suppress(ConvergenceError):
            if isinstance(found := choose_smoothness(problem), Chosen):
                return found
    alone = (Encoder(tuple(p for p in e.products if p.is_penalised or not p.parts)) for e in problem.encoders)
    if not isinstance(found := choose_smoothness(with_encoders(problem, tuple(alone))), Chosen):
        raise InputError("The smooths fit the response exactly, and leave nothing to penalise. Leave out the penalty.")
    return found
