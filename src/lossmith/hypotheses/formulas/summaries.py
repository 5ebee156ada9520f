"""What a formula learns from all the rows, exactly, whether they are in memory or partitioned."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import numpy as np

from lossmith.arrays import Array
from lossmith.hypotheses.formulas.features import Plain, Scalar, labels_of
from lossmith.tables.columns import Labels, Level
from lossmith.tables.large.partitioned import Surveyed, each_part
from lossmith.tables.table import Table

_MOST_DISTINCT, _SELECTED = 50_000, 2_000
# A prime, so that round values do not lie on the cuts, where rounding would choose their side.
_CELLS = 20_011


def row_count(table: Table) -> int:
    return table.tally.rows if isinstance(table, Surveyed) else table.rows


def sum_of(table: Table, x: Scalar, function: Callable[[Array], float]) -> float:
    """The sum of `function`, which sums something over the values that it is given."""
    return float(sum(each_part(table, lambda part: function(x.values(part)))))


def extent(table: Table, x: Scalar) -> tuple[float, float]:
    def of(part: Table) -> tuple[float, float]:
        return (values := x.values(part)).min(), values.max()

    # A survey has the rows at both ends of every column.
    ends = np.array([of(table)] if isinstance(x, Plain) else list(each_part(table, of)))
    return float(ends.min()), float(ends.max())


def distinct_values(table: Table, x: Scalar) -> Array:
    """The values in order, without repeats. Of very many, a selection that neither units nor partitioning change."""
    found = np.zeros(0)
    for values in each_part(table, lambda part: np.unique(x.values(part))[: _MOST_DISTINCT + 1]):
        found = np.union1d(found, values)[: _MOST_DISTINCT + 1] if len(found) else values
    if len(found) <= _MOST_DISTINCT:
        return found + 0.0  # and so no minus zero
    (low, high), rows = extent(table, x), row_count(table)
    ranks, cuts = np.linspace(0, rows - 1, _SELECTED).astype(np.int64), np.linspace(low, high, _CELLS + 1)
    return np.union1d(_order_statistics(table, x.values, ranks, cuts, rows // _SELECTED), [high]) + 0.0


def levels_present(table: Table, source: str | Scalar) -> tuple[Level, ...]:
    present = labels_of(table, source).present
    # A survey has a row for every label, but not for every number.
    if not isinstance(table, Surveyed) or (isinstance(source, str) and isinstance(table.column(source), Labels)):
        return present
    found: set[Level] = set()
    for levels in each_part(table, lambda part: labels_of(part, source).present):
        found.update(levels)
    return tuple(sorted(map(type(present[0]), found)))


def quantiles(table: Table, x: Scalar, shares: Array, low: float, high: float) -> Array:
    """NumPy's default quantiles of the values, clipped to `low` and `high`."""

    def values(part: Table) -> Array:
        return np.clip(x.values(part), low, high)

    if not isinstance(table, Surveyed):
        return np.quantile(values(table), shares)
    places = shares * (row_count(table) - 1)
    ranks = np.concatenate([np.floor(places), np.ceil(places)]).astype(np.int64)
    cuts = np.quantile(values(table), np.linspace(0, 1, 1001))
    below, above = np.split(_order_statistics(table, values, ranks, cuts), 2)
    return below + (above - below) * (places - np.floor(places))


def _order_statistics(
    table: Table, values: Callable[[Table], Array], ranks: Array, cuts: Array, slack: int = 0
) -> Array:
    """Narrow a bracket around each rank by counting, until it holds one distinct value or at most `slack` rows.

    The first brackets lie between the `cuts`, and each round is one pass.
    """
    cuts = np.unique(np.r_[-np.inf, cuts, np.inf])

    def tally(part: Table) -> tuple[Array, Array, Array]:
        ordered = np.r_[np.sort(values(part)), np.inf, -np.inf]
        starts = np.searchsorted(ordered[:-2], cuts)
        counts = np.diff(starts)
        return counts, ordered[np.where(counts, starts[:-1], -2)], ordered[np.where(counts, starts[1:] - 1, -1)]

    while True:
        counts, least, most = np.zeros(len(cuts) - 1, np.int64), np.array(np.inf), np.array(-np.inf)
        for found in each_part(table, tally):
            counts, least, most = counts + found[0], np.minimum(least, found[1]), np.maximum(most, found[2])
        bins = np.searchsorted(counts.cumsum(), ranks, side="right")
        if ((least[bins] == most[bins]) | (counts[bins] <= slack)).all():
            return least[bins]
        finer = (np.linspace(least[k], most[k], max(200_000 // len(ranks), 100)) for k in set(bins))
        cuts = np.unique(np.r_[-np.inf, *itertools.chain(finer, [np.nextafter(most[bins], np.inf)]), np.inf])
