import io

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.stats
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import lossmith as ls
from lossmith.assess.checks import findings, quantile_residuals
from lossmith.assess.forecast import forecast
from lossmith.tables.opening import as_table

mpl.use("agg")

FOR_ALL, FOR_NUMBERS = (
    ("__call__", "fan", "calibration", "effects", "loss"),
    ("qq", "worm", "pit", "rootogram", "coverage", "residuals"),
)
KINDS = {
    "continuous": ("cost ~ x + g", "gamma", {"sigma": "~ x"}),
    "counts": ("n ~ x + day", "poisson", {"offset": "log(end)"}),
    "weighted": ("n ~ x", "poisson", {"weights": "repeats"}),
    "censored": ("time ~ x + g", "weibull", {"event": "died"}),
    "zeros": ("claim ~ x + C(repeats)", "hurdle_gamma", {}),
    "binary": ("yes ~ x + g", "bernoulli", {}),
    "classes": ("g ~ x", "categorical", {}),
    "several": ("y + z ~ x", "multivariate_gaussian", {}),
}


@pytest.fixture(scope="module")
def rows():
    random, size = np.random.default_rng(0), 1_000
    x, end = random.normal(size=size), random.uniform(0.5, 3, size)
    life, cost = np.exp(x / 2) * random.weibull(2, size), random.gamma(4, np.exp(x / 2) / 4)
    columns = {
        "x": x,
        "g": random.choice(list("abc"), size),
        "day": pd.date_range("2020-01-01", periods=size),
        "repeats": random.integers(1, 3, size),
        "y": x + random.normal(size=size),
        "z": random.normal(size=size),
        "n": random.poisson(end * np.exp(x / 2)),
        "yes": random.logistic(x) > 0,
        "claim": cost * (random.random(size) < 0.6),
    }
    return pd.DataFrame({**columns, "cost": cost, "end": end, "time": np.minimum(life, end), "died": life <= end})


@pytest.fixture(autouse=True)
def _closing_figures():
    yield
    plt.close("all")


def fit_of(kind, rows):
    formula, family, options = KINDS[kind]
    return ls.fit(formula, rows, family, **options)


def checked(fit, rows):
    return forecast(fit.model, as_table(rows))


@pytest.mark.parametrize(
    "kind", [k if k in ("counts", "classes") else pytest.param(k, marks=pytest.mark.slow) for k in KINDS]
)
def test_every_plot_returns_axes_with_something_on_them(rows, kind):
    fit = fit_of(kind, rows)
    for name in FOR_ALL + (() if kind in ("binary", "classes") else FOR_NUMBERS):
        for ax in np.ravel(getattr(fit.plot, name)()):
            assert isinstance(ax, Axes)
            assert ax.get_title(loc="left")
            assert np.isfinite(ax.dataLim.get_points()).all(), name


@pytest.mark.parametrize("kind", ["continuous", "counts", "censored", "zeros"])
def test_a_right_model_has_gaussian_residuals_and_no_faults(rows, kind):
    predicted = checked(fit_of(kind, rows), rows)
    assert scipy.stats.kstest(quantile_residuals(predicted, seed=0), "norm").pvalue > 0.05
    assert not [finding for finding in findings(predicted, 0.9) if finding.is_fault]


def test_coverage_by_slice_exposes_what_the_overall_figure_hides(rows):
    fit = ls.fit("cost ~ poly(x, 2)", rows)
    inside = pd.Series(abs(fit.distribution().cdf(rows.cost) - 0.5) < 0.45)
    shares = fit.plot.coverage("x").collections[-1].get_offsets()[:, 1]
    assert list(shares) == pytest.approx(list(inside.groupby(pd.qcut(rows.x, len(shares))).mean()), abs=0.01)
    assert shares[-1] < 0.75 < 0.88 < inside.mean()
    assert any(f.is_fault and f.words.startswith("Coverage depends on x") for f in findings(checked(fit, rows), 0.9))


def test_the_fan_holds_its_share_of_rows_whatever_the_other_predictors_do(rows):
    fit = ls.fit("total ~ x + z", rows.assign(total=rows.y + 10 * rows.z))
    ax = fit.plot.fan("x")
    dots, band = ax.collections[-1].get_offsets(), ax.collections[1].get_paths()[0]
    assert band.contains_points(dots).mean() == pytest.approx(fit.evaluate().coverage, abs=0.005)


