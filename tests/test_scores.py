import json

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st

import lossmith as ls
from lossmith.assess.scores import side_by_side


@pytest.fixture
def rows(rng):
    x = rng.normal(size=400)
    columns = {"y": 1 + x + rng.normal(size=400), "n": rng.poisson(np.exp(1 + x / 2)), "w": rng.integers(0, 4, 400)}
    return pd.DataFrame({"x": x, "exposure": rng.uniform(1, 3, 400), **columns})


def test_gaussian_scores_match_their_textbook_formulas(rows):
    fit, test = ls.fit("y ~ x", rows[:300], sigma="~ x"), rows[300:]
    mu, sigma = fit.distribution(test).parameters.values()
    z, scores, normal = (test.y - mu) / sigma, fit.evaluate(test, level=0.8), scipy.stats.norm
    losses = -normal.logpdf(test.y, mu, sigma)
    assert scores.nll == pytest.approx(losses.mean())
    assert scores.std_error == pytest.approx(scipy.stats.sem(losses))
    assert scores.crps == pytest.approx(
        np.mean(sigma * (z * (2 * normal.cdf(z) - 1) + 2 * normal.pdf(z) - np.pi**-0.5))
    )
    assert scores.coverage == pytest.approx(np.mean(abs(z) <= normal.ppf(0.9)))
    assert scores.rmse == pytest.approx(np.sqrt(np.mean((test.y - mu) ** 2)))
    assert scores.mae == pytest.approx(np.mean(abs(test.y - mu)))
    assert (scores.accuracy, scores.rows) == (None, 100)


def test_counts_use_the_offset_and_intervals_that_include_their_ends(rows):
    fit = ls.fit("n ~ x", rows, "poisson", offset="log(exposure)")
    b = fit.coefficients["mu"]
    poisson = scipy.stats.poisson(rows.exposure * np.exp(b["Intercept"] + b["x"] * rows.x))
    assert fit.evaluate(rows).nll == pytest.approx(-poisson.logpmf(rows.n).mean())
    assert fit.evaluate().coverage == pytest.approx(rows.n.between(*poisson.interval(0.9)).mean())


def test_whole_weights_equal_repeated_rows(rows):
    repeated = rows.loc[rows.index.repeat(rows.w)]
    weighted, plain = ls.fit("y ~ x", rows, weights="w").evaluate(rows), ls.fit("y ~ x", repeated).evaluate(repeated)
    assert weighted.as_dict() | {"rows": 0} == pytest.approx(plain.as_dict() | {"rows": 0})


def test_rows_with_gaps_are_left_out_and_counted(rows):
    fit, test = ls.fit("y ~ x", rows), rows.copy()
    test.loc[0, "x"] = test.loc[1, "y"] = np.nan
    with pytest.warns(ls.LossmithWarning, match="2 of 400 rows"):
        assert fit.evaluate(test).nll == pytest.approx(fit.evaluate(rows[2:]).nll)


def test_censored_rows_count_by_their_tail_and_give_no_distances(rng):
    life, end = 3 * rng.weibull(1.5, 4000), rng.exponential(4, 4000)
    table = {"time": np.minimum(life, end), "died": life <= end}
    fit = ls.fit("time ~ 1", table, "weibull", event="died")
    scale, shape = (values[0] for values in fit.distribution().parameters.values())
    weibull, scores = scipy.stats.weibull_min(shape, scale=scale), fit.evaluate(table)
    by_row = np.where(table["died"], weibull.logpdf(table["time"]), weibull.logsf(table["time"]))
    assert scores.nll == pytest.approx(-by_row.mean())
    assert scores.coverage == pytest.approx(0.9, abs=0.012)
    assert (scores.crps, scores.rmse, scores.mae) == (None, None, None)


def test_classes_have_an_accuracy(rows):
    rows["two"], rows["three"] = np.where(rows.y > 1, "yes", "no"), pd.cut(rows.y, 3, labels=list("abc"))
    binary, several = ls.fit("two ~ x", rows, "bernoulli"), ls.fit("three ~ x", rows, "categorical")
    assert binary.evaluate().accuracy == pytest.approx(np.mean((binary.predict() > 0.5) == (rows.y > 1)))
    assert binary.evaluate().crps == pytest.approx(np.mean((binary.predict() - (rows.y > 1)) ** 2))
    scores = several.evaluate(rows[rows.three != "a"])
    chosen = np.array(several.classes)[several.predict().argmax(axis=1)]
    assert scores.accuracy == pytest.approx((chosen == rows.three)[rows.three != "a"].mean())
    assert (scores.coverage, scores.rmse, scores.crps) == (None, None, None)


def test_several_responses_have_a_joint_likelihood_and_averaged_distances(rows):
    fit = ls.fit("y + exposure ~ x", rows, "multivariate_gaussian")
    alone = [ls.fit(f"{name} ~ x", rows).evaluate() for name in ("y", "exposure")]
    scores = fit.evaluate(rows)
    assert scores.nll == pytest.approx(-fit.log_likelihood / 400)
    for name in ("crps", "coverage", "mae"):
        assert getattr(scores, name) == pytest.approx(np.mean([getattr(each, name) for each in alone]))


