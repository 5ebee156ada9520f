"""The options that describe a model, and their translation into the arguments of `lossmith.fit`."""

from dataclasses import dataclass
from typing import Annotated, Any

import typer

from lossmith.errors import InputError

File = Annotated[str, typer.Argument(metavar="FILE", help="CSV, TSV, Parquet or xlsx; - for standard input.")]
Formula = Annotated[str, typer.Argument(metavar="FORMULA", help='Such as "rent ~ area + district".')]


def option(panel: str, metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, rich_help_panel=panel, show_default=False)


def number_or_text(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def pairs(flag: str, example: str, given: list[str]) -> dict[str, str]:
    """The values of a repeatable option that is written NAME=VALUE."""
    parts = [text.partition("=") for text in given]
    if not all(name.strip() and value.strip() for name, _, value in parts):
        raise InputError(f"Write {flag} as NAME=VALUE, as in {flag} {example}.")
    return {name.strip(): value.strip() for name, _, value in parts}


@dataclass
class Parameters:
    """A formula or a number for each parameter but the first."""

    sigma: Annotated[str | None, option("Model", "FORMULA", 'Spread: "~ x", or a number to hold it at.')] = None
    nu: Annotated[str | None, option("Model", "FORMULA", "The third parameter, likewise.")] = None
    tau: Annotated[str | None, option("Model", "FORMULA", "The fourth parameter, likewise.")] = None
    quantile: Annotated[float | None, option("Model", "Q", "The quantile that asymmetric_laplace fits.")] = None
    set_: Annotated[
        list[str] | None, option("Model", "NAME=VALUE", 'Any parameter or option by name: "kappa=~ x".', "--set")
    ] = None
    link: Annotated[
        list[str] | None, option("Model", "LINK", "The link of the first parameter, or of another: sigma=softplus.")
    ] = None

    def arguments(self) -> dict[str, Any]:
        given = {"sigma": self.sigma, "nu": self.nu, "tau": self.tau} | pairs("--set", '"kappa=~ x"', self.set_ or [])
        arguments: dict[str, Any] = {name: number_or_text(text) for name, text in given.items() if text is not None}
        return arguments | ({} if self.quantile is None else {"quantile": self.quantile})

    def links(self, first: str) -> dict[str, str]:
        return pairs("--link", "sigma=log", [text if "=" in text else f"{first}={text}" for text in self.link or []])


@dataclass
class Rows:
    """What else each row supplies. A value is a column, an expression in columns, or a number."""

    weights: Annotated[str | None, option("Rows", "COLUMN", "How many times each row counts.")] = None
    offset: Annotated[str | None, option("Rows", "COLUMN", 'Added to the first predictor: "log(exposure)".')] = None
    trials: Annotated[str | None, option("Rows", "COLUMN", "The trials of which the response is successes.")] = None
    event: Annotated[str | None, option("Rows", "COLUMN", "1 where observed, 0 where right-censored.")] = None
    censor_below: Annotated[str | None, option("Rows", "LIMIT", "A response at or below this is censored.")] = None
    censor_above: Annotated[str | None, option("Rows", "LIMIT", "A response at or above this is censored.")] = None
    upper: Annotated[str | None, option("Rows", "COLUMN", "The truth lies between the response and this.")] = None
    truncate_below: Annotated[str | None, option("Rows", "LIMIT", "Only responses above this were kept.")] = None
    truncate_above: Annotated[str | None, option("Rows", "LIMIT", "Only responses up to this were kept.")] = None

    def arguments(self, columns: Any) -> dict[str, float | str]:
        given = {name: text for name, text in vars(self).items() if text is not None}
        return {name: text if text in columns else number_or_text(text) for name, text in given.items()}
