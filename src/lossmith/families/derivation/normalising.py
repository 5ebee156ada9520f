"""The family whose density is exp(-loss) over its integral, or the reason that there is none."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import sympy
from sympy import exp, log, loggamma

from lossmith.algebra.domains import domain_named
from lossmith.algebra.emit import evaluate
from lossmith.algebra.notation import Text
from lossmith.algebra.parser import parse
from lossmith.algebra.stable import stabilise
from lossmith.algebra.textbook import split
from lossmith.arrays import Array
from lossmith.errors import InputError
from lossmith.families.derivation.recognition import MU, Probes, Y, factor_between
from lossmith.families.family import Declared, declare, parameter
from lossmith.families.numerics.laws import quantile, total_mass
from lossmith.families.numerics.members import Members

Z = sympy.Symbol("z", real=True)

_SIZES = np.logspace(-30, 30, 2_401)
_GRID = np.concatenate([-_SIZES[::-1], [0], _SIZES])
_PREDICTIONS = {
    "real": [0.0, 0.6, -1.3, 2.9, 7.7],
    "positive": [1.0, 2.0, 0.3, 7.7, 41.0],
    "unit": [0.5, 0.2, 0.9, 0.03],
}
_SAME_MASS = 1e-7


@dataclass(frozen=True)
class Residual:
    """A residual `response - prediction`, as text in y and mu. `stretch` is the log of its slope in y."""

    support: str
    prediction_domain: str
    response: str
    prediction: str
    stretch: str
    # The response at which its part of the residual is zero, and the prediction that then gives the residual Z.
    origin: sympy.Expr
    inverse: sympy.Expr

    @property
    def text(self) -> str:
        return f"{self.response} - {self.prediction}"


_ODDS = "-log(y) - log(1 - y)"
_RESIDUALS = (
    Residual("real", "real", "y", "mu", "0", sympy.S.Zero, -Z),
    Residual("positive", "positive", "log(y)", "log(mu)", "-log(y)", sympy.S.One, exp(-Z)),
    Residual("positive", "real", "log(y)", "mu", "-log(y)", sympy.S.One, -Z),
    Residual("unit", "unit", "logit(y)", "logit(mu)", _ODDS, sympy.S.Half, 1 / (1 + exp(Z))),
    Residual("unit", "real", "logit(y)", "mu", _ODDS, sympy.S.Half, -Z),
)


@dataclass(frozen=True)
class Normalised:
    """exp(-`cost`) integrates to exp(`log_mass`). The cost is in Z if there is a `residual`, and else in Y and MU."""

    family: Declared
    cost: sympy.Expr
    log_mass: sympy.Expr
    residual: Residual | None


def by_residual(loss: sympy.Expr, supports: list[str], name: str) -> Normalised | None:
    """The family of location and scale, if the loss depends on the prediction only through a residual."""
    for residual in (each for each in _RESIDUALS if each.support in supports):
        cost = split(loss.xreplace({Y: residual.origin, MU: residual.inverse}), [Z], [])
        cost = cost.factor * cost.loss
        if not cost.has(Z) or cost.has(sympy.I, sympy.zoo):
            continue
        probes = Probes.over(domain_named(residual.support), domain_named(residual.prediction_domain), loss)
        z = parse(residual.text, {"y": Y, "mu": MU})
        losses = (probes.losses(stabilise(form, [MU])) for form in (loss, cost.xreplace({Z: z})))
        if abs((factor_between(*losses) or 0) - 1) < 1e-6:
            return _with_scale(cost, residual, name)
    return None


def _with_scale(cost: sympy.Expr, residual: Residual, name: str) -> Normalised:
    heights = evaluate(stabilise(cost, [Z]), {Z: _GRID})
    _require_rising(heights, residual.text)
    text = Text().write(cost)

    def standard(log_mass: float) -> Members:
        family = declare(name, f"-({text}) - {log_mass!r}", "real", parameter("mu", "real"), let={"z": "y - mu"})
        return Members.at(family, {"mu": 0.0})

    # Quadrature is accurate for a mass near 1, so a rough sum comes first.
    lowest = np.nanmin(heights)
    log_mass = float(np.log(np.nansum(np.exp(lowest - heights) * np.gradient(_GRID))) - lowest)
    for _ in range(2):
        mass = total_mass(standard(log_mass))[0]
        if not 0 < mass < np.inf:
            raise _refusal(
                f"it grows too slowly with {residual.text}, so exp(-loss) is not integrable. It must outgrow "
                "log(abs(residual)) on both sides; if it grows as a logarithm, a large enough multiple will do"
            )
        log_mass += float(np.log(mass))
    closed = _closed_log_mass(cost)
    low, high = (float(quantile(standard(log_mass), np.asarray(level))[0]) for level in (0.25, 0.75))
    centre = f"average({residual.response})"
    spread = "mad" if residual.support == "real" else f"average(abs({residual.response} - {centre}))"
    start = "median" if residual.support == residual.prediction_domain else centre
    family = declare(
        name,
        f"-({text}) - log(sigma) - ({log_mass if closed is None else Text().write(closed)}) + {residual.stretch}",
        residual.support,
        parameter("mu", residual.prediction_domain, start),
        parameter("sigma", "positive", f"{spread}*{2 / (high - low):.3g}"),
        let={"z": f"({residual.text})/sigma"},
        about="The noise that a loss assumes, with a scale.",
    )
    return Normalised(family, cost, sympy.Float(log_mass) if closed is None else closed, residual)


def _refusal(reason: str) -> InputError:
    return InputError(f"No distribution has this loss: {reason}.")


def _require_rising(heights: Array, residual: str) -> None:
    gaps = np.isnan(heights) & (np.abs(np.log10(np.abs(_GRID) + 1e-300)) < 1)
    if gaps.any():
        z = _GRID[gaps][np.abs(_GRID[gaps]).argmin()]
        raise InputError(f"The loss is not a number where {residual} is {z:.3g}. Does it need abs(...) inside?")
    if (heights == -np.inf)[1:-1][np.abs(_GRID[1:-1]) < 1].any():
        raise _refusal("it falls to minus infinity near the prediction, so it has no minimum")
    for side, (inner, outer) in (("falls", heights[[200, 0]]), ("grows", heights[[-201, -1]])):
        if outer == -np.inf or (np.isfinite(outer) and outer <= inner + 1e-9 * abs(inner)):
            level = np.isclose(outer, inner, rtol=1e-6, atol=1e-20 * np.abs(heights[np.isfinite(heights)]).max())
            raise _refusal(
                f"it {'levels off' if level else 'keeps falling'} as {residual} {side} without bound, so exp(-loss) "
                "is not integrable. A family such as student_t gives outliers little pull and has a density"
            )


def _closed_log_mass(cost: sympy.Expr) -> sympy.Expr | None:
    """The log of the integral of exp(-cost), where that is a gamma or a beta function."""
    a, shape = cost.as_independent(Z, as_Add=False)
    half = sympy.S.Half

    def power(e: sympy.Expr) -> sympy.Expr | None:
        base, exponent = e.as_base_exp()
        return exponent if exponent.is_Rational and (base == abs(Z) or (base == Z and exponent.is_even)) else None

    def log_gamma(x: sympy.Expr) -> sympy.Expr:
        return sympy.expand_log(loggamma(x)) if x < 10 else loggamma(x, evaluate=False)

    if p := power(shape):
        return log(2) + log_gamma(1 + 1 / p) - log(a) / p
    inner = shape.args[0] if isinstance(shape, log) else sympy.S.Zero
    if isinstance(inner, sympy.cosh) and (b := inner.args[0] / Z).is_number:
        return log(sympy.pi) / 2 - log(abs(b)) + log_gamma(a * half) - log_gamma((a + 1) * half)
    b, rest = (inner - 1).as_independent(Z, as_Add=False)
    if b.is_positive and (p := power(rest)):
        return log(2) + log_gamma(1 + 1 / p) + log_gamma(a - 1 / p) - log_gamma(a) - log(b) / p
    return None


def as_it_stands(forms: list[sympy.Expr], support: str, prediction: str, name: str) -> Normalised:
    """The family from the first of these forms of a loss whose normaliser is the same for every prediction."""
    points, found = np.array(_PREDICTIONS[prediction]), []
    for cost in forms:

        def family(log_mass: float, cost: sympy.Expr = cost) -> Declared:
            start = "mean" if domain_named(prediction).covers(domain_named(support)) else "0.5"
            density = f"-({Text().write(cost)}) - {log_mass!r}"
            return declare(
                name, density, support, parameter("mu", prediction, start), about="The noise that a loss assumes."
            )

        masses = _masses(family(0.0), points)
        if np.all((masses > 0) & (masses < np.inf)):
            log_mass = float(np.log(masses[0]))
            if np.abs(_masses(family(log_mass), points) - 1).max() < _SAME_MASS:
                return Normalised(family(log_mass), cost, sympy.Float(log_mass) if log_mass else sympy.S.Zero, None)
        finite = (masses > 0) & (masses < np.inf)
        if finite.any() and np.ptp(np.log(masses[finite])) > _SAME_MASS:
            found.append((points[finite], masses[finite]))
    domain = domain_named(support)
    over = f"Over a response that is {domain.words} (support={support!r}; name another if that is wrong), exp(-loss)"
    if not found:
        raise _refusal(f"it is not integrable. {over} has no finite {'sum' if domain.discrete else 'integral'}")
    points, masses = found[0]
    other = int(np.argmax(np.abs(np.log(masses / masses[0]))))
    raise _refusal(
        f"its normaliser depends on the prediction. {over} {'sums' if domain.discrete else 'integrates'} to "
        f"{masses[0]:.7g} at mu = {points[0]:g} and to {masses[other]:.7g} at mu = {points[other]:g}, so dividing "
        "by that would add a term in mu and change the loss"
    )


def _masses(family: Declared, predictions: Array) -> Array:
    return total_mass(Members.at(family, {"mu": predictions}))
