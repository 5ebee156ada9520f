"""Censoring and truncation: each takes a family and gives the family of what was recorded."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property

import numpy as np
import sympy

from lossmith.algebra.symbolic import FUNCTIONS
from lossmith.arrays import Array
from lossmith.errors import InputError
from lossmith.families.family import Family, Known, Parameter, Requirement
from lossmith.families.modifiers.tails import log_between, log_cdf, log_sf
from lossmith.records import record

CENSORING = ("event", "censor_below", "censor_above", "upper")
TRUNCATION = ("truncate_below", "truncate_above")


class Modified(Family):
    """A family made from `base`, and the same as that in whatever it does not override."""

    base: Family
    added: tuple[str, ...] = ()

    @cached_property
    def name(self) -> str:  # type: ignore[override]
        return self.base.name

    @cached_property
    def support(self) -> str:  # type: ignore[override]
        return self.base.support

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:  # type: ignore[override]
        return self.base.parameters

    @cached_property
    def atoms(self) -> tuple[float, ...]:  # type: ignore[override]
        return self.base.atoms

    @cached_property
    def known(self) -> tuple[Known, ...]:  # type: ignore[override]
        return (*self.base.known, *(Known(name, "binary" if name == "event" else "bound") for name in self.added))

    @cached_property
    def _symbols(self) -> dict[str, sympy.Symbol]:
        return {known.name: known.symbol for known in self.known if known.name in self.added}

    def _split(self, data: Sequence[Array]) -> tuple[Sequence[Array], dict[str, Array]]:
        """The base family's data, and the added values by name."""
        count = len(self.base.data_symbols)
        return data[:count], dict(zip(self.added, data[count:], strict=True))

    def __repr__(self) -> str:
        return f"<family {self}({', '.join(p.name for p in self.parameters)})>"


@record("truncated_family")
class Truncated(Modified):
    """Only rows with truncate_below < Y <= truncate_above could be seen."""

    base: Family
    added: tuple[str, ...]

    @cached_property
    def about(self) -> str:  # type: ignore[override]
        return f"{self.base.about} Conditioned on lying within the truncation points.".strip()

    @cached_property
    def _ends(self) -> tuple[sympy.Symbol | None, sympy.Symbol | None]:
        return self._symbols.get("truncate_below"), self._symbols.get("truncate_above")

    def _log_mass(self, low: sympy.Expr | None, high: sympy.Expr | None) -> sympy.Expr:
        if low is not None and high is not None:
            return log_between(self.base, low, high)
        return log_cdf(self.base, high) if low is None else log_sf(self.base, low)

    @cached_property
    def _log_seen(self) -> sympy.Expr:
        low, high = self._ends
        if high is None and low is not None and self.domain.discrete:  # the usual case needs no series
            not_zero = FUNCTIONS["log1mexp"](self.base.log_density.xreplace({self.responses[0]: sympy.S.Zero}))
            return sympy.Piecewise((not_zero, sympy.Eq(low, 0)), (self._log_mass(low, high), True))
        return self._log_mass(low, high)

    def _within(self, before: sympy.Expr, inside: sympy.Expr, beyond: sympy.Expr) -> sympy.Expr:
        (low, high), y = self._ends, self.responses[0]
        pieces = [(before, low is not None and y <= low), (beyond, high is not None and y > high)]
        return sympy.Piecewise(*pieces, (inside - self._log_seen, True))

    @cached_property
    def log_density(self) -> sympy.Expr:
        return self._within(-sympy.oo, self.base.log_density, -sympy.oo)

    def _form(self, name: str) -> sympy.Expr | None:
        (low, high), y = self._ends, self.responses[0]
        match name:
            case "log_cdf":
                return self._within(-sympy.oo, self._log_mass(low, y), sympy.S.Zero)
            case "log_sf":
                return self._within(sympy.S.Zero, self._log_mass(y, high), -sympy.oo)
            case "cdf":
                return sympy.exp(self.form("log_cdf"))
            case "lowest" | "highest":
                end, inner = (low, sympy.Max) if name == "lowest" else (high, sympy.Min)
                if end is None:
                    return self.base.form(name)
                if self.domain.discrete:
                    end = sympy.floor(end) + int(name == "lowest")
                fixed = self.domain.lower if name == "lowest" else self.domain.upper
                stated = self.base.form(name)
                return inner(end, sympy.nsimplify(fixed) if stated is None else stated, evaluate=False)
        return None

    def ends(self, data: Sequence[Array]) -> tuple[Array | float, Array | float]:
        own, given = self._split(data)
        low, high = self.base.ends(own)
        return (
            np.maximum(low, given.get("truncate_below", -math.inf)),
            np.minimum(high, given.get("truncate_above", math.inf)),
        )

    def requirements(self, data: Sequence[Array]) -> Iterator[Requirement]:
        own, given = self._split(data)
        yield from self.base.requirements(own)
        remedy = "A truncated sample cannot hold such a row. Remove it or, if such values were clipped, use censor_{}."
        if "truncate_below" in given:
            yield Requirement(own[0] > given["truncate_below"], "above", "truncate_below", remedy.format("below"))
        if "truncate_above" in given:
            yield Requirement(own[0] <= given["truncate_above"], "at most", "truncate_above", remedy.format("above"))

    def __str__(self) -> str:
        return f"truncated {self.base}"


