"""Making a problem with smooths ready for a solver.

The rows see banded spline coefficients. The solver sees mixtures of them, in which every prior is a weighted sum of
squares and no curve repeats the intercept; a strength can then be as large as it likes without harm to rounding.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, cast

import numpy as np
import scipy.linalg
import scipy.sparse

from lossmith.arrays import Array
from lossmith.errors import InputError
from lossmith.hypotheses.designs.conditioning import Basis
from lossmith.hypotheses.designs.design import Design
from lossmith.hypotheses.formulas.encoder import MAX_COEFFICIENTS, Encoder
from lossmith.hypotheses.grouped import Grouped
from lossmith.hypotheses.smooths import Groups, Smooth
from lossmith.model.kinks.corners import Corners
from lossmith.model.objective import LikelihoodObjective
from lossmith.model.problem import Batch, Problem, encode_all
from lossmith.model.setup import Setup, mean_gram, set_up
from lossmith.model.smooths.faint import unblurred
from lossmith.model.squares import by_squares
from lossmith.solvers.objective import Evaluation

# The cells of the Hessian between the groups of the largest factor and all other coefficients.
MAX_BORDER_CELLS = 50_000_000
# A constant or a line that earlier columns leave less of than this is among them already.
_REPEATED = 1e-10
# Columns for each entry in a row.
_NARROW = 8


@dataclass(frozen=True, eq=False)
class Piece:
    """A curve or a set of group effects: its `columns` in an encoder, and where its coefficients lie in the vector
    that the rows see (`raw`) and in the solver's (`mixed`). `roughness` has a row for each of its priors."""

    predictor: int
    label: str
    feature: Smooth | Groups
    columns: slice
    raw: slice
    mixed: slice
    roughness: Array


@dataclass(frozen=True, eq=False)
class Mixed:
    """An objective in the solver's coefficients, which `mixing` turns into the shared ones that the rows see.

    With `is_parted`, its Hessian leaves out what joins the main formula's coefficients to the others.
    """

    raw: LikelihoodObjective
    mixing: Any
    is_parted: bool = False
    _last: dict[bytes, Evaluation] = field(default_factory=dict, init=False, repr=False)

    @property
    def rows(self) -> int:
        return self.raw.rows

    @property
    def weight(self) -> float:
        return self.raw.weight

    def to_raw(self, point: Array) -> Array:
        count = self.mixing.shape[1]
        return np.concatenate([self.mixing @ point[:count], point[count:]])

    def reach(self, step: Array) -> float:
        return self.raw.reach(self.to_raw(step))

    def drift(self, step: Array) -> float:
        return self.raw.drift(self.to_raw(step))

    def evaluate(self, point: Array, order: int) -> Evaluation:
        if (known := self._last.get(point.tobytes())) is not None:
            return known
        found = self.raw_evaluation(point, order)
        with np.errstate(all="ignore"):
            gradient = self.pulled_back(found.gradient) if order else found.gradient
            hessian = self.pulled_back(self.pulled_back(found.hessian.T).T) if order == 2 else found.hessian
        mixed = Evaluation(found.value, gradient, np.ascontiguousarray(hessian))
        if order == 2:
            for stale in list(self._last)[:-1]:
                del self._last[stale]
            self._last[point.tobytes()] = mixed
        return mixed

    def raw_evaluation(self, point: Array, order: int) -> Evaluation:
        found = self.raw.evaluate(self.to_raw(point), order)
        if order < 2 or not self.is_parted:
            return found
        hypothesis, parameters = cast(Grouped, self.raw.loss.hypothesis), self.raw.loss.likelihood.family.parameters
        is_main = np.array([p.option == parameters[0].option for p in parameters])
        shared = is_main[list(hypothesis.spans)].repeat([span.stop - span.start for span in hypothesis.spans.values()])
        runs = is_main[[k for k, _ in hypothesis.runs]]
        alike = np.r_[shared, runs.repeat(hypothesis.groups)][:, None] == np.r_[shared, runs]
        return Evaluation(found.value, found.gradient, found.hessian * alike)

    def pulled_back(self, rows: Array) -> Array:
        count = self.mixing.shape[0]
        return np.concatenate([self.mixing.T @ rows[:count], rows[count:]])


