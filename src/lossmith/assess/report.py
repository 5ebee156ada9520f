"""A fit, and the comparison that chose it, as one web page that needs no script and no network."""

from __future__ import annotations

import base64
import io
import math
import os
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, cast

import jinja2
import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from lossmith import __version__
from lossmith.algebra.notation import printable
from lossmith.assess import checks
from lossmith.assess.comparison import Outcome
from lossmith.assess.covariates import Covariates
from lossmith.assess.forecast import PLOTTED_ROWS
from lossmith.assess.forecasts import Forecasts
from lossmith.assess.plots import losses, predictions, residuals
from lossmith.assess.plots.canvas import PANEL
from lossmith.assess.scores import Scores, score_rows
from lossmith.errors import LossmithWarning
from lossmith.model.fitted import Model
from lossmith.model.summary import summarise
from lossmith.writing import require_writable, write_text

_LEVEL, _PANELS_PER_KIND, _FEW_ROWS = 0.9, 6, 100
_SIZE = (0.9 * PANEL[0], 0.9 * PANEL[1])
_MARGINS = np.array([0.68, 0.56, 0.1, 0.3])  # in inches: left, bottom, right and top
# Text stays text, so the browser finds a font for any script. The salt makes the same fit give the same file.
_SVG_SETTINGS: Any = {"svg.fonttype": "none", "svg.hashsalt": "lossmith", "text.usetex": False, "text.parse_math": True}
_SVG_SETTINGS |= {"figure.autolayout": False, "figure.constrained_layout.use": False}
_CAPTIONS = {
    "fan": "About nine rows in ten should lie in the 90% band, all the way along.",
    "shares": "Each dot should be within its whisker of the line.",
    "survival": "Each of the model's curves should run through the steps that were observed.",
    "qq": "Under a right model the dots follow the line.",
    "worm": "The same, magnified. A slope means a wrong spread, a U a wrong skew, and an S wrong tails.",
    "pit": "Flat if the model is right. A U means intervals too narrow, and a hump too wide.",
    "rootogram": "A bar that ends below zero is a value that occurred more often than expected.",
    "calibration": "Dots on the line mean that the probabilities can be taken at face value.",
}

_COVERAGE_OF_COUNTS = (
    "An interval for a count or an exact zero includes its ends, so it covers more than 90% of rows. "
    "The verdict and the plots count a row on an end in part."
)


@dataclass(frozen=True)
class Picture:
    """`source` is a data URL. As an image, an SVG can run nothing and shares no names with the page."""

    source: str
    description: str
    caption: str


