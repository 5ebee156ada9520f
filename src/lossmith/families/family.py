"""What every family is, and the kind that is declared by a line of text."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar

import sympy

from lossmith.algebra.domains import Domain, domain_named
from lossmith.algebra.parser import parse
from lossmith.arrays import Array
from lossmith.errors import InputError
from lossmith.records import record

F = TypeVar("F", bound="Family")

# The probability in a quantile's closed form.
PROBABILITY = sympy.Symbol("probability", positive=True)


@record("parameter")
class Parameter:
    """One parameter of a family, which gets one predictor.

    `option` is the option of `fit` that gives its formula; several parameters may share one, and one with
    no option is the same in every row. `start` is an expression in the response's `mean`, `sd`, `median`,
    `mad` (mean absolute deviation), `iqr` and share of `zeros`, and in `average(...)` of anything in a row; without
    one, a start is searched for. Further starts, each after a semicolon, are tried too.
    A parameter with a `held` value is estimated only on request.
    """

    name: str
    domain: str
    link: str
    option: str | None
    start: str | None = None
    held: float | None = None
    # Whether it has no units though its link is the identity, so that its running to infinity can be seen.
    unit_free: bool = False

    @cached_property
    def symbol(self) -> sympy.Symbol:
        return domain_named(self.domain).symbol(self.name)


@record("known")
class Known:
    """A value that comes with each row, such as its trials. The option `name` gives a column or a number."""

    name: str
    domain: str

    @cached_property
    def symbol(self) -> sympy.Symbol:
        return domain_named(self.domain).symbol(self.name)


class Requirement(NamedTuple):
    """That the response is `relation` the value of `option`. `holds` marks the rows where it is."""

    holds: Array
    relation: str
    option: str | None
    remedy: str


class Family:
    """A log-density over a support, in named parameters. Subclasses are records, so they save and hash."""

    name: str
    support: str
    parameters: tuple[Parameter, ...]
    known: tuple[Known, ...] = ()
    about: str = ""
    # Where a family that is otherwise continuous has a mass. Its log-density there is the log of that mass.
    atoms: tuple[float, ...] = ()

    @cached_property
    def log_density(self) -> sympy.Expr:
        """The log-density of one row, all constants included."""
        raise NotImplementedError

    def form(self, name: str) -> sympy.Expr | None:
        """The closed form of this name, or None if none is stated.

        The names are `mean`, `variance`, `cdf`, `log_cdf`, `log_sf` (the log of P(Y > y)), `quantile`, `crps`; and
        `lowest` and `highest`, where the ends of the support differ by row. A tail holds only inside the support.
        """
        if name not in self._forms:
            self._forms[name] = self._form(name)
        return self._forms[name]

    @cached_property
    def _forms(self) -> dict[str, sympy.Expr | None]:
        return {}

    def _form(self, name: str) -> sympy.Expr | None:
        return None

    def adapted(self, outcomes: tuple[str, ...]) -> Family:
        """This family for a response with these class labels or, where it has none, these columns."""
        if self.support not in ("binary", "classes") and len(outcomes) != len(self.responses):
            raise InputError(
                f"The {self.name} family has one response, and the formula gives {len(outcomes)}. "
                "Write I(a + b) for a sum, or use family='multivariate_gaussian'."
            )
        return self

    def bounds(self, data: Sequence[Array]) -> tuple[Array, Array]:
        """What rows that follow `data_symbols` say: lower < Y <= upper or, where those are equal, Y itself."""
        return data[0], data[0]

    def ends(self, data: Sequence[Array]) -> tuple[Array | float, Array | float]:
        """Bounds of the same kind on all that these rows could have been, whatever the parameters."""
        highest = self.domain.upper if self._known_highest is None else data[self._known_highest]
        return self.domain.lower - self.domain.discrete, highest

    def requirements(self, data: Sequence[Array]) -> Iterator[Requirement]:
        """What the response must satisfy besides lying in the support."""
        if (k := self._known_highest) is not None:
            yield Requirement(data[0] <= data[k], "at most", self.data_symbols[k].name, "Correct one of the two.")

    @cached_property
    def _known_highest(self) -> int | None:
        highest = self.form("highest") if self.known else None
        return self.data_symbols.index(highest) if highest in self.data_symbols else None

    @property
    def predictive(self) -> Family:
        """The family of a new response, which differs from this one where the data were censored."""
        return self

    @cached_property
    def domain(self) -> Domain:
        return domain_named(self.support)

    @cached_property
    def responses(self) -> tuple[sympy.Symbol, ...]:
        return (self.domain.symbol("y"),)

    @cached_property
    def data_symbols(self) -> tuple[sympy.Symbol, ...]:
        """What a row supplies: its responses, then its known values."""
        return (*self.responses, *(known.symbol for known in self.known))

    @cached_property
    def options(self) -> tuple[str, ...]:
        """The options that take formulas. The first belongs to the model's main formula."""
        return tuple(dict.fromkeys(p.option for p in self.parameters if p.option))

    @cached_property
    def is_location(self) -> bool:
        """Whether the density depends on the response only through its distance from the first parameter."""
        y, location = self.responses[0], self.parameters[0].symbol
        if self.support != "real" or len(self.responses) > 1 or self.parameters[0].domain != "real":
            return False
        return not self.log_density.xreplace({y: y + location}).has(location)

    def __str__(self) -> str:
        return self.name


@record("declared_family")
class Declared(Family):
    """A family written in the expression language. `let` names pieces that its expressions share."""

    name: str
    support: str
    parameters: tuple[Parameter, ...]
    density: str
    let: tuple[tuple[str, str], ...] = ()
    forms: tuple[tuple[str, str], ...] = ()
    known: tuple[Known, ...] = ()
    about: str = ""
    atoms: tuple[float, ...] = ()

    @cached_property
    def _names(self) -> dict[str, sympy.Expr]:
        names = {s.name: s for s in (PROBABILITY, *self.data_symbols, *(p.symbol for p in self.parameters))}
        for name, text in self.let:
            names[name] = parse(text, names)
        return names

    @cached_property
    def log_density(self) -> sympy.Expr:
        return parse(self.density, self._names)

    def _form(self, name: str) -> sympy.Expr | None:
        texts = dict(self.forms)
        if "log_cdf" in texts:
            texts.setdefault("cdf", f"exp({texts['log_cdf']})")
        return parse(text, self._names) if (text := texts.get(name)) else None

    def __repr__(self) -> str:
        return f"<family {self.name}({', '.join(p.name for p in self.parameters)})>"


@functools.lru_cache(maxsize=256)
def shared(family: F) -> F:
    """One object for all equal families, so that what it works out is worked out once."""
    return family


def parameter(
    name: str, domain: str, start: str | None = None, *, link: str | None = None, held: float | None = None
) -> Parameter:
    """A parameter with a formula option of its own name and, by default, its domain's link."""
    return Parameter(name, domain, link or domain_named(domain).link, name, start, held)


def declare(
    name: str,
    density: str,
    support: str,
    *parameters: Parameter,
    let: Mapping[str, str] | None = None,
    known: tuple[Known, ...] = (),
    about: str = "",
    atoms: tuple[float, ...] = (),
    **forms: str,
) -> Declared:
    """A family from its log-density. Further keywords are closed forms, such as `mean` and `cdf`."""
    pieces = tuple((let or {}).items())
    return Declared(name, support, parameters, density, pieces, tuple(forms.items()), known, about, atoms)
