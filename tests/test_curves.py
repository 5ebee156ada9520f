import contextlib
import json

import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import lossmith as ls

SATURATION, START = "top * c / (k + c)", {"top": 100, "k": 0.5}


def doses(repeats=6):
    rng = np.random.default_rng(0)
    c = np.tile([0, 0.02, 0.06, 0.11, 0.22, 0.56, 1.1, 3], repeats)
    mean = 10 + 200 * c / (0.1 + c)
    columns = {"y": mean - 10 + 8 * rng.normal(size=len(c)), "amount": mean * rng.gamma(50, 1 / 50, len(c))}
    return pd.DataFrame({"c": c, "w": rng.integers(1, 4, len(c)), "count": rng.poisson(mean / 10), **columns})


def values(by_name):
    return np.array([value for part in by_name.values() for value in part.values()])


def by_scipy(rows, **options):
    point, covariance = scipy.optimize.curve_fit(
        lambda c, top, k: top * c / (k + c), rows.c, rows.y, [200, 0.2], xtol=1e-14, ftol=1e-14, **options
    )
    return point, np.sqrt(covariance.diagonal())


def test_certified_values_and_standard_errors(shared):
    for case in json.loads((shared / "reference/nist.json").read_text()):
        for start in ("start1", "start2") * (case["kind"] == "nonlinear"):
            rows = pd.read_csv(shared / "reference" / case["data"])
            fit = ls.fit_curve(f"{case['response']} ~ {case['model']}", rows, start=case[start])
            assert fit.coefficients["mu"] == pytest.approx(case["certified_values"], rel=1e-9, abs=0), case["name"]
            if case["name"] != "Lanczos1":  # its residuals are rounding
                assert fit.std_errors()["mu"] == pytest.approx(case["certified_std_devs"], rel=1e-5, abs=0)


@pytest.mark.parametrize("repeats", [6, 1_500])
def test_least_squares_agrees_with_scipy(repeats):
    fit, (point, errors) = ls.fit_curve(f"y ~ {SATURATION}", doses(repeats), START), by_scipy(doses(repeats))
    assert_allclose(values(fit.coefficients)[:2], point, rtol=1e-7)
    assert_allclose(values(fit.std_errors())[:2], errors, rtol=1e-5)


@given(st.integers(-9, 9), st.integers(-9, 9), st.sampled_from([None, 0, -1e9]), st.integers(-3, 3))
def test_units_and_poor_starts_are_harmless(y_power, c_power, top, k_power):
    rows, units = doses(), 10.0 ** np.array([y_power, c_power])
    scaled = rows.assign(y=rows.y * units[0], c=rows.c * units[1])
    fit = ls.fit_curve(f"y ~ {SATURATION}", scaled, {"top": top, "k": 10.0**k_power * units[1]})
    assert_allclose(values(fit.coefficients)[:2] / units, by_scipy(rows)[0], rtol=1e-6)


@pytest.mark.parametrize("family", ["gaussian", "logistic"])
@pytest.mark.parametrize("hill", ["top*c^h/(k^h + c^h)", "top/(1 + (k/c)^h)", "top/(1 + exp(h*(log(k) - log(c))))"])
def test_a_hill_curve_works_at_dose_zero(hill, family):
    rows, start = doses(), {**START, "h": 0.5}
    fit = ls.fit_curve(f"y ~ {hill}", rows, start, family)
    nearly = ls.fit_curve(f"y ~ {hill}", rows.assign(c=rows.c + 1e-30), start, family)
    assert_allclose(values(fit.coefficients), values(nearly.coefficients), rtol=1e-7)
    assert_allclose(values(fit.std_errors()), values(nearly.std_errors()), rtol=1e-6)
    assert np.isfinite(fit.interval({"c": [0.0]})).all()


NOISES = {
    "gamma": (
        "amount",
        {},
        lambda y, mu, s, c: scipy.stats.gamma.logpdf(y, np.exp(-2 * s[0]), 0, mu * np.exp(2 * s[0])),
    ),
    "poisson": ("count", {}, lambda y, mu, s, c: scipy.stats.poisson.logpmf(y, mu)),
    "gaussian": (
        "amount",
        {"sigma": "~ c"},
        lambda y, mu, s, c: scipy.stats.norm.logpdf(y, mu, np.exp(s[0] + s[1] * c)),
    ),
}


