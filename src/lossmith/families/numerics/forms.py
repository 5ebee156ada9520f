"""Checking a family's closed forms against its density."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass

import numpy as np
import sympy

from lossmith.families.family import PROBABILITY, Family
from lossmith.families.modifiers.recorded import Modified
from lossmith.families.numerics.laws import crps, mean, probability, quantile, variance
from lossmith.families.numerics.members import Members

FORMS = ("mean", "variance", "cdf", "log_cdf", "log_sf", "quantile", "crps")


def form_errors(members: Members) -> dict[str, float]:
    """For each closed form that the family states, its largest relative difference from what the density gives."""
    family = members.family
    bare = dataclasses.replace(members, likelihood=dataclasses.replace(members.likelihood, family=_Bare(family)))
    errors = dict.fromkeys((name for name in FORMS if family.form(name) is not None), 0.0)
    if family.domain.periodic:  # the moments of an angle are not integrals along a line
        errors = {name: 0.0 for name in errors if name not in ("mean", "variance")}
    with np.errstate(all="ignore"):
        spread = quantile(bare, np.asarray(0.9)) - quantile(bare, np.asarray(0.1))
        for level in map(np.asarray, (1e-6, 0.123, 0.6, 1 - 1e-6)):
            y = quantile(bare, level)
            below, above = probability(bare, y), probability(bare, y, above=True)
            expected = {"quantile": y, "cdf": below, "log_cdf": below, "log_sf": above}
            if level == 0.6:
                costly = {"mean": mean, "variance": variance, "crps": functools.partial(crps, y=y)}
                expected |= {name: law(bare) for name, law in costly.items() if name in errors}  # type: ignore[operator]
            for name in errors.keys() & expected.keys():
                found = members.evaluate(family.form(name), {family.responses[0]: y, PROBABILITY: level})
                found, wanted = np.exp(found) if name.startswith("log_") else found, expected[name]
                size = np.abs(wanted) + (spread if name in ("mean", "quantile") else 0)
                # A CRPS that is NaN leaves those parameters to the density.
                same = (found == wanted) | (np.isnan(found) & (np.isnan(wanted) | (name == "crps")))
                errors[name] = np.max(np.where(same, 0, np.abs(found - wanted) / size), initial=errors[name])
    return errors


@dataclass(frozen=True)
class _Bare(Modified):
    """A family that states its density and its ends, and nothing else."""

    base: Family

    @property
    def log_density(self) -> sympy.Expr:
        return self.base.log_density

    def _form(self, name: str) -> sympy.Expr | None:
        return self.base.form(name) if name in ("lowest", "highest") else None
