"""Small counts, by adding up their probabilities from zero. Each function is NaN in the rows that are not small.

In most families one probability is the last times a ratio of a few factors, which is read off the log-density.
A step then costs about a hundredth of an incomplete beta function.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import sympy

from lossmith.algebra.symbolic import FUNCTIONS
from lossmith.arrays import Array
from lossmith.families.family import Family
from lossmith.families.numerics.discrete import SLACK
from lossmith.families.numerics.members import Members
from lossmith.threads import chunks, over_spans

# From the first count of a block, the CDF with a line per count, and the arguments: what to add to each answer,
# and which are then complete. To a complete answer nothing is added.
Question = Callable[[int, Array, Array], tuple[Array, Array]]

# The rows of a chunk walk together, in blocks of about this many counts in all.
_CHUNK_ROWS, _BLOCK_CELLS = 25_000, 120_000
# Beyond these, a stated CDF and an adaptive sum cost less than the walk.
_BESIDE_A_FORM, _FURTHEST = 128, 1_024
# A smaller probability has lost digits as the exponential of its log.
_LEAST_START = 1e-100
# The CRPS sums squares, so a falling tail adds nothing from here. Without a recurrence a far peak may follow.
_NEGLIGIBLE_TAIL = 1e-5


def cdf(members: Members, y: Array) -> Array:
    """P(Y <= y) for whole numbers `y`."""

    def question(first: int, below: Array, y: Array) -> tuple[Array, Array]:
        place = (y - first).astype(np.intp)
        is_reached = place < len(below)
        return below.take(place * len(y) + np.arange(len(y)), mode="clip") * (is_reached & (place >= 0)), is_reached

    y = np.maximum(y, 0)
    return _walk(members, question, y, y < _reach(members.family))


def quantile(members: Members, level: Array) -> Array:
    def question(_: int, below: Array, level: Array) -> tuple[Array, Array]:
        is_short = below < level
        return is_short.sum(axis=0, dtype=np.uint8), ~is_short[-1]

    is_near = (level > 0) & (level < 1 - 1e-9) & _has_mean_below(members, _reach(members.family))
    return _walk(members, question, level * (1 - SLACK), is_near)


def crps(members: Members, y: Array) -> Array:
    def question(first: int, below: Array, y: Array) -> tuple[Array, Array]:
        counts = np.arange(first, first + len(below), dtype=float)[:, None]
        left = 1 - below[-1]
        is_past = (left < negligible) & (left < 0.9 * (1 - below[0]) + 1e-9) & (y <= counts[-1])
        below -= 1.0 if y.max() <= first else counts >= y
        return np.einsum("ij,ij->j", below, below), is_past

    negligible = _NEGLIGIBLE_TAIL if recurrence_of(members.family) else _NEGLIGIBLE_TAIL / 10
    is_near = (y >= 0) & (y < _FURTHEST) & (y == np.floor(y)) & _has_mean_below(members, _FURTHEST / 8)
    return _walk(members, question, y, is_near)


def _reach(family: Family) -> int:
    return _FURTHEST if family.form("cdf") is None else _BESIDE_A_FORM


def _has_mean_below(members: Members, limit: float) -> Array | bool:
    mean = members.family.form("mean")
    return True if mean is None else members.shared(mean) < limit


@functools.lru_cache(maxsize=256)
def recurrence_of(family: Family) -> tuple[sympy.Expr, sympy.Expr, sympy.Expr] | None:
    """P(0), what the formula of the other counts gives there, and P(y + 1) / P(y) by that formula."""
    y = family.responses[0]
    density = family.log_density.xreplace({sympy.Eq(y, 0): sympy.false, sympy.Ne(y, 0): sympy.true})
    if family.form("lowest") is not None or (ratio := _ratio(density, y)) is None:
        return None
    zero, start = (sympy.exp(each.xreplace({y: sympy.S.Zero})) for each in (family.log_density, density))
    return zero, start, ratio


def _ratio(log: sympy.Expr, y: sympy.Symbol) -> sympy.Expr | None:
    """By what exp(log) is multiplied as y rises by one, if it is made of powers and of gamma functions of y."""
    if not log.has(y):
        return sympy.S.One
    if log.is_polynomial(y) and not log.has(sympy.Piecewise):
        return None if (slope := log.diff(y)).has(y) else sympy.exp(slope)
    factor, rest = log.as_independent(y, as_Add=False)
    if rest.is_Add:
        ratios = [_ratio(term, y) for term in rest.args]
        return None if None in ratios else sympy.Mul(*ratios) ** factor
    if rest.func is sympy.loggamma or (rest.func is FUNCTIONS["log_rising"] and not rest.args[0].has(y)):
        argument = sympy.Add(*rest.args)
        return {1: argument**factor, -1: (argument - 1) ** -factor}.get(argument.diff(y))
    return None


def _walk(members: Members, question: Question, argument: Array, is_near: Array) -> Array:
    answers, argument = np.full(members.rows, np.nan), np.broadcast_to(argument, members.rows)
    near = np.flatnonzero(np.broadcast_to(is_near, members.rows))

    @np.errstate(all="ignore")
    def work(span: slice) -> None:
        for rows in (near[part] for part in chunks(span, _CHUNK_ROWS)):
            answers[rows] = _walk_together(members.take(rows), question, argument[rows])

    over_spans(work, len(near), threaded=len(near) > 4 * _CHUNK_ROWS)
    return answers


def _walk_together(members: Members, question: Question, argument: Array) -> Array:
    """Rows leave as they are answered, and the blocks of those that are left grow longer."""
    answers, rows = np.full(members.rows, np.nan), np.arange(members.rows)
    walk, sums = _Walk(members, 0, np.zeros(members.rows), np.ones(members.rows)), np.zeros(members.rows)
    while (first := walk.reached) < _FURTHEST:
        gain, is_done = question(first, walk.advance(), argument)
        sums += gain
        is_lost = ~np.isfinite(walk.total)
        # Moving the rows that are left costs as much as several steps.
        if np.count_nonzero(leaves := is_done | is_lost) > len(rows) // 3:
            done, going = np.flatnonzero(is_done & ~is_lost), np.flatnonzero(~leaves)
            answers[rows[done]] = sums[done]
            if not len(going):
                break
            walk, rows, argument, sums = walk.take(going), rows[going], argument[going], sums[going]
    return answers


@dataclass(eq=False)
class _Walk:
    """`total` is the probability below the count that is `reached`, and `mass` that of the count before it."""

    members: Members
    reached: int
    total: Array
    mass: Array

    def take(self, rows: Array) -> _Walk:
        return _Walk(self.members.take(rows), self.reached, self.total[rows], self.mass[rows])

    def advance(self) -> Array:
        """The CDF at the next few counts, with a line for each."""
        members, recurrence = self.members, recurrence_of(self.members.family)
        longest = 24 + self.reached if recurrence else 8 + self.reached // 2
        counts = self.reached + np.arange(min(max(_BLOCK_CELLS // members.rows, 8), longest, 128), dtype=float)[:, None]
        if recurrence is None:
            block = self._inside(np.exp(self._at(members.family.log_density, counts)), counts)
        else:
            block = self._by_ratios(*recurrence, counts)
        block[0] += self.total
        self.total, self.reached = _accumulated(np.add, block)[-1].copy(), self.reached + len(block)
        return block

    def _by_ratios(self, zero: sympy.Expr, start: sympy.Expr, ratio: sympy.Expr, counts: Array) -> Array:
        block = self._inside(self._at(ratio, counts - 1), counts)
        if self.reached:
            block[0] *= self.mass
        else:
            block[0] = self.members.evaluate(start)
            block[0, ~(block[0] > _LEAST_START)] = np.nan
        self.mass = _accumulated(np.multiply, block)[-1].copy()
        if not self.reached and zero != start:  # extra zeros and hurdles differ from the formula only there
            block[0] = self.members.evaluate(zero)
        return block

    def _at(self, expression: sympy.Expr, counts: Array) -> Array:
        return self.members.evaluate(expression, {self.members.family.responses[0]: counts})

    def _inside(self, block: Array, counts: Array) -> Array:
        lowest, highest = self.members.ends()
        if np.count_nonzero(outside := (counts < lowest) | (counts > highest)):
            np.copyto(block, 0, where=outside)
        return block


def _accumulated(operation: np.ufunc, block: Array) -> Array:
    """In place, down the lines. NumPy's own way is not vectorised."""
    if block.shape[1] < 128:
        return operation.accumulate(block, out=block)
    for above, line in itertools.pairwise(block):
        operation(above, line, line)
    return block
