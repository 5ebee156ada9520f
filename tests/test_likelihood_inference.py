"""Profile intervals, likelihood-ratio tests, the bootstrap and Firth's penalty."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import lossmith as ls

CUTOFF = stats.chi2.ppf(0.95, 1)


@pytest.fixture
def rows(rng):
    x, z, g = rng.normal(size=80), rng.normal(size=80), rng.choice(list("abc"), 80)
    eta = 0.5 + 0.6 * x + 0.4 * (g == "b")
    responses = {
        "real": eta + rng.standard_t(4, 80),
        "amount": rng.gamma(3, np.exp(eta) / 3),
        "visits": rng.poisson(np.exp(eta) * rng.gamma(2, 0.5, 80)),
        "yes": (rng.logistic(size=80) < eta).astype(int),
        "kind": rng.choice(["red", "green", "blue"], 80),
    }
    return pd.DataFrame({"x": x, "z": z, "g": g, "w": rng.integers(1, 4, 80), **responses})


@pytest.mark.parametrize(
    ("response", "family"), [("yes", "bernoulli"), ("amount", "gamma"), ("real", "student_t"), ("real", "laplace")]
)
def test_the_likelihood_has_fallen_by_the_cutoff_at_a_profiles_ends(rows, response, family):
    fit = ls.fit(f"{response} ~ x + z", rows, family)
    lower, upper = fit.coefficient_intervals(method="profile", only="x")["mu"]["x"]
    assert lower < fit.coefficients["mu"]["x"] < upper
    for end in (lower, upper):
        held = ls.fit(f"{response} ~ z", rows, family, offset=end * rows.x)
        assert 2 * (fit.log_likelihood - held.log_likelihood) == pytest.approx(CUTOFF, abs=1e-4)


def test_profile_of_a_further_parameter(rows):
    fit = ls.fit("amount ~ x", rows, "gamma")
    for end in fit.coefficient_intervals(method="profile", only="sigma")["sigma"]["Intercept"]:
        held = ls.fit("amount ~ x", rows, "gamma", sigma=np.exp(end))
        assert 2 * (fit.log_likelihood - held.log_likelihood) == pytest.approx(CUTOFF, abs=1e-4)


@pytest.mark.parametrize("offset", [0, 1e8])
def test_profiles_of_least_squares_are_the_t_intervals_in_any_basis(rows, offset):
    fit = ls.fit("real ~ x + z", rows.assign(x=rows.x + offset, z=rows.z - offset))
    wald, profile = (fit.coefficient_intervals(0.9, method, only="mu")["mu"] for method in ("wald", "profile"))
    assert_allclose(list(profile.values()), list(wald.values()), rtol=1e-5)
    assert_allclose(list(wald.values()), fit.table(0.9).loc["mu", ["lower", "upper"]])


def test_a_profile_at_a_boundary_is_open_on_one_side(rows, rng):
    rows.loc[rows.g == "c", "yes"] = 0
    with pytest.warns(ls.LossmithWarning, match="one outcome"):
        fit = ls.fit("yes ~ g", rows, "bernoulli")
    lower, upper = fit.coefficient_intervals(method="profile")["mu"]["g[T.c]"]
    held = ls.fit("yes ~ b", rows.assign(b=rows.g == "b"), "bernoulli", offset=upper * (rows.g == "c"))
    assert lower == -np.inf
    assert 2 * (fit.log_likelihood - held.log_likelihood) == pytest.approx(CUTOFF, abs=1e-4)

    light = {"y": rng.uniform(size=60)}
    with pytest.warns(ls.LossmithWarning, match="nu goes to infinity"):
        fit = ls.fit("y ~ 1", light, "student_t")
    lower, upper = fit.coefficient_intervals(method="profile")["nu"]["Intercept"]
    held = ls.fit("y ~ 1", light, "student_t", nu=np.exp(lower))
    assert upper == np.inf
    assert 2 * (fit.log_likelihood - held.log_likelihood) == pytest.approx(CUTOFF, abs=1e-3)


def test_least_squares_gets_exact_f_tests(rows):
    sm, smf = pytest.importorskip("statsmodels.api"), pytest.importorskip("statsmodels.formula.api")
    small, large = (smf.ols(formula, rows).fit() for formula in ("real ~ x", "real ~ x + z + g"))
    ours = ls.fit("real ~ x + z + g", rows)
    assert ls.likelihood_ratio_test(ours, ls.fit("real ~ x", rows)).p_value == pytest.approx(
        large.compare_f_test(small)[1]
    )
    expected = sm.stats.anova_lm(large, typ=2)["PR(>F)"][["x", "z", "g"]]
    assert_allclose(ours.term_tests().p_value["mu"], expected)


def test_each_term_is_tested_without_the_interactions_that_contain_it(rows):
    def statistic(*formulas):
        fits = (ls.fit(f"amount ~ {mu}", rows, "gamma", sigma=f"~ {sigma}") for mu, sigma in formulas)
        return ls.likelihood_ratio_test(*fits).statistic

    found = ls.fit("amount ~ x * g", rows, "gamma", sigma="~ z").term_tests()
    expected = {
        ("mu", "x"): statistic(("g", "z"), ("x + g", "z")),
        ("mu", "g"): statistic(("x", "z"), ("x + g", "z")),
        ("mu", "x:g"): statistic(("x + g", "z"), ("x * g", "z")),
        ("sigma", "z"): statistic(("x * g", "1"), ("x * g", "z")),
    }
    assert found.statistic.to_dict() == pytest.approx(expected, abs=1e-6)
    assert_allclose(found.p_value, stats.chi2.sf(found.statistic, [1, 2, 2, 1]))


def test_a_term_leaves_every_class_at_once(rows):
    fit = ls.fit("kind ~ x + g", rows, "categorical")
    expected = ls.likelihood_ratio_test(ls.fit("kind ~ x", rows, "categorical"), fit)
    assert tuple(fit.term_tests().loc["mu", "g"]) == pytest.approx((expected.statistic, 4, expected.p_value))


def test_a_boundary_halves_the_p_value(rows):
    poisson, wider = (ls.fit("visits ~ x", rows, family) for family in ("poisson", "negative_binomial"))
    test = ls.likelihood_ratio_test(poisson, wider)
    assert test.p_value == pytest.approx(stats.chi2.sf(2 * (wider.log_likelihood - poisson.log_likelihood), 1) / 2)
    with pytest.raises(ls.InputError, match="terms of sigma have no meaning"):
        ls.likelihood_ratio_test(poisson, ls.fit("visits ~ x", rows, "negative_binomial", sigma="~ z"))


def test_nesting_is_found_by_what_the_columns_span(rows):
    for small, options, large in [
        ("amount ~ x", {}, "amount ~ poly(x, 3)"),
        ("amount ~ I(x + z)", {}, "amount ~ x + z"),
        ("amount ~ 1", {"offset": "x"}, "amount ~ x"),
        ("amount ~ x", {"sigma": 0.5}, "amount ~ x"),
    ]:
        assert (
            ls.likelihood_ratio_test(ls.fit(small, rows, "gamma", **options), ls.fit(large, rows, "gamma")).degrees > 0
        )


@pytest.mark.parametrize(
    ("formula", "options", "words"),
    [
        ("amount ~ z + g", {}, "cannot give mu every form"),
        ("amount ~ z", {}, "equally many"),
        ("amount ~ x + z", {"offset": "log(w)"}, "cannot give mu"),
        ("amount ~ x + z", {"link": "softplus"}, "cannot give mu"),
        ("amount ~ x + z + g", {"sigma": 0.5}, "cannot give sigma"),
        ("amount ~ x + z", {"family": "lognormal"}, "not known to be a special case"),
        ("I(2 * amount) ~ x + z", {}, "differ in their rows, responses"),
        ("amount ~ x + z", {"weights": "w"}, "differ in their rows, responses"),
    ],
)
def test_fits_that_do_not_compare_are_refused(rows, formula, options, words):
    with pytest.raises(ls.InputError, match=words):
        ls.likelihood_ratio_test(
            ls.fit("amount ~ x", rows, "gamma"), ls.fit(formula, rows, **{"family": "gamma"} | options)
        )


def test_fits_to_other_rows_are_refused(rows):
    with pytest.raises(ls.InputError, match=r"different rows \(80 and 79\)"):
        ls.likelihood_ratio_test(ls.fit("real ~ x", rows), ls.fit("real ~ x + z", rows[1:]))


def test_the_bootstrap_is_seeded_and_agrees_with_theory(rows):
    fit = ls.fit("real ~ x", rows, weights="w")
    drawn, expected = fit.bootstrap(400, seed=1), fit.std_errors("observed")
    assert drawn.draws[:5].equals(fit.bootstrap(5, seed=1).draws)
    assert not drawn.draws[:5].equals(fit.bootstrap(5, seed=2).draws)
    for parameter, errors in expected.items():
        assert drawn.std_errors()[parameter] == pytest.approx(errors, rel=0.12)
    assert_allclose(drawn.intervals()["mu"]["x"], fit.coefficient_intervals()["mu"]["x"], atol=expected["mu"]["x"] / 2)
    with pytest.raises(ls.InputError, match="whole numbers"):
        ls.fit("real ~ x", rows, weights="w / 2").bootstrap()


def test_the_bootstrap_draws_classes(rows):
    fit = ls.fit("kind ~ 1", rows, "categorical")
    assert fit.bootstrap(150).std_errors()["mu[red]"] == pytest.approx(fit.std_errors()["mu[red]"], rel=0.2)


def test_replicates_that_fail_are_counted():
    fit = ls.fit("y ~ x", {"x": np.arange(12), "y": [0, 0, 0, 1, 0, 0, 1, 0, 1, 1, 1, 1]}, "bernoulli")
    with pytest.warns(ls.LossmithWarning, match="of 30 replicates could not be fitted.*Separation"):
        drawn = fit.bootstrap(30)
    assert len(drawn.draws) + drawn.failures == 30


def test_firth_adds_a_half_to_each_cell_of_a_saturated_table():
    table = {"x": [0, 0, 1, 1, 1], "y": [0, 1, 1, 1, 1], "w": [7, 2, 1, 2, 3], "kind": list("abaac")}
    fit = ls.fit("y ~ x", table, "bernoulli", weights="w", penalty="firth")
    assert fit.coefficients["mu"]["x"] == pytest.approx(np.log(6.5 / 0.5 / (2.5 / 7.5)), abs=1e-7)
    counts = ls.fit("y ~ x", {"x": [0, 0, 1, 1], "y": [0, 0, 3, 4]}, "poisson", penalty="firth")
    assert_allclose(counts.predict({"x": [0, 1]}), [0.5 / 2, 7.5 / 2], rtol=1e-7)
    classes = ls.fit("kind ~ x", table, "categorical", weights="w", penalty="firth")
    assert_allclose(classes.predict({"x": [0, 1]}), [np.array([15, 5, 1]) / 21, np.array([7, 1, 7]) / 15], rtol=1e-6)
    trials = ls.fit("y ~ x", {"x": [0, 1], "y": [2, 6], "n": [9, 6]}, "binomial", trials="n", penalty="firth")
    assert trials.coefficients["mu"] == pytest.approx(fit.coefficients["mu"], abs=1e-6)


@pytest.mark.parametrize("link", ["logit", "probit"])
def test_firth_is_finite_under_separation_and_profiles_its_penalised_likelihood(rows, link):
    rows["yes"] = (rows.x > 0.2).astype(int)
    X, law = np.c_[np.ones(80), rows.x], stats.logistic if link == "logit" else stats.norm

    def loss(b):
        eta = X @ b
        weights = np.exp(2 * law.logpdf(eta) - law.logcdf(eta) - law.logsf(eta))
        return -law.logcdf((2 * rows.yes - 1) * eta).sum() - np.linalg.slogdet(X.T * weights @ X)[1] / 2

    fit = ls.fit("yes ~ x", rows, "bernoulli", link=link, penalty="firth")
    estimate = np.array(list(fit.coefficients["mu"].values()))
    assert_allclose(optimize.approx_fprime(estimate, loss, 1e-7), 0, atol=1e-5)
    assert fit.log_likelihood == pytest.approx(law.logcdf((2 * rows.yes - 1) * (X @ estimate)).sum())
    lower = fit.coefficient_intervals(method="profile", only="x")["mu"]["x"][0]
    held = optimize.minimize_scalar(lambda a: loss([a, lower]), (-1, 0))
    assert 2 * (held.fun - loss(estimate)) == pytest.approx(CUTOFF, abs=1e-4)
    assert fit.term_tests().p_value["mu", "x"] < 1e-10


def test_firth_names_the_families_that_it_is_for(rows):
    with pytest.raises(ls.InputError, match="not for gamma"):
        ls.fit("amount ~ x", rows, "gamma", penalty="firth")


@pytest.mark.parametrize("limit", ["censor_below", "truncate_below"])
def test_the_bootstrap_censors_and_truncates_as_the_data_were(rng, limit):
    y = rng.normal(size=400)
    y = np.maximum(y, 0.3) if limit == "censor_below" else y[y > -0.7]
    fit = ls.fit("y ~ 1", {"y": y}, **{limit: 0.3 if limit == "censor_below" else -0.7})
    draws, error = fit.bootstrap(120).draws["mu", "Intercept"], fit.std_errors()["mu"]["Intercept"]
    assert draws.median() == pytest.approx(fit.coefficients["mu"]["Intercept"], abs=0.3 * error)
    assert draws.std() == pytest.approx(error, rel=0.25)


def test_the_bootstrap_refuses_censoring_that_it_cannot_repeat(rows):
    with pytest.raises(ls.InputError, match="censoring that `event` records"):
        ls.fit("amount ~ x", rows, "weibull", event="yes").bootstrap()


def test_changed_rows_are_noticed_where_the_solver_had_a_copy(rng):
    X, y = rng.normal(size=(50, 2)), rng.normal(size=50)
    small, large = ls.fit_arrays(X[:, :1].copy(), y), ls.fit_arrays(X, y)
    X *= 2
    for call in (large.bootstrap, lambda: ls.likelihood_ratio_test(small, large)):
        with pytest.raises(ls.InputError, match="changed since the fit"):
            call()


def test_a_curve_has_profiles_that_stop_at_its_bounds_and_the_rest(rng):
    c = np.linspace(0.05, 2, 40)
    rows = {"c": c, "rate": 200 * c / (0.3 + c) + 10 * rng.normal(size=40)}
    fit = ls.fit_curve("rate ~ top * c / (k + c)", rows, start={"top": 150, "k": 0.3})
    lower, upper = fit.coefficient_intervals(method="profile", only="k")["mu"]["k"]
    held = ls.fit_curve(f"rate ~ top * c / ({upper!r} + c)", rows, start={"top": 150})
    assert ls.likelihood_ratio_test(held, fit, nested="interior").p_value == pytest.approx(0.05, abs=1e-5)
    with pytest.raises(ls.InputError, match="cannot be checked"):
        ls.likelihood_ratio_test(held, fit)
    for errors in (fit.bootstrap(40).std_errors(), fit.std_errors("HC3")):
        assert errors["mu"] == pytest.approx(fit.std_errors()["mu"], rel=0.4)
    start, most = {"top": 150, "k": lower}, upper - 0.01
    bounded = ls.fit_curve("rate ~ top * c / (k + c)", rows, start=start, bounds={"k": (0, most)})
    assert bounded.coefficient_intervals(method="profile", only="k")["mu"]["k"] == pytest.approx((lower, most))


def test_the_profiles_of_a_mixture_keep_its_labels(rng):
    x = rng.normal(size=200)
    fit = ls.fit(
        "y ~ x", {"x": x, "y": x + rng.normal(size=200) + 5 * (rng.random(200) < 0.3)}, ls.mixture("gaussian", 2)
    )
    wald, profile = (fit.coefficient_intervals(method=method, only="x") for method in ("wald", "profile"))
    for name in wald:
        assert profile[name]["x"] == pytest.approx(wald[name]["x"], abs=0.015)
