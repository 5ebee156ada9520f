"""From the arguments of `compare` to the recipes that it tries, and the rows on which it tries them all."""

from __future__ import annotations

import ast
import functools
import operator
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lossmith.arrays import Array
from lossmith.assess.responses import read_response
from lossmith.errors import InputError, listed, unknown
from lossmith.families.family import Family
from lossmith.families.modifiers.recorded import CENSORING
from lossmith.families.modifiers.zeros import WithZeros
from lossmith.families.registry import family_named
from lossmith.hypotheses.formulas.features import Factor, Scalar
from lossmith.hypotheses.formulas.learning import columns_used, learn
from lossmith.hypotheses.formulas.parsing import Source, Terms, responses_of, terms_of
from lossmith.model.curves.problem import plain_formula
from lossmith.model.inputs import source_of
from lossmith.model.recipe import METHOD_OPTIONS, Recipe, given_name, make_recipe
from lossmith.tables.large.partitioned import Partitioned, Tally
from lossmith.tables.table import Table

# Options that say what was observed. Scores under different ones are scores of different data.
_OF_THE_DATA = ("weights", "trials", *CENSORING)
# A spread fitted to fewer rows of a level than this is mostly noise, and one fitted to a single row is zero.
_ROWS_FOR_A_SPREAD = 10

Options = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Candidate:
    """`spread` is "constant" or "modelled", or empty for a family that has no parameter for it."""

    name: str
    family: str
    spread: str
    recipe: Recipe


@dataclass(frozen=True, eq=False)
class Field:
    """The candidates, and the rows that all of them can use. `dropped` words the rows that were left out.

    Where those rows are not in memory, `sample` has some that are. `columns` are all that the comparison reads.
    """

    candidates: tuple[Candidate, ...]
    table: Table
    sample: Table
    columns: tuple[str, ...]
    dropped: tuple[str, ...]
    notes: tuple[str, ...]


def gather(
    formulas: str | Sequence[str], table: Table, families: Any, options: Options, reserved: Sequence[str]
) -> Field:
    """Every family with every formula. The columns `reserved` make the folds, and are not part of a `.`."""
    formulas = list(formulas) if isinstance(formulas, list | tuple) else [formulas]  # type: ignore[list-item]
    entries = None if families is None else _as_list(families)
    if not formulas or entries == []:
        raise InputError("There is nothing to compare. Give at least one formula and one family.")
    options, table = _arrays_as_columns(options, table)
    written = [{**options, "formula": formula} for formula in formulas]
    written += [{**written[0], **entry} for entry in entries or () if isinstance(entry, Mapping)]
    _refuse_different_data(written)
    named = [name for each in written for source in _named(each, table) for name in columns_used(source, table)]
    available = tuple(name for name in table.names if name not in {*named, *reserved})
    terms = [term for each in written for terms in _all_terms(each, table, available) for term in terms]
    needed = [*named, *(name for term in terms for source in term for name in columns_used(source, table))]
    whole, table, dropped = _complete(table, tuple(dict.fromkeys(needed)), tuple(named), reserved)

    notes: list[str] = []
    if automatic := entries is None:
        reading = read_response(_linear(formulas[0], options, table, available), table, options)
        # A curve is a family's first parameter itself, which for these is not on the scale of the response.
        entries = [f for f in reading.families if "start" not in options or not str(f).endswith("lognormal")]
        notes.append(f"The response was read as {reading.words}. To try other families, name them.")
    candidates = []
    for entry in entries or ():
        exact = isinstance(entry, Mapping)
        own = dict(entry) if exact else {"family": entry}
        for formula in [own["formula"]] if "formula" in own else formulas:
            shown = {"formula": formula} if len({each["formula"] for each in written}) > 1 else {}
            base = _Base(formula, available, table, options, notes)
            candidates += [base.exactly(shown | own)] if exact else base.with_each_spread(shown | own)
    _refuse_unused(options, candidates, automatic)
    return Field(_named_apart(candidates), whole, table, (*needed, *reserved), dropped, tuple(dict.fromkeys(notes)))