@pytest.mark.parametrize("family", NOISES)
def test_any_family_reaches_its_maximum_with_the_observed_information(family):
    rows, (response, options, log_density) = doses(), NOISES[family]
    fit = ls.fit_curve(f"{response} ~ base + {SATURATION}", rows, {"base": 1, **START}, family, weights="w", **options)
    point, root, c = values(fit.coefficients), np.linalg.cholesky(fit.covariance()), rows.c.to_numpy()

    def log_likelihood(step):
        base, top, k, *spread = point + root @ step
        return rows.w @ log_density(rows[response].to_numpy(), base + top * c / (k + c), spread, c)

    assert_allclose(log_likelihood(0 * point), fit.log_likelihood)
    for step in 1e-3 * np.eye(len(point)):
        assert_allclose([log_likelihood(step), log_likelihood(-step)], fit.log_likelihood - 5e-7, rtol=0, atol=1e-8)


def test_a_curve_that_is_a_line_gives_the_linear_fit():
    rows = doses().assign(g=["a", "b"] * 24, c=lambda t: t.c.where(t.index != 5))
    for family, options in [("laplace", {}), ("poisson", {"link": "log"}), ("gaussian", {"offset": "w"})]:
        with pytest.warns(ls.LossmithWarning, match="Dropped 1 of 48"):
            curve = ls.fit_curve("count ~ a + b*c + d*(g == 'b')", rows, dict.fromkeys("abd"), family, **options)
        line = ls.fit("count ~ c + g", rows.dropna(), family, **options)
        assert_allclose(curve.log_likelihood, line.log_likelihood, rtol=1e-12)
        assert np.isnan(curve.predict(rows)[5])


