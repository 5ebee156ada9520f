"""A constant value for each parameter of a family, from summaries of the response or else by a search."""

from __future__ import annotations

import ast
import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import sympy

from lossmith.algebra.domains import domain_named
from lossmith.algebra.emit import evaluate
from lossmith.algebra.parser import called_name, syntax_tree, translate
from lossmith.arrays import Array
from lossmith.families.family import Family
from lossmith.families.likelihood import Likelihood
from lossmith.families.modifiers.recorded import underlying

_SUMMARIES = ("mean", "sd", "median", "mad", "iqr", "zeros")
# A search scores this many combinations of values on this many rows, and then improves the best few.
_COMBINATIONS, _SEARCH_ROWS, _FINALISTS = 3_000, 200, 4
# Values that suit a shape, the likeliest first.
_PLAIN = (1, 2, 0.5, 5, 0, -1, 0.1, 0.9, 20, 1.5, -0.5, -0.1)
# A plain value is preferred to a better one unless it costs this much a row.
_PLAIN_COST = 0.1


@dataclass(frozen=True, eq=False)
class Rows:
    """Exact responses, then known values, in the order of a family's `data_symbols`."""

    family: Family
    data: tuple[Array, ...]
    weights: Array

    @staticmethod
    def standing_for(family: Family, data: Sequence[Array], weights: Array) -> Rows:
        """The rows as the family before censoring sees them. Where that is impossible the response is NaN."""
        plain = underlying(family)
        return Rows(plain, (stand_in(family, data), *data[1 : len(plain.data_symbols)]), weights)

    def with_response(self, y: Array) -> Rows:
        return dataclasses.replace(self, data=(y, *self.data[1:]))

    def take(self, chosen: Array) -> Rows:
        return Rows(self.family, tuple(values[chosen] for values in self.data), self.weights[chosen])

    def average(self, values: Array) -> float:
        return float(values @ self.weights / self.weights.sum() if np.ndim(values) else values)

    @cached_property
    def without_atoms(self) -> Rows:
        if not self.family.atoms:
            return self
        at_atom = np.isin(self.data[0], self.family.atoms)
        return self.take(~at_atom) if at_atom.any() and not at_atom.all() else self

    @cached_property
    def summaries(self) -> dict[str, float]:
        rows, y = self.without_atoms, self.without_atoms.data[0]
        quartiles = np.array([0.25, 0.5, 0.75]) * (len(y) - 1)
        mean, (low, median, high) = rows.average(y), np.interp(quartiles, np.arange(len(y)), np.sort(y))
        mad = rows.average(np.abs(y - median))
        values = (mean, math.sqrt(rows.average((y - mean) ** 2)), median, mad, high - low or mad)
        return dict(zip(_SUMMARIES, (*values, self.average(self.data[0] == 0)), strict=True))


def stand_in(family: Family, data: Sequence[Array]) -> Array:
    """A value for each row's response: the middle of a censored row's interval, or its finite end."""
    low, high = family.bounds(data)
    if low is high:
        return low
    with np.errstate(all="ignore"):
        y = np.where(high == math.inf, low, np.where(low == -math.inf, high, (low + high) / 2))
    y = np.ceil(y) if family.domain.discrete else y
    return np.where(family.domain.contains(y), y, np.nan)


def constant_predictors(likelihood: Likelihood, held: Sequence[float | None], rows: Rows) -> tuple[list[float], bool]:
    """A predictor per parameter, and whether these give the rows a likelihood above zero."""
    likelihood = dataclasses.replace(likelihood, family=rows.family)
    usable = ~np.isnan(rows.data[0])
    if not usable.any():
        return [0.0 if value is None else value for value in held], False
    rows = rows if usable.all() else rows.take(usable)
    with np.errstate(all="ignore"):
        stated = [_stated(likelihood, k, rows) if value is None else value for k, value in enumerate(held)]
        open_ = [k for k, value in enumerate(stated) if math.isnan(value)]
        # Only where the support moves with the parameters can sound values rule a row out.
        if not open_ and not (rows.family.form("highest") or rows.family.form("lowest")):
            return stated, True
        few = _representatives(rows)
        if not open_ and _losses(likelihood, few, np.array([stated]))[0] < math.inf:
            return stated, True
        return _searched(likelihood, few, rows, stated, open_ or list(likelihood.free))