@dataclass(frozen=True, eq=False)
class SmoothSetup:
    """`plain` is the setup without the penalised terms, whose coefficients are the solver's `plain_places`.

    `whole` has all terms, in the coefficients that the rows see. `objective` differs from it at any `corners`.
    """

    plain: Setup
    whole: Setup
    objective: Mixed
    pieces: tuple[Piece, ...]
    plain_places: Array
    layout: Layout
    corners: Corners = field(default_factory=Corners)

    @property
    def hypothesis(self) -> Grouped:
        assert isinstance(self.whole.hypothesis, Grouped)
        return self.whole.hypothesis

    @cached_property
    def owners(self) -> Array:
        """The predictor of each of the solver's coefficients."""
        owners = np.empty(len(self.plain_places) + sum(p.roughness.shape[1] for p in self.pieces), np.intp)
        for k, span in self.plain.hypothesis.spans.items():
            owners[self.plain_places[span]] = k
        for piece in self.pieces:
            owners[piece.mixed] = piece.predictor
        return owners

    @cached_property
    def leading(self) -> Array:
        """Which of them belong to the main formula."""
        parameters = self.whole.problem.family.parameters
        return np.array([p.option == parameters[0].option for p in parameters])[self.owners]

    def mixing_of(self, piece: Piece) -> Array:
        """The matrix from the solver's coefficients of a curve to its splines'."""
        part = self.objective.mixing[piece.raw, piece.mixed]
        return part if isinstance(part, np.ndarray) else part.toarray()

    def parted(self) -> SmoothSetup:
        return dataclasses.replace(self, objective=dataclasses.replace(self.objective, is_parted=True))

    @property
    def roughness(self) -> Array:
        rows = []
        for piece in self.pieces:
            rows.append(np.zeros((len(piece.roughness), len(self.owners))))
            rows[-1][:, piece.mixed] = piece.roughness
        return np.concatenate(rows)


@dataclass(frozen=True, eq=False)
class Layout:
    """How encoded rows are rearranged: into `bases`, followed by a design for each (slot, columns) set `apart`."""

    bases: tuple[Basis, ...]
    apart: tuple[tuple[int, slice], ...]
    compiled: bool

    def __call__(self, batch: Batch) -> Batch:
        shared = (
            self._compacted(b.apply(d).select(slice(None))) for b, d in zip(self.bases, batch.designs, strict=True)
        )
        groups = (batch.designs[slot].select(columns) for slot, columns in self.apart)
        return dataclasses.replace(batch, designs=(*shared, *groups))

    def _compacted(self, design: Design) -> Design:
        """NumPy multiplies a narrow dense block sooner than it does banded ones."""
        if self.compiled or design.is_constant or design.size > _NARROW * design.cells_per_row:
            return design.compacted()
        return Design((design.lines.T,), np.arange(design.size), design.rows)


def with_encoders(problem: Problem, encoders: tuple[Encoder, ...]) -> Problem:
    if encoders == problem.encoders:
        return problem
    batches = encode_all(problem.table, problem.family, problem.inputs, encoders)
    return dataclasses.replace(problem, encoders=encoders, batches=batches)


def set_up_smooths(problem: Problem) -> SmoothSetup:
    plain = set_up(problem.with_first_columns([encoder.plain for encoder in problem.encoders]))
    apart = _largest_grouping(problem)
    bases = tuple(
        basis.extended(len(e.names), [span for _, span in e.penalised if (slot, span) not in apart])
        for slot, (e, basis) in enumerate(zip(problem.encoders, plain.bases, strict=True))
    )
    slots, layout = plain.hypothesis.used, Layout(bases, apart, plain.objective.loss.compiled)
    runs = tuple((k, len(bases) + j) for j, (slot, _) in enumerate(apart) for k in slots if slots[k] == slot)
    groups = apart[0][1].stop - apart[0][1].start if apart else 0
    _refuse_size(sum(len(bases[slot].kept) for slot in slots.values()), len(runs) * groups)
    batches, compiled = problem.batches.map(layout), plain.objective.loss.compiled
    grams = tuple(mean_gram(batches, j, compiled, Basis.unchanged(len(b.kept))) for j, b in enumerate(bases))
    is_level = tuple(encoder.is_level[basis.kept] for encoder, basis in zip(problem.encoders, bases, strict=True))
    hypothesis = Grouped(problem.slots, grams, is_level, runs, groups)
    raw = LikelihoodObjective(dataclasses.replace(plain.objective.loss, hypothesis=hypothesis), batches)

    pieces, blocks, places, mixed = [], [], list[int](), 0
    for k, slot in slots.items():
        count = len(plain.bases[slot].kept)
        blocks.append(np.eye(count))
        places.extend(range(mixed, mixed + count))
        mixed += count
        for label, feature, columns, own, mixing, roughness in _mixtures(
            problem.encoders[slot], bases[slot], grams[slot], count
        ):
            start, stop = hypothesis.spans[k].start + own.start, mixed + mixing.shape[1]
            pieces.append(
                Piece(k, label, feature, columns, slice(start, start + len(mixing)), slice(mixed, stop), roughness)
            )
            blocks.append(mixing)
            mixed = stop
    for run, (k, index) in enumerate(runs):
        slot, columns = apart[index - len(bases)]
        part: Any = next(part for part, span in problem.encoders[slot].penalised if span == columns)
        spans = (slice(at + run * groups, at + (run + 1) * groups) for at in (hypothesis.shared, mixed))
        pieces.append(Piece(k, part.label, part.feature, columns, next(spans), next(spans), np.ones((1, groups))))
    mixing = scipy.linalg.block_diag(*blocks)
    is_sparse = len(mixing) >= 200 and 20 * np.count_nonzero(mixing) < mixing.size
    objective = Mixed(by_squares(raw) or unblurred(raw), scipy.sparse.csr_array(mixing) if is_sparse else mixing)
    whole = Setup(problem, bases, raw, raw, np.zeros(raw.size), plain.notes)
    return SmoothSetup(plain, whole, objective, tuple(pieces), np.array(places, np.intp), layout)


