"""A user's own family, from one line of text or one Python function."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import sympy

from lossmith.algebra.budget import bounded
from lossmith.algebra.domains import Domain, domain_named
from lossmith.algebra.links import link_named
from lossmith.algebra.parser import is_constant_name, names_in, syntax_tree
from lossmith.arrays import Array
from lossmith.errors import InputError, listed, unknown
from lossmith.families.family import Declared, Family, Known, Parameter
from lossmith.families.modifiers.recorded import CENSORING, TRUNCATION
from lossmith.families.numerics import laws
from lossmith.families.numerics.continuous import on_the_line
from lossmith.families.numerics.forms import FORMS, form_errors
from lossmith.families.numerics.members import Members, inputs_of
from lossmith.families.numerics.structure import symmetry_of
from lossmith.families.tracing import traced

MAX_PARAMETERS = 12
_SUPPORTS = ("real", "positive", "nonnegative", "unit", "unit_or_zero", "angle", "count", "binary")
_FORMS = (*FORMS, "lowest", "highest")
# What `fit` already takes by keyword. A parameter with such a name has the option `name_` instead.
_TAKEN = frozenset(
    {"formula", "table", "family", "X", "intercept", "link", "weights", "offset", "solver", "penalty", "hypothesis"}
    | {"seed", "odds", *CENSORING, *TRUNCATION}
)
_SUMMARIES = ("mean", "sd", "median", "mad", "iqr", "zeros")
_MASS_TOLERANCE = 1e-7
_SIZES = np.logspace(-6, 3, 50)
# Round values to try a density at, by the kind of domain. Each parameter starts at a different place.
_TRIALS = {"line": (0.25, -0.25, 0.5, -0.5, 0.75), "ray": (2, 3, 0.75, 1.5, 5), "span": (0.3, 0.6, 0.5, 0.8, 0.2)}


def family_from_log_density(
    log_density: str,
    support: str | None = None,
    parameters: Mapping[str, str] | Sequence[str] | None = None,
    *,
    name: str = "custom",
    about: str = "",
    known: Mapping[str, str] | None = None,
    links: Mapping[str, str] | None = None,
    start: Mapping[str, str | float] | None = None,
    **forms: str,
) -> Family:
    """A family from the log-density of `y`, constants included. It works wherever a built-in family does.

    `parameters` gives each name its domain ("real", "positive" or "unit"); the first takes the main formula.
    A support or domains that are left out are found by trial. `known` names values that come with each row.
    `start` gives numbers, or expressions in the response's `mean`, `sd`, `median` and `mad`. Further keywords
    are closed forms, such as `cdf` or `quantile` (in `probability`); without them all is done numerically.

    >>> family_from_log_density("log(rate) - rate*y", "positive", {"rate": "positive"})
    <family custom(rate)>
    """
    if support not in (None, *_SUPPORTS):
        raise unknown("support", support, _SUPPORTS)
    if not isinstance(name, str) or not isinstance(about, str):
        raise InputError("A family's name and about are text.")
    for form in forms.keys() - set(_FORMS):
        raise unknown("closed form or option called", form, [*_FORMS, "name", "about", "known", "links", "start"])
    knowns = tuple(Known(key, domain_named(domain).name) for key, domain in (known or {}).items())
    names = _parameter_names(log_density, parameters, knowns, forms)
    for given in (*(links or ()), *(start or ())):
        if given not in names:
            raise unknown("parameter", given, names)

    def declared(support: str, domains: Mapping[str, str]) -> Declared:
        chosen = (
            _parameter(key, domains[key], (links or {}).get(key), (start or {}).get(key), known or ()) for key in names
        )
        plain = Declared(name, support, tuple(chosen), log_density, (), tuple(forms.items()), knowns, about)
        return _within_budget(dataclasses.replace(plain, atoms=(0.0,) if _has_atom(plain) else ()))

    def over(support: str) -> Declared:
        domains = parameters
        if not isinstance(domains, Mapping):
            domains = _domains_by_trial(declared(support, dict.fromkeys(names, "real")))
        _require_mass_of_one(family := declared(support, domains))
        return family

    family = _on_own_support(over) if support is None else over(support)
    _require_true_forms(family)
    return _with_starts(family)


def _on_own_support(over: Callable[[str], Declared]) -> Declared:
    """The family on the narrowest usual support that holds its mass of one. The error is that of the whole line."""
    try:
        family = over("real")
    except InputError:
        for support in ("count", "positive", "unit"):
            with contextlib.suppress(InputError):
                return over(support)
        raise
    members = Members.at(family, _trials(family))
    # A log-density that is undefined below zero has no mass there, so it has passed for one on the whole line.
    below, above = (np.isfinite(laws.log_density(members, y)).any() for y in (-_SIZES[:, None], 1 + _SIZES[:, None]))
    return family if below or family.atoms else over("positive" if above else "unit")


def family(support: str = "real", **parameters: str) -> Callable[[Callable[..., Any]], Family]:
    """Declare a family by a function of the response and the parameters that returns the log-density.

    Write it with operators and the functions of NumPy and `scipy.special`. It is called once, and turned
    into text, so that a fit can be saved. Its name and docstring become the family's.

    >>> @family(support="real", loc="real", scale="positive")
    ... def gumbel(y, loc, scale):
    ...     z = (y - loc) / scale
    ...     return -np.log(scale) - z - np.exp(-z)
    >>> gumbel
    <family gumbel(loc, scale)>
    """
    if not isinstance(support, str):
        raise InputError("Give the decorator its arguments, as in @ls.family(support='real', mu='real').")
    if support not in _SUPPORTS:
        raise unknown("support", support, _SUPPORTS)

    def decorate(function: Callable[..., Any]) -> Family:
        names = list(inspect.signature(function).parameters)[1:]
        if parameters and set(parameters) != set(names):
            raise InputError(
                f"After the response, {function.__name__} takes {listed(names)}, "
                f"and the decorator gives domains for {listed(parameters)}. Make the two agree."
            )
        domains = {key: parameters[key] for key in names} if parameters else names
        about = " ".join((inspect.getdoc(function) or "").split("\n\n")[0].split())
        text, name = traced(function, ["y", *names]), function.__name__.replace("<lambda>", "custom")
        return family_from_log_density(text, support, domains, name=name, about=about)

    return decorate


def _parameter_names(text: str, parameters: Any, knowns: tuple[Known, ...], forms: Mapping[str, str]) -> list[str]:
    used, given = names_in(syntax_tree(text)), [known.name for known in knowns]
    if parameters is None:
        free = [name for name in used if name not in ("y", *given) and not is_constant_name(name)]
        parameters = sorted(free, key=lambda name: name not in ("mu", "loc"))
    names = list(parameters) if isinstance(parameters, Mapping | list | tuple) else None
    if names is None or not all(isinstance(name, str) for name in names):
        raise InputError("parameters gives each name a domain, as in {'mu': 'real', 'sigma': 'positive'}.")
    if "y" in names or "y" not in used:
        raise InputError("A log-density is a function of the response, called y, and no parameter may have that name.")
    if not 0 < len(names) <= MAX_PARAMETERS:
        raise InputError(f"A family needs from 1 to {MAX_PARAMETERS} parameters, and this one has {len(names)}.")
    if unused := [name for name in names if name not in used]:
        raise InputError(f"The log-density does not use {listed(unused)}, so nothing could be learned of it.")
    taken = [name for name in given if name in _TAKEN or name in names or name == "y"]
    if taken := taken + [name for name in (*names, *given) if name == "probability" and "quantile" in forms]:
        raise InputError(f"The name {listed(taken)} already has a meaning here. Choose another.")
    return names


def _parameter(
    name: str, domain_name: str, link: str | None, start: str | float | None, known: Collection[str]
) -> Parameter:
    domain = domain_named(domain_name)
    if domain.discrete:
        raise InputError(f"The parameter {name} cannot be a whole number. If it comes with each row, list it in known.")
    option = f"{name}_" if name in _TAKEN else name
    text = start if start is None or isinstance(start, str) else repr(float(start))
    for word in names_in(syntax_tree(text or "0")):
        if word not in (*_SUMMARIES, "y", *known) and not is_constant_name(word):
            raise unknown("summary to start from called", word, _SUMMARIES)
    return Parameter(name, domain.name, link_named(link or domain.link).name, option, text)


def _within_budget(family: Declared) -> Declared:
    """Do the algebra that the checks will need, or refuse a density on which it would seem to hang."""
    with bounded():
        likelihood = Members.at(family, _trials(family)).likelihood
        likelihood.composed(family.log_density)
        if not family.domain.discrete:
            on_the_line(likelihood)
    return family


def _has_atom(family: Family) -> bool:
    """Whether a density that treats 0 apart gives it a probability."""
    domain, y = family.domain, family.responses[0]
    tests = [test for test in family.log_density.atoms(sympy.Rel) if set(test.args) == {y, sympy.S.Zero}]
    is_apart = any(domain.lower == 0 or isinstance(test, sympy.Eq | sympy.Ne) for test in tests)
    return is_apart and not domain.discrete and bool(domain.contains(0.0))


def _trial_values(domain: Domain, place: int) -> Array:
    """First the plainest value, then others at which a forgotten term shows."""
    if domain.discrete:
        return np.minimum([1.0, 4, 7, 10, 3, 12], domain.upper)
    if np.isfinite(domain.upper):
        return domain.lower + (domain.upper - domain.lower) * np.append(0.5, np.roll(_TRIALS["span"], place))
    if np.isfinite(domain.lower):
        return domain.lower + np.append(1, np.roll(_TRIALS["ray"], place))
    return np.append(0, np.roll(_TRIALS["line"], place))


def _trials(family: Family) -> dict[str, Array]:
    return {each.name: _trial_values(domain_named(each.domain), place) for place, each in enumerate(inputs_of(family))}


def _domains_by_trial(family: Family) -> dict[str, str]:
    """The widest domain of each parameter in which the density keeps its mass. `family` has them all real."""
    base = {key: values[1] for key, values in _trials(family).items()}
    base |= {p.name: 0.4 + 0.02 * place for place, p in enumerate(family.parameters)}
    domains = {}
    for name in (p.name for p in family.parameters):
        members = Members.at(family, base | {name: [base[name], 2.5, -base[name]]})
        masses = laws.total_mass(members)
        heights = np.array([laws.log_density(members, np.asarray(y)) for y in (0.3, 1.0, 2.0)])
        is_even = np.allclose(heights[:, 0], heights[:, 2])
        # A density that will be refused for its mass keeps its domains, so that the refusal can say why.
        is_defined = (np.isfinite(heights) >= np.isfinite(heights)[:, :1]).all(axis=0)
        stays = np.abs(masses - 1) < 1e-5 if abs(masses[0] - 1) < 1e-5 else is_defined
        domains[name] = "real" if stays[2] and not is_even else "positive" if stays[1] else "unit"
    return domains


def _require_mass_of_one(family: Family) -> None:
    trials = _trials(family)
    masses = laws.total_mass(Members.at(family, trials))
    verb = "sums" if family.domain.discrete else "integrates"
    # Where a density is nowhere defined, as with a lower end above the upper one, a fit does not go.
    if not (masses > 0).any():
        raise InputError(
            f"The density {verb} to 0: its logarithm is nowhere finite where y is {family.domain.words}. "
            "Check the support and the domains of the parameters."
        )
    wrong = np.flatnonzero((masses != 0) & ~(np.abs(masses - 1) <= _MASS_TOLERANCE))
    if not len(wrong):
        return
    mass, at = masses[wrong[0]], ", ".join(f"{name} = {values[wrong[0]]:g}" for name, values in trials.items())
    if not mass < 1e40:
        found, remedy = "infinity", "Check that it is the density's logarithm, its sign, and the support."
    elif np.allclose(masses[masses != 0], mass, rtol=1e-6):
        found, remedy = f"{mass:.9g}", f"Add {-np.log(mass):.12g} to the log-density, or check the support."
    else:
        found = f"{mass:.9g}"
        remedy = "A term in the parameters, such as -log(sigma), is missing, or a domain is wrong."
    if "e" in trials:
        remedy += " Here e is a parameter; for a power of Euler's number, write exp(...)."
    raise InputError(
        f"The density {verb} to {found}, not 1, at {at}, where y is {family.domain.words}. {remedy} "
        "To have a loss normalised for you, use family_from_loss."
    )


def _require_true_forms(family: Declared) -> None:
    if family.forms:
        for form, error in form_errors(Members.at(family, _trials(family))).items():
            if not error < 1e-6:
                raise InputError(f"The stated {form} differs from what the density gives, by {error:.2g}. Correct it.")


def _with_starts(family: Declared) -> Declared:
    """Start a location and a scale from the response's own, in proportion to those of the standard member."""
    symmetry, starts = symmetry_of(family), {}
    if symmetry.location is None and symmetry.pivot is None:
        return family
    standard = {name: values[0] for name, values in _trials(family).items()}
    members = Members.at(family, standard)
    with np.errstate(all="ignore"):
        centre, spread = float(laws.mean(members)[0]), float(np.sqrt(laws.variance(members)[0]))
    on_line, has_moments = family.support == "real", np.isfinite([centre, spread]).all()
    by_moments, robust = (f"sd/{spread!r}", "iqr/2") if on_line else (f"mean/{centre!r}", "median")
    scale = by_moments if has_moments else robust
    # A location that moves an end of the support must start beyond every row, and is left to the search.
    if symmetry.location is not None and np.isfinite(laws.log_density(members, np.array([[-30.0], [30]]))).all():
        shift = centre / spread if has_moments and abs(centre) > 1e-9 * spread else 0
        starts[symmetry.location] = f"mean - {shift!r}*sd" if shift else "mean" if has_moments else "median"
    for k, power in enumerate(symmetry.powers):
        if k == symmetry.pivot or (power and family.parameters[k].domain == "positive"):
            starts[k] = f"{power}*log({scale})" if symmetry.logarithms[k] else f"({scale})**{power}"
    parameters = (dataclasses.replace(p, start=p.start or starts.get(k)) for k, p in enumerate(family.parameters))
    return dataclasses.replace(family, parameters=tuple(parameters))
