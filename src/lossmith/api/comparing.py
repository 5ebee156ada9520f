"""`compare` and its result."""

from __future__ import annotations

import difflib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

from lossmith.api.fitting import announced
from lossmith.assess.candidates import gather
from lossmith.assess.comparison import Outcome, run_comparison
from lossmith.assess.scores import finite
from lossmith.assess.validation import Folding
from lossmith.errors import InputError, unknown, warn
from lossmith.families.family import Family
from lossmith.model.inference.propagation import checked_level
from lossmith.tables.files.wanted import named_in
from lossmith.tables.opening import as_table

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Comparison:
    """Candidates ranked on held-out rows. `best` is the one that the `verdict` chooses, fitted to all rows."""

    def __init__(self, outcome: Outcome) -> None:
        self._outcome = outcome
        self.best = announced(outcome.best)

    @property
    def table(self) -> pd.DataFrame:
        """A row per candidate, from the lowest `nll` up. Those that are `tied` cannot be told from the first."""
        return self._outcome.table.copy()

    @property
    def verdict(self) -> str:
        return self._outcome.verdict

    @property
    def failures(self) -> dict[str, str]:
        """The reason for each candidate that could not be fitted."""
        return self._outcome.failures

    @property
    def notes(self) -> tuple[str, ...]:
        return self._outcome.notes

    def plot(self, ax: Any = None) -> Axes:
        """Each candidate's held-out loss above the best, with two standard errors to either side."""
        from lossmith.assess.plots import canvas, losses

        ranking = self._outcome.ranking
        return losses.comparison(canvas.panels(ax, size=losses.comparison_size(ranking))[0], ranking)

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained web page: the verdict, the ranking, and the report of `best`."""
        from lossmith.assess.report import write_report

        write_report(path, self.best.model, self.best._fitted_rows(), outcome=self._outcome)

    def as_dict(self) -> dict[str, Any]:
        """All but the fit, ready for JSON."""
        rows = self.table.reset_index().to_dict("records")
        return {
            "verdict": self.verdict,
            "best": self._outcome.ranking.choice.candidate.name,
            "table": [{name: finite(value) for name, value in row.items()} for row in rows],
            "failures": self.failures,
            "notes": [self._outcome.method, *self.notes],
        }

    def __repr__(self) -> str:
        return str(self._outcome)


def compare(
    formula: str | Sequence[str],
    table: Any,
    families: Iterable[str | Family | Mapping[str, Any]] | None = None,
    *,
    folds: int = 5,
    group: str | None = None,
    time: str | None = None,
    seed: int | None = 0,
    level: float = 0.9,
    **options: Any,
) -> Comparison:
    """Find which noise the data have: rank families by their cross-validated negative log-likelihood.

    Without `families`, those that suit the response are tried. Each is tried with every `formula`, with a constant
    spread and with one that follows the formula's terms, or the terms that `sigma="~ ..."` gives. The probability of
    extra zeros is tried with those terms too. A dict among `families` is one exact candidate: arguments of `fit`, and
    if wanted a `name`.

    The folds keep rows with the same `group` together, or follow the column `time`, so that only the past predicts
    the future. `level` is that of the intervals whose coverage is given. Other options are those of `fit`.
    """
    if "family" in options:
        raise InputError("compare tries several families. Give them as a list: families=[...].")
    for name in options:
        if near := difflib.get_close_matches(name, ("families", "folds", "group", "time", "seed", "level"), 1, 0.8):
            raise unknown("option called", name, near)
    level = checked_level(level)
    if options.keys() & {"hypothesis", "solver"}:
        options["seed"] = seed
    families = list(families) if isinstance(families, Iterator) else families
    rows = as_table(table, named_in(formula, options, group, time, families))
    field = gather(formula, rows, families, options, [n for n in (group, time) if isinstance(n, str)])
    for note in field.dropped:
        warn(note)
    return Comparison(run_comparison(field, Folding(folds, group, time, seed), level))
