"""What a fitted model expects of a file."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from lossmith.hypotheses.formulas.features import Factor, Matches, Plain
from lossmith.model.fitted import Model
from lossmith.records import saved_fields
from lossmith.tables.columns import Level
from lossmith.tables.files.wanted import Wanted


def wanted_by(model: Model, scored: bool = False) -> Wanted:
    """The columns that a model reads, each with the type that it had in training. `scored` rows are observations."""
    parts = list(records_in((model.predictors, model.inputs)))
    levels: dict[str, tuple[Level, ...]] = {part.name: (part.level,) for part in parts if isinstance(part, Matches)}
    levels |= {part.source: part.levels for part in parts if isinstance(part, Factor) and isinstance(part.source, str)}
    plain = {part.name: part for part in parts if isinstance(part, Plain)}
    known = ["offset", *(each.name for each in model.family.predictive.known)]
    predictors = (*model.predictors.columns, *model.inputs.columns(known))
    return Wanted(
        tuple(dict.fromkeys([*model.predictors.columns, *levels, *plain])),
        levels={name: found for name, found in levels.items() if name not in plain},
        numbers=tuple(name for name in predictors if name in plain and not plain[name].is_date),
        predictors=() if scored else predictors,
    )


def records_in(value: Any) -> Iterator[Any]:
    """Every record within `value`, each after those that it holds."""
    if dataclasses.is_dataclass(value):
        for field in saved_fields(value):
            yield from records_in(getattr(value, field.name))
        yield value
    elif isinstance(value, tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from records_in(item)
