"""Checks of the kernel: against high precision far into the tails, and compiled against NumPy."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator

import mpmath
import numpy as np

from lossmith.algebra.domains import domain_named
from lossmith.arrays import Array
from lossmith.families.family import Family
from lossmith.families.likelihood import Likelihood
from lossmith.families.registry import family_named
from lossmith.kernels.kernel import kernel_for
from lossmith.testing.exact import exact_value
from lossmith.testing.examples import Typical, distribution_at, example_values, require

_LINKS = {"positive": ("log", "softplus", "sqrt", "inverse", "identity"), "unit": ("logit", "probit", "cloglog")}
# Predictors far out on each side: where a naive formula has lost its digits, and the loss still is a float.
_FAR = {
    "log": (-18, 18),
    "softplus": (-18, 1e3),
    "logit": (-35, 35),
    "probit": (-12, 12),
    "cloglog": (-35, 4),
    "sqrt": (1e-3, 1e3),
    "inverse": (1e-6, 1e6),
}
_DIGITS, _STEP = 90, "1e-20"
_TOLERANCE, _FLOOR = 1e-7, 1e-3


def _likelihoods(family: Family) -> Iterator[tuple[Likelihood, range | list[int]]]:
    """The usual links, then each other link that suits the first parameter; with the predictors to move far out."""
    usual = Likelihood.usual(family)
    yield usual, range(len(family.parameters))
    for link in _LINKS.get(family.parameters[0].domain, ()):
        if link != usual.link_names[0] and family.support != "classes":
            yield dataclasses.replace(usual, link_names=(link, *usual.link_names[1:])), [0]


def _points(likelihood: Likelihood, moving: range | list[int], at: Typical) -> Array:
    """A column per point, with the data and then the predictors: responses in both tails, and far predictors."""
    family = likelihood.family
    values = example_values(family, at, 1)
    distribution = distribution_at(family, values)
    if len(family.responses) > 1:
        responses = distribution.sample(3, seed=0)[:, 0]
    else:
        responses = np.array(distribution.quantile(np.array([0.71, 1e-9, 1 - 1e-9])), dtype=float)[:, None]
    known = [values[each.name][0] for each in family.known]
    usual = np.array(
        [link.to_predictor(values[p.name][0]) for p, link in zip(family.parameters, likelihood.links, strict=True)]
    )
    points = [[*y, *known, *usual] for y in responses]
    for k in moving:
        name, domain = likelihood.link_names[k], domain_named(family.parameters[k].domain)
        # Among the shapes that may be any number, zero is where formulas divide by it.
        plain = (1e-6, 1e6) if domain.lower == 0 else (-30, 30) if k == 0 else (-1e-9, 1e-9)
        for far in _FAR.get(name, plain if name == "identity" else (-8, 8)):
            points.append([*responses[0], *known, *np.where(np.arange(len(usual)) == k, far, usual)])
    return np.array(points).T


def _computed(likelihood: Likelihood, points: Array, compiled: bool) -> tuple[Array, Array, Array]:
    """The kernel's loss, gradient and Hessian, each with a last axis over the points."""
    count, rows = len(likelihood.predictors), points.shape[1]
    kernel = kernel_for(likelihood, (False,) * count, 2, compiled)
    sheet = kernel.sheet(rows)
    sheet.data[:, :rows], sheet.predictors[:, :rows] = points[:-count], points[-count:]
    kernel.run(sheet, rows)
    hessian = np.zeros((count, count, rows))
    for (a, b), line in zip(kernel.pairs, sheet.hessian, strict=True):
        hessian[a, b] = hessian[b, a] = line[:rows]
    return sheet.loss[:rows], sheet.gradient[:, :rows], hessian


def _exact(likelihood: Likelihood, point: Array) -> tuple[float, Array, Array]:
    """The same for one point, by differences of the density as declared."""
    family, count = likelihood.family, len(likelihood.predictors)
    inverses = [link.inverse(eta) for link, eta in zip(likelihood.links, likelihood.predictors, strict=True)]
    with mpmath.workdps(_DIGITS):
        step, data = mpmath.mpf(_STEP), dict(zip(family.data_symbols, map(mpmath.mpf, point), strict=False))

        def loss(*moved: int) -> mpmath.mpf:
            etas = {eta: point[k - count] + step * moved.count(k) for k, eta in enumerate(likelihood.predictors)}
            parameters = {
                p.symbol: exact_value(each, etas) for p, each in zip(family.parameters, inverses, strict=True)
            }
            return -exact_value(family.log_density, data | parameters)

        here, hessian = loss(), np.zeros((count, count))
        ahead = [loss(k) for k in range(count)]
        for a, b in itertools.combinations_with_replacement(range(count), 2):
            hessian[a, b] = hessian[b, a] = (loss(a, b) - ahead[a] - ahead[b] + here) / step**2
        return float(here), np.array([(each - here) / step for each in ahead], dtype=float), hessian


def _compare(likelihood: Likelihood, point: Array, found: tuple[Array, ...], wanted: tuple[Array, ...]) -> list[str]:
    """Each derivative is judged against its own size and that of the curvature, which sets its units."""
    if not all((np.abs(part) < 1e150).all() for part in wanted):
        return []
    predictors = np.abs(point[-len(likelihood.links) :])
    is_size = [
        p.domain == "positive" and not free
        for p, free in zip(likelihood.family.parameters, likelihood.unit_free, strict=True)
    ]
    unit = np.sqrt(np.abs(wanted[2].diagonal())) + _FLOOR / np.where(is_size, np.minimum(predictors, 1), 1)
    findings = []
    for name, ours, theirs, size in zip(
        ("loss", "gradient", "Hessian"), found, wanted, (1, unit, np.outer(unit, unit)), strict=True
    ):
        with np.errstate(all="ignore"):
            error = np.abs(ours - theirs) / (np.abs(theirs) + size)
        if not (error <= _TOLERANCE).all():
            worst = np.unravel_index(np.argmax(error), error.shape)
            ours, theirs = np.asarray(ours)[worst], np.asarray(theirs)[worst]
            findings.append(
                f"{name}{list(map(int, worst)) or ''} is {ours:.9g} for {theirs:.9g} "
                f"under the links {', '.join(likelihood.link_names)}, at the data and predictors {point.tolist()}"
            )
    return findings[:1]


def check_derivatives(family: str | Family, at: Typical = None) -> None:
    """The loss, gradient and Hessian agree with mpmath far into the tails, under every link that suits."""
    findings = []
    for likelihood, moving in _likelihoods(family_named(family)):
        points = _points(likelihood, moving, at)
        found = _computed(likelihood, points, compiled=False)
        for j, point in enumerate(points.T):
            wanted = tuple(map(np.asarray, _exact(likelihood, point)))
            findings += _compare(likelihood, point, tuple(part[..., j] for part in found), wanted)
    require(not findings, "\n".join(findings))


def check_compiled(family: str | Family, at: Typical = None) -> None:
    """The compiled kernel gives what the NumPy one does."""
    likelihood, moving = next(_likelihoods(family_named(family)))
    points, findings = _points(likelihood, moving, at), []
    both = [_computed(likelihood, points, compiled) for compiled in (True, False)]
    for j, point in enumerate(points.T):
        found, wanted = (tuple(part[..., j] for part in each) for each in both)
        findings += _compare(likelihood, point, found, wanted)
        if np.isfinite(found[0]) != np.isfinite(wanted[0]):
            findings.append(f"the loss is {found[0]} for {wanted[0]} at the data and predictors {point.tolist()}")
    require(not findings, "\n".join(findings))
