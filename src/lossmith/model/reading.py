"""What a fitted model expects of a file."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from lossmith.hypotheses.features import Factor, Matches, Plain
from lossmith.model.fitted import Model
from lossmith.records import saved_fields
from lossmith.tables.columns import Level
from lossmith.tables.wanted import Wanted


def wanted_by(model: Model, scored: bool = False) -> Wanted:
    """The columns that a model reads, each with the type that it had in training. `scored` rows are observations."""
    parts = list(records_in((model.predictors, model.inputs)))
    levels: dict[str, tuple[Level, ...]] = {part.name: (part.level,) for part in parts if isinstance(part, Matches)}
    levels |= {part.source: part.levels for part in parts if isinstance(part, Factor) and isinstance(part.source, str)}
    numbers = [part.name for part in parts if isinstance(part, Plain)]
    names = dict.fromkeys([*model.predictors.columns, *levels, *numbers])
    factors = {name: known for name, known in levels.items() if name not in numbers}
    predictors = (*model.predictors.columns, *model.inputs.columns(model.inputs.sources))
    dates = tuple(part.name for part in parts if isinstance(part, Plain) and part.is_date)
    return Wanted(tuple(names), levels=factors, dates=dates, predictors=() if scored else predictors)


def records_in(value: Any) -> Iterator[Any]:
    """Every record within `value`, each after those that it holds."""
    if dataclasses.is_dataclass(value):
        for field in saved_fields(value):
            yield from records_in(getattr(value, field.name))
        yield value
    elif isinstance(value, tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from records_in(item)
