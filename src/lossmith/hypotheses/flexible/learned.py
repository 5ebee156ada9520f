"""Trained networks and trees as predictors. They are plain arrays, so predicting needs neither JAX nor LightGBM."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from lossmith.arrays import Array
from lossmith.errors import InputError
from lossmith.hypotheses.designs.design import CHUNK_CELLS, Design
from lossmith.hypotheses.formulas.encoder import Encoder
from lossmith.hypotheses.predictors import Predictors
from lossmith.records import record
from lossmith.tables.table import Table
from lossmith.threads import chunks, over_spans

# Walking this many trees, counted over rows, takes NumPy about as long as importing Numba does.
_COMPILED_FROM_WALKS = 5_000_000
_WALKS_AT_ONCE, _ROWS_IN_CACHE = 16_000, 512


@record("scaled_columns")
class Scaled:
    """The columns `used` of an encoder's design, less `center` and over `scale`."""

    encoder: Encoder
    used: Array
    center: Array
    scale: Array

    def __post_init__(self) -> None:
        if not self.used.shape == self.center.shape == self.scale.shape:
            raise InputError("Every column that is used needs one centre and one scale.")

    def pieces(self, design: Design, span: slice) -> Any:
        """Some rows, a chunk at a time: where each lies, and its dense matrix."""
        for rows in chunks(span, max(CHUNK_CELLS // (design.width + 64), 64)):
            yield rows, (design.take(np.arange(rows.start, rows.stop)).dense()[:, self.used] - self.center) / self.scale


class Learner:
    """A function from a matrix of rows to a column per output."""

    def __call__(self, x: Array, rows: int) -> Array:
        """`x` is some of `rows` rows in all."""
        raise NotImplementedError


def forward(layers: Any, x: Any, xp: Any) -> Any:
    """A network's outputs without the last biases, in NumPy or JAX."""
    for weights, biases in layers[:-1]:
        # SiLU is h (1 + tanh h) for h half its argument, which cannot overflow. NumPy does these steps in place.
        half = x @ (0.5 * weights)
        half += 0.5 * biases
        x = xp.tanh(half)
        x += 1
        x *= half
    return x @ layers[-1][0]


@record("network")
class Network(Learner):
    weights: tuple[Array, ...]
    biases: tuple[Array, ...]

    def __call__(self, x: Array, rows: int) -> Array:
        layers, out = list(zip(self.weights, self.biases, strict=True)), np.empty((len(x), len(self.biases[-1])))
        for part in chunks(slice(0, len(x)), _ROWS_IN_CACHE):
            out[part] = forward(layers, x[part], np) + self.biases[-1]
        return out


@dataclass(frozen=True, eq=False)
class Function(Learner):
    """A user's function with its trained weights."""

    function: Any
    weights: Any

    def __call__(self, x: Array, rows: int) -> Array:
        import jax

        with jax.enable_x64(True):
            return np.asarray(self.function(self.weights, x), dtype=float).reshape(len(x), -1)


@record("forest")
class Forest(Learner):
    """Trees whose leaves add to `base`, tree t to output `outputs[t]`. It starts at node `roots[t]`.

    Node n goes to `children[n, 1]` if column `columns[n]` is above `thresholds[n]`, and otherwise to `children[n, 0]`.
    A negative node n is the leaf `values[~n]`.
    """

    base: Array
    roots: Array
    outputs: Array
    columns: Array
    thresholds: Array
    children: Array
    values: Array

    def __post_init__(self) -> None:
        # The compiled walk checks no bounds, and a saved file may be damaged.
        nodes, links = len(self.columns), np.concatenate([self.roots, self.children.ravel()])
        whole = all(part.dtype.kind == "i" for part in (self.roots, self.outputs, self.columns, self.children))
        shaped = self.children.shape == (nodes, 2) and self.thresholds.shape == self.columns.shape == (nodes,)
        shaped &= self.outputs.shape == self.roots.shape and self.values.ndim == self.base.ndim == 1
        if not (
            whole
            and shaped
            and ((-len(self.values) <= links) & (links < nodes)).all()
            and ((self.children < 0) | (self.children > np.arange(nodes)[:, None])).all()
            and ((self.outputs >= 0) & (self.outputs < len(self.base))).all()
            and (self.columns >= 0).all()
        ):
            raise InputError("The trees' nodes do not fit together.")

    def __call__(self, x: Array, rows: int) -> Array:
        if self.columns.max(initial=-1) >= x.shape[1]:
            raise InputError("The trees use a column that the model does not have.")
        with np.errstate(over="ignore"):
            x = np.ascontiguousarray(x, dtype=np.float32)  # as the thresholds were chosen
        out = np.zeros((len(x), len(self.base)))
        # Both ways add the trees in order, and so give the same bits.
        if _is_worth_compiling(rows * len(self.roots)):
            from lossmith.hypotheses.flexible.compiled_trees import add_leaves

            add_leaves(x, self.roots, self.outputs, self.columns, self.thresholds, self.children, self.values, out)
            return out + self.base
        for part in chunks(slice(0, len(x)), _WALKS_AT_ONCE // (len(self.roots) + 1) + 1):
            values = self.values[self._leaves(x[part])]
            for output in np.unique(self.outputs):
                out[part, output] = values[:, self.outputs == output].cumsum(axis=1)[:, -1]
        return out + self.base

    def _leaves(self, x: Array) -> Array:
        """The leaf that each row reaches in each tree."""
        nodes = np.tile(self.roots, len(x))
        walking = np.flatnonzero(nodes >= 0)
        at, firsts = nodes[walking], walking // max(len(self.roots), 1) * x.shape[1]
        while len(walking):
            above = x.take(firsts + self.columns.take(at)) > self.thresholds.take(at)
            nodes[walking] = at = self.children.take(2 * at + above)
            going = np.flatnonzero(at >= 0)
            walking, at, firsts = walking.take(going), at.take(going), firsts.take(going)
        return ~nodes.reshape(len(x), -1)


def _is_worth_compiling(walks: int) -> bool:
    return walks >= _COMPILED_FROM_WALKS or "numba" in sys.modules


@record("learned_predictors")
class LearnedPredictors(Predictors):
    """Predictor k is `start[k] + units[k] *` an output of the learner for the columns `designs[slots[k]]`.

    `members` has, for each member of an ensemble, a learner per design. The members' predictors follow one another,
    as those of a mixture's components do. `about` says what kind of learner they are.
    """

    designs: tuple[Scaled, ...]
    slots: tuple[int | None, ...]
    start: Array
    units: Array
    members: tuple[tuple[Learner, ...], ...]
    about: str

    @cached_property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for scaled in self.designs for name in scaled.encoder.columns))

    def varies(self, k: int) -> bool:
        slot = self.slots[k % len(self.slots)]
        return slot is not None and len(self.designs[slot].used) > 0

    def predict(self, table: Table) -> dict[int, Array]:
        predicted = {}
        for slot, scaled in enumerate(self.designs):
            own = [k for k, used in enumerate(self.slots) if used == slot]
            outputs = self._outputs(slot, scaled.encoder.design(table), len(own))
            for member, lines in enumerate(outputs):
                for k, line in zip(own, lines, strict=True):
                    predicted[member * len(self.slots) + k] = self.start[k] + self.units[k] * line
        return predicted

    def _outputs(self, slot: int, design: Design, count: int) -> Array:
        """By member, output and row; or without the rows, where no column is used."""
        if not len(self.designs[slot].used):
            return np.array([learners[slot](np.zeros((1, 0)), 1)[0] for learners in self.members])
        outputs = np.empty((len(self.members), count, design.rows))

        def fill(span: slice) -> None:
            for rows, x in self.designs[slot].pieces(design, span):
                for member, learners in enumerate(self.members):
                    outputs[member, :, rows] = learners[slot](x, design.rows).T

        over_spans(fill, design.rows)
        return outputs
