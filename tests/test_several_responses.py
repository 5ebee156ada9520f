"""The multivariate Gaussian and the Dirichlet."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import lossmith as ls

COVARIANCE = np.array([[1, 0.8, -0.3], [0.8, 2, 0.2], [-0.3, 0.2, 0.5]])


def gaussian_rows(rng, units=(1, 1, 1), rows=200):
    x = rng.normal(size=rows)
    y = (5 + np.outer(x, [1, -2, 0]) + rng.multivariate_normal(np.zeros(3), COVARIANCE, rows)) * units
    return pd.DataFrame(y, columns=list("abc")).assign(x=x), y


@pytest.mark.parametrize("units", [(1, 1, 1), (1e-9, 1, 1e9)])
def test_the_gaussian_fit_is_least_squares_with_the_residuals_covariance(rng, units):
    rows, y = gaussian_rows(rng, units)
    fit, X = ls.fit("a + b + c ~ x", rows, "multivariate_gaussian"), np.column_stack([np.ones(200), rows.x])
    fitted = X @ np.linalg.lstsq(X, y / units)[0]
    covariance = np.cov((y / units - fitted).T, bias=True)
    log_probs = stats.multivariate_normal(cov=covariance).logpdf(y / units - fitted) - np.log(units).sum()
    d = fit.distribution(rows)
    assert fit.log_likelihood == pytest.approx(log_probs.sum(), rel=1e-10)
    assert_allclose(fit.predict(rows) / units, fitted)
    assert_allclose(d.log_prob(y), log_probs)
    assert_allclose(d.covariance()[7] / np.outer(units, units), covariance)
    assert_allclose(d.quantile(0.9) / units, stats.norm(fitted, np.sqrt(covariance.diagonal())).ppf(0.9))
    error = np.sqrt(covariance[1, 1] * np.linalg.inv(X.T @ X)[1, 1])
    assert fit.std_errors()["mu[b]"]["x"] == pytest.approx(error * units[1])
    assert_allclose(np.cov((d.take([0]).sample(20_000, seed=0)[:, 0] / units).T), covariance, atol=0.06)


def test_an_identity_covariance_gives_summed_squared_error(rng):
    rows, y = gaussian_rows(rng)
    fit = ls.fit("a + b + c ~ x", rows, "multivariate_gaussian", sigma=1, phi=0)
    assert -fit.log_likelihood == pytest.approx(((y - fit.predict()) ** 2).sum() / 2 + 300 * np.log(2 * np.pi))


def test_the_covariance_may_follow_predictors(rng):
    x, a = rng.uniform(-1, 1, 3_000), rng.normal(size=3_000)
    rows = {"x": x, "a": a, "b": x * a + np.exp(x / 2) * rng.normal(size=3_000)}
    found = ls.fit("a + b ~ 1", rows, "multivariate_gaussian", sigma="~ x", phi="~ x").coefficients
    assert [found["phi[b,a]"]["x"], found["sigma[b|a]"]["x"]] == pytest.approx([1, 0.5], abs=0.1)


def test_shapes_gaps_and_saving(rng, tmp_path):
    rows, y = gaussian_rows(rng)
    ls.fit("a + b + c ~ x", rows, "mvn").save(tmp_path / "model.json")
    d = ls.load(tmp_path / "model.json").distribution({"x": [0, np.nan, 1, 2]})
    assert np.isnan(d.mean()).all(axis=1).tolist() == [False, True, False, False]
    assert (d.quantile([0.1, 0.9]).shape, d.sample(5).shape, d.crps(y[:4]).shape) == ((4, 2, 3), (5, 4, 3), (4, 3))
    with pytest.raises(ls.InputError, match="a column for each of the 3"):
        d.log_prob(y[:4, :2])


def test_responses_that_determine_one_another_are_named(rng):
    rows, _ = gaussian_rows(rng)
    with pytest.raises(ls.ConvergenceError, match="'total' is an exact linear function"):
        ls.fit("a + b + total ~ x", rows.assign(total=rows.a + rows.b), "mvn")
    with pytest.raises(ls.InputError, match="from 2 to 20 different responses"):
        ls.fit("a ~ x", rows, "mvn")


def test_the_dirichlet_fit_is_scipys_maximum(rng):
    y = rng.dirichlet([0.3, 5, 2], 300)
    fit = ls.fit_distribution(y, "dirichlet")
    best = optimize.minimize(lambda logs: -stats.dirichlet(np.exp(logs)).logpdf(y.T).sum(), np.zeros(3))
    witness, d = stats.dirichlet(np.exp(best.x)), fit.distribution()
    assert fit.log_likelihood == pytest.approx(-best.fun, rel=1e-9)
    assert_allclose(d.log_prob(y), witness.logpdf(y.T), atol=1e-4)
    assert_allclose(d.mean()[0], witness.mean(), rtol=1e-5)
    assert_allclose(d.covariance()[0], witness.cov(), rtol=1e-4)
    assert d.log_prob([0.5, 0.5, 0.5])[0] == -np.inf


def test_shares_may_be_rounded_but_must_add_up(rng):
    y = rng.dirichlet([20, 50, 20], 100).round(2)
    closed = ls.fit_distribution(y / y.sum(axis=1, keepdims=True), "dirichlet")
    assert ls.fit_distribution(y, "dirichlet").log_likelihood == pytest.approx(closed.log_likelihood)
    y[17, 0] += 0.2
    with pytest.raises(ls.InputError, match=r"other shares leave of 1.*row 17"):
        ls.fit_distribution(y, "dirichlet")


@pytest.mark.parametrize("offset", [0, 1e6])
@pytest.mark.parametrize(("left", "family"), [("a + b + c", "mvn"), ("exp(a/9)", "lognormal"), ("a", "gaussian")])
def test_a_fit_by_least_squares_is_the_likelihoods_own_optimum(left, family, offset, rng):
    rows = gaussian_rows(rng)[0].assign(b=lambda rows: rows.b + offset, w=rng.uniform(0.5, 3, 200))
    fit = ls.fit(f"{left} ~ x", rows, family, weights="w")
    found = fit.model.training.setup.objective.evaluate(fit.model.training.point, 2)
    covariance = np.linalg.inv(found.hessian)
    if family == "gaussian":
        covariance[:2, :2] *= rows.w.sum() / (rows.w.sum() - 2)
    assert fit.log_likelihood == pytest.approx(-found.value, rel=1e-10)
    assert found.gradient @ covariance @ found.gradient < 1e-12
    assert_allclose(fit.model.uncertainty.covariance, covariance, rtol=1e-6, atol=1e-10)
