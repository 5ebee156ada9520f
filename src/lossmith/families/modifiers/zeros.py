"""Zero inflation and hurdles: each gives a family one more parameter, the probability of a zero of its own."""

from __future__ import annotations

from functools import cached_property

import sympy

from lossmith.algebra.symbolic import FUNCTIONS
from lossmith.errors import InputError
from lossmith.families.family import PROBABILITY, Family, Parameter, parameter
from lossmith.families.modifiers.recorded import Modified, is_ordered, underlying
from lossmith.families.modifiers.tails import log_sf
from lossmith.records import record

_NAMES = ("sigma", "nu", "tau", "xi", "omega")
_WITH_ZERO = {"count": "count", "positive": "nonnegative", "nonnegative": "nonnegative", "unit": "unit_or_zero"}


@record("zeros_family")
class WithZeros(Modified):
    """With the last parameter's probability the response is zero, and otherwise it follows `base`.

    Under a `hurdle` the base family gives no zeros of its own: it is conditioned on being above zero.
    """

    base: Family
    hurdle: bool

    def __post_init__(self) -> None:
        if self.base.support not in _WITH_ZERO or not is_ordered(self.base) or underlying(self.base) != self.base:
            raise InputError(
                f"Extra zeros need a family for counts, positive amounts or proportions, and {self.base} is not "
                "one. For a measurement that is clipped at zero, use censor_below=0."
            )

    @cached_property
    def name(self) -> str:  # type: ignore[override]
        return f"{'hurdle' if self.hurdle else 'zero_inflated'}_{self.base.name}"

    @cached_property
    def about(self) -> str:  # type: ignore[override]
        zero = f"{self.parameters[-1].name} is the probability of"
        if self.hurdle or self._log_own_zero is None:
            return f"Zero or else {self.base.name} above zero; {zero} zero."
        return f"More zeros than {self.base.name} allows; {zero} an extra zero."

    @cached_property
    def support(self) -> str:  # type: ignore[override]
        return _WITH_ZERO[self.base.support]

    @cached_property
    def atoms(self) -> tuple[float, ...]:  # type: ignore[override]
        return () if self.domain.discrete else (0.0,)

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:  # type: ignore[override]
        taken = {p.name for p in self.base.parameters}
        name = next((name for name in _NAMES if name not in taken), f"zero{len(taken)}")
        start = "zeros" if self.hurdle or self._log_own_zero is None else "zeros/2"
        return (*self.base.parameters, parameter(name, "unit", f"min(max({start}, 0.01), 0.99)"))

    @cached_property
    def _log_own_zero(self) -> sympy.Expr | None:
        if not (self.base.domain.discrete or self.base.atoms):
            return None
        return self.base.log_density.xreplace({self.base.responses[0]: sympy.S.Zero})

    @cached_property
    def _log_scale(self) -> sympy.Expr:
        """The log of the factor on the base family's probabilities above zero."""
        kept = sympy.log(1 - self.parameters[-1].symbol)
        own = self._log_own_zero
        return kept - FUNCTIONS["log1mexp"](own) if self.hurdle and own is not None else kept

    def _at_zero(self, zero: sympy.Expr, above: sympy.Expr) -> sympy.Expr:
        y = self.responses[0]
        return sympy.Piecewise((zero, sympy.Eq(y, 0)), (above.xreplace({self.base.responses[0]: y}), True))

    @cached_property
    def log_density(self) -> sympy.Expr:
        zero = sympy.log(self.parameters[-1].symbol)
        if not self.hurdle and self._log_own_zero is not None:
            zero = FUNCTIONS["logsumexp"](zero, self._log_scale + self._log_own_zero)
        return self._at_zero(zero, self._log_scale + self.base.log_density)

    def _form(self, name: str) -> sympy.Expr | None:
        base, scale, extra = self.base, sympy.exp(self._log_scale), self.parameters[-1].symbol
        stated, y = base.form(name), self.responses[0]
        match name:
            case "mean" if stated is not None:
                return scale * stated
            case "variance" if stated is not None and (mean := base.form("mean")) is not None:
                return sympy.Piecewise((scale * (stated + (1 - scale) * mean**2), stated < sympy.oo), (stated, True))
            case "log_sf":
                return self._log_scale + log_sf(base, y)
            case "log_cdf":
                return FUNCTIONS["log1mexp"](self.form("log_sf"))
            case "cdf" if stated is not None and not (self.hurdle and self._log_own_zero is not None):
                return self._at_zero(sympy.exp(self.log_density.xreplace({y: sympy.S.Zero})), extra + scale * stated)
            case "cdf":
                return -FUNCTIONS["expm1"](self.form("log_sf"))
            case "quantile" if stated is not None and self._log_own_zero is None:
                above = stated.xreplace({PROBABILITY: (PROBABILITY - extra) / (1 - extra)})
                return sympy.Piecewise((0, extra >= PROBABILITY), (above, True))
            case "highest":
                return stated
        return None