def test_the_fan_has_the_levels_asked_for(rows):
    fit = ls.fit("y ~ x", rows)
    ax = fit.plot.fan(levels=[0.5, 0.94])
    top = fit.distribution({"x": [rows.x.max()]}).quantile(0.97)[0]
    assert ax.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(top)


def test_residuals_show_a_curve_that_the_formula_lacks(rows):
    bent = rows.assign(y=rows.y + 0.4 * rows.x**2)
    missed, caught = (
        ls.fit(formula, bent).plot.residuals("x").collections[-1].get_offsets()[:, 1]
        for formula in ("y ~ x", "y ~ poly(x, 2)")
    )
    assert min(missed[0], missed[-1]) > 0.6 > 0.3 > abs(caught).max()


@pytest.mark.parametrize(("response", "family"), [("y", "gaussian"), ("I(y > 0.5)", "bernoulli")])
def test_the_verdict_names_a_curve_that_the_formula_lacks(rows, response, family):
    bent = rows.assign(y=rows.y - rows.x + 0.5 * rows.x**2)
    missed, caught = (
        findings(checked(ls.fit(f"{response} ~ {x} + z", bent, family), bent), 0.9) for x in ("x", "poly(x, 2)")
    )
    assert any(f.is_fault and f.words.startswith("The formula misses something in x.") for f in missed)
    assert not any(f.is_fault for f in caught)


def test_survival_steps_are_kaplan_and_meiers(rows):
    fit = ls.fit("time ~ x + g", rows, "weibull", event="died", weights="repeats")
    steps, curve = fit.plot.survival("g").lines[:2]
    group = rows[rows.g == "a"]
    repeated = group.loc[group.index.repeat(group.repeats)]
    outside = scipy.stats.ecdf(scipy.stats.CensoredData.right_censored(repeated.time, ~repeated.died)).sf
    assert steps.get_ydata()[1:] == pytest.approx(outside.evaluate(steps.get_xdata()[1:]))
    time, share = curve.get_xydata()[20]
    assert share == pytest.approx(fit.distribution(repeated).sf(time).mean())


@pytest.mark.parametrize(("lowest", "scale"), [(0, "symlog"), (1e-10, "log"), (-1e-9, "linear")])
def test_doses_over_decades_get_a_logarithmic_axis(lowest, scale, rng):
    dose = np.repeat([lowest, 1e-9, 1e-8, 3e-8, 1e-7, 1e-6, 1e-5], 4)
    table = {"dose": dose, "y": 1 / (1 + dose / 5e-8) + rng.normal(0, 0.02, len(dose))}
    ax = ls.fit_curve("y ~ top / (1 + dose / half)", table, start={"top": 1, "half": 1e-7}).plot.fan()
    assert ax.get_xscale() == scale
    assert scale == "linear" or abs(np.diff(ax.lines[0].get_ydata())).max() < 0.02


def test_amounts_over_decades_get_one_too(rows):
    assert ls.fit("I(cost**4) ~ x", rows, "lognormal").plot.fan().get_yscale() == "log"
    assert ls.fit("cost ~ g", rows, "gamma").plot.fan().get_yscale() == "linear"


def test_an_effect_is_the_prediction_at_typical_values_with_its_band(rows):
    fit = fit_of("continuous", rows)
    ax = fit.plot.effects("x")
    x, y = ax.lines[0].get_data()
    typical = {"x": x, "g": [rows.g.mode()[0]] * len(x)}
    assert y == pytest.approx(fit.predict(typical))
    assert ax.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(fit.confidence_band(typical)[1].max())
    sigma = fit.plot.effects("x", of="sigma").lines[0].get_ydata()
    assert sigma == pytest.approx(fit.distribution(typical).parameters["sigma"])


def test_a_rootogram_hangs_observed_from_expected_frequencies(rows):
    fit = fit_of("weighted", rows)
    ax = fit.plot.rootogram()
    for count, bar in enumerate(ax.containers[0][:5]):
        assert bar.get_height() ** 2 == pytest.approx(rows.repeats[rows.n == count].sum())
        expected = rows.repeats @ scipy.stats.poisson.pmf(count, fit.predict())
        assert (bar.get_y() + bar.get_height()) ** 2 == pytest.approx(expected)


