"""A constant value for each parameter of a family, from summaries of the response or else by a search."""

from __future__ import annotations

import ast
import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import sympy

from lossmith.algebra import graph
from lossmith.algebra.domains import domain_named
from lossmith.algebra.emit import evaluate, numpy_function
from lossmith.algebra.links import LINKS
from lossmith.algebra.parser import called_name, syntax_tree, translate
from lossmith.algebra.symbolic import lower
from lossmith.arrays import Array
from lossmith.families.family import Family
from lossmith.families.likelihood import Likelihood
from lossmith.families.modifiers.recorded import underlying
from lossmith.families.switches import edge_parameters

_SUMMARIES = ("mean", "sd", "median", "mad", "iqr", "zeros")
_QUARTERS = np.array([0.25, 0.5, 0.75])
# A search scores this many combinations of values on this many rows, and then improves the best few.
_COMBINATIONS, _SEARCH_ROWS, _FINALISTS = 3_000, 200, 4
# Values that suit a shape, the likeliest first.
_PLAIN = (1, 2, 0.5, 5, 0, -1, 0.1, 0.9, 20, 1.5, -0.5, -0.1)
# A plain value is preferred to a better one unless it costs this much a row.
_PLAIN_COST = 0.1
# A skewness or a power often has a level point or a valley at zero, and a share a maximum on each side of a half.
_EITHER_SIDE = {"real": [-1.0, 1.0], "unit": [-2.0, 2.0]}


@dataclass(frozen=True, eq=False)
class Rows:
    """Exact responses, then known values, in the order of a family's `data_symbols`, with the summaries of them."""

    family: Family
    data: tuple[Array, ...]
    weights: Array | None

    @staticmethod
    def standing_for(family: Family, data: Sequence[Array], weights: Array | None) -> Rows:
        """The rows as the family before censoring sees them. Where that is impossible the response is NaN."""
        plain = underlying(family)
        return Rows(plain, (stand_in(family, data), *data[1 : len(plain.data_symbols)]), weights)

    def with_response(self, y: Array) -> Rows:
        return Rows(self.family, (y, *self.data[1:]), self.weights)

    def take(self, chosen: Array) -> Rows:
        weights = None if self.weights is None else self.weights[chosen]
        return Rows(self.family, tuple(values[chosen] for values in self.data), weights)

    def average(self, values: Array) -> Any:
        """Over the last axis."""
        if self.weights is None:
            return values.sum(axis=-1) / len(self.data[0])
        return values @ self.weights / self.weights.sum()

    @cached_property
    def usable(self) -> Rows:
        missing = np.isnan(self.data[0])
        return self.take(~missing) if np.count_nonzero(missing) else self

    @cached_property
    def without_atoms(self) -> Rows:
        if not self.family.atoms:
            return self
        at_atom = np.any([self.data[0] == atom for atom in self.family.atoms], axis=0)
        return self.take(~at_atom) if 0 < np.count_nonzero(at_atom) < len(at_atom) else self

    @cached_property
    def mean(self) -> float:
        return self.without_atoms.average(self.without_atoms.data[0])

    @cached_property
    def sd(self) -> float:
        return np.sqrt(self.without_atoms.average((self.without_atoms.data[0] - self.mean) ** 2))

    @cached_property
    def _quartiles(self) -> Array:
        y = self.without_atoms.data[0]
        return np.interp(_QUARTERS * (len(y) - 1), np.arange(len(y)), np.sort(y))

    @property
    def median(self) -> float:
        return self._quartiles[1]

    @cached_property
    def mad(self) -> float:
        return self.without_atoms.average(np.abs(self.without_atoms.data[0] - self.median))

    @property
    def iqr(self) -> float:
        return self._quartiles[2] - self._quartiles[0] or self.mad

    @property
    def zeros(self) -> float:
        return self.average(self.data[0] == 0)


def stand_in(family: Family, data: Sequence[Array]) -> Array:
    """A value for each row's response: the middle of a censored row's interval, or its finite end."""
    low, high = family.bounds(data)
    if low is high:
        return low
    with np.errstate(all="ignore"):
        y = np.where(high == math.inf, low, np.where(low == -math.inf, high, (low + high) / 2))
    y = np.ceil(y) if family.domain.discrete else y
    return np.where(family.domain.contains(y), y, np.nan)