@dataclass(frozen=True, eq=False)
class _Base:
    """A formula and the options that all candidates share, from which each family's candidates are made."""

    formula: str
    available: tuple[str, ...]
    table: Table
    options: Options
    notes: list[str]

    def exactly(self, own: Options, remark: str | None = None) -> Candidate:
        """The candidate with the options `own`, which its name lists unless there is a `remark`."""
        own = {"family": "gaussian"} | own
        family, name = family_named(own.pop("family")), own.pop("name", None)
        details = [_detail(option, value) for option, value in own.items()]
        details = details if remark is None else [*details[: "formula" in own], *filter(None, [remark])]
        shared = {k: v for k, v in self.options.items() if k in family.options or not _is_parameter(k, v)}
        options = {k: _spelled_out(v, self.available) if _is_formula(v) else v for k, v in (shared | own).items()}
        options.pop("formula", None)
        formula = self.formula if "start" in options else _spelled_out(self.formula, self.available)
        recipe, arrays = make_recipe(formula, family, options)
        if arrays:
            raise InputError("A candidate's own options cannot be arrays. Put the values in a column, and name it.")
        spread = _spread_option(family)
        setting = recipe.settings.get(spread or "")
        varies = isinstance(setting, str) and any(terms_of(setting, ()))
        kind = "" if spread is None else "modelled" if varies else "constant"
        return Candidate(str(name or ", ".join([family.name, *details])), family.name, kind, recipe)

    def with_each_spread(self, own: Options) -> list[Candidate]:
        """With a constant spread and a modelled one; and, for extra zeros, with their probability modelled."""
        family = family_named(own["family"])
        option = _spread_option(family)
        given = self.options.get(option or "")
        if option is None or not (given is None or _is_formula(given)):
            return [self.exactly(own, "")]
        plain, terms = own | {option: "~ 1"}, terms_of(given, self.available) if given else self._spread_terms()
        zeros = family.options[-1] if isinstance(family, WithZeros) else option
        modelled = dict.fromkeys([option, option if zeros in self.options else zeros]) if any(terms) else {}
        varied = (self.exactly(plain | {each: f"~ {_written(terms)}"}, f"modelled {each}") for each in modelled)
        return [self.exactly(plain, ""), *varied]

    def _spread_terms(self) -> Terms:
        terms = [term for term in terms_of(_linear(self.formula, self.options, self.table, self.available), ()) if term]
        rare = [term for term in terms if _is_rare(term, self.table)]
        if rare:
            self.notes.append(
                f"The modelled spread leaves out {listed(_written((term, ())) for term in rare)}: "
                f"some level has fewer than {_ROWS_FOR_A_SPREAD} of the {self.table.rows:,} rows that were looked at."
            )
        return ((), *(term for term in terms if term not in rare))


def _is_rare(term: tuple[Source, ...], table: Table) -> bool:
    cells = np.zeros(table.rows, dtype=np.int64)
    for feature in (learn(source, table) for source in term):
        if isinstance(feature, Factor):
            cells = np.unique(cells * len(feature.levels) + feature.codes(table), return_inverse=True)[1]
        elif isinstance(feature, Scalar):
            values = feature.values(table)
            if 0 < min((values != end).sum() for end in (values.min(), values.max())) < _ROWS_FOR_A_SPREAD:
                return True
    return bool(np.bincount(cells).min() < _ROWS_FOR_A_SPREAD)


def _spread_option(family: Family) -> str | None:
    free = [p.option for p in family.parameters if p.option in family.options[1:] and p.held is None]
    return "sigma" if "sigma" in free else next(iter(free), None)


def _is_formula(value: Any) -> bool:
    return isinstance(value, str) and "~" in value


def _is_parameter(option: str, value: Any) -> bool:
    """Whether a shared option is one that only some families have, and that the others should go without."""
    return _is_formula(value) or option in ("sigma", "nu", "tau", "quantile")


def _detail(option: str, value: Any) -> str:
    if option == "formula":
        return str(value)
    if option == "link" and isinstance(value, str):
        return f"{value} link"
    if _is_formula(value):
        return f"{option} {value.strip()}"
    if isinstance(value, Mapping):
        return f"{option} for {' and '.join(map(str, value))}"
    return f"{option} = {value}" if isinstance(value, str | int | float) else str(type(value).__name__)


def _as_list(families: Any) -> list[Any]:
    single = isinstance(families, str | Mapping) or not isinstance(families, Iterable)
    return [families] if single else list(families)


def _arrays_as_columns(options: Options, table: Table) -> tuple[Options, Table]:
    options = {name: value for name, value in options.items() if value is not None}
    arrays = {k: v for k, v in options.items() if hasattr(v, "__len__") and not isinstance(v, str | Mapping)}
    arrays = {name: values for name, values in arrays.items() if name not in METHOD_OPTIONS}
    added = {given_name(name): values for name, values in arrays.items()}
    return options | {name: given_name(name) for name in arrays}, table.with_columns(added) if added else table


def _all_terms(options: Options, table: Table, available: tuple[str, ...]) -> list[Terms]:
    others = (value for name, value in options.items() if _is_formula(value) and name not in ("formula", "name"))
    return [terms_of(text, available) for text in (_linear(options["formula"], options, table, available), *others)]


