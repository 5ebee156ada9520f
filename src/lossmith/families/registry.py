"""The catalogue by name."""

from __future__ import annotations

import functools
import importlib
import pkgutil
import re

from lossmith.errors import InputError, unknown
from lossmith.families import catalogue
from lossmith.families.family import Family
from lossmith.families.modifiers.zeros import WithZeros

_PREFIXES = {"zero_inflated_": False, "zero_adjusted_": True, "hurdle_": True}
# Names that other packages use, and what to do here.
_FROM_GAMLSS = {
    "no": "gaussian", "lo": "logistic", "tf": "student_t", "pe2": "generalized_normal", "sn1": "skew_normal",
    "st2": "skew_t", "shasho": "sinh_arcsinh", "rg": "gumbel", "exp": "exponential", "ga": "gamma",
    "ig": "inverse_gaussian", "logno": "lognormal", "wei": "weibull", "gg": "generalized_gamma", "be": "beta",
    "po": "poisson", "geom": "geometric", "nbi": "negative_binomial", "bi": "binomial", "bb": "beta_binomial",
    "zinbi": "zero_inflated_negative_binomial", "zap": "hurdle_poisson", "zanbi": "hurdle_negative_binomial",
    "zaga": "hurdle_gamma",
}  # fmt: skip
_POINTERS = {
    **{code: f"Here it is called {name!r}, with the same parameters." for code, name in _FROM_GAMLSS.items()},
    **{link: f"Use family='bernoulli' with link={link!r}." for link in ("logit", "probit", "cloglog")},
    "quasipoisson": "Use 'negative_binomial', or 'poisson' with std_errors('robust').",
    "quasibinomial": "Use 'beta_binomial', or 'binomial' with std_errors('robust').",
    "cox": "Lifetimes take a law of their own: 'weibull' with event=... has proportional hazards.",
}


@functools.cache
def _contents() -> tuple[dict[str, Family], dict[str, str]]:
    families: dict[str, Family] = {}
    aliases: dict[str, str] = {}
    for found in pkgutil.iter_modules(catalogue.__path__):
        module = importlib.import_module(f"{catalogue.__name__}.{found.name}")
        families |= {value.name: value for value in vars(module).values() if isinstance(value, Family)}
        aliases |= getattr(module, "ALIASES", {})
    return dict(sorted(families.items())), aliases


def registered_families() -> list[Family]:
    """Every family that a module of the catalogue declares."""
    return list(_contents()[0].values())


def aliases_of(family: Family) -> list[str]:
    return sorted(alias for alias, name in _contents()[1].items() if name == family.name)


def family_named(name: str | Family) -> Family:
    """The family of this name or alias, in any letter case. A family is returned as it is."""
    if isinstance(name, Family):
        return name
    if not isinstance(name, str):
        raise InputError(f"A family is a name such as 'gamma' or a Family, not {type(name).__name__}.")
    return _family_named(name)


@functools.lru_cache(maxsize=256)
def _family_named(name: str) -> Family:
    families, aliases = _contents()
    key = re.sub(r"[\s-]+", "_", name.strip().lower())
    key = key.replace("generalised", "generalized")
    if aliases.get(key, key) in families:
        return families[aliases.get(key, key)]
    for prefix, is_hurdle in _PREFIXES.items():
        if key.startswith(prefix) and not key.removeprefix(prefix).startswith(tuple(_PREFIXES)):
            return WithZeros(family_named(key.removeprefix(prefix)), is_hurdle)
    if key in _POINTERS:
        raise InputError(f"There is no family {name!r}. {_POINTERS[key]}")
    raise unknown("family", name, families)


def zero_inflated(family: str | Family) -> Family:
    """The family with extra zeros, whose probability is a further parameter: the first free of sigma, nu, tau, xi.

    >>> zero_inflated("negative_binomial")
    <family zero_inflated_negative_binomial(mu, sigma, nu)>
    """
    return WithZeros(family_named(family), False)


def hurdle(family: str | Family) -> Family:
    """Zero with a probability of its own, named as under `zero_inflated`, and otherwise the family above zero.

    >>> hurdle("gamma")
    <family hurdle_gamma(mu, sigma, nu)>
    """
    return WithZeros(family_named(family), True)