def test_the_pit_histogram_is_that_of_the_centiles(rows):
    fit = fit_of("continuous", rows)
    heights = [bar.get_height() for bar in fit.plot.pit(test=rows[:500]).containers[0]]
    assert heights == pytest.approx(np.histogram(fit.distribution().cdf(rows.cost)[:500], 10, (0, 1), density=True)[0])


def test_a_miscalibrated_classifier_is_caught(rows):
    fit = fit_of("binary", rows)
    assert not findings(checked(fit, rows), 0.9)[0].is_fault
    assert findings(checked(fit, rows.assign(x=4 * rows.x)), 0.9)[0].is_fault


@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_array])
def test_columns_of_a_matrix_are_predictors(rows, kind):
    X = kind(rows[["z", "x"]].to_numpy())
    fit = ls.fit_arrays(X, rows.y)
    assert fit.plot.fan(test=X, y=rows.y).get_xlabel().startswith("x1")
    x, y = fit.plot.effects("x1").lines[0].get_data()
    assert np.polyfit(x, y, 1)[0] == pytest.approx(fit.coefficients["mu"]["x1"])


def test_given_axes_are_used_and_settings_left_alone(rows):
    ax, settings = Figure().add_subplot(), dict(mpl.rcParams)
    assert ls.fit("y ~ x", rows).plot.worm(ax=ax) is ax
    assert not plt.get_fignums()
    assert dict(mpl.rcParams) == settings


def test_the_comparison_has_two_standard_errors_to_either_side(rows):
    ranking = ls.compare("cost ~ x", rows, ["gamma", "lognormal"], sigma="~ 1")
    ax, last = ranking.plot(), ranking.table.iloc[-1]
    assert [label.get_text() for label in ax.get_yticklabels()] == list(ranking.table.index)
    assert ax.dataLim.x1 == pytest.approx(last.difference + 2 * last.std_error)


def test_the_learning_curve_is_the_history(rows):
    fit = ls.fit("y ~ x", rows, solver=ls.GradientDescent(learning_rate=0.5, steps=200))
    steps, losses = fit.plot.history().lines[0].get_data()
    assert (tuple(steps), tuple(losses)) == (fit.history.steps, fit.history.training)


def test_names_stay_text(rows):
    name, level = r"$\frac{ in $", r"_$\oops$"
    table = {name: rows.x, "g": rows.g.replace("a", level), "y": rows.y}
    for ax in (ls.fit(f"y ~ `{name}`", table).plot.effects(), ls.fit("g ~ y", table, "categorical").plot.calibration()):
        svg = io.StringIO()
        with mpl.rc_context({"svg.fonttype": "none"}):
            ax.figure.savefig(svg, format="svg")
        assert f"{name}</text>" in svg.getvalue() or f"{level}</text>" in svg.getvalue()


@pytest.mark.parametrize(
    ("kind", "plot", "options", "words"),
    [
        ("classes", "qq", {}, "use the calibration plot"),
        ("binary", "coverage", {}, "Use the calibration plot"),
        ("continuous", "fan", {"x": "X"}, "Did you mean 'x'"),
        ("continuous", "effects", {"of": "sigm", "ax": [Figure().add_subplot()] * 2}, "Did you mean 'sigma'"),
        ("continuous", "coverage", {"ax": Figure().add_subplot()}, "2 panels"),
        ("classes", "survival", {}, "censored only from above"),
        ("continuous", "fan", {"levels": [50, 90]}, "between 0 and 1"),
        ("continuous", "fan", {"x": {"x": [1]}}, "write test="),
        ("continuous", "worm", {"ax": 3}, "Matplotlib axes"),
        ("counts", "worm", {"seed": -1, "ax": Figure().add_subplot()}, "seed must be"),
        ("continuous", "pit", {"response": "y"}, "no response 'y'"),
    ],
)
def test_what_cannot_be_drawn_is_refused(rows, kind, plot, options, words):
    with pytest.raises(ls.InputError, match=words):
        getattr(fit_of(kind, rows).plot, plot)(**options)
    assert not plt.get_fignums()
