"""From a loss to the distribution that it assumes."""

from __future__ import annotations

import ast
import math
import numbers
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np
import sympy

from lossmith.algebra.budget import MAX_STEPS, bounded
from lossmith.algebra.emit import evaluate
from lossmith.algebra.notation import Text, integral
from lossmith.algebra.parser import is_constant_name, names_in, syntax_tree, translate
from lossmith.algebra.stable import stabilise
from lossmith.algebra.textbook import exponential, split, written_out
from lossmith.errors import InputError, listed, unknown
from lossmith.families.derivation.explanation import Explanation, Step
from lossmith.families.derivation.normalising import Normalised, Z, as_it_stands, by_residual
from lossmith.families.derivation.recognition import MU, TESTS_FOR_ZERO, Match, Y, recognised, recognised_by_name
from lossmith.families.derivation.to_loss import LOSS, Derivation, derive
from lossmith.families.family import Family

SUPPORTS = ("real", "binary", "count", "positive", "nonnegative", "unit", "angle")
_RESPONSES = ("y", "y_true", "target", "actual")
_PREDICTIONS = ("mu", "y_hat", "yhat", "y_pred", "pred", "prediction", "p", "f", "eta", "logit")
_RESIDUALS = ("r", "e", "residual", "error")
_SUBSCRIPTED = re.compile(r"`[^`]*`|\b\w+\[[^][`]*\]")


def family_from_loss(
    loss: str | sympy.Expr, support: str | None = None, *, name: str = "from_loss", **constants: float
) -> Family:
    """The family that a loss assumes. With its scale at 1, fitting it minimises that loss.

    Write the loss in the response `y` and the prediction `mu`, or in the residual `r`. Keywords give values to
    other names. A family of the catalogue is recognised whatever the constant, positive factor or spelling.
    Otherwise exp(-loss) is normalised, given a scale and called `name`. If no distribution has the loss, an
    `InputError` says why. `support` is inferred from the loss unless it is given.

    >>> family_from_loss("3*abs(y - mu) + 1").name
    'laplace'
    >>> [p.name for p in family_from_loss("log(cosh(r))").parameters]
    ['mu', 'sigma']
    """
    return explain_loss(loss, support, name=name, **constants).family


def explain_loss(
    loss: str | sympy.Expr, support: str | None = None, *, name: str = "from_loss", **constants: float
) -> Assumption:
    """The steps from a loss to its family, to print. The arguments are those of `family_from_loss`."""
    if support is not None and support not in SUPPORTS:
        raise unknown("support", support, SUPPORTS)
    if not isinstance(name, str) or not name:
        raise InputError(f"A family's name is text, not {name!r:.60}.")
    supports = list(SUPPORTS) if support is None else [support]
    with bounded():
        given = _read(Text().write(loss) if isinstance(loss, sympy.Expr) else loss, constants)
        predictions = [symbol for symbol in given.free_symbols if symbol.name.partition("[")[0] == "mu"]
        responses = [symbol for symbol in given.free_symbols if symbol.name.partition("[")[0] == "y"]
        parts = split(given, predictions, responses)
        if not (parts.loss.has(*predictions) and parts.loss.has(*responses)):
            raise InputError("A loss must compare the response y with the prediction mu, as (y - mu)**2 does.")
        ones = dict.fromkeys(given.free_symbols - {Y, MU}, sympy.S.One)
        varying, stable = parts.factor.xreplace(ones) * parts.loss, stabilise(parts.loss, predictions)
    others = sorted(symbol.name for symbol in stable.free_symbols - {Y, MU})
    if (others or stable.has(*TESTS_FOR_ZERO)) and (match := recognised_by_name(stable, support)):
        return Assumption(given, match)
    if others:
        raise InputError(
            f"The loss depends on {listed(others)}, besides the response y and the prediction mu. Write a number "
            "in place of each, or use family_from_log_density for a family with more parameters."
        )
    if match := recognised(stable, supports):
        return Assumption(given, match)
    if "binary" in supports and (match := recognised(stable.xreplace({Y: 2 * Y - 1}), ["binary"])):
        return Assumption(given, match, signed=True)
    with bounded(5 * MAX_STEPS):
        # A loss in the margin y*mu alone, such as the hinge, is for classes coded -1 and 1.
        if support is None and not varying.xreplace({Y: Z / MU}).has(MU):
            coded = given.xreplace(ones).xreplace({Y: 2 * Y - 1})
            return Assumption(given, as_it_stands([coded], "binary", "real", name), signed=True)
        found = by_residual(varying, supports, name)
        if found is None:
            usual_support, prediction = _domains(varying)
            forms = [form for form in (given.xreplace(ones), varying) if not form.has(sympy.zoo)]
            found = as_it_stands(forms, support or usual_support, prediction, name)
    return Assumption(given, found)


