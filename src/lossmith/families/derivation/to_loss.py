"""From a family to the loss that it implies, step by step."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import sympy

from lossmith.algebra.domains import domain_named
from lossmith.algebra.links import LINKS
from lossmith.algebra.notation import (
    Text,
    conditional,
    product_over_rows,
    slope,
    sum_over_coefficients,
    sum_over_rows,
)
from lossmith.algebra.symbolic import FUNCTIONS
from lossmith.algebra.textbook import Split, differentiated, exponential, split, tidied, written_out
from lossmith.errors import InputError, unknown
from lossmith.families.derivation.explanation import Explanation, Step
from lossmith.families.derivation.loss_names import usual_name
from lossmith.families.family import Family, Parameter
from lossmith.families.penalties import Penalty, penalty_named
from lossmith.families.registry import family_named

LOSS = sympy.Symbol("loss")
_LIKELIHOOD, _OBJECTIVE, _CONSTANT, _FACTOR, _PREDICTOR = sympy.symbols("L J c a eta")
_LINK_SLOPES = {"log": lambda x: x, "logit": lambda x: x * (1 - x)}
_HEADLINE_WIDTH = 100
# With many classes the derivatives all look alike.
_GRADIENTS_SHOWN = 6


def derive(
    family: str | Family,
    estimate: str | Sequence[str] | None = None,
    *,
    penalty: str | Penalty | None = None,
    **held: float,
) -> Derivation:
    """The loss that a family implies, and each step on the way. Print the result, or show it in a notebook.

    `estimate` names the parameters that a model predicts, by default the first. The others count as constants,
    and a keyword such as `sigma=1` gives one a value. A `penalty` adds the prior that it stands for.

    >>> derive("gaussian").headline
    'squared error: (y - mu)^2'
    >>> derive("gaussian", estimate=["mu", "sigma"]).loss
    log(sigma) + (-mu + y)**2/(2*sigma**2)
    """
    family = family_named(family)
    values = {p.name: _held_value(p, value) for name, value in held.items() for p in _called(family, name)}
    if estimate is None:
        estimate = [next((p.option or p.name for p in family.parameters if p.name not in values), family.options[0])]
    if not isinstance(estimate, Collection) or not estimate:
        raise InputError(f"estimate names one or more parameters, such as ['mu', 'sigma']; it is {estimate!r:.60}.")
    chosen = {p.name for name in ([estimate] if isinstance(estimate, str) else estimate) for p in _called(family, name)}
    for name in chosen & set(values):
        raise InputError(f"{name} is both estimated and held at {values[name]:g}. Leave out one of the two.")
    names = tuple(p.name for p in family.parameters if p.name in chosen)
    return _derivation(family, names, tuple(values.items()), None if penalty is None else penalty_named(penalty))


def _called(family: Family, name: str) -> list[Parameter]:
    found = [p for p in family.parameters if name in (p.name, p.option, p.name.partition("[")[0])]
    if not found:
        raise unknown(f"parameter of the {family.name} family called", name, [p.name for p in family.parameters])
    return found


def _held_value(parameter: Parameter, value: Any) -> float:
    domain = domain_named(parameter.domain)
    if not isinstance(value, numbers.Real) or not domain.contains(float(value)):
        raise InputError(f"{parameter.name} can be held at a number that is {domain.words}, and not at {value!r:.60}.")
    return float(value)


def _joined(names: Sequence[str]) -> str:
    if len(names) > 4:
        return f"{names[0]} to {names[-1]}"
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


@dataclass(frozen=True, repr=False)
class Derivation(Explanation):
    """The negative log-density of a row is `constant + factor * loss`. All are SymPy expressions."""

    family: Family
    estimate: tuple[str, ...]
    held: tuple[tuple[str, float], ...] = ()
    penalty: Penalty | None = None

    @cached_property
    def loss(self) -> sympy.Expr:
        """The loss of one row."""
        return _in_sympy_terms(self._split.loss)

    @cached_property
    def constant(self) -> sympy.Expr:
        """The terms that were dropped because they involve nothing that is estimated."""
        return _in_sympy_terms(self._split.constant)

    @property
    def factor(self) -> sympy.Expr:
        """The positive factor that was dropped."""
        return self._split.factor

    @cached_property
    def gradient(self) -> dict[str, sympy.Expr]:
        """The derivative of the loss by each estimated parameter."""
        return {s.name: _in_sympy_terms(differentiated(self._split.loss, s)) for s in self._estimated}

    @cached_property
    def name(self) -> str:
        """The usual name of the loss, such as "squared error"."""
        name = usual_name(self.family, self.computable, self.estimate, dict(self.held))
        return name or f"{self.family} negative log-likelihood"

    @property
    def headline(self) -> str:
        """The name and, if it fits on a line, the formula."""
        if len(self._split.loss.free_symbols) > _HEADLINE_WIDTH // 8:
            return self.name
        line = f"{self.name}: {Text().write(self._split.loss)}"
        return line if len(line) <= _HEADLINE_WIDTH else self.name

    @property
    def title(self) -> str:
        held = "".join(f", with {name} = {value:g}" for name, value in self.held)
        return f"The loss of the {self.family} family, for estimating {_joined(self.estimate)}{held}"

    @cached_property
    def steps(self) -> tuple[Step, ...]:
        return (*self._to_likelihood(), *self._to_loss(), *self._at_identity(), *self._with_prior())

    def code(self, library: str = "numpy") -> str:
        """Source of a function `loss` for "numpy", "torch" or "jax" that needs no lossmith and keeps its digits."""
        from lossmith.families.derivation.standalone import standalone_source

        return standalone_source(self.family, self.computable, self.estimate, library)

    def as_dict(self) -> dict[str, Any]:
        parts = {name: Text().write(getattr(self._split, name)) for name in ("loss", "constant", "factor")}
        return (
            {"family": self.family.name, "estimate": list(self.estimate), "name": self.name} | parts | super().as_dict()
        )

    @cached_property
    def _estimated(self) -> tuple[sympy.Symbol, ...]:
        return tuple(p.symbol for p in self.family.parameters if p.name in self.estimate)

    @property
    def _by_row(self) -> Collection[sympy.Symbol]:
        return {*self.family.data_symbols, *self._estimated}

    @cached_property
    def _values(self) -> Mapping[sympy.Symbol, sympy.Expr]:
        symbols = {p.name: p.symbol for p in self.family.parameters}
        return {symbols[name]: sympy.Integer(v) if v % 1 == 0 else sympy.Float(v) for name, v in self.held}

    @cached_property
    def _log_density(self) -> sympy.Expr:
        return written_out(self.family.log_density.xreplace(self._values))

    @cached_property
    def _split(self) -> Split:
        return split(-self._log_density, self._estimated, self.family.data_symbols)

    @cached_property
    def computable(self) -> sympy.Expr:
        """The loss, up to a constant, in the stable terms in which the family was declared."""
        declared = -self.family.log_density.xreplace(self._values)
        if len(self.estimate) + len(self.held) == len(self.family.parameters) > 1 + len(self.held) and self.factor == 1:
            # Opening brackets would undo groupings that keep digits, and there is no parameter to be rid of.
            dropped, kept = declared.as_independent(*self._estimated, as_Add=True)
            return kept + (gap if (gap := dropped - self._split.constant).is_number else 0)
        own = split(declared, self._estimated, self.family.data_symbols)
        return own.loss * (own.factor / self.factor)

    def _to_likelihood(self) -> Iterator[Step]:
        family, log_density = self.family, self._log_density
        given = [
            *(p.symbol for p in family.parameters if p.symbol not in self._values),
            *(k.symbol for k in family.known),
        ]
        density, log_l = exponential(log_density), sympy.log(_LIKELIHOOD)
        yield Step(
            "Probability of one row" if family.domain.discrete else "Density of one row",
            f"Assume that the response follows the {family} family.",
            density,
            ((conditional(sympy.Tuple(*family.responses), sympy.Tuple(*given)), density),),
        )
        words = "Rows are independent, so the likelihood of them all is a product."
        yield Step("Product over rows", words, density, ((_LIKELIHOOD, product_over_rows(density)),))
        words = "The logarithm rises with L, so the maximum stays where it is, and the product becomes a sum."
        yield Step("Logarithm", words, log_density, ((log_l, sum_over_rows(log_density)),))
        words = "Maximising the log-likelihood is minimising its negative."
        yield Step("Negation", words, -log_density, ((-log_l, sum_over_rows(-log_density)),))

    def _to_loss(self) -> Iterator[Step]:
        constant, factor, loss = self._split.constant, self.factor, self._split.loss
        names, scaled = _joined(self.estimate), sympy.Mul(factor, loss, evaluate=factor == 1 or not loss.is_Add)
        if constant == 0:
            yield Step("Drop constants", f"Every term involves {names}, so all stay.", scaled, ())
        else:
            words = f"The terms c do not involve {names}, so they move neither the minimum nor the gradient."
            yield Step("Drop constants", words, scaled, ((_CONSTANT, constant), (_OBJECTIVE, sum_over_rows(scaled))))
        if factor == 1:
            yield Step("Drop the positive factor", "No factor is common to all terms, so none is dropped.", loss, ())
        else:
            words = "The factor a is positive and the same in every row. It scales the gradient and keeps the minimum."
            shown = ((_FACTOR, factor), (_OBJECTIVE / _FACTOR, sum_over_rows(loss)))
            yield Step("Drop the positive factor", words, loss, shown)
        yield Step("The loss", f"What is left for each row is the {self.name}.", loss, ((LOSS, loss),))
        slopes = tuple((slope(LOSS, s), differentiated(loss, s)) for s in self._estimated[:_GRADIENTS_SHOWN])
        words = "The chain rule carries this back to the coefficients of any model."
        if len(self._estimated) > _GRADIENTS_SHOWN:
            words += f" These are the first {_GRADIENTS_SHOWN} of {len(self._estimated)} derivatives."
        first = next(p for p in self.family.parameters if p.name in self.estimate)
        if first.link in _LINK_SLOPES and len(slopes) == 1:
            words += f" Under the {first.link} link a model predicts eta = {first.link}({first.name})."
            slopes += ((slope(LOSS, _PREDICTOR), tidied(slopes[0][1] * _LINK_SLOPES[first.link](first.symbol))),)
        yield Step("Gradient", words, slopes[0][1], slopes)

    def _at_identity(self) -> Iterator[Step]:
        """For several responses, the case where every further predictor is zero."""
        others = [p for p in self.family.parameters if p.name not in self.estimate]
        if len(self.family.responses) == 1 or not others or self.held:
            return
        neutral = tuple((p.name, float(LINKS[p.link].to_parameter(0.0))) for p in others)
        simplest = Derivation(self.family, self.estimate, neutral)
        if simplest.name == "summed squared error":
            words = f"With the covariance fixed at the identity, the loss is the {simplest.name}."
            yield Step("Identity covariance", words, simplest.loss, ((LOSS, simplest.loss),))

    def _with_prior(self) -> Iterator[Step]:
        if self.penalty is None:
            return
        beta = sympy.Symbol("beta", real=True)
        shares = {"gaussian": 1 - self.penalty.l1_ratio, "laplace": self.penalty.l1_ratio}
        kinds = [kind for kind, share in shares.items() if share]
        log_prior, weights, penalties = sympy.S.Zero, [], []
        for kind, mark in zip(kinds, ["2", "1"] if len(kinds) > 1 else [""], strict=True):
            prior, scale = family_named(kind), sympy.Symbol(f"s{mark}", positive=True)
            symbols = (prior.responses[0], *(p.symbol for p in prior.parameters))
            own = written_out(prior.log_density.xreplace(dict(zip(symbols, (beta, sympy.S.Zero, scale), strict=True))))
            parts, weight = split(-own, [beta], []), sympy.Symbol(f"lambda{mark}")
            log_prior += own
            weights.append((weight, parts.factor / self.factor))
            penalties.append(weight * sum_over_coefficients(parts.loss))
        belief = " times a ".join(kind.title() for kind in kinds)
        words = f"Before seeing the rows, give each coefficient but the intercept a {belief} prior centred on zero."
        words += " The product is a density up to a constant factor." * (len(kinds) > 1)
        density = exponential(log_prior)
        yield Step("Prior", words, density, ((conditional(sympy.Tuple(beta), sympy.Tuple()), density),))
        total = sum_over_rows(self._split.loss) + sympy.Add(*penalties)
        words = (
            "The posterior is the likelihood times the prior, so their negative logarithms add. Dropping constants "
            f"and the same factor leaves the loss plus the {self.penalty.name.replace('_', ' ')} penalty."
        )
        yield Step("Posterior", words, self._split.loss, ((_OBJECTIVE, total), *weights))


_derivation = functools.lru_cache(maxsize=256)(Derivation)


def _in_sympy_terms(expression: sympy.Expr) -> sympy.Expr:
    """With SymPy's own functions where it has them, so that its tools can work on the result."""
    # Left to itself, SymPy writes erfc(-x) as 2 - erfc(x), which has no digits in the tail.
    expression = expression.replace(
        FUNCTIONS["normal_cdf"], lambda x: sympy.erfc(-x / sympy.sqrt(2), evaluate=False) / 2
    )
    return expression.replace(FUNCTIONS["digamma"], sympy.digamma)