@pytest.mark.parametrize("seed", range(3))
def test_a_median_curve_converges_between_vertices(seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(0.1, 3, 300)
    y = 2 + np.sin(x) + 0.2 * rng.normal(size=300) + 0.4 * rng.standard_t(5, 300)
    fit = ls.fit_curve("y ~ a + b*exp(-k*x)", {"x": x, "y": y}, {"a": 1, "b": -0.5, "k": 1}, "laplace")
    k = fit.coefficients["mu"]["k"]
    assert len(fit.history) < 12
    for near in (0.999 * k, 1.001 * k):
        assert ls.fit("y ~ e", {"y": y, "e": np.exp(-near * x)}, "laplace").log_likelihood < fit.log_likelihood


@pytest.mark.parametrize("family", ["gaussian", "logistic", "laplace"])
def test_a_break_can_lie_on_a_row(family):
    x = np.repeat(np.arange(10.0), 3)
    rows = {"x": x, "y": np.minimum(x, 5) + 0.4 * np.random.default_rng(6).normal(size=30)}
    fit = ls.fit_curve("y ~ a + b*min(x, k)", rows, {"a": 1, "b": 0.5, "k": 3.3}, family)
    assert_allclose(fit.log_likelihood, ls.fit("y ~ I(min(x, 5))", rows, family).log_likelihood, rtol=1e-7)


@pytest.mark.parametrize("family", ["gaussian", "logistic", "laplace"])
def test_bounds_matter_only_where_they_bind(family):
    rows, formula = doses(), f"y ~ {SATURATION}"
    slack = ls.fit_curve(formula, rows, START, family, bounds={"k": (0.01, 0.5), "top": (0, None)})
    assert_allclose(slack.log_likelihood, ls.fit_curve(formula, rows, START, family).log_likelihood, rtol=1e-12)
    with pytest.warns(ls.LossmithWarning, match="lies on them, at k = 0.2"):
        bound = ls.fit_curve(formula, rows, START, family, bounds={"k": (0.2, None)})
    assert_allclose(bound.log_likelihood, ls.fit("y ~ 0 + I(c / (0.2 + c))", rows, family).log_likelihood, rtol=1e-12)
    assert bound.coefficients["mu"]["k"] == 0.2
    assert np.isnan(bound.std_errors()["mu"]["k"])
    assert (np.diff(bound.confidence_band({"c": [1.0]}), axis=0) > 1).all()


def test_a_profile_interval_ends_where_the_f_test_does():
    rows = doses()
    fit = ls.fit_curve(f"y ~ {SATURATION}", rows, START)
    squares = ((rows.y - fit.predict()) ** 2).sum()
    for k in fit.coefficient_intervals(method="profile", only="k")["mu"]["k"]:
        fixed = ((rows.y - ls.fit("y ~ 0 + u", rows.assign(u=rows.c / (k + rows.c))).predict()) ** 2).sum()
        assert_allclose((fixed / squares - 1) * 46, scipy.stats.f.ppf(0.95, 1, 46), rtol=1e-5)


def test_a_saved_curve_predicts_the_same(tmp_path):
    rows = doses().rename(columns={"c": "dose ~ mg"})
    fit = ls.fit_curve("y ~ E * `dose ~ mg` / (lambda + `dose ~ mg`)", rows, {"E": 1, "lambda": 1}, sigma="~ w")
    fit.save(tmp_path / "curve.json")
    assert_allclose(ls.load(tmp_path / "curve.json").interval(rows), fit.interval(rows), rtol=1e-14)


def test_exact_and_undetermined_fits_say_so():
    with pytest.warns(ls.LossmithWarning, match="residuals are all zero"):
        exact = ls.fit_curve(f"y ~ {SATURATION}", doses().assign(y=lambda t: 200 * t.c / (0.1 + t.c)), START)
    assert_allclose(values(exact.coefficients)[:2], [200, 0.1], rtol=1e-13)
    with pytest.warns(ls.LossmithWarning, match="do not determine"):
        errors = ls.fit_curve(f"y ~ a * {SATURATION}", doses(), {"a": 1, **START}).std_errors()["mu"]
    assert np.isnan(list(errors.values())).tolist() == [True, True, False]


@pytest.mark.parametrize(
    ("curve", "options", "words"),
    [
        ("top * cc / (k + c)", {}, "'cc' in the curve is neither.*Did you mean 'c'"),
        (SATURATION, {"start": None}, "needs start"),
        (SATURATION, {"start": {"top": 1, "k": None}}, "'k' needs a start value"),
        (SATURATION, {"start": {**START, "h": 1}}, "'h', which is not in the curve"),
        (SATURATION, {"bounds": {"k": (1, 2)}}, "within its bounds"),
        (SATURATION, {"bounds": {"k": 0}}, "a lower and a higher"),
        (SATURATION, {"solver": ls.Adam()}, "takes no 'solver'"),
        ("top * (c > k)", {}, "no slope in 'k'"),
        ("top * log(-c - k*k)", {}, "nan at the start values in row 0"),
        ("top * y + k", {}, "also a predictor"),
        ("top * system(k * c)", {}, "no function"),
    ],
)
def test_mistakes_are_named(curve, options, words):
    with pytest.raises(ls.InputError, match=words):
        ls.fit_curve(f"y ~ {curve}", doses(), **({"start": START} | options))


@pytest.mark.parametrize("noise", [0, 1e-9])
def test_a_large_table_with_next_to_no_noise(noise, rng):
    rows = doses(1_500).assign(y=lambda t: 200 * t.c / (0.1 + t.c) + noise * rng.normal(size=len(t)))
    with contextlib.nullcontext() if noise else pytest.warns(ls.LossmithWarning, match="residuals are all zero"):
        assert_allclose(values(ls.fit_curve(f"y ~ {SATURATION}", rows, START).coefficients)[:2], [200, 0.1], rtol=1e-11)


@pytest.mark.filterwarnings("ignore:The best fit within the bounds")
@pytest.mark.parametrize("seed", range(8))
def test_a_bound_holds_under_a_loss_with_kinks(seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(0.1, 3, 100)
    table = {"x": x, "y": 2 + 1.5 * x**0.2 + rng.laplace(0, 0.3, 100)}
    options = {"family": "laplace", "start": {"a": 1, "b": 1, "k": 0.2}, "bounds": {"k": (0.2, 3)}}
    found = ls.fit_curve("y ~ a + b * x^k", table, **options).log_likelihood
    for k in (0.2, 0.21, 0.3):
        assert found >= ls.fit(f"y ~ I(x**{k})", table, "laplace").log_likelihood - 1e-8


@pytest.mark.parametrize("seed", range(12))
def test_a_curve_on_a_time_stamp_converges_although_rounding_blurs_its_squares(seed):
    rng = np.random.default_rng(seed)
    x = 4 * rng.random(2_000)
    y = 1.7e9 + 5 * x / (1 + x) + 0.3 * rng.normal(size=len(x))
    far, near = (
        ls.fit_curve("y ~ b + top * x / (h + x)", {"x": x, "y": y - shift}, start={"b": None, "top": 4, "h": 2})
        for shift in (0, 1.7e9)
    )
    assert far.coefficients["mu"]["h"] == pytest.approx(
        near.coefficients["mu"]["h"], abs=0.01 * near.std_errors()["mu"]["h"]
    )


@pytest.mark.parametrize("seed", [6, 8])
def test_a_curve_converges_where_a_wild_row_makes_gauss_newton_overshoot(seed):
    rng = np.random.default_rng(seed)
    x = 4 * rng.random(9_000)
    y = 5 * x / (1 + x) + 0.3 * rng.normal(size=len(x))
    y[22] = 10_000
    fit = ls.fit_curve("y ~ b + top * x / (h + x)", {"x": x, "y": y}, start={"b": 0.1, "top": 4, "h": 2})
    for factor in (0.99, 1.01):
        held = ls.fit_arrays((x / (factor * fit.coefficients["mu"]["h"] + x))[:, None], y)
        assert held.log_likelihood < fit.log_likelihood