@record("censored_family")
class Censored(Modified):
    """Some rows say only that Y lay in an interval. A new response follows the base family."""

    base: Family
    added: tuple[str, ...]

    @cached_property
    def about(self) -> str:  # type: ignore[override]
        return f"{self.base.about} A censored row counts the probability of its interval.".strip()

    @property
    def predictive(self) -> Family:
        return self.base

    @cached_property
    def log_density(self) -> sympy.Expr:
        base, given, y, pieces = self.base, self._symbols, self.responses[0], []
        if "event" in given:
            pieces.append((log_sf(base, y), sympy.Eq(given["event"], 0)))
        if "upper" in given:
            pieces.append((log_between(base, y, given["upper"]), y < given["upper"]))
        if "censor_below" in given:
            pieces.append((log_cdf(base, given["censor_below"]), y <= given["censor_below"]))
        if "censor_above" in given:
            limit = given["censor_above"]
            pieces.append((log_sf(base, sympy.ceiling(limit) - 1 if self.domain.discrete else limit), y >= limit))
        return sympy.Piecewise(*pieces, (base.log_density, True))

    def bounds(self, data: Sequence[Array]) -> tuple[Array, Array]:
        y, given = data[0], self._split(data)[1]
        below, above = given.get("censor_below", -math.inf), given.get("censor_above", math.inf)
        upper = given.get("upper", y)
        kinds = [np.broadcast_to(given.get("event", 1) == 0, y.shape), y < upper, y <= below, y >= above]
        short_of_above = np.ceil(above) - 1 if self.domain.discrete else above
        return (
            np.select(kinds, [y, y, -math.inf, short_of_above], y),
            np.select(kinds, [math.inf, upper, below, math.inf], y),
        )

    def requirements(self, data: Sequence[Array]) -> Iterator[Requirement]:
        (own, given), (low, high), domain = self._split(data), self.bounds(data), self.domain
        y, exact = own[0], low == high
        if "upper" in given:
            yield Requirement(y <= given["upper"], "at most", "upper", "The response is the interval's lower end.")
        if "censor_below" in given and "censor_above" in given:
            sound = (y > given["censor_below"]) | (y < given["censor_above"])
            yield Requirement(sound, "above", "censor_below", "It is at or above censor_above too. Swap the limits.")
        for requirement in self.base.requirements(own):
            yield requirement._replace(holds=requirement.holds | ~exact)
        least = domain.lower - domain.discrete
        yield Requirement((low == -math.inf) | (y >= least), f"at least {least:g}", None, "Correct that value.")
        lowest, highest = self.base.ends(own)
        inner_low, inner_high = np.maximum(low, lowest), np.minimum(high, highest)
        possible = np.floor(inner_low) < np.floor(inner_high) if domain.discrete else inner_low < inner_high
        for atom in self.atoms:
            possible |= (low < atom) & (atom <= high)
        yield Requirement(
            exact | possible,
            "censored to an interval that the family can reach",
            None,
            f"Check {' and '.join(self.added)} for that row, or choose another family.",
        )

    def __str__(self) -> str:
        return f"censored {self.base}"


def is_ordered(family: Family) -> bool:
    """Whether the response is a single number on a line, so that it has tails."""
    return family.support not in ("binary", "classes", "angle") and len(family.responses) == 1


def underlying(family: Family) -> Family:
    """The family before any censoring or truncation."""
    return underlying(family.base) if isinstance(family, (Censored, Truncated)) else family


def observed(family: Family, options: Collection[str]) -> Family:
    """The family under whichever of the options of censoring and truncation are named."""
    return _observed(family, tuple([name for name in (*CENSORING, *TRUNCATION) if name in options]))


@functools.lru_cache(maxsize=512)
def _observed(family: Family, named: tuple[str, ...]) -> Family:
    options = {*named, *(known.name for known in family.known)}
    truncation, censoring = (tuple(filter(options.__contains__, kind)) for kind in (TRUNCATION, CENSORING))
    family = underlying(family)
    own = {p.name for p in family.parameters} | {known.name for known in family.known}
    truncation, censoring = (tuple(name for name in kind if name not in own) for kind in (truncation, censoring))
    if (truncation or censoring) and not is_ordered(family):
        raise InputError(
            f"The {family.name} family cannot take {(*censoring, *truncation)[0]}: censoring and truncation need "
            "a response that is one number on a line. Leave the option out, or choose another family."
        )
    if "event" in censoring and "upper" in censoring:
        raise InputError("Give either event or upper, not both. Under upper, a right-censored row has upper = inf.")
    family = Truncated(family, truncation) if truncation else family
    return Censored(family, censoring) if censoring else family