@np.errstate(all="ignore")
def constant_predictors(likelihood: Likelihood, held: Sequence[float | None], rows: Rows) -> list[float]:
    """A predictor per parameter. They give the rows a likelihood above zero, if any that are tried do."""
    rows, family = rows.usable, rows.family
    if not len(rows.data[0]):
        return [0.0 if value is None else value for value in held]
    stated = [_stated(likelihood, k, rows) if value is None else value for k, value in enumerate(held)]
    open_ = [k for k, value in enumerate(stated) if math.isnan(value)]
    # Only where the support moves with the parameters can sound values rule a row out.
    if not open_ and not edge_parameters(family):
        return stated
    likelihood = Likelihood.shared(family, likelihood.link_names, likelihood.fixed)
    few = _representatives(rows)
    if not open_ and _losses(likelihood, few, np.array([stated]))[0] < math.inf:
        return stated
    return _searched(likelihood, few, rows, stated, open_ or list(likelihood.free))


def further_starts(likelihood: Likelihood, k: int, rows: Rows) -> list[float]:
    """Other values of predictor k from which a different maximum may be reached."""
    parameter = rows.family.parameters[k]
    if parameter.start is None:
        return _EITHER_SIDE.get(parameter.domain, []) if k else []
    if ";" not in parameter.start or not len(rows.usable.data[0]):
        return []
    with np.errstate(all="ignore"):
        found = [_stated(likelihood, k, rows.usable, place) for place in range(1, parameter.start.count(";") + 1)]
    return [value for value in found if not math.isnan(value)]


def _stated(likelihood: Likelihood, k: int, rows: Rows, place: int = 0) -> float:
    """The predictor for a parameter's declared start, or NaN if there is none or it is out of range."""
    if rows.family.parameters[k].start is None:
        return math.nan
    predictor = float(_start_function(rows.family, k, likelihood.link_names[k], place)(rows))
    return predictor if math.isfinite(predictor) else math.nan


@functools.lru_cache(maxsize=1024)
def _start_function(family: Family, k: int, link: str, place: int) -> Callable[[Rows], Any]:
    """It computes only the summaries that the start names."""
    parameter, summaries = family.parameters[k], {name: sympy.Symbol(name, real=True) for name in _SUMMARIES}
    names = summaries | {symbol.name: symbol for symbol in family.data_symbols}
    sources: dict[sympy.Symbol, Callable[[Rows], Any]] = {s: operator.attrgetter(name) for name, s in summaries.items()}
    sources |= {symbol: functools.partial(_column, j) for j, symbol in enumerate(family.data_symbols)}

    def function_of(value: graph.Node) -> Callable[[Rows], Any]:
        inputs = [each for each in graph.in_order([value]) if each.op == "input"]
        function, read = numpy_function([value], inputs), [sources[each.label] for each in inputs]
        return lambda rows: function(*[source(rows) for source in read])[0]

    def resolve(node: ast.expr) -> sympy.Expr | None:
        if not (isinstance(node, ast.Call) and called_name(node) == "average" and len(node.args) == 1):
            return None
        inner = translate(node.args[0], names, resolve)
        if inner.free_symbols.isdisjoint(family.data_symbols):
            return inner
        symbol, by_row = sympy.Symbol(f"`average of {inner}", real=True), function_of(lower(inner))
        sources[symbol] = lambda rows: rows.without_atoms.average(by_row(rows))
        return symbol

    # The link is put on in the graph, where no algebra can lose the sign of a start that is out of range.
    start = lower(translate(syntax_tree(str(parameter.start).split(";")[place]), names, resolve))
    domain, value = domain_named(parameter.domain), sympy.Symbol("value", real=True)
    linked = function_of(graph.substituted(lower(LINKS[link].forward(value)), {lower(value): start}))
    if domain.covers(domain_named(LINKS[link].reaches)) and LINKS[link].unit_free:
        return linked
    plain = function_of(start)
    return lambda rows: linked(rows) if domain.contains(plain(rows)) else math.nan


def _column(index: int, rows: Rows) -> Array:
    return rows.without_atoms.data[index]


