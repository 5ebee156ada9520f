"""Holding rows out of `lossmith fit`, to score it."""

import functools
from dataclasses import dataclass
from typing import Annotated, Any

import lossmith as ls
from lossmith.cli.options import given_only, option
from lossmith.errors import InputError, warn


@dataclass
class Holdout:
    test: Annotated[
        float | None, option("Held-out rows", "SHARE", "Keep this share, or count, of rows out of the fit to score it.")
    ] = None
    strata: Annotated[str | None, option("Held-out rows", "COLUMN", "Each of its values keeps its share.")] = None
    group: Annotated[str | None, option("Held-out rows", "COLUMN", "Rows with the same value stay together.")] = None
    time: Annotated[str | None, option("Held-out rows", "COLUMN", "The latest rows are held out.")] = None

    def split(self, table: Any, seed: int | None) -> tuple[Any, Any]:
        from lossmith.tables.large.partitioned import Partitioned
        from lossmith.tables.large.splits import split_parts

        ways = given_only(strata=self.strata, group=self.group, time=self.time)
        if self.test is None:
            if ways:
                raise InputError("--strata, --group and --time say how to hold rows out. Add --test 0.2.")
            return table, None
        size = int(self.test) if self.test > 1 and self.test.is_integer() else self.test
        return (split_parts if isinstance(table, Partitioned) else ls.split)(
            table, size, **ways, **given_only(seed=seed)
        )


def without_new_levels(model: Any, test: Any) -> Any:
    """A rare level may fall wholly among the held-out rows, which is no fault of the user's."""
    from lossmith.tables.large.partitioned import Partitioned

    is_known = functools.partial(_has_known_levels, model.without_rows())
    streamed = isinstance(test, Partitioned)
    parts = test.parts(model.columns_read)[0] if streamed else None
    counts = (
        list(parts.each(lambda part: (part.rows, is_known(part).sum())))
        if parts
        else [(test.rows, is_known(test).sum())]
    )
    rows, known = map(sum, zip(*counts, strict=True))
    if known in (0, rows):
        return test
    warn(f"Left {rows - known:,} of {rows:,} held-out rows out of the scores, for a level that no training row has.")
    return test.filtered(is_known, 1, model.columns_read) if streamed else test.take(is_known(test))


def _has_known_levels(model: Any, table: Any) -> Any:
    import numpy as np

    from lossmith.assess.validation import has_new_level

    known, complete = np.ones(table.rows, dtype=bool), model.complete_rows(table, also=model.columns_read)
    rows = np.flatnonzero(known if complete is None else complete)
    if len(rows):
        known[rows] = ~has_new_level(model, table.take(rows))
    return known
