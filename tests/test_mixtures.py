"""Distributions fitted to values alone, and mixtures."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.mixture import GaussianMixture

import lossmith as ls
from lossmith import testing
from lossmith.model.objective import LikelihoodObjective, RowLoss

TWO = ls.mixture("gaussian", 2)


def three_groups(rng, rows=600):
    group = rng.choice(3, rows, p=[0.5, 0.3, 0.2])
    return rng.normal(np.array([0, 5, 9])[group], np.array([1, 0.5, 2])[group])


@pytest.mark.parametrize("kind", [list, tuple, np.array, pd.Series, pl.Series, lambda y: pd.DataFrame({"a b": y})])
def test_values_come_in_any_container(kind, rng):
    y = rng.gamma(3, 2, 100)
    shape, _, scale = stats.gamma.fit(y, floc=0)
    fit = ls.fit_distribution(kind(y), "gamma")
    assert fit.parameters == pytest.approx({"mu": shape * scale, "sigma": shape**-0.5})
    assert_allclose(fit.distribution().cdf([1, 2, 3]), stats.gamma(shape, scale=scale).cdf([1, 2, 3]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ls.fit_distribution(np.ones((5, 2))), "one column of values"),
        (lambda: ls.fit_distribution([[1, 2], [3]]), "vector"),
        (lambda: ls.fit_distribution([]), "no rows"),
        (lambda: ls.mixture("gaussian", 0), "components must be"),
        (lambda: ls.mixture(TWO), "not a mixture"),
        (lambda: ls.fit_distribution([1, 2, 4], TWO), "fewer components"),
        (lambda: ls.fit_distribution([1, 2, 4]).membership(), "no components"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises(ls.InputError, match=message):
        call()


@pytest.mark.parametrize(("unit", "shift"), [(1, 0), (1e-9, 0), (1e9, 1e13)])
def test_a_gaussian_mixture_is_scikit_learns_in_any_units(rng, unit, shift):
    y = three_groups(rng)
    witness = GaussianMixture(3, tol=1e-13, max_iter=2_000, reg_covar=0, means_init=[[0], [5], [9]], random_state=0)
    witness.fit(y[:, None])
    fit = ls.fit_distribution(shift + unit * y, ls.mixture("gaussian", components=3))
    assert fit.log_likelihood + 600 * np.log(unit) == pytest.approx(600 * witness.score(y[:, None]), rel=1e-9)
    assert_allclose(fit.membership(), witness.predict_proba(y[:, None]), atol=1e-4)
    assert_allclose(fit.distribution().shares()[0], witness.weights_, atol=1e-5)
    assert_allclose(fit.predict(), shift + unit * y.mean())


def test_a_multivariate_mixture_is_scikit_learns(rng):
    y = np.vstack(
        [rng.multivariate_normal(mean, [[1, r], [r, 1]], 150) for mean, r in (((0, 0), 0.8), ((2, -1), -0.5))]
    )
    witness = GaussianMixture(2, tol=1e-13, max_iter=2_000, reg_covar=0, n_init=3, random_state=0).fit(y)
    fit = ls.fit_distribution(y * [1e-6, 1e6], ls.mixture("multivariate_gaussian", 2))
    d, first = fit.distribution(), witness.means_[:, 0].argmin()
    assert fit.log_likelihood == pytest.approx(300 * witness.score(y), rel=1e-9)
    assert_allclose(fit.membership(y[:9] * [1e-6, 1e6])[:, 0], witness.predict_proba(y[:9])[:, first], atol=1e-4)
    assert_allclose(d.covariance()[0], np.cov((y * [1e-6, 1e6]).T, bias=True), rtol=1e-6)
    assert_allclose(d.component(0).covariance()[0, 0, 1], witness.covariances_[first, 0, 1], rtol=1e-4)
    assert_allclose(d.cdf(d.quantile(0.3)), 0.3)


@pytest.fixture(scope="module")
def crossing():
    rng = np.random.default_rng(0)
    x, z = rng.uniform(-2, 2, (2, 800))
    second = rng.random(800) < 1 / (1 + np.exp(-z))
    rows = {
        "x": x,
        "z": z,
        "y": np.where(second, 0.5 + 2 * x, -2 * x) + rng.normal(0, 0.5, 800),
        "w": rng.random(800) + 1,
    }
    return rows, second, ls.fit("y ~ x", rows, TWO, odds="~ z", weights="w")


def test_regressions_that_cross_and_odds_that_follow_a_predictor(crossing):
    _, second, fit = crossing
    found = fit.coefficients
    assert [found["mu[1]"]["x"], found["mu[2]"]["x"], found["odds[2]"]["z"]] == pytest.approx([-2, 2, 1], abs=0.2)
    assert ((fit.membership()[:, 1] > 0.5) == second).mean() > 0.9
    assert np.isnan(fit.membership({"x": [0, 0], "z": [0, 0], "y": [np.nan, 1]})).tolist() == [[True] * 2, [False] * 2]


def test_derivatives_from_the_components_equal_those_of_the_whole_density(crossing):
    training = crossing[2].model.training
    ours, loss = training.setup.objective, training.setup.objective.loss
    whole = LikelihoodObjective(RowLoss(loss.likelihood, loss.held, loss.hypothesis, False), ours.batches)
    one, other = (each.evaluate(training.point + 0.1, 2) for each in (ours, whole))
    assert one.value == pytest.approx(other.value, rel=1e-12)
    assert_allclose(one.gradient, other.gradient, rtol=1e-9)
    assert_allclose(one.hessian, other.hessian, rtol=1e-8, atol=1e-8)


def test_a_mixture_has_the_rest_of_a_fit(crossing, tmp_path):
    rows, _, fit = crossing
    assert fit.std_errors("robust")["mu[1]"]["x"] == pytest.approx(fit.std_errors()["mu[1]"]["x"], rel=0.3)
    assert fit.evaluate(rows).coverage == pytest.approx(0.9, abs=0.04)
    fit.save(tmp_path / "model.json")
    for copy in (ls.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(fit))):
        assert_allclose(copy.membership(rows), fit.membership(rows))


@pytest.mark.parametrize(
    ("family", "at"),
    [
        ("poisson", {"mu[1]": 2, "mu[2]": 900}),
        ("gamma", {"mu[1]": 1e-3, "mu[2]": 50, "sigma[1]": 0.01}),
        ("laplace", {"mu[1]": -4, "mu[2]": 6}),
        pytest.param("gev", {"mu[1]": -4, "mu[2]": 20, "nu[1]": -0.3, "nu[2]": 0.2}, marks=pytest.mark.slow),
    ],
)
def test_mixtures_keep_the_contract(family, at):
    testing.check_family(ls.mixture(family, 2, restarts=4), at, skip=["compiled", "derivatives"])


def test_censored_rows_count_by_their_probability(rng):
    life = np.where(rng.random(1_500) < 0.4, rng.weibull(3, 1_500), 8 * rng.weibull(4, 1_500))
    fit = ls.fit_distribution(np.minimum(life, 8), ls.mixture("weibull", 2), event=life < 8)
    truth = {"mu[1]": 1, "sigma[1]": 3, "mu[2]": 8, "sigma[2]": 4, "odds[2]": 1.5}
    assert fit.parameters == pytest.approx(truth, rel=0.15)
    assert (fit.membership()[life > 8, 1] > 0.999).all()


def test_a_seed_repeats_the_fit(rng):
    y, family = three_groups(rng, 150), ls.mixture("gaussian", 3)
    assert ls.fit_distribution(y, family, seed=5).coefficients == ls.fit_distribution(y, family, seed=5).coefficients


@pytest.mark.parametrize("extra", [[40.0], [1.5] * 60], ids=["outlier", "ties"])
def test_no_component_collapses_onto_a_point(rng, extra):
    with pytest.warns(ls.LossmithWarning, match="collapses onto one point"):
        fit = ls.fit_distribution(np.append(rng.normal(size=100), extra), TWO)
    assert min(fit.parameters["sigma[1]"], fit.parameters["sigma[2]"]) > 0.01


def test_a_narrow_component_with_many_rows_is_not_taken_for_a_collapse(rng):
    fit = ls.fit_distribution(np.append(rng.normal(size=300), rng.normal(3, 1e-6, 100)), TWO)
    assert fit.parameters["sigma[2]"] == pytest.approx(1e-6, rel=0.2)


def test_many_rows_reach_the_optimum_from_a_sample(rng):
    y = np.sort(three_groups(rng, 30_000))
    objective = (training := ls.fit_distribution(y, ls.mixture("gaussian", 3)).model.training).setup.objective
    found = objective.evaluate(training.point, 2)
    assert found.gradient @ np.linalg.solve(found.hessian, found.gradient) < 1e-8
    assert_allclose(training.point[[0, 2, 4]], [0, 5, 9], atol=0.15)