def _largest_grouping(problem: Problem) -> tuple[tuple[int, slice], ...]:
    """The slot and columns of each group effect whose factor is the one with most levels."""
    found = [
        (part.feature.factor, slot, span)
        for slot, encoder in enumerate(problem.encoders)
        for part, span in encoder.penalised
        if isinstance(part.feature, Groups)
    ]
    largest = max((factor for factor, _, _ in found), key=lambda factor: len(factor.levels), default=None)
    return tuple((slot, span) for factor, slot, span in found if factor == largest)


def _refuse_size(shared: int, effects: int) -> None:
    if shared > MAX_COEFFICIENTS or shared * effects > MAX_BORDER_CELLS:
        raise InputError(
            f"The model has {effects:,} effects for its largest grouping and {shared:,} other coefficients. The limits "
            f"are {MAX_COEFFICIENTS:,} of the others, and {MAX_BORDER_CELLS:,} for the product. Use fewer terms."
        )


def _mixtures(
    encoder: Encoder, basis: Basis, gram: Array, plain: int
) -> Iterator[tuple[str, Smooth | Groups, slice, slice, Array, Array]]:
    """Each curve and grouping: label, feature, columns in the encoder and in the basis, mixtures and roughness."""
    free, start = _Independent(gram, plain), plain
    for part, span in encoder.penalised:
        feature, count = part.feature, span.stop - span.start
        if isinstance(feature, Groups) and span.start in basis.kept:
            yield part.label, feature, span, slice(start, start + count), np.eye(count), np.ones((1, count))
            start += count
        elif isinstance(feature, Smooth):
            (shapes, roughness), size = feature.shapes, feature.size
            for first, label in zip(range(span.start, span.stop, size), feature.curves(part.label), strict=True):
                own = slice(start, start + size)
                kept = [j for j in range(size) if roughness[:, j].any() or free.admits(own, shapes[:, j])]
                # Splines add up to 1, so every shape but the constant can be given a mean of zero over the rows.
                totals, centred = gram[own, own].sum(axis=0), shapes.copy()
                centred[:, 1:] -= totals @ shapes[:, 1:] / (totals.sum() or 1)
                yield label, feature, slice(first, first + size), own, centred[:, kept], roughness[:, kept]
                start += size


class _Independent:
    """The columns without a prior so far, made orthonormal. A curve keeps its constant and line if they are new."""

    def __init__(self, gram: Array, plain: int) -> None:
        self.gram, self.frame = gram, np.zeros((len(gram), plain))
        sizes = np.sqrt(gram.diagonal()[:plain])
        factor = np.linalg.cholesky(gram[:plain, :plain] / sizes / sizes[:, None])
        self.frame[:plain] = np.linalg.inv(factor).T / sizes[:, None]

    def admits(self, own: slice, shape: Array) -> bool:
        column = np.zeros(len(self.gram))
        column[own] = shape
        whole = np.abs(shape).max() ** 2 * self.gram[own, own].sum()
        for _ in range(2):
            column -= self.frame @ (self.gram @ column @ self.frame)
        left = column @ self.gram @ column
        if left > _REPEATED * whole:
            self.frame = np.c_[self.frame, column / np.sqrt(left)]
        return bool(left > _REPEATED * whole)
