"""The options that choose a family and a way of fitting."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import lossmith as ls
from lossmith.cli.options import given_only, items, number, option, pairs
from lossmith.errors import InputError, unknown

if TYPE_CHECKING:
    from lossmith.families.family import Family


@dataclass
class Own:
    """A family of the user's own."""

    log_density: Annotated[
        str | None, option("Your own family", "EXPRESSION", 'In y and the parameters: "-y/mu - log(mu)".')
    ] = None
    loss: Annotated[
        str | None, option("Your own family", "EXPRESSION", 'The loss, whose family is found: "abs(y - mu)".')
    ] = None
    support: Annotated[
        str | None, option("Your own family", "DOMAIN", "Where y lies: real, positive, count, binary, unit, ...")
    ] = None
    parameter: Annotated[
        list[str] | None, option("Your own family", "NAME=DOMAIN", "Each parameter of the density: sigma=positive.")
    ] = None

    def check(self, name: str | None) -> None:
        if sum(text is not None for text in (name, self.log_density, self.loss)) > 1:
            raise InputError("Give only one of a family's name, --log-density and --loss.")
        if self.parameter and self.log_density is None:
            raise InputError("--parameter declares a parameter of --log-density. For a formula or a value, use --set.")
        if self.support and self.log_density is None and self.loss is None:
            raise InputError("--support goes with --log-density or --loss. A named family has its own.")

    def family(self, name: str | None) -> "Family":
        from lossmith.families.registry import family_named

        self.check(name)
        support = given_only(support=self.support)
        if self.log_density is not None:
            domains = pairs("--parameter", "sigma=positive", items(self.parameter)) or None
            return ls.family_from_log_density(self.log_density, parameters=domains, **support)
        return family_named(name or "gaussian") if self.loss is None else ls.family_from_loss(self.loss, **support)


@dataclass
class Noise:
    family: Annotated[
        str | None, option("Model", "NAME", "The noise to assume, from `lossmith families`. By default gaussian.")
    ] = None
    link: Annotated[
        list[str] | None, option("Model", "LINK", "The link of the first parameter, or of another: sigma=softplus.")
    ] = None
    components: Annotated[int | None, option("Model", "COUNT", "Fit a mixture of this many of the family.")] = None

    def chosen(self, own: Own) -> "Family":
        family = own.family(self.family)
        return family if self.components is None else ls.mixture(family, components=self.components)

    def links(self, family: "Family") -> dict[str, str] | None:
        named = [text if "=" in text else f"{family.options[0]}={text}" for text in items(self.link)]
        return pairs("--link", "sigma=log", named) or None


@dataclass
class Penalised:
    penalty: Annotated[str | None, option("Penalty", "NAME", "ridge, lasso, elastic_net or firth.")] = None
    strength: Annotated[float | None, option("Penalty", "NUMBER", "Chosen from the data unless given.")] = None
    l1_ratio: Annotated[float | None, option("Penalty", "SHARE", "For elastic_net: 0 is ridge, 1 the lasso.")] = None
    choose: Annotated[str | None, option("Penalty", "RULE", "How to choose the strength: cv, 1se, aic or bic.")] = None

    def chosen(self) -> Any:
        from lossmith.families.penalties import penalty_named

        settings = given_only(strength=self.strength, l1_ratio=self.l1_ratio, choose=self.choose)
        if self.penalty not in (None, "firth"):
            return penalty_named(self.penalty, **settings)
        if settings:
            raise InputError("--strength, --l1-ratio and --choose go with --penalty ridge, lasso or elastic_net.")
        return self.penalty


@dataclass
class Curve:
    start: Annotated[
        list[str] | None,
        option("Curve", "NAME=VALUE", "Read the formula as a curve in these parameters: top=200,k=0.1."),
    ] = None
    bounds: Annotated[list[str] | None, option("Curve", "NAME=LOW:HIGH", "Either end may be left out: k=0:.")] = None

    def arguments(self) -> dict[str, Any]:
        """A parameter that enters the curve linearly needs no value."""
        if self.bounds and self.start is None:
            raise InputError("--bounds limits the parameters of a curve. Name them with --start.")
        given = (text.partition("=") for text in items(self.start))
        start = {name.strip(): number("--start", text) if text else None for name, _, text in given}
        bounds = {name: _ends(text) for name, text in pairs("--bounds", "k=0:10", items(self.bounds)).items()}
        return given_only(start=start or None, bounds=bounds or None)


def _ends(text: str) -> tuple[float | None, ...]:
    if text.count(":") != 1:
        raise InputError("Write --bounds as NAME=LOW:HIGH, as in --bounds k=0:10, or k=0: for a lower bound alone.")
    return tuple(number("--bounds", end) if end.strip() else None for end in text.split(":"))


@dataclass
class Solving:
    solver: Annotated[str, option("Solver", "NAME", "newton, which is the default, gradient_descent or adam.")] = (
        "newton"
    )
    learning_rate: Annotated[float | None, option("Solver", "RATE", "For gradient_descent and adam.")] = None
    steps: Annotated[int | None, option("Solver", "COUNT", "The most steps that they take.")] = None
    batch_size: Annotated[int | None, option("Solver", "ROWS", "The rows in each step; else all.")] = None

    def chosen(self) -> Any:
        kinds = {"gradient_descent": ls.GradientDescent, "adam": ls.Adam}
        settings = given_only(learning_rate=self.learning_rate, steps=self.steps, batch_size=self.batch_size)
        if self.solver in kinds:
            return kinds[self.solver](**settings)
        if self.solver != "newton":
            raise unknown("solver", self.solver, ["newton", *kinds])
        if settings:
            raise InputError("--learning-rate, --steps and --batch-size go with --solver gradient_descent or adam.")
        return None