def _read(text: str, constants: Mapping[str, Any]) -> sympy.Expr:
    # A derivation names the parameters of classes and of several responses as mu[2] or phi[2,1].
    tree = syntax_tree(
        _SUBSCRIPTED.sub(lambda found: f"`{found[0].strip('`')}`", text) if isinstance(text, str) else text
    )
    used = names_in(tree)
    names: dict[str, sympy.Expr] = {}
    for name, value in constants.items():
        if name not in used:
            raise unknown("name in the loss called", name, used)
        if not isinstance(value, numbers.Real) or not math.isfinite(value):
            raise InputError(f"{name} must be a number, and is {value!r:.60}.")
        names[name] = sympy.Rational(repr(float(value)))
    free = [name for name in used if name not in names and not is_constant_name(name)]
    response, prediction = (next((n for n in usual if n in free), None) for usual in (_RESPONSES, _PREDICTIONS))
    if response and not prediction and len(free) == 2:
        prediction = free[1 - free.index(response)]
    residual = None if response and prediction else next((name for name in _RESIDUALS if name in free), None)
    meanings = {response: Y, prediction: MU, residual: Y - MU}
    for name in free:
        is_signed = name.startswith(("y[", "mu[", "phi["))
        names[name] = meanings.get(name, sympy.Symbol(name, real=True, positive=None if is_signed else True))
    loss = translate(tree, names)
    if loss.has(sympy.I, sympy.zoo) or not loss.free_symbols:
        raise InputError(f"The loss {ast.unparse(tree)!r:.80} is not a real function of y and mu.")
    return loss


def _domains(loss: sympy.Expr) -> tuple[str, str]:
    """The likeliest support, and the domain of the prediction, from where the loss is a number."""
    ys, mus = np.array([-1.7, 0.3, 2.3]), np.array([-1.9, 0.4, 2.6])
    exists = cast(Any, np.isfinite(evaluate(loss, {Y: ys[:, None], MU: mus})))
    support, prediction = (
        "real" if found[0] else "positive" if found[2] else "unit" for found in (exists.any(axis=1), exists.any(axis=0))
    )
    if support == "real" and prediction != "real":  # the loss does not limit y, so its prediction must
        support = "binary" if prediction == "unit" else "positive"
    return support, prediction


@dataclass(frozen=True, repr=False)
class Assumption(Explanation):
    """What a loss assumes. With `signed`, the loss was written for classes coded -1 and 1."""

    loss: sympy.Expr
    found: Match | Normalised
    signed: bool = False

    @property
    def family(self) -> Family:
        return self.found.family

    @property
    def title(self) -> str:
        if isinstance(self.found, Match):
            return f"This loss assumes the {self.family.name} family"
        return "This loss assumes a family of its own"

    @cached_property
    def steps(self) -> tuple[Step, ...]:
        words = "A loss is a negative log-density, but for a positive factor and terms that leave out the prediction."
        first = Step("The loss", words, self.loss, ((LOSS, written_out(self.loss)),))
        rest = self._recognising(self.found) if isinstance(self.found, Match) else self._normalising(self.found)
        return (first, *rest)

    def as_dict(self) -> dict[str, Any]:
        return {
            "family": self.family.name,
            "recognised": isinstance(self.found, Match),
            "support": self.family.support,
            "parameters": [p.name for p in self.family.parameters],
            "held": {p.name: p.held for p in self.family.parameters if p.held is not None},
            "log_density": Text().write(self.family.log_density),
        } | super().as_dict()

    def _recognising(self, match: Match) -> Iterator[Step]:
        derivation = derive(self.family, **match.values)  # type: ignore[arg-type]
        values = "".join(f", with {name} = {value:.12g}" for name, value in match.values.items())
        words = f"Apart from those, it is the {derivation.name}: the loss of the {self.family.name} family{values}."
        if match.prediction != MU:
            words += f" That family's mu is {Text().write(written_out(match.prediction))} in the loss as given."
        shown = next(step.equations for step in derivation.steps if step.title == "The loss")
        yield Step("Recognise it", words, derivation.loss, shown)
        yield self._distribution(derivation, self.family.about)

    def _normalising(self, found: Normalised) -> Iterator[Step]:
        residual, cost, mass = found.residual, written_out(found.cost), sympy.Symbol("Z")
        value = exponential(found.log_mass).doit()
        how = "numerically" if found.log_mass.is_Float else "in closed form"
        if residual is None:
            words = f"Over the responses, exp(-loss) has the same total Z for every prediction, found {how}."
            shown = ((mass, value),)
        else:
            words = f"The loss depends only on the residual z = {residual.text}, so exp(-loss) has the same integral Z "
            words += f"for every prediction, found {how}."
            shown = ((mass, integral(sympy.exp(-cost, evaluate=False), Z)), (mass, value))  # type: ignore[assignment]
        yield Step("Normalise", words, value, shown)
        words = "Dividing by Z gives a distribution."
        if residual is not None:
            words += " Dividing the residual by a scale sigma lets it fit any units; sigma = 1 is the loss as given."
        yield self._distribution(derive(self.family), words)

    def _distribution(self, derivation: Derivation, words: str) -> Step:
        if self.signed:
            words += " The family codes the two classes as 0 and 1, where the loss as given has -1 and 1."
        density = derivation.steps[0]
        return Step("The distribution", words, density.expression, density.equations)
