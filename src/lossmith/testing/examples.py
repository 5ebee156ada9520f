"""Members of a family to try a check on."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from lossmith.algebra.domains import domain_named
from lossmith.arrays import Array
from lossmith.errors import unknown
from lossmith.families.family import Family
from lossmith.families.numerics.members import Members, inputs_of
from lossmith.families.numerics.structure import ordinary_values
from lossmith.families.registry import family_named
from lossmith.model.distribution import Distribution

Typical = Mapping[str, float] | None


def example_values(family: Family, at: Typical, rows: int) -> dict[str, Array]:
    """Unremarkable values of the parameters and known values, the same each time."""
    random, names = np.random.default_rng(0), [each.name for each in inputs_of(family)]
    for name in set(at or ()) - set(names):
        raise unknown("parameter", name, names)
    values = {}
    for place, each in enumerate(inputs_of(family)):
        domain, uniform = domain_named(each.domain), random.random(8)[:rows]
        # A later parameter that may be any number is a shape, and far from zero a shape is not ordinary.
        shrink = 0.2 if place and domain.name == "real" else 1
        values[each.name] = shrink * ordinary_values(domain, uniform) + (2 if domain.name == "count" else 0)
    return values | {name: np.full(rows, float(value)) for name, value in (at or {}).items()}


def distribution_at(family: Family, values: Mapping[str, Array]) -> Distribution:
    members, count = Members.at(family, values), len(family.parameters)
    classes = tuple(range(len(family.classes))) if family.support == "classes" else None  # type: ignore[attr-defined]
    return Distribution(members.likelihood, members.values[:count], members.values[count:], members.rows, classes)


def examples(family: str | Family, at: Typical, rows: int = 6) -> Distribution:
    family = family_named(family)
    return distribution_at(family, example_values(family, at, rows))


def require(holds: Array | np.bool | bool, finding: str) -> None:
    """Unlike `assert`, this is not optimised away."""
    if not np.all(holds):
        raise AssertionError(finding)
