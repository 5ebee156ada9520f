"""A recipe met with a table: rows checked, formulas learned, everything encoded."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from lossmith.arrays import Array
from lossmith.errors import InputError, listed
from lossmith.families.family import Family
from lossmith.families.likelihood import Likelihood
from lossmith.hypotheses.designs.design import Design
from lossmith.hypotheses.formulas.encoder import MAX_COEFFICIENTS, MAX_PENALISED_COEFFICIENTS, Encoder, learn_encoder
from lossmith.hypotheses.formulas.learning import columns_used
from lossmith.hypotheses.formulas.parsing import Terms, responses_of, terms_of
from lossmith.model.inputs import Inputs, learn_responses, learn_sources, source_of
from lossmith.model.recipe import Recipe
from lossmith.model.usable import complete_rows
from lossmith.tables.batches import Batches
from lossmith.tables.large.partitioned import Surveyed
from lossmith.tables.large.partitions import PartitionedBatches
from lossmith.tables.table import Table


@dataclass(frozen=True, eq=False)
class Batch:
    """Encoded rows. `data` follows the family's `data_symbols`, and the offset is added to the first predictor."""

    data: tuple[Array, ...]
    weights: Array | None
    offset: Array | None
    designs: tuple[Design, ...]

    @property
    def rows(self) -> int:
        return len(self.data[0])

    @property
    def weight(self) -> float:
        return float(self.rows if self.weights is None else self.weights.sum())

    def take(self, rows: Array) -> Batch:
        weights, offset = (None if values is None else values[rows] for values in (self.weights, self.offset))
        data = tuple(values[rows] for values in self.data)
        return Batch(data, weights, offset, tuple(design.take(rows) for design in self.designs))


@dataclass(frozen=True, eq=False)
class Problem:
    """Parameter k is predicted from `encoders[slots[k]]`, or is `held[k]`. `table` has only the rows used."""

    recipe: Recipe
    likelihood: Likelihood
    inputs: Inputs
    held: tuple[float | None, ...]
    slots: tuple[int | None, ...]
    encoders: tuple[Encoder, ...]
    batches: Batches[Batch]
    table: Table
    notes: tuple[str, ...]

    @property
    def family(self) -> Family:
        return self.likelihood.family

    @property
    def has_smooths(self) -> bool:
        return any(encoder.penalised for encoder in self.encoders)

    def refuse_smooths(self) -> None:
        if labels := [part.label for encoder in self.encoders for part, _ in encoder.penalised]:
            raise InputError(
                f"{listed(dict.fromkeys(labels))} can be fitted only by `fit`, with its default solver. "
                "Leave that option out, or use bs(x, df=6) or C(group) instead."
            )

    def with_first_columns(self, encoders: Sequence[Encoder]) -> Problem:
        """This problem with encoders that have only the first products of its own."""
        batches = self.batches.map(functools.partial(_first_columns, [len(encoder.names) for encoder in encoders]))
        return dataclasses.replace(self, encoders=tuple(encoders), batches=batches)


def _first_columns(counts: list[int], batch: Batch) -> Batch:
    designs = tuple(design.select(slice(count)) for design, count in zip(batch.designs, counts, strict=True))
    return dataclasses.replace(batch, designs=designs)


def prepare(recipe: Recipe, table: Table) -> Problem:
    responses = responses_of(recipe.formula)
    sources = [source_of(value, table) for value in recipe.sources.values() if isinstance(value, str)]
    named = [name for source in (*responses, *sources) for name in columns_used(source, table)]
    available = tuple(name for name in table.names if name not in named)
    formulas = {recipe.formula, "~ 1", *(value for value in recipe.settings.values() if isinstance(value, str))}
    terms = {formula: terms_of(formula, available) for formula in sorted(formulas)}
    in_terms = [
        name for source in itertools.chain(*itertools.chain(*terms.values())) for name in columns_used(source, table)
    ]
    table, notes = complete_rows(recipe, table, [*named, *in_terms])

    features, family = learn_responses(responses, table, recipe.family)
    inputs = Inputs(tuple(source.text for source in responses), features, learn_sources(recipe.sources, table))
    settings = [recipe.setting(parameter) for parameter in family.parameters]
    distinct = list(dict.fromkeys(terms[setting] for setting in settings if isinstance(setting, str)))
    _refuse_misuse(recipe, family, inputs, distinct)
    limit = MAX_COEFFICIENTS if recipe.methods.get("penalty") in (None, "firth") else MAX_PENALISED_COEFFICIENTS
    encoders = tuple(learn_encoder(each, table, limit) for each in distinct)
    return Problem(
        recipe,
        recipe.likelihood(family),
        inputs,
        tuple(None if isinstance(setting, str) else setting for setting in settings),
        tuple(distinct.index(terms[setting]) if isinstance(setting, str) else None for setting in settings),
        encoders,
        encode_all(table, family, inputs, encoders),
        table,
        notes,
    )


def encode(table: Table, family: Family, inputs: Inputs, encoders: tuple[Encoder, ...]) -> Batch:
    data = (*inputs.response_values(table, family), *inputs.known_values(table, family))
    designs = tuple(encoder.design(table) for encoder in encoders)
    return Batch(data, inputs.weights(table), inputs.offset(table), designs)


def encode_all(table: Table, family: Family, inputs: Inputs, encoders: tuple[Encoder, ...]) -> Batches[Batch]:
    """The rows of the table or, where that is a survey, of all the parts that it stands for."""
    encoded = functools.partial(encode, family=family, inputs=inputs, encoders=encoders)
    if not isinstance(table, Surveyed):
        return Batches([encoded(table)])
    size = (table.tally.rows, table.tally.weight)
    return PartitionedBatches(table.parts.map(encoded), Batches([encoded(table.sampled)]), size)


def _refuse_misuse(recipe: Recipe, family: Family, inputs: Inputs, formulas: list[Terms]) -> None:
    first = family.options[0]
    if "offset" in recipe.sources and (
        first in recipe.settings or sum(p.option == first for p in family.parameters) > 1
    ):
        raise InputError(
            f"An offset needs a single fitted predictor for {first}, which this model lacks. Leave it out."
        )
    if first in recipe.settings and any(terms_of(recipe.formula, ())):
        raise InputError(f"{first} is held at a number, so the main formula can have no terms. Write it as 'y ~ 1'.")
    plain = {source.text for terms in formulas for term in terms for source in term}
    if repeated := plain.intersection(inputs.labels):
        raise InputError(f"The response {listed(repeated)} is also a predictor. Remove it from the right of the ~.")
