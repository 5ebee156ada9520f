"""From a family to the loss that it implies."""

from __future__ import annotations

from collections.abc import Sequence

import sympy

from lossmith.families.family import Family


def implied_loss(family: Family, estimate: Sequence[str]) -> sympy.Expr:
    """The negative log-density without the terms and the positive factor that do not involve `estimate`."""
    symbols = [p.symbol for p in family.parameters if p.name in estimate]
    _, loss = sympy.expand_log(-family.log_density).as_independent(*symbols, as_Add=True)
    factor, rest = loss.as_independent(*symbols, as_Add=False)
    return rest if factor.is_positive else loss
