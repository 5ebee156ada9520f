"""A table too large for memory, and the survey that lets a sample of it stand in while formulas are learned."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from lossmith.arrays import Array
from lossmith.errors import InputError, unknown
from lossmith.tables.batches import spread_sample
from lossmith.tables.columns import Codes, Column, Labels, Numbers
from lossmith.tables.large.partitions import Partitions, needs_memory
from lossmith.tables.large.parts import Part, as_codes, joined
from lossmith.tables.table import Table

T = TypeVar("T")

MAX_LEVELS = 1_000_000
# A sample is copied a few times on its way to a design.
_SAMPLE_SHARE_OF_BUDGET, _MOST_SAMPLE_CELLS, _LEAST_SAMPLE_ROWS = 1 / 16, 6_000_000, 2_000
# One process works on the sample while the others wait, so it is a small share of many rows.
_ROWS_PER_SAMPLED, _AMPLE_SAMPLE_ROWS = 256, 100_000
_PARTS_PER_WEEDING, _BLOCK_ROWS = 32, 4_096


class Partitioned(Table):
    """Only its names can be used as a table's; whatever wants a whole column is refused.

    `opened` gives the parts with some columns, and about how many rows they have. `budget` is in bytes.
    """

    def __init__(
        self, names: Sequence[str], opened: Callable[[tuple[str, ...]], tuple[Partitions[Part], int]], budget: int
    ) -> None:
        super().__init__(names, 0, self.column)
        self._opened, self.budget = opened, budget
        self._read: dict[tuple[str, ...], tuple[Partitions[Part], int]] = {}

    def column(self, name: str) -> Column:
        raise needs_memory()

    def take(self, rows: Array | slice) -> Table:
        raise needs_memory()

    def with_columns(self, added: Mapping[str, Any]) -> Table:
        raise InputError("With rows that are streamed or on a cluster, an option names a column and is not an array.")

    def parts(self, columns: Iterable[str]) -> tuple[Partitions[Part], int]:
        """Parts that have at least these columns, and about how many rows they have in all."""
        wanted = tuple(dict.fromkeys(columns))
        for name in wanted:
            if name not in self:
                raise unknown("column", name, self.names)
        key = next((read for read in self._read if set(wanted) <= set(read)), wanted)
        if key not in self._read:
            self._read[key] = self._opened(key)
        return self._read[key]

    def filtered(self, keep: Callable[[Part], Array], share: float, columns: Iterable[str] = ()) -> Partitioned:
        """The rows that `keep` marks in each part, going by `columns`. They are about this share of all."""

        def opened(wanted: tuple[str, ...]) -> tuple[Partitions[Part], int]:
            parts, rows = self.parts([*wanted, *columns])
            return parts.map(lambda part: part.take(keep(part))), round(share * rows)

        return Partitioned(self.names, opened, self.budget)

    def survey(self, columns: Sequence[str], usable: Callable[[Part], Usable]) -> Surveyed:
        """One pass that counts the usable rows, samples them, and finds a row for every level and every extreme."""
        parts, rows = self.parts(columns)
        cells = min(self.budget * _SAMPLE_SHARE_OF_BUDGET / 8, _MOST_SAMPLE_CELLS)
        most = max(cells / max(len(columns), 1), _LEAST_SAMPLE_ROWS)
        stride = max(int(rows / min(most, max(rows / _ROWS_PER_SAMPLED, _AMPLE_SAMPLE_ROWS))), 1)
        tally, samples, witnesses = Tally(), list[Part](), list[Part]()
        for counts, sample, extremes in parts.each(functools.partial(_look, usable, columns, stride)):
            tally += counts
            if extremes is not None:
                samples.append(sample)
                witnesses.append(extremes)
                if len(samples) % _PARTS_PER_WEEDING == 0 or extremes.rows > _LEAST_SAMPLE_ROWS:
                    witnesses = _still_needed(witnesses, columns)
        witnesses = _still_needed(witnesses, columns) if witnesses else []
        coded = [name for name in columns if any(isinstance(part.column(name), Codes) for part in samples)]
        return Surveyed(self, parts.map(functools.partial(_usable_rows, usable, coded)), samples, witnesses, tally)


@dataclass(frozen=True)
class Tally:
    """Of the `given` rows, `missing` have a gap (counted by column in `gaps`); `rows` of this `weight` are used."""

    given: int = 0
    missing: int = 0
    gaps: Mapping[str, int] = field(default_factory=dict)
    rows: int = 0
    weight: float = 0.0

    def __add__(self, other: Tally) -> Tally:
        gaps = collections.Counter(self.gaps) + collections.Counter(other.gaps)
        return Tally(
            self.given + other.given,
            self.missing + other.missing,
            dict(gaps),
            self.rows + other.rows,
            self.weight + other.weight,
        )


Usable = tuple[Table, Tally]


class Surveyed(Table):
    """A random sample of the usable rows of `whole`, followed by rows that show every label and every extreme.

    `parts` are all the usable rows. What must be exact over them is learned through `each_part`.
    """

    def __init__(
        self, whole: Partitioned, parts: Partitions[Table], samples: list[Part], witnesses: list[Part], tally: Tally
    ) -> None:
        rows = joined([*samples, *witnesses]) if samples else Table((), 0, str)
        super().__init__(whole.names, rows.rows, rows.column, rows.describe_row)
        self.whole, self.parts, self.tally = whole, parts, tally
        # Where the rows are so few that the sample missed them all, the others have to do.
        self.sampled = self.take(slice(sum(sample.rows for sample in samples) or None))


def gathered(table: Table, columns: Sequence[str]) -> Table:
    """The table or, where it is partitioned, these columns of all its rows in memory, if they fit its budget."""
    parts: Partitions[Any]
    if isinstance(table, Surveyed):
        parts, rows, budget = table.parts, table.tally.rows, table.whole.budget
    elif isinstance(table, Partitioned):
        (parts, rows), budget = (
            table.parts([name for name in columns if name in table] or table.names[:1]),
            table.budget,
        )
    else:
        return table
    if 16 * rows * max(len(columns), 1) > budget:  # the parts, and the same joined
        raise InputError(f"{needs_memory('A result for each row')} For predictions there is fit.write_predictions.")
    return joined(list(parts.each(lambda part: part)))


def each_part(table: Table, function: Callable[[Table], T]) -> Iterable[T]:
    """`function` of the table or, where that stands in for a partitioned one, of each part of that."""
    return table.parts.each(function) if isinstance(table, Surveyed) else [function(table)]


def _usable_rows(usable: Callable[[Part], Usable], coded: Sequence[str], part: Part) -> Table | None:
    if coded:
        part = Part(part.loaded | {name: as_codes(part.loaded[name]) for name in coded}, part.origin, part.places)
    table, _ = usable(part)
    return table if table.rows else None


def _look(usable: Callable[[Part], Usable], columns: Sequence[str], stride: int, part: Part) -> tuple[Tally, Any, Any]:
    table, tally = usable(part)
    if not table.rows:
        return tally, None, None
    return tally, table.take(spread_sample(table.rows, stride)), table.take(_witnesses(table, columns))


def _witnesses(table: Table, columns: Sequence[str]) -> Array:
    rows = [np.zeros(1, np.intp)]
    for name in columns:
        column = table.column(name)
        if isinstance(column, Labels):
            if len(column.levels) > MAX_LEVELS and len(column.present) > MAX_LEVELS:
                raise InputError(
                    f"Column {name!r} has over {MAX_LEVELS:,} levels. If it is an identifier, leave it out."
                )
            first = np.zeros(len(column.levels), np.intp)
            first[column.codes[::-1]] = np.arange(table.rows)[::-1]
            rows.append(first)
        elif isinstance(column, Numbers):
            rows.append(np.array([_first_extreme(column.values, pick) for pick in (np.fmin, np.fmax)]))
    return np.unique(np.concatenate(rows))


def _first_extreme(values: Array, pick: np.ufunc) -> int:
    """Not by argmin, which copies an array that is read-only, as those of pandas and Arrow are."""
    by_block = pick.reduceat(values, np.arange(0, len(values), _BLOCK_ROWS))
    extreme = pick.reduce(by_block)
    start = _BLOCK_ROWS * int((by_block == extreme).argmax())
    return start + int((values[start : start + _BLOCK_ROWS] == extreme).argmax())


def _still_needed(parts: list[Part], columns: Sequence[str]) -> list[Part]:
    """The same parts without the rows that show nothing new. Parts of different types are refused here."""
    needed = np.zeros(sum(part.rows for part in parts), dtype=bool)
    needed[_witnesses(joined(parts), columns)] = True
    masks = np.split(needed, np.cumsum([part.rows for part in parts[:-1]]))
    return [part if mask.all() else part.take(mask) for part, mask in zip(parts, masks, strict=True) if mask.any()]