def further_starts(likelihood: Likelihood, k: int, rows: Rows) -> list[float]:
    """Other values of predictor k from which a different maximum may be reached."""
    parameter = rows.family.parameters[k]
    if parameter.start is None:  # a skewness or a power often has a level point or a valley at zero
        return [-1.0, 1.0] if k and parameter.domain == "real" else []
    rows = rows.take(~np.isnan(rows.data[0])) if ";" in parameter.start else rows
    found = (_stated(likelihood, k, rows, place) for place in range(1, parameter.start.count(";") + 1))
    return [value for value in found if not math.isnan(value)] if len(rows.weights) else []


def _stated(likelihood: Likelihood, k: int, rows: Rows, place: int = 0) -> float:
    """The predictor for a parameter's declared start, or NaN if there is none or it is out of range."""
    parameter = rows.family.parameters[k]
    if parameter.start is None:
        return math.nan
    symbols = rows.family.data_symbols
    start, averages = _start_expression(parameter.start.split(";")[place], symbols)
    known = {sympy.Symbol(name, real=True): value for name, value in rows.summaries.items()}
    columns = dict(zip(symbols, rows.without_atoms.data, strict=True))
    for symbol, inner in averages:
        known[symbol] = rows.without_atoms.average(evaluate(inner, known | columns))
    value = evaluate(start, known)
    predictor = float(likelihood.links[k].to_predictor(value))
    return predictor if domain_named(parameter.domain).contains(value) and math.isfinite(predictor) else math.nan


@functools.lru_cache(maxsize=1024)
def _start_expression(
    text: str, symbols: tuple[sympy.Symbol, ...]
) -> tuple[sympy.Expr, list[tuple[sympy.Symbol, sympy.Expr]]]:
    """The start, in the summaries and in a symbol for each average. The averages come innermost first."""
    names = {name: sympy.Symbol(name, real=True) for name in _SUMMARIES} | {s.name: s for s in symbols}
    averages: dict[sympy.Expr, sympy.Symbol] = {}

    def resolve(node: ast.expr) -> sympy.Symbol | None:
        if not (isinstance(node, ast.Call) and called_name(node) == "average" and len(node.args) == 1):
            return None
        inner = translate(node.args[0], names, resolve)
        return averages.setdefault(inner, sympy.Symbol(f"`average{len(averages)}", real=True))

    start = translate(syntax_tree(text), names, resolve)
    return start, [(symbol, inner) for inner, symbol in averages.items()]


def _representatives(rows: Rows) -> Rows:
    """Rows evenly spread over the response's order, both extremes among them."""
    order = np.argsort(rows.data[0], kind="stable")
    return rows.take(order[np.linspace(0, len(order) - 1, min(len(order), _SEARCH_ROWS)).round().astype(int)])


def _losses(likelihood: Likelihood, rows: Rows, points: Array) -> Array:
    """The mean loss at each line of `points`, infinite where it is undefined."""
    values = dict(zip(rows.family.data_symbols, rows.data, strict=True))
    values |= {eta: column[:, None] for eta, column in zip(likelihood.predictors, points.T, strict=True)}
    losses = evaluate(likelihood.loss, values) @ rows.weights / rows.weights.sum()
    return np.where(np.isfinite(losses), losses, math.inf)


def _candidates(rows: Rows) -> Array:
    """Every size that a location, a scale, a rate or a variance is likely to have in the response's units."""
    y, s = rows.without_atoms.data[0], {name: np.float64(value) for name, value in rows.summaries.items()}
    logs = np.log(y[y > 0])
    sizes = [s["mean"], s["median"], s["sd"], s["iqr"] / 2, s["sd"] ** 2, s["sd"] / s["mean"], s["sd"] ** 2 / s["mean"]]
    sizes += [(s["sd"] / s["mean"]) ** 2, s["sd"] / s["mean"] ** 1.5, s["sd"] ** 2 / s["mean"] ** 3]
    sizes += [logs.std()] if len(logs) else []
    places = [y.min() - s["iqr"] / 4, y.min() * 0.9, y.max() + s["iqr"] / 4, -s["mean"], s["mean"] / s["sd"]]
    places += [logs.mean(), -logs.mean(), np.log(s["sd"]), 2 * np.log(s["sd"])] if len(logs) else [np.log(s["sd"])]
    return np.array([*sizes, *(1 / size for size in sizes), *places])


def _searched(
    likelihood: Likelihood, few: Rows, rows: Rows, stated: list[float], open_: list[int]
) -> tuple[list[float], bool]:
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
    return best.tolist(), bool(least < math.inf)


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
