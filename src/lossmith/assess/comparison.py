"""The comparison of candidates as a whole: running it, and putting its outcome in words."""

from __future__ import annotations

import math
import textwrap
import warnings
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from lossmith.algebra.notation import printable
from lossmith.assess.candidates import Field
from lossmith.assess.ranking import Ranking, Standing, rank
from lossmith.assess.scores import aligned
from lossmith.assess.streamed import cross_validate_parts
from lossmith.assess.validation import CHECKED_ROWS, Folding, cross_validate
from lossmith.errors import LossmithError, LossmithWarning
from lossmith.families.derivation.to_loss import derive
from lossmith.model.fitted import Model
from lossmith.model.fitting import fit_model
from lossmith.model.progress import progress
from lossmith.tables.large.partitioned import Partitioned

# The fits that people reach for when they have not thought about the noise.
_HABITS = {"gaussian": "Least squares (gaussian, constant sigma)", "poisson": "Plain Poisson regression"}
_NAMELESS = "negative log-likelihood"


@dataclass(frozen=True, eq=False)
class Outcome:
    """`best` is the choice, fitted to all rows. `failures` has the reason for each candidate that was not ranked."""

    ranking: Ranking
    best: Model
    failures: dict[str, str]
    notes: tuple[str, ...]
    method: str
    level: float

    @cached_property
    def table(self) -> pd.DataFrame:
        rows = {
            s.candidate.name: {
                "family": s.candidate.family,
                "spread": s.candidate.spread,
                "loss": _loss_name(s),
                **{name: getattr(s, name) for name in ("nll", "difference", "std_error", "crps", "coverage")},
                "coefficients": s.coefficients,
                "tied": s.tied,
            }
            for s in self.ranking.standings
        }
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis("candidate")

    @cached_property
    def verdict(self) -> str:
        standings, choice = self.ranking.standings, self.ranking.choice
        leader, tied, worse = standings[0], [s for s in standings if s.tied], [s for s in standings if not s.tied]
        sentences = [f"Choose {_called(choice)}."]
        if len(standings) == 1:
            sentences.append(f"It is the only candidate{' that could be fitted' if self.failures else ''}.")
        elif len(tied) == 1:
            sentences.append("It predicts held-out rows clearly better than every other candidate.")
        else:
            others = _series([_called(s) for s in tied if s is not choice])
            alone = sum(s.complexity == choice.complexity for s in tied) == 1
            reason = "it is the simplest of them" if alone else "it scored best of the simplest"
            sentences.append(f"On held-out rows it cannot be told apart from {others}, and {reason}.")
        if choice is not leader:
            sentences.append(f"The top score went to {_called(leader)}, by {_gap(choice)}, which could be chance.")
        if worse:
            opening = "The runner-up" if len(tied) == 1 else "Of those that fall clearly short of the top, the nearest"
            sentences.append(f"{opening} is {_called(worse[0])}, {_behind(worse[0])}.")
        for standing in worse[1:]:
            if standing.candidate.name in _HABITS:
                sentences.append(f"{_HABITS[standing.candidate.name]} is {_behind(standing)}.")
        allowed = 3 * math.sqrt(self.level * (1 - self.level) / min(self.ranking.rows, CHECKED_ROWS))
        if choice.coverage < self.level - max(allowed, 0.02):
            sentences.append(
                f"Even so, its {100 * self.level:g}% intervals hold only {choice.coverage:.0%} of held-out rows, "
                "so no candidate describes these data well."
            )
        return " ".join(sentences)

    def cells(self) -> list[tuple[str, ...]]:
        """The table as text, headings first, without the columns that apply to no candidate."""
        styles = {"nll": ".4f", "difference": ".4f", "std_error": ".4f", "crps": ".5g", "coverage": ".1%"}
        styles = {name: style for name, style in styles.items() if self.table[name].notna().any()}
        rows = [("candidate", *(name.replace("_", " ") for name in styles), "coefficients", "", "loss")]
        for standing, loss in zip(self.ranking.standings, self.table["loss"], strict=True):
            numbers = [_number(getattr(standing, name), style) for name, style in styles.items()]
            mark = "chosen" if standing is self.ranking.choice else "tied" if standing.tied else ""
            brief = _NAMELESS if loss.endswith(_NAMELESS) else loss  # the row already names the family
            rows.append((standing.candidate.name, *numbers, str(standing.coefficients or "-"), mark, brief))
        return rows

    def __str__(self) -> str:
        cells = self.cells()
        remarks = [self.method, *self.notes, *(f"Not ranked: {name}. {why}" for name, why in self.failures.items())]
        table = aligned(cells, words=(0, len(cells[0]) - 2, len(cells[0]) - 1))
        wrapped = (textwrap.fill(printable(remark), 100, subsequent_indent="  ") for remark in remarks)
        return "\n\n".join([textwrap.fill(printable(self.verdict), 100), table, "\n".join(wrapped)])