def _linear(formula: str, options: Options, table: Table, available: tuple[str, ...]) -> str:
    """The formula with no `.` in it or, for a curve, the sum of the curve's columns."""
    return plain_formula(formula, options["start"], table) if "start" in options else _spelled_out(formula, available)


def _response(formula: str) -> str:
    return " + ".join(map(_quoted, responses_of(formula)))


def _named(options: Options, table: Table) -> list[Source]:
    """The responses, and whatever else the options read from each row."""
    other = ("formula", "family", "name", "link", *METHOD_OPTIONS)
    texts = [v for k, v in options.items() if isinstance(v, str) and k not in other and not _is_parameter(k, v)]
    return [*responses_of(options["formula"]), *(source_of(text, table) for text in texts)]


def _complete(
    table: Table, needed: tuple[str, ...], unbounded: tuple[str, ...], reserved: Sequence[str]
) -> tuple[Table, Table, tuple[str, ...]]:
    """The rows with a value in every needed column, those or a sample of them in memory, and a note on the rest."""
    usable = functools.partial(_usable, needed, unbounded)
    if isinstance(table, Partitioned):
        surveyed = table.survey([*needed, *(name for name in reserved if name not in needed)], usable)
        tally, sample = surveyed.tally, surveyed.take(slice(None))
        keep = functools.partial(_without_gaps, needed, unbounded)
        whole: Table = table.filtered(keep, tally.rows / tally.given, needed) if tally.missing else table
    else:
        whole, tally = usable(table)
        sample = whole
    if not tally.given:
        raise InputError("The table has no rows.")
    where = f"missing values in {listed(tally.gaps)}"
    if not tally.rows:
        raise InputError(f"Every row has one of the {where}. Leave out the emptiest columns.")
    note = f"Dropped {tally.missing} of {tally.given} rows, for every candidate: {where}."
    return whole, sample, (note,) if tally.missing else ()


def _without_gaps(needed: tuple[str, ...], unbounded: tuple[str, ...], table: Table) -> Array:
    return ~functools.reduce(operator.or_, table.missing(needed, unbounded).values(), np.zeros(table.rows, dtype=bool))


def _usable(needed: tuple[str, ...], unbounded: tuple[str, ...], table: Table) -> tuple[Table, Tally]:
    gaps = {name: int(mask.sum()) for name, mask in table.missing(needed, unbounded).items()}
    usable = table.take(_without_gaps(needed, unbounded, table)) if gaps else table
    return usable, Tally(table.rows, table.rows - usable.rows, gaps, usable.rows)


def _refuse_different_data(written: list[Options]) -> None:
    responses = dict.fromkeys(_response(each["formula"]) for each in written)
    if len(responses) > 1:
        raise InputError(
            f"The formulas have different responses ({listed(responses)}), whose likelihoods are in different units "
            "and cannot be ranked. Keep one response; a family such as lognormal stands for a transformation of it."
        )
    for option in _OF_THE_DATA:
        if any(not np.array_equal(each.get(option), written[0].get(option)) for each in written):  # type: ignore[arg-type]
            raise InputError(f"{option} describes the data, so candidates cannot differ in it. Give it to compare.")


def _refuse_unused(options: Options, candidates: list[Candidate], automatic: bool) -> None:
    taken = {option for candidate in candidates for option in candidate.recipe.family.options}
    for option, value in options.items():
        is_plain = _is_formula(value) and not any(terms_of(value, ("x",)))
        if _is_parameter(option, value) and option not in taken and not (automatic and is_plain):
            raise unknown("parameter of any candidate called", option, sorted(taken))


def _named_apart(candidates: list[Candidate]) -> tuple[Candidate, ...]:
    seen: Counter[str] = Counter()
    apart = []
    for candidate in candidates:
        seen[candidate.name] += 1
        count = seen[candidate.name]
        apart.append(candidate if count == 1 else replace(candidate, name=f"{candidate.name} ({count})"))
    return tuple(apart)


def _spelled_out(formula: str, available: tuple[str, ...]) -> str:
    """The formula with its `.` written as columns, so that it means the same whatever is added to the table."""
    if terms_of(formula, ()) == terms_of(formula, (given_name("any column"),)):
        return formula
    left = "" if formula.lstrip().startswith("~") else _response(formula)
    return f"{left} ~ {_written(terms_of(formula, available))}".lstrip()


def _written(terms: Terms) -> str:
    parts = [":".join(map(_quoted, term)) for term in terms if term]
    return " + ".join(parts if () in terms else ["0", *parts]) or "1"


def _quoted(source: Source) -> str:
    if source.is_name:
        return source.text if source.text.isidentifier() else f"`{source.text}`"
    return source.text if isinstance(source.tree, ast.Call) else f"{{{source.text}}}"
