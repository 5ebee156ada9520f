"""A model as a table of coefficients, and as text for a terminal or a notebook."""

from __future__ import annotations

import html
import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
import scipy.special

from lossmith.algebra.notation import printable
from lossmith.errors import InputError
from lossmith.families.catalogue.classes import Ordinal
from lossmith.hypotheses.flexible.learned import LearnedPredictors
from lossmith.hypotheses.predictors import NO_COEFFICIENTS
from lossmith.model.fitted import Model
from lossmith.model.recipe import given_name
from lossmith.model.terms import penalty_lines, shown_names, term_rows

_HEADINGS = ("", "estimate", "std error", "statistic", "p-value", "2.5%", "97.5%")


def coefficient_table(model: Model, level: float = 0.95) -> pd.DataFrame:
    """A row per coefficient, indexed by parameter and name, with its Wald test and interval."""
    if not 0 < level < 1:
        raise InputError(f"level must lie between 0 and 1, such as 0.95, and is {level}.")
    if isinstance(model.predictors, LearnedPredictors):
        raise InputError(NO_COEFFICIENTS)
    index = [(parameter, name) for parameter, values in model.coefficients.items() for name in values]
    estimates = np.array([value for values in model.coefficients.values() for value in values.values()])
    errors, degrees = np.full(len(index), np.nan), math.inf
    if model.uncertainty is not None:
        by_parameter = model.std_errors(model.uncertainty.covariance)
        errors = np.array([by_parameter[parameter][name] for parameter, name in index])
        degrees = model.uncertainty.residual_degrees
    with np.errstate(all="ignore"):
        statistics, margin = estimates / errors, scipy.special.stdtrit(degrees, (1 + level) / 2) * errors
    columns = {
        "estimate": estimates,
        "std_error": errors,
        "statistic": statistics,
        "p_value": 2 * scipy.special.stdtr(degrees, -np.abs(statistics)),
        "lower": estimates - margin,
        "upper": estimates + margin,
    }
    return pd.DataFrame(columns, index=pd.MultiIndex.from_tuples(index, names=["parameter", "name"]))


@dataclass(frozen=True)
class Summary:
    """What is said about a model: labelled lines, a titled table per parameter, more lines."""

    opening: list[tuple[str, str]]
    tables: list[tuple[str, list[tuple[str, ...]]]]
    closing: list[tuple[str, str]]

    def __str__(self) -> str:
        rows = [tuple(map(printable, row)) for _, table in self.tables for row in table]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]

        def line(row: tuple[str, ...]) -> str:
            cells = (cell.rjust(width) for cell, width in zip(row[1:], widths[1:], strict=True))
            return "  ".join(["", printable(row[0]).ljust(widths[0]), *cells]).rstrip()

        tables = ("\n".join([printable(title), *map(line, table)]) for title, table in self.tables)
        return "\n\n".join([_labelled(self.opening), *tables, _labelled(self.closing)])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        def row(cells: tuple[str, ...], tag: str) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

        def lines(pairs: list[tuple[str, str]]) -> str:
            return "<p>" + "<br>".join(f"<b>{html.escape(k)}</b> {html.escape(text)}" for k, text in pairs) + "</p>"

        tables = (
            f"<p><b>{html.escape(title)}</b></p>"
            + (f"<table>{row(table[0], 'th')}{''.join(row(r, 'td') for r in table[1:])}</table>" if table else "")
            for title, table in self.tables
        )
        # The class keeps a notebook from typesetting what stands between two dollar signs in a name.
        body = lines(self.opening) + "".join(tables) + lines(self.closing)
        return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


def _labelled(pairs: list[tuple[str, str]]) -> str:
    return "\n".join(f"{label:<11} {printable(text)}" for label, text in pairs)


def summarise(model: Model) -> Summary:
    family = model.assumed.family
    assumption = f"{', '.join(model.inputs.labels)} ~ {family}({', '.join(family.options)}), independently by row"
    table = coefficient_table(model) if model.predictors.spans else pd.DataFrame()
    lines = dict(zip(table.index, table.to_numpy().tolist(), strict=True))
    counted = f"{model.rows:,} rows"
    counted += f" of total weight {model.observations:,.6g}" if "weights" in model.inputs.sources else ""
    criteria = "" if math.isnan(model.degrees_of_freedom) else f", AIC {model.aic:.3f}, BIC {model.bic:.3f}"
    closing = [
        ("Fit", f"{counted}, log-likelihood {model.log_likelihood:.3f}{criteria}"),
        *penalty_lines(model),
        ("Errors", model.uncertainty.method if model.uncertainty else "this kind of fit has no standard errors"),
        *(("Note", note) for note in model.notes),
    ]
    tables = [_section(model, k, lines) for k in range(len(family.parameters))]
    opening = {
        "Assumption": assumption,
        "Family": family.predictive.about,
        "Classes": _class_words(model),
        "Given": ", ".join(_given(option, source) for option, source in model.recipe.sources.items()),
        "Loss": model.derivation.headline,
    }
    return Summary([(label, text) for label, text in opening.items() if text], tables, closing)


def _class_words(model: Model) -> str:
    """Which way round the coefficients are to be read."""
    classes, family = model.inputs.classes, model.assumed.family.predictive
    if classes is None:
        return ""
    if isinstance(family, Ordinal):
        return " < ".join(map(str, classes))
    if family.support == "binary":
        return f"the model is of the probability of {classes[1]!r}, against {classes[0]!r}"
    return f"each class is set against {classes[0]!r}"


def _given(option: str, source: str | float) -> str:
    if source == given_name(option):
        return f"{option} as an array"
    return f"{option} = {source if isinstance(source, str) else format(source, '.15g')}"


def _section(model: Model, k: int, lines: dict[tuple[str, str], list[float]]) -> tuple[str, list[tuple[str, ...]]]:
    name, link, predictors = model.assumed.family.parameters[k].name, model.likelihood.links[k], model.predictors
    if model.held[k] is not None:
        return f"{name}: held at {model.held[k]:g}", []
    title = f"{name} ({link.name} link)"
    if isinstance(predictors, LearnedPredictors):
        return f"{title}: {f'from {predictors.about}' if predictors.varies(k) else 'constant'}", []
    if k == 0 and "start" in model.recipe.methods:
        title += f" = {model.recipe.formula.partition('~')[2].strip()}"
    constant = not predictors.varies(k) and not term_rows(model, k) and (k or "offset" not in model.inputs.sources)
    if constant and link.name != "identity":
        title += f" = {float(link.to_parameter(predictors.coefficients(k)[0])):.6g}"
    rows = [(column, *_cells(*lines[name, column])) for column in shown_names(model, k)]
    return title, [_HEADINGS, *rows, *term_rows(model, k)]


def _cells(estimate: float, error: float, statistic: float, p: float, lower: float, upper: float) -> tuple[str, ...]:
    if math.isnan(error):
        return (f"{estimate:.6g}", *["-"] * 5)
    p_text = "<0.0001" if p < 1e-4 else f"{p:.4f}"
    return f"{estimate:.6g}", f"{error:.4g}", f"{statistic:.2f}", p_text, f"{lower:.5g}", f"{upper:.5g}"
