"""Which rows a fit uses: those without gaps, and with a weight above zero."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import numpy as np

from lossmith.algebra.domains import domain_named
from lossmith.errors import InputError
from lossmith.model.inputs import Inputs, learn_sources
from lossmith.model.recipe import Recipe
from lossmith.tables.large.partitioned import Partitioned, Surveyed, Tally
from lossmith.tables.table import Table


def complete_rows(recipe: Recipe, table: Table, columns: Sequence[str]) -> tuple[Table, tuple[str, ...]]:
    """The rows that have a value in all these columns and a weight above zero, and a note on the gaps.

    Of a partitioned table this gives the survey.
    """
    columns = list(dict.fromkeys(columns))
    unbounded = [str(recipe.sources[k.name]) for k in recipe.family.known if domain_named(k.domain).allows_infinity]
    usable = functools.partial(_usable, columns, unbounded, recipe.sources.get("weights"))
    if isinstance(table, Partitioned | Surveyed):
        table = (table.whole if isinstance(table, Surveyed) else table).survey(columns, usable)
        tally = table.tally
    else:
        table, tally = usable(table)
    counts = ", ".join(f"{name!r} in {count}" for name, count in list(tally.gaps.items())[:8])
    if not tally.given:
        raise InputError("The table has no rows.")
    if tally.missing == tally.given:
        raise InputError(f"Every row has a missing value ({counts}). Leave out the emptiest columns.")
    if not tally.rows:
        raise InputError(f"The weights ({recipe.sources['weights']!r}) are all zero, so no row counts.")
    notes = (f"Dropped {tally.missing} of {tally.given} rows for missing values ({counts}).",)
    return table, notes if tally.missing else ()


def _usable(
    columns: list[str], unbounded: list[str], weighting: str | float | None, table: Table
) -> tuple[Table, Tally]:
    given = table.rows
    gaps = table.missing(columns, may_be_infinite=unbounded) if given else {}
    if gaps:
        table = table.take(~functools.reduce(operator.or_, gaps.values()))
    missing, weight = given - table.rows, float(table.rows)
    if weighting is not None and table.rows:
        weights = np.asarray(Inputs((), (), learn_sources({"weights": weighting}, table)).weights(table))
        table, weight = table if weights.all() else table.take(weights > 0), float(weights.sum())
    return table, Tally(given, missing, {name: int(mask.sum()) for name, mask in gaps.items()}, table.rows, weight)