def _representatives(rows: Rows) -> Rows:
    """Rows evenly spread over the response's order, both extremes among them."""
    order = np.argsort(rows.data[0], kind="stable")
    return rows.take(order[np.linspace(0, len(order) - 1, min(len(order), _SEARCH_ROWS)).round().astype(int)])


def _losses(likelihood: Likelihood, rows: Rows, points: Array) -> Array:
    """The mean loss at each line of `points`, infinite where it is undefined."""
    values = dict(zip(rows.family.data_symbols, rows.data, strict=True))
    values |= {eta: column[:, None] for eta, column in zip(likelihood.predictors, points.T, strict=True)}
    losses = rows.average(evaluate(likelihood.loss, values))
    return np.where(np.isfinite(losses), losses, math.inf)


def _candidates(rows: Rows) -> Array:
    """Every size that a location, a scale, a rate or a variance is likely to have in the response's units."""
    y, s = rows.without_atoms.data[0], {name: getattr(rows, name) for name in _SUMMARIES}
    # The centre of residuals is rounding error, and at sizes made from that the loss would be no more.
    s |= {name: np.float64(0) for name in ("mean", "median") if y.min() < 0 and abs(s[name]) < s["iqr"] / 1000}
    logs = np.log(y[y > 0])
    sizes = [s["mean"], s["median"], s["sd"], s["iqr"] / 2, s["sd"] ** 2, s["sd"] / s["mean"], s["sd"] ** 2 / s["mean"]]
    sizes += [(s["sd"] / s["mean"]) ** 2, s["sd"] / s["mean"] ** 1.5, s["sd"] ** 2 / s["mean"] ** 3]
    sizes += [logs.std()] if len(logs) else []
    places = [y.min() - s["iqr"] / 4, y.min() * 0.9, y.max() + s["iqr"] / 4, -s["mean"], s["mean"] / s["sd"]]
    places += [logs.mean(), -logs.mean(), np.log(s["sd"]), 2 * np.log(s["sd"])] if len(logs) else [np.log(s["sd"])]
    return np.array([*sizes, *(1 / size for size in sizes), *places])


def _searched(likelihood: Likelihood, few: Rows, rows: Rows, stated: list[float], open_: list[int]) -> list[float]:
    def predictors(k: int, values: Array) -> Array:
        found = likelihood.links[k].to_predictor(
            values[domain_named(rows.family.parameters[k].domain).contains(values)]
        )
        return found[np.isfinite(found)]

    def varied(point: Array, k: int, values: Array) -> tuple[Array, Array]:
        points = np.tile(point, (len(values), 1))
        points[:, k] = values
        return points, _losses(likelihood, few, points)

    plain = {k: predictors(k, np.array(_PLAIN, dtype=float)) for k in open_}
    choices = {k: np.concatenate([plain[k], predictors(k, _candidates(rows))]) for k in open_}
    grid = _combinations(stated, choices)
    finalists = grid[np.argsort(_losses(likelihood, few, grid), kind="stable")[:_FINALISTS]]
    for point in finalists if len(grid) == _COMBINATIONS else ():
        for k in 2 * open_:
            points, losses = varied(point, k, choices[k])
            point[:] = points[np.argmin(losses)]
    losses = _losses(likelihood, few, finalists)
    best, least = finalists[np.argmin(losses)], losses.min()
    # A shape that was given a size in the response's units may lie on a plateau, which Newton would not leave.
    for k in reversed(open_):
        points, losses = varied(best, k, plain[k])
        if likelihood.unit_free[k] and abs(best[k]) > 3 and losses.min(initial=math.inf) < least + _PLAIN_COST:
            best = points[np.argmin(losses)]
    return best.tolist()


def _combinations(stated: list[float], choices: dict[int, Array]) -> Array:
    """Every combination of the choices, or a seeded sample of them, with the other predictors as stated."""
    sizes = [len(values) for values in choices.values()]
    if math.prod(sizes) < _COMBINATIONS:
        picks = np.indices(sizes).reshape(len(sizes), -1)
    else:
        picks = np.random.default_rng(0).integers(sizes, size=(_COMBINATIONS, len(sizes))).T
    grid = np.tile(np.array(stated, dtype=float), (picks.shape[1], 1))
    for (k, values), chosen in zip(choices.items(), picks, strict=True):
        grid[:, k] = values[chosen]
    return grid