def test_arrays_are_scored_as_they_were_fitted(rows):
    X = rows[["x"]].to_numpy()
    scores = ls.fit_arrays(X, rows.y, weights=rows.w).evaluate(X, rows.y, weights=rows.w)
    assert scores.nll == pytest.approx(ls.fit("y ~ x", rows, weights="w").evaluate(rows).nll)


def test_a_row_that_the_model_rules_out_costs_infinity():
    fit = ls.fit("n ~ x", {"n": [2, 3, 7, 8, 12], "x": [1, 2, 3, 4, 5]}, "poisson", link="identity")
    scores = fit.evaluate({"n": [1, 1], "x": [3, -10]})
    assert scores.nll == np.inf
    assert json.loads(json.dumps(scores.as_dict(), allow_nan=False))["nll"] is None


def test_a_distribution_without_a_mean_has_no_distance_from_it(rows):
    scores = ls.fit("y ~ x", rows, "cauchy").evaluate()
    assert (scores.rmse, scores.mae) == (None, None)
    assert scores.coverage > 0.9


def test_scores_do_not_follow_later_changes_to_the_table(rows):
    table = {name: rows[name].to_numpy(copy=True) for name in "xy"}
    fit = ls.fit("y ~ x", table)
    scores = fit.evaluate(table)
    table["y"] += 100
    assert scores.nll == pytest.approx(-fit.log_likelihood / 400)


@pytest.mark.parametrize(
    ("test", "options", "words"),
    [
        ({"x": [1.0]}, {}, "no column 'n'"),
        ({"x": [1.0], "n": [-1]}, {}, "'n' must be a whole number"),
        ({"x": [], "n": []}, {}, "no rows"),
        ({"x": [1.0], "n": [np.nan]}, {}, "Every row has a missing value"),
        ({"x": [1.0], "n": [1]}, {"level": 90}, "level must lie between"),
    ],
)
def test_bad_rows_are_refused(rows, test, options, words):
    with pytest.raises(ls.InputError, match=words):
        ls.fit("n ~ x", rows, "poisson").evaluate(test, **options)


def test_scores_print_side_by_side(rows):
    fit = ls.fit("y ~ x", rows[:300])
    lines = side_by_side({"training": fit.evaluate(), "held out": fit.evaluate(rows[300:])}).splitlines()
    assert lines[0].split() == ["training", "held", "out"]
    assert lines[1].split() == ["rows", "300", "100"]
    assert not any("accuracy" in line for line in lines)


@settings(max_examples=10)
@given(st.integers(-150, 150))
def test_scores_follow_the_units_of_the_response(power):
    x, noise = np.random.default_rng(1).normal(size=(2, 50))
    one, scaled = (ls.fit("y ~ x", {"x": x, "y": unit * (x + noise)}).evaluate() for unit in (1, 10.0**power))
    assert scaled.nll == pytest.approx(one.nll + power * np.log(10))
    assert [scaled.crps / one.crps, scaled.rmse / one.rmse] == pytest.approx([10.0**power] * 2, abs=0, rel=1e-6)
    assert scaled.coverage == one.coverage


def test_residuals_keep_their_rows_whatever_the_weights(rows):
    fit, new = ls.fit("y ~ x", rows, sigma="~ x", weights="w"), rows[["x", "y"]].copy()
    new.loc[3, "y"] = new.loc[5, "x"] = np.nan
    mu, sigma = fit.distribution(new).parameters.values()
    np.testing.assert_allclose(fit.residuals(new, kind="response"), new.y - mu)
    for kind in ("quantile", "pearson"):
        np.testing.assert_allclose(fit.residuals(new, kind=kind), (new.y - mu) / sigma, atol=1e-9)
    assert fit.residuals().shape == fit.predict().shape
    with pytest.raises(ls.InputError, match="pearson"):
        fit.residuals(kind="pearsons")


def test_residuals_of_counts_censored_rows_and_classes(rows):
    counts = ls.fit_arrays(rows[["x"]], rows.n, "poisson")
    assert scipy.stats.kstest(counts.residuals(), "norm").pvalue > 0.01
    np.testing.assert_array_equal(counts.residuals(rows[["x"]], rows.n), counts.residuals())
    clipped = ls.fit("y ~ x", rows.assign(y=rows.y.clip(0)), censor_below=0)
    assert scipy.stats.kstest(clipped.residuals(), "norm").pvalue > 0.01
    np.testing.assert_array_equal(np.isnan(clipped.residuals(kind="response")), rows.y <= 0)
    classes = ls.fit("w ~ x", rows, "categorical")
    np.testing.assert_allclose(classes.residuals(kind="response"), np.eye(4)[rows.w] - classes.predict())
    with pytest.raises(ls.InputError, match="only kind='response'"):
        classes.residuals()
