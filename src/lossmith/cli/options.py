"""The options that several commands share, and their translation into the library's arguments."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Annotated, Any

import typer

import lossmith as ls
from lossmith.errors import InputError
from lossmith.writing import require_apart, require_writable

File = Annotated[
    str, typer.Argument(metavar="FILE", help="CSV, TSV, Parquet, xlsx or a pattern; - for standard input.")
]
Formula = Annotated[str, typer.Argument(metavar="FORMULA", help='Such as "rent ~ area + district".')]
ModelFile = Annotated[str, typer.Argument(metavar="MODEL", help="A file written by `lossmith fit --save`.")]

_NOT_PARAMETERS = {
    "family",
    "formula",
    "table",
    "families",
    "estimate",
    "penalty",
    "solver",
    "hypothesis",
    "seed",
    "start",
}


Hypothesis = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="mlp or boosting, in place of linear predictors.", rich_help_panel="Model"),
]


def option(panel: str, metavar: str, text: str, *names: str, **checks: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, rich_help_panel=panel, show_default=False, **checks)


def switch(panel: str, name: str, text: str) -> Any:
    return typer.Option(name, help=text, rich_help_panel=panel)


def number_or_text(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def number(flag: str, text: str) -> float:
    if isinstance(value := number_or_text(text), str):
        raise InputError(f"{flag} needs a number, and {text!r} is not one.")
    return value


def items(given: list[str] | None) -> list[str]:
    """The values of an option that may be repeated, or given once with commas between them."""
    return [item.strip() for text in given or [] for item in text.split(",") if item.strip()]


def given_only(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def require_outputs(outputs: list[str | None], *inputs: str) -> None:
    """Refuse, before any work is done, an output that cannot be written or that would destroy another file in use."""
    from lossmith.tables.large.streams import files_of

    names = [name for name in outputs if name is not None]
    for name in names:
        require_writable(name)
    if names:
        require_apart(names, [file.path for name in inputs for file in files_of(ls.File(name))])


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

    def arguments(self) -> dict[str, Any]:
        named = pairs("--set", '"kappa=~ x"', self.set_ or [])
        for name in named.keys() & _NOT_PARAMETERS:
            raise InputError(f"--set is for the parameters of a family, and {name} is not one. Try --{name}.")
        given = given_only(sigma=self.sigma, nu=self.nu, tau=self.tau) | named
        return {name: number_or_text(text) for name, text in given.items()} | given_only(quantile=self.quantile)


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

    def arguments(self, columns: Any) -> dict[str, Any]:
        """A column's name, such as 2024, is not taken for a number."""
        return {
            name: text if text in columns else number_or_text(text) for name, text in given_only(**vars(self)).items()
        }


@dataclass
class Reading:
    """What a file may leave in doubt. A message says when one of these is needed."""

    encoding: Annotated[str | None, option("File", "NAME", "If not UTF-8: cp1252, utf-16, shift_jis, ...")] = None
    separator: Annotated[str | None, option("File", "CHARACTER", "What stands between cells; also tab or space.")] = (
        None
    )
    decimal: Annotated[str | None, option("File", "MARK", "The decimal mark: point or comma.")] = None
    date_format: Annotated[str | None, option("File", "FORMAT", 'Such as "%d/%m/%Y".')] = None
    missing: Annotated[list[str] | None, option("File", "TEXT", "What marks a gap, in place of NA and the like.")] = (
        None
    )
    skip: Annotated[int | None, option("File", "LINES", "How many lines stand above the header.")] = None
    sheet: Annotated[str | None, option("File", "NAME", "The sheet of a workbook.")] = None
    memory: Annotated[
        str | None, option("File", "SIZE", "Rows that would take more are streamed; 2GB if not given.")
    ] = None
    scheduler: Annotated[
        str | None, option("File", "ADDRESS", "Of a Dask cluster, whose workers then read and keep the rows.")
    ] = None

    def source(self, path: str) -> "ls.File":
        marks = {"point": ".", "comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "space": " "}
        named = given_only(separator=self.separator, decimal=self.decimal)
        options: dict[str, Any] = vars(self) | {name: marks.get(text, text) for name, text in named.items()}
        return ls.File(path, dask=options.pop("scheduler") is not None, **options)

    def connection(self) -> AbstractContextManager[None]:
        from lossmith.tables.large.cluster import connected

        return nullcontext() if self.scheduler is None else connected(self.scheduler)
