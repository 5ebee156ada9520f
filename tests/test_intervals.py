"""Intervals for a new observation, and confidence bands."""

import dataclasses
import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import lossmith as ls

NEW = pd.DataFrame({"x": [-1.0, 0.0, 2.0, 25.0]})


def rows_of(count, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=count)
    responses = {
        "real": x + rng.standard_t(3, count),
        "amount": rng.gamma(3, np.exp(0.3 * x)),
        "visits": rng.poisson(np.exp(1.5 + 0.3 * x)),
        "kind": rng.choice(list("abc"), count),
    }
    return pd.DataFrame({"x": x, **responses})


@pytest.fixture
def rows():
    return rows_of(30)


def test_least_squares_has_the_exact_interval_and_band(rows):
    smf = pytest.importorskip("statsmodels.formula.api")
    fit, theirs = ls.fit("real ~ x", rows), smf.ols("real ~ x", rows).fit().get_prediction(NEW)
    assert_allclose(np.transpose(fit.interval(NEW)), theirs.conf_int(obs=True, alpha=0.1), rtol=1e-10)
    assert_allclose(np.transpose(fit.confidence_band(NEW)), theirs.conf_int(), rtol=1e-10)


def test_the_general_method_is_exact_for_a_known_sigma_however_far_out(rows):
    fit = ls.fit("real ~ x", rows, sigma=2.0)
    X, new = np.c_[np.ones(30), rows.x], np.c_[np.ones(5), [*NEW.x, 1000]]
    margin = stats.norm.ppf(0.95) * 2 * np.sqrt(1 + np.diag(new @ np.linalg.inv(X.T @ X) @ new.T))
    assert_allclose(fit.interval({"x": new[:, 1]})[1] - fit.predict({"x": new[:, 1]}), margin, rtol=0.01)


def test_the_general_method_comes_close_to_the_exact_one_for_a_lognormal(rows):
    lower, upper = np.log(ls.fit("amount ~ x", rows, "lognormal").interval(NEW))
    exact = ls.fit("log(amount) ~ x", rows).interval(NEW)
    assert_allclose(upper - lower, exact[1] - exact[0], rtol=0.03)


@pytest.mark.parametrize(("response", "family"), [("real", "student_t"), ("amount", "gamma"), ("amount", "weibull")])
def test_intervals_are_wider_than_fitted_quantiles_and_tend_to_them(response, family):
    for count, most in ((30, 1.5), (20_000, 1.001)):
        fit = ls.fit(f"{response} ~ x", rows_of(count), family)
        (lower, upper), fitted = fit.interval(NEW[:2]), fit.distribution(NEW[:2]).quantile([0.05, 0.95])
        assert (lower < fitted[:, 0]).all()
        assert (upper > fitted[:, 1]).all()
        assert (upper - lower < most * np.diff(fitted).ravel()).all()


def test_an_interval_of_counts_holds_about_its_level():
    fit = ls.fit("visits ~ x", rows_of(20_000), "poisson")
    new = {"x": np.linspace(-2, 6, 200)}
    (lower, upper), law = fit.interval(new), stats.poisson(fit.predict(new))
    held = law.cdf(upper) - law.cdf(lower - 1)
    assert_array_equal([lower, upper], np.round([lower, upper]))
    assert held.min() > 0.875
    assert held.mean() == pytest.approx(0.9, abs=0.01)


@settings(max_examples=12)
@given(st.integers(-9, 9), st.sampled_from([("real", "student_t"), ("amount", "gamma")]))
def test_limits_follow_the_units(power, model):
    rows, (response, family) = rows_of(40), model
    scaled = rows.assign(**{response: rows[response] * 10.0**power})
    plain, other = (ls.fit(f"{response} ~ x", table, family) for table in (rows, scaled))
    assert_allclose(other.interval(NEW), np.multiply(plain.interval(NEW), 10.0**power), rtol=1e-4)
    assert_allclose(other.confidence_band(NEW, 0.9), np.multiply(plain.confidence_band(NEW, 0.9), 10.0**power), 1e-4)