def run_comparison(field: Field, folding: Folding, level: float) -> Outcome:
    with progress(f"Comparing {len(field.candidates)} candidates"):
        with warnings.catch_warnings():
            # Held-out rows are bound to lie beyond a spline's range, and the like. The final fit gives its own notes.
            warnings.simplefilter("ignore", LossmithWarning)
            validate = cross_validate_parts if isinstance(field.table, Partitioned) else cross_validate
            trials, evidence = validate(field, folding, level)
        while standing := [trial for trial in trials if trial.failure is None]:
            ranking = rank(standing, evidence)
            chosen = next(trial for trial in standing if trial.candidate is ranking.choice.candidate)
            try:
                best = fit_model(chosen.candidate.recipe, field.table)
                break
            except LossmithError as error:
                chosen.failure = error
        else:
            assert trials[0].failure is not None
            raise trials[0].failure
    notes = [*field.dropped, *field.notes]
    if evidence.unscored:
        notes.append(
            f"{evidence.unscored:,} held-out row(s) could not be predicted from the other folds, as when a level is "
            "rare. They are left out of every candidate's score, and kept in the final fit."
        )
    if evidence.checks_are_sampled:
        notes.append(f"CRPS and coverage are from the same {CHECKED_ROWS:,} or so held-out rows for every candidate.")
    method = f"Ranked by the mean negative log-likelihood (nll) of {ranking.rows:,} held-out rows, in {folding}."
    failures = {trial.candidate.name: str(trial.failure) for trial in trials if trial.failure is not None}
    return Outcome(ranking, best, failures, tuple(notes), method, level)


def _loss_name(standing: Standing) -> str:
    """Where a loss with a modelled spread has no name of its own, that of the loss for the first parameter."""
    derivation = standing.model.derivation
    if standing.candidate.spread != "modelled" or not derivation.name.endswith(_NAMELESS):
        return derivation.name
    plain = derive(derivation.family, None, **dict(derivation.held)).name  # type: ignore[arg-type]
    return plain if plain.endswith(_NAMELESS) else f"{plain}, scaled by row"


def _called(standing: Standing) -> str:
    name, _, details = standing.candidate.name.partition(", ")
    return f"{name} ({details})" if details else name


def _series(names: list[str], most: int = 5) -> str:
    names = names if len(names) <= most else [*names[: most - 1], f"{len(names) - most + 1} more"]
    return " or ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _gap(standing: Standing) -> str:
    return f"{standing.difference:.3g} per row (standard error {standing.std_error:.2g})"


def _behind(standing: Standing) -> str:
    return f"behind by {_gap(standing)}" if math.isfinite(standing.nll) else "unable to account for some held-out rows"


def _number(value: float, style: str) -> str:
    return "-" if math.isnan(value) else format(value, ".3g" if style == ".4f" and abs(value) >= 1e4 else style)
