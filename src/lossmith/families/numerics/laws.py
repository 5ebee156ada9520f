"""The CDF, quantiles, moments and CRPS of members of a family: its closed form, or else the numerical one.

Each function takes one value for all rows or one per row, and returns one per row. A numerical result is NaN
where the density could not be integrated to one.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import sympy
from scipy.special import expit, logit, ndtri

from lossmith.algebra.domains import domain_named
from lossmith.algebra.emit import evaluate_graphs
from lossmith.algebra.graph import Node
from lossmith.algebra.primitives import exp
from lossmith.algebra.symbolic import lower
from lossmith.arrays import Array
from lossmith.families.family import PROBABILITY, Declared, Family
from lossmith.families.likelihood import Likelihood
from lossmith.families.numerics import walking
from lossmith.families.numerics.continuous import Axis, Densities
from lossmith.families.numerics.discrete import Counts, search
from lossmith.families.numerics.members import Members
from lossmith.families.numerics.sharing import Law, completed, integrated, tabulated
from lossmith.families.numerics.structure import has_atom, is_costly, standardised
from lossmith.threads import chunks, over_spans

_CHUNK_ROWS = 1_024
_TABULATED_FROM_ROWS = 2_000
_MASS_TOLERANCE = 1e-5
# Below this, 1 - CDF has too few digits left.
_THIN_TAIL = 1e-5

# From a located batch of rows and their arguments: the answers, and the total mass that was found.
Question = Callable[[Any, Array], tuple[Array, Array]]


def atom(members: Members) -> Array:
    """The probability of exactly zero in a family of amounts."""
    if not has_atom(members.family):
        return np.zeros(())
    return np.exp(members.evaluate(members.family.log_density, {members.family.responses[0]: 0.0}))


def total_mass(members: Members) -> Array:
    """The integral or sum of the density, which is 1 for a proper one."""
    with np.errstate(all="ignore"):
        _, found = _asked(standardised(members)[0], lambda rows, _: (rows.panels().total,) * 2, np.zeros(members.rows))
    return found


def log_density(members: Members, *y: Array) -> Array:
    """Minus infinity outside the support."""
    family = members.family
    values = members.evaluate(family.log_density, dict(zip(family.responses, y, strict=True)))
    inside = functools.reduce(np.logical_and, map(family.domain.contains, y), ~np.isnan(values))
    for requirement in family.requirements((*y, *members.values[len(family.parameters) :])):
        inside = inside & requirement.holds
    return values if inside.all() else np.where(inside, values, -np.inf)


def class_probabilities(members: Members) -> Array:
    """A column per class."""
    graphs = _class_graphs(members.likelihood)
    lines = np.empty((len(graphs), members.rows))
    evaluate_graphs(graphs, members.inputs(), lines)
    return lines.T


@functools.lru_cache(maxsize=64)
def _class_graphs(likelihood: Likelihood) -> tuple[Node, ...]:
    family = likelihood.family
    density, classes = likelihood.composed(family.log_density), range(len(family.classes))  # type: ignore[attr-defined]
    return tuple(exp(lower(density.xreplace({family.responses[0]: sympy.Integer(k)}))) for k in classes)


def _classes_up_to(members: Members, y: Array) -> tuple[Array, Array]:
    """The probabilities of the classes, and which of them come no later than `y`."""
    shares = class_probabilities(members)
    return shares, np.arange(shares.shape[1]) <= y[..., None]


def probability(members: Members, y: Array, above: bool = False) -> Array:
    """P(Y <= y), or P(Y > y)."""
    family, (lowest, highest) = members.family, members.ends()
    if family.support == "classes":
        shares, reached = _classes_up_to(members, y)
        return (shares * (reached != above)).sum(axis=1).clip(0, 1)
    y = np.floor(y) if family.domain.discrete else _wrapped(members, y)
    if not above and _is_walked(family, "cdf"):
        inside = completed(walking.cdf(members, y), _below, members, y)
    else:
        inside = _above(members, y, highest) if above else _below(members, y)
    np.minimum(np.maximum(inside, 0, out=inside), 1, out=inside)
    if not np.count_nonzero((y <= lowest) | (y >= highest)):
        return inside
    under = (y < lowest) | ((y == lowest) & (not family.domain.discrete) & ((y != 0) | (not has_atom(family))))
    return np.where(under, float(above), np.where(y >= highest, float(not above), inside))


def _is_walked(family: Family, name: str) -> bool:
    """Whether small counts get this quantity soonest by adding up their probabilities."""
    if not family.domain.discrete:
        return False
    form = family.form(name)
    return form is None or (is_costly(form) and walking.recurrence_of(family) is not None)


def _below(members: Members, y: Array) -> Array:
    form = members.family.form("cdf")
    return _tail_probability(members, y, above=False) if form is None else _stated_at_response(members, form, y)


def _above(members: Members, y: Array, highest: Array) -> Array:
    if (form := members.family.form("cdf")) is None:
        return _tail_probability(members, y, above=True)
    found = 1 - members.evaluate(form, {members.family.responses[0]: y})
    if len(thin := np.flatnonzero((found < _THIN_TAIL) & (y < highest))):
        exact = _tail_probability(members.take(thin), y[thin] if y.ndim else y, above=True)
        found[thin] = np.where(np.isnan(exact), found[thin], exact)
    return found


def _wrapped(members: Members, y: Array) -> Array:
    """An angle in any turn as one from -pi to pi."""
    if not members.family.domain.periodic:
        return y
    return np.where(np.isfinite(y) & (np.abs(y) > np.pi + 1e-9), (y + np.pi) % (2 * np.pi) - np.pi, y)


def _turned(members: Members) -> tuple[Members, Array]:
    """Angles with their mean direction at zero, and the turn. A spread must not depend on where the circle is cut."""
    if not members.family.domain.periodic or members.family.form("mean") is None:
        return members, np.zeros(())
    turn = mean(members)
    return dataclasses.replace(members, values=(members.values[0] - turn, *members.values[1:])), turn


def _tail_probability(members: Members, y: Array, above: bool) -> Array:
    if (form := members.family.form("log_sf" if above else "log_cdf")) is not None:
        return np.exp(members.evaluate(form, {members.family.responses[0]: y}))
    zero, share = atom(members), _at_response(members, lambda rows, z: rows.share(z, above), y)
    return np.where(zero == 1, 0, (1 - zero) * share) + zero * ((y < 0) == above)


def quantile(members: Members, level: Array) -> Array:
    """The least y with P(Y <= y) >= level."""
    family = members.family
    if family.support == "classes":
        return (class_probabilities(members).cumsum(axis=1)[:, :-1] < level[..., None]).sum(axis=1).astype(float)
    if (form := family.form("quantile")) is not None:
        found = _stated_quantile(members, form, level)
        # Closed forms are written for the inside, and at 0 or 1 some give NaN or the wrong infinity.
        if np.count_nonzero(is_end := (level == 0) | (level == 1)):
            is_end = is_end & ~(np.isfinite(found) & isinstance(family, Declared))
            found = np.where(is_end, np.where(level == 0, *members.ends()), found)
        return found
    if _is_walked(family, "quantile"):
        return completed(walking.quantile(members, level), _numerical_quantile, members, level) + 0.0
    return _numerical_quantile(members, level)


def _numerical_quantile(members: Members, level: Array) -> Array:
    family = members.family
    is_stated = all(family.form(name) is not None for name in ("cdf", "variance"))
    # Rows that are alike ask for the CDF at the same few counts.
    is_shared = members.rows > 64 and not any(value.ndim for value in members.values)
    if family.domain.discrete and (is_stated or is_shared) and ((level > 0) & (level < 1 - 1e-9)).all():
        return _searched_quantile(members, np.broadcast_to(level, members.rows))
    standard, shift, scale = standardised(members)
    found = shift + scale * integrated(_quantile_at_odds, standard, logit(level), signed=True)
    return np.where(level == 0, members.ends()[0], found) if family.domain.discrete else found


def _quantile_at_odds(members: Members, log_odds: Array) -> Array:
    by_panels = _sound(_quantile_in_panels)
    if members.family.domain.discrete or members.family.form("cdf") is None:
        return by_panels(members, log_odds)
    found, odds = np.full(members.rows, np.nan), np.broadcast_to(log_odds, members.rows)

    @np.errstate(all="ignore")
    def invert(span: slice) -> None:
        for part in chunks(span, 16 * _CHUNK_ROWS):
            below, above, is_zero = _beside_zero(members.take(part), odds[part])
            found[part] = np.where(is_zero, 0, np.nan)
            if len(rows := part.start + np.flatnonzero((np.minimum(below, above) > _THIN_TAIL) & ~is_zero)):
                found[rows] = Densities(members.take(rows)).inverted(_below, expit(odds[rows]))

    over_spans(invert, members.rows)
    return completed(found, by_panels, members, log_odds)


def _quantile_in_panels(located: Any, log_odds: Array) -> tuple[Array, Array]:
    below, above, is_zero = _beside_zero(located.members, log_odds)
    found, total = located.quantile(below, above)
    return np.where(is_zero, 0, found), total


def _beside_zero(members: Members, log_odds: Array) -> tuple[Array, Array, Array]:
    """The shares below and above a quantile of all but the mass at zero, and whether it falls on that mass."""
    level, rest, zero = expit(log_odds), expit(-log_odds), atom(members)
    if not has_atom(members.family):
        return level, rest, np.zeros(members.rows, dtype=bool)
    negative = probability(members, np.zeros(())) - zero if members.family.domain.lower < 0 else 0.0
    is_negative, is_zero = level < negative, (level >= negative) & (level <= (negative + zero) * (1 + 1e-14))
    below, above = (level - zero * ~is_negative) / (1 - zero), (rest - zero * is_negative) / (1 - zero)
    return np.where(is_zero, 0.5, below), np.where(is_zero, 0.5, above), is_zero


def _searched_quantile(members: Members, level: Array) -> Array:
    centre, spread = mean(members), np.sqrt(variance(members))
    normal = ndtri(level)
    # The skewness term is that of the Poisson and gamma families.
    guess = centre + spread * normal + spread**2 / centre * (normal**2 - 1) / 6
    guess = np.round(np.nan_to_num(guess, posinf=0)).clip(0, 2.0**52)
    return search(lambda rows, y: probability(members.take(rows), y), level, guess)


def mean(members: Members) -> Array:
    if (form := members.family.form("mean")) is not None:
        return members.evaluate(form)
    zero = atom(members)
    return np.where(zero == 1, 0, (1 - zero) * _numerical_moment(members, 1))


def variance(members: Members) -> Array:
    if (form := members.family.form("variance")) is not None:
        return members.evaluate(form)
    members, _ = _turned(members)
    spread, zero = _numerical_moment(members, 2), atom(members)
    if not has_atom(members.family):
        return spread
    return np.where(zero == 1, 0, (1 - zero) * (spread + zero * _numerical_moment(members, 1) ** 2))


def _numerical_moment(members: Members, order: int) -> Array:
    standard, shift, scale = standardised(members)
    found = integrated(_sound(lambda rows, _: rows.moment(order)), standard, np.zeros(()), signed=order == 1)
    return shift + scale * found if order == 1 else scale * scale * found


def crps(members: Members, y: Array) -> Array:
    """The integral over x of (P(Y <= x) - [y <= x]) squared."""
    family = members.family
    if family.support == "classes":
        shares, reached = _classes_up_to(members, y - 1)
        return ((shares.cumsum(axis=1) - ~reached)[:, :-1] ** 2).sum(axis=1)
    if (form := family.form("crps")) is not None:
        found = _stated_at_response(members, form, y, in_units=True)
        # A closed form is written for the support, and may be NaN for parameters that it does not cover.
        if np.count_nonzero(inside := family.domain.contains(y)) < inside.size:
            found = np.where(inside, found, np.nan)
    elif family.domain.discrete:
        found = walking.crps(members, y)
    else:
        return _numerical_crps(members, y)
    return completed(found, _numerical_crps, members, y)


def _numerical_crps(members: Members, y: Array) -> Array:
    family = members.family
    is_infinite, zero, (members, turn) = np.isinf(y), atom(members), _turned(members)
    y = np.where(is_infinite, 0, _wrapped(members, y - turn))
    if not has_atom(family):
        return np.where(is_infinite, np.inf, _at_response(members, lambda rows, z: rows.crps(z), y, in_units=True))
    # The score of a mixture of two is the mixture of their scores, less a share of the distance between them.
    at_zero = integrated(_sound(lambda rows, z: rows.crps(z)), members, np.zeros(()))
    score, y = at_zero.copy(), np.broadcast_to(y, members.rows)
    if len(others := np.flatnonzero(y)):
        score[others] = _at_response(members.take(others), lambda rows, z: rows.crps(z), y[others], in_units=True)
    score = zero * np.abs(y) + np.where(zero == 1, 0, (1 - zero) * (score - zero * at_zero))
    return np.where(is_infinite, np.inf, score)


def _is_worth_a_table(members: Members, form: sympy.Expr) -> bool:
    return members.rows >= _TABULATED_FROM_ROWS and not members.family.domain.discrete and is_costly(form)


def _stated_at_response(members: Members, form: sympy.Expr, y: Array, in_units: bool = False) -> Array:
    def law(some: Members, at: Array) -> Array:
        return some.evaluate(form, {members.family.responses[0]: at})

    if _is_worth_a_table(members, form):
        standard, shift, scale = standardised(members)
        if (found := tabulated(law, standard, (y - shift) / scale, Axis(members.family.domain))) is not None:
            return scale * found if in_units else found
    return law(members, y)


def _stated_quantile(members: Members, form: sympy.Expr, level: Array) -> Array:
    def law(some: Members, at: Array) -> Array:
        return some.evaluate(form, {PROBABILITY: at})

    if _is_worth_a_table(members, form):
        standard, shift, scale = standardised(members)
        if (found := tabulated(law, standard, level, Axis(domain_named("unit")), signed=True)) is not None:
            return np.clip(shift + scale * found, *members.ends())
    return law(members, level)


def _at_response(members: Members, question: Question, y: Array, in_units: bool = False) -> Array:
    standard, shift, scale = standardised(members)
    found = integrated(_sound(question), standard, (y - shift) / scale, Axis(members.family.domain))
    return scale * found if in_units else found


def _sound(question: Question) -> Law:
    """The law that answers a question, where the density has a total of one."""

    def law(members: Members, argument: Array) -> Array:
        answers, total = _asked(members, question, np.broadcast_to(argument, (members.rows, *argument.shape[1:])))
        is_sound = (np.abs(total - 1) <= _MASS_TOLERANCE) | (np.isinf(answers.T) & (total > 0))
        return np.where(is_sound, answers.T, np.nan).T

    return law


def _asked(members: Members, question: Question, argument: Array) -> tuple[Array, Array]:
    """Answers and total masses. Rows whose mass is not one are searched again, for a peak that was missed."""
    kind = Counts if members.family.domain.discrete else Densities
    answers, totals = np.full(argument.shape, np.nan), np.full(members.rows, np.nan)
    gaps = np.isnan(argument).reshape(members.rows, -1).any(axis=1)
    gaps = functools.reduce(np.logical_or, map(np.isnan, members.values), gaps)

    def ask(rows: Array, thorough: bool, size: int) -> None:
        def work(span: slice) -> None:
            with np.errstate(all="ignore"):
                for part in (rows[each] for each in chunks(span, size)):
                    some = members.take(part)
                    answers[part], found = question(kind(some, thorough), argument[part])
                    totals[part] = found + atom(some)

        over_spans(work, len(rows))

    ask(np.flatnonzero(~gaps), False, _CHUNK_ROWS)
    ask(np.flatnonzero(~gaps & ~(np.abs(totals - 1) <= 1e-7)), True, _CHUNK_ROWS // 32)
    return answers, totals