def test_each_row_stands_alone_and_needs_no_training_rows(rows):
    fit = pickle.loads(pickle.dumps(ls.fit("amount ~ x", rows, "gamma", sigma="~ x")))
    for limits in (fit.interval, fit.confidence_band):
        whole = np.array(limits({"x": [0.5, np.nan, 4.0]}))
        assert np.isnan(whole[:, 1]).all()
        assert_allclose(whole[:, [2]], limits({"x": [4.0]}), rtol=1e-12)
        assert np.isnan(limits({"x": [np.nan]})).all()


def test_bands_of_parameters_are_wald_intervals_through_the_link(rows):
    fit = ls.fit("amount ~ x", rows, "gamma", sigma="~ x")
    for name in ("mu", "sigma"):
        expected = np.exp(fit.coefficient_intervals(0.8)[name]["Intercept"])
        assert_allclose(np.ravel(fit.confidence_band({"x": [0]}, name, 0.8)), expected)
    assert_allclose(fit.confidence_band(NEW), fit.confidence_band(NEW, "mu"))


def test_the_band_of_a_quantile_is_the_delta_method(rows):
    fit = ls.fit("real ~ x", rows, sigma="~ x")
    sigma, z = fit.distribution({"x": [2.0]}).parameters["sigma"][0], stats.norm.ppf(0.9)
    slopes = np.array([1, 2, z * sigma, 2 * z * sigma])
    lower, upper = fit.confidence_band({"x": [2.0]}, 0.9)
    assert_allclose((upper - lower) / 2, stats.norm.ppf(0.975) * np.sqrt(slopes @ fit.covariance() @ slopes), rtol=1e-5)


def test_the_band_of_a_counts_quantile_is_the_quantile_at_the_ends_of_its_mean(rows):
    fit = ls.fit("visits ~ x", rows, "poisson")
    assert_array_equal(fit.confidence_band(NEW[:3], 0.75), stats.poisson.ppf(0.75, fit.confidence_band(NEW[:3], "mu")))


def test_classes_have_a_band_each_and_no_interval(rows):
    fit = ls.fit("kind ~ 1", rows, "categorical")
    shares = rows.kind.value_counts(normalize=True).sort_index().to_numpy()
    margin = stats.norm.ppf(0.975) / np.sqrt(30 * shares * (1 - shares))
    assert_allclose(fit.confidence_band(NEW)[1][0], stats.logistic.cdf(stats.logistic.ppf(shares) + margin), rtol=1e-5)
    with pytest.raises(ls.InputError, match="Classes have no interval"):
        fit.interval(NEW)


def test_a_shape_at_its_limit_counts_as_known(rows, rng):
    rows["real"] = rows.x + rng.uniform(size=30)
    with pytest.warns(ls.LossmithWarning, match="nu goes to infinity"):
        fit = ls.fit("real ~ x", rows, "student_t")
    assert_allclose(np.diff(fit.interval(NEW), axis=0), np.diff(ls.fit("real ~ x", rows).interval(NEW), axis=0), 0.03)
    assert np.isnan(fit.confidence_band(NEW, "nu")).all()


def test_a_fit_without_standard_errors_says_so_and_gives_its_quantiles(rows):
    fit = ls.Fit(dataclasses.replace(ls.fit("real ~ x", rows).model, uncertainty=None))
    assert_allclose(np.transpose(fit.interval(NEW)), fit.distribution(NEW).quantile([0.05, 0.95]))
    for method in (fit.std_errors, fit.covariance, fit.coefficient_intervals, fit.confidence_band, fit.term_tests):
        with pytest.raises(ls.InputError, match="no standard errors"):
            method()


def test_bad_requests_are_named(rows):
    fit = ls.fit("real ~ x", rows)
    with pytest.raises(ls.InputError, match="level must lie between 0 and 1"):
        fit.interval(NEW, level=90)
    with pytest.raises(ls.InputError, match="Did you mean 'sigma'"):
        fit.confidence_band(NEW, "sigam")
    with pytest.raises(ls.InputError, match="quantile's probability"):
        fit.confidence_band(NEW, 95)
