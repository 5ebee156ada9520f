"""What the user asked for, checked against the family, in a form that can be fitted again to other rows."""

from __future__ import annotations

import keyword
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from lossmith.algebra.domains import domain_named
from lossmith.algebra.links import link_named
from lossmith.errors import InputError, listed, unknown
from lossmith.families.family import Family, Parameter
from lossmith.families.likelihood import Likelihood
from lossmith.families.modifiers.recorded import CENSORING, TRUNCATION, observed
from lossmith.families.registry import family_named
from lossmith.records import record

ROW_OPTIONS = ("weights", "offset")
METHOD_OPTIONS = ("solver", "penalty", "hypothesis", "seed", "start", "bounds")
# What other libraries call our options.
_ELSEWHERE = {
    **dict.fromkeys(("scale", "dispersion", "dispformula"), "sigma"),
    **dict.fromkeys(("censored", "status", "event_col", "event_observed"), "event"),
    **dict.fromkeys(("sample_weight", "freq_weights"), "weights"),
    "exposure": "offset",
    "random_state": "seed",
}


@record("recipe")
class Recipe:
    """`settings` gives parameters a formula or a number, and `sources` gives per-row options a column,
    an expression or a number. `links` are by option, where they differ from the family's defaults.
    `methods` has those of `METHOD_OPTIONS` that were given."""

    formula: str
    family: Family
    settings: dict[str, str | float]
    sources: dict[str, str | float]
    links: dict[str, str]
    methods: dict[str, Any]

    def setting(self, parameter: Parameter) -> str | float:
        """The formula of a parameter, or the number at which it is held."""
        if parameter.option in self.settings:
            return self.settings[parameter.option]
        if parameter.option is not None and parameter.option == self.family.options[0]:
            return self.formula
        return "~ 1" if parameter.held is None else parameter.held

    def likelihood(self, family: Family) -> Likelihood:
        """The likelihood of `family`, which is this recipe's own once adapted to the response."""
        fixed = tuple(not isinstance(self.setting(p), str) for p in family.parameters)
        links = (self.links.get(p.option or "", p.link) for p in family.parameters)
        names = tuple("identity" if f else k for f, k in zip(fixed, links, strict=True))
        return Likelihood.shared(family, names, fixed)


def given_name(option: str) -> str:
    """The name of the column that holds an array given for an option."""
    return f"({option})"


def make_recipe(formula: str, family: str | Family, options: Mapping[str, Any]) -> tuple[Recipe, dict[str, Any]]:
    """The recipe for the arguments of `fit`, and the columns to add to the table for options given as arrays."""
    options = {_unescaped(name): value for name, value in options.items() if value is not None}
    family = observed(family_named(family), options)
    row_options = [*ROW_OPTIONS, *(known.name for known in family.known)]
    accepted = [*family.options, *row_options, "link", *METHOD_OPTIONS, *CENSORING, *TRUNCATION]
    for name in options:
        if name not in accepted:
            raise _unknown_option(family, name, accepted)
    for known in family.known:
        if known.name not in options:
            hint = " The response counts the successes; for yes or no, use bernoulli." * (known.name == "trials")
            raise InputError(f"The {family.name} family needs the option {known.name}: a column or a number.{hint}")
    settings = {p.option: _setting(p, options[p.option]) for p in family.parameters if p.option and p.option in options}
    if isinstance(settings.get(family.options[0]), str):
        raise InputError(f"The main formula is the one for {family.options[0]}. Give its terms there.")
    sources: dict[str, str | float] = {}
    arrays = {}
    for name in filter(options.__contains__, row_options):
        if isinstance(value := options[name], str | numbers.Real):
            sources[name] = value if isinstance(value, str) else float(value)
        else:
            sources[name], arrays[given_name(name)] = given_name(name), value
    methods = {name: options[name] for name in METHOD_OPTIONS if name in options}
    return Recipe(formula, family, settings, sources, _links(family, options.get("link", {})), methods), arrays


def _unknown_option(family: Family, name: str, accepted: list[str]) -> InputError:
    ours = _ELSEWHERE.get(name, name.removesuffix("_formula"))
    if ours in accepted:
        hint = "offset='log(exposure)'" if name == "exposure" else repr(ours)
        return InputError(f"There is no option {name!r}. Did you mean {hint}?")
    if ours in ("sigma", "nu", "tau"):
        return InputError(
            f"The {family.name} family has no parameter {ours!r}, only {listed(family.options)}. "
            f"Leave {name} out, or choose a family that has it."
        )
    return unknown(f"option of the {family.name} family called", name, accepted)


def _unescaped(option: str) -> str:
    """A parameter called lambda is given as lambda_."""
    return option[:-1] if option.endswith("_") and keyword.iskeyword(option[:-1]) else option


def _setting(parameter: Parameter, value: Any) -> str | float:
    if isinstance(value, str) and "~" in value:
        if not value.lstrip().startswith("~"):
            raise InputError(f"The formula for {parameter.option} takes no response. Write it as '~ x'.")
        return value
    domain = domain_named(parameter.domain)
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise InputError(f"{parameter.option} must be a formula such as '~ x', or a number; it is {value!r:.60}.")
    if not domain.contains(np.float64(value)):
        raise InputError(f"{parameter.option} must be {domain.words}, and {value} is not.")
    return float(value)


def _links(family: Family, given: Any) -> dict[str, str]:
    links = {}
    for option, name in (given if isinstance(given, Mapping) else {family.options[0]: given}).items():
        if option not in family.options:
            raise unknown("parameter", option, family.options)
        link, sharing = link_named(name), [p for p in family.parameters if p.option == option]
        if link.name != sharing[0].link and family.support == "classes":
            raise InputError(f"The {family.name} family has its link built in. Leave out the link option.")
        links[option] = link.name
    return links