def write_report(
    path: str | os.PathLike[str],
    model: Model,
    training: Forecasts | None,
    held_out: Forecasts | None = None,
    outcome: Outcome | None = None,
) -> None:
    require_writable(path)
    with warnings.catch_warnings(), matplotlib.rc_context(_SVG_SETTINGS):
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        # The rows were already predicted once, and whatever there was to say of them was said then.
        warnings.simplefilter("ignore", LossmithWarning)
        content = _content(model, training, held_out, outcome)
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("lossmith.assess"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    write_text(path, pages.get_template("report.html").render(content))


def _content(model: Model, training: Forecasts | None, held_out: Forecasts | None, outcome: Outcome | None) -> Any:
    given = {"fitted rows": training, "held-out rows": held_out}
    scored = {name: rows for name, rows in given.items() if rows is not None}
    content: dict[str, Any] = {
        "version": __version__,
        "model": model,
        "summary": summarise(model),
        "derivation": Markup(model.derivation.html()),
        "outcome": outcome,
        "ranking": outcome
        and _picture(losses.comparison, outcome.ranking, size=(PANEL[0], losses.comparison_size(outcome.ranking)[1])),
        "history": _picture(losses.history, model) if model.recipe.methods.keys() & {"solver", "hypothesis"} else None,
        "rows": None,
        "is_exact": model.log_likelihood == math.inf,
    }
    if not scored or content["is_exact"]:
        return content
    samples = {name: rows.at_most(PLOTTED_ROWS) for name, rows in scored.items()}
    kind = list(scored)[-1]
    whole, checked = scored[kind], samples[kind]
    sampled = "the" if checked.rows == whole.rows else f"a random {checked.rows:,} of the"
    has_masses = not checked.has_classes and (checked.is_mass & ~checked.censored).any()
    parts = [Covariates(part) for part in checked.by_response]
    return content | {
        "rows": f"{sampled} {whole.rows:,} {kind}",
        "notes": [*whole.notes, _COVERAGE_OF_COUNTS] if has_masses else whole.notes,
        "has_few_rows": checked.effective_rows < _FEW_ROWS,
        "findings": checks.findings(checked, _LEVEL),
        "scores": score_rows({name: Scores(Forecasts(rows), _LEVEL) for name, rows in samples.items()}),
        "fit": [picture for part in parts for picture in _fit_pictures(part)],
        "by_predictor": [picture for part in parts for picture in _predictor_pictures(part)],
        "effects": [picture for part in parts for picture in _effect_pictures(part)],
        "loss": [_picture(draw, part) for part in parts for draw in (losses.density, losses.loss)],
    }


def _fit_pictures(covariates: Covariates) -> Iterator[Picture]:
    forecast = covariates.forecast
    if covariates.all:
        caption = _CAPTIONS["shares" if forecast.has_classes else "fan"]
        yield _picture(predictions.fan, covariates, covariates.main(), caption=caption)
    if forecast.censored.any() and residuals.has_survival_curve(forecast):
        by = max(covariates.leading(_PANELS_PER_KIND), key=covariates.influence, default=None)
        yield _picture(residuals.survival, forecast, by, caption=_CAPTIONS["survival"])
    for name in ["calibration"] if forecast.has_classes else ["rootogram", "qq", "worm", "pit", "calibration"]:
        yield _picture(getattr(residuals, name), forecast, caption=_CAPTIONS[name])


def _predictor_pictures(covariates: Covariates) -> Iterator[Picture]:
    for covariate in [] if covariates.forecast.has_classes else covariates.leading(_PANELS_PER_KIND):
        yield _picture(residuals.trend, covariates.forecast, covariate)
        yield _picture(residuals.coverage, covariates.forecast, covariate, _LEVEL)


def _effect_pictures(covariates: Covariates) -> Iterator[Picture]:
    """Effects on the mean, and then on each further parameter that they move."""
    model, leading = covariates.forecast.model, covariates.leading(_PANELS_PER_KIND)
    usual = predictions.usual_quantity(covariates)
    for covariate in leading:
        yield _picture(predictions.effect, covariates, covariate, usual)
    for k, parameter in enumerate(model.family.parameters):
        if parameter.option != model.family.options[0] and not covariates.forecast.response:
            for covariate in (covariate for covariate in leading if covariates.influence(covariate, k)):
                yield _picture(predictions.effect, covariates, covariate, parameter.name)


def _picture(draw: Callable[..., Axes], *arguments: Any, caption: str = "", size: Any = _SIZE) -> Picture:
    # A layout engine would double the time. The margins suit most labels, and the picture grows to hold any others.
    figure, svg = Figure(figsize=size), io.BytesIO()
    left, bottom, right, top = _MARGINS / np.tile(size, 2)
    ax = draw(figure.add_axes((left, bottom, 1 - left - right, 1 - bottom - top)), *arguments)
    labelled = cast(Bbox, ax.get_tightbbox(bbox_extra_artists=[])).transformed(figure.dpi_scale_trans.inverted())
    box, metadata = Bbox.union([figure.bbox_inches, labelled]), dict.fromkeys(("Date", "Creator", "Format", "Type"))
    figure.savefig(svg, format="svg", facecolor="white", bbox_inches=box, metadata=metadata)
    words = (ax.get_title(loc="left"), " against ".join(filter(None, [ax.get_ylabel(), ax.get_xlabel()])))
    source = "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
    return Picture(source, ": ".join(words).replace(r"\$", "$"), caption)
