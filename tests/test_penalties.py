import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from sklearn import linear_model

import lossmith as ls
from lossmith.solvers.proximal import sign_search


def simulated(rows, columns):
    random = np.random.default_rng(3)
    X = 2 + random.normal(size=(rows, columns)) + random.normal(size=(rows, 1))
    signal = (X[:, :4] - 2) @ [1, -1, 0.5, 2]
    return X, signal, signal + random.normal(size=rows)


TALL, WIDE = simulated(200, 12), simulated(60, 400)
X, SIGNAL, Y = TALL
EXACT = {"tol": 1e-13, "max_iter": 1_000_000}


def values(fit, parameter="mu"):
    return np.array(list(fit.coefficients[parameter].values()))


def assert_same(fit, peer):
    expected = np.r_[peer.intercept_, peer.coef_.ravel()]
    np.testing.assert_allclose(values(fit), expected, atol=1e-6, rtol=0)
    np.testing.assert_array_equal(values(fit) == 0, np.abs(expected) < 1e-12)


@given(st.integers(1, 15), st.integers(1, 15), st.integers(0, 999))
def test_the_sign_search_meets_the_conditions_for_an_optimum(rows, size, seed):
    random = np.random.default_rng(seed)
    A = random.normal(size=(rows, size)) + random.normal(size=(rows, 1))
    hessian, gradient = A.T @ A + 1e-6 * np.eye(size), A.T @ random.normal(size=rows)
    start, absolute = random.normal(size=size) * random.integers(2, size=size), random.choice([0, 0.3, 2], size)
    point = sign_search(hessian, gradient, start, absolute)
    slopes = gradient + hessian @ (point - start)
    np.testing.assert_allclose((slopes + absolute * np.sign(point))[point != 0], 0, atol=1e-7)
    assert (np.abs(slopes) <= absolute + 1e-7).all()


@pytest.mark.parametrize("data", [TALL, WIDE], ids=["tall", "wide"])
def test_gaussian_fits_match_scikit_learn(data):
    X, _, y = data
    for penalty, peer in [
        (ls.Lasso(0.08, standardize=False), linear_model.Lasso(0.08, **EXACT)),
        (ls.Ridge(0.3, standardize=False), linear_model.Ridge(0.3 * len(y))),
        (ls.ElasticNet(0.1, 0.3, standardize=False), linear_model.ElasticNet(0.1, l1_ratio=0.3, **EXACT)),
    ]:
        assert_same(ls.fit_arrays(X, y, penalty=penalty), peer.fit(X, y))


def test_other_families_match_scikit_learn(rng):
    ridge, counts, sizes = ls.Ridge(0.1, standardize=False), rng.poisson(np.exp(SIGNAL / 4)), np.exp(Y / 4)
    newton = {"solver": "newton-cholesky", "tol": 1e-12}
    logistic = linear_model.LogisticRegression(C=1 / (0.1 * len(Y)), **newton)
    assert_same(ls.fit_arrays(X, Y > 0, "bernoulli", penalty=ridge), logistic.fit(X, Y > 0))
    assert_same(
        ls.fit_arrays(X, counts, "poisson", penalty=ridge),
        linear_model.PoissonRegressor(alpha=0.1, **newton).fit(X, counts),
    )
    assert_same(
        ls.fit_arrays(X, sizes, "gamma", penalty=ridge), linear_model.GammaRegressor(alpha=0.1, **newton).fit(X, sizes)
    )


def test_a_quantile_lasso_matches_the_linear_programme():
    fit = ls.fit_arrays(X, Y, "asymmetric_laplace", quantile=0.8, penalty=ls.Lasso(0.03, standardize=False))
    assert_same(fit, linear_model.QuantileRegressor(quantile=0.8, alpha=0.03).fit(X, Y))


@pytest.mark.parametrize("data", [TALL, WIDE], ids=["tall", "wide"])
def test_every_step_of_a_logistic_path_is_an_optimum(data):
    X, y = data[0], data[2] > 0
    fit = ls.fit_arrays(X, y, "bernoulli", penalty=ls.Lasso(choose="bic", steps=15))
    assert fit.path().nonzero.iloc[0] == 0 < fit.path().nonzero.iloc[1]
    for strength, b in zip(fit.path().index, fit.coefficient_path().to_numpy(), strict=True):
        pulls = (y - 1 / (1 + np.exp(-b[0] - X @ b[1:]))) @ X / len(y) / X.std(axis=0) / strength
        assert np.abs(pulls).max() < 1.001
        np.testing.assert_allclose(pulls[b[1:] != 0], np.sign(b[1:][b[1:] != 0]), atol=1e-3)


@pytest.mark.parametrize("kind", [ls.Ridge, ls.Lasso, ls.ElasticNet])
@pytest.mark.parametrize("options", [{}, {"sigma": "~ ."}], ids=["constant", "varying"])
def test_units_do_not_matter(kind, options):
    table, penalty = pd.DataFrame(X[:, :5]).add_prefix("x").assign(y=Y), kind(steps=12, folds=3)
    other = table.assign(x0=1e9 + 1e3 * table.x0, x1=1e-9 * table.x1, y=1e6 * Y)
    predictions = [ls.fit("y ~ .", each, penalty=penalty, **options).predict() for each in (table, other)]
    np.testing.assert_allclose(predictions[0], predictions[1] / 1e6, atol=1e-5)


def test_cross_validation_scores_rows_that_were_left_out():
    X, y, strengths = TALL[0][:30, :5], Y[:30], [1.0, 0.1, 0.01]
    fit = ls.fit_arrays(X, y, penalty=ls.Ridge(strengths, standardize=False, folds=30))
    left_out = [linear_model.RidgeCV([29 * strength]).fit(X, y).best_score_ for strength in strengths]
    np.testing.assert_allclose(fit.path().held_out, 0.5 * np.log(-2 * np.pi * np.e * np.array(left_out)), rtol=1e-7)
    assert fit.strength == strengths[np.argmax(left_out)]


def test_more_columns_than_rows_find_the_few_that_matter():
    X, _, y = WIDE
    fit = ls.fit_arrays(X, y, penalty=ls.Lasso(steps=30))
    assert values(fit)[[1, 2, 4]].all()
    assert np.count_nonzero(values(fit)) < 40
    assert 0.9 < fit.distribution().std()[0] < 1.7  # that of new rows, not of the residuals
    assert ls.fit_arrays(X, y, penalty=ls.Lasso(steps=30, choose="1se")).strength > fit.strength


def test_a_heavy_tailed_path_does_not_jump(rng):
    y = 10 * SIGNAL + rng.standard_t(3, len(Y))
    fit = ls.fit_arrays(X, y, "student_t", penalty=ls.Lasso(steps=25, choose="bic"))
    assert {1, 4} <= set(fit.path().nonzero)
    np.testing.assert_allclose(values(fit)[1:5], [10, -10, 5, 20], atol=0.5)


def test_the_lasso_chooses_columns_for_the_spread_too(rng):
    X = rng.normal(size=(500, 10))
    fit = ls.fit_arrays(
        X, rng.normal(3 * X[:, 0], np.exp(X[:, 1] / 2)), sigma=X, penalty=ls.Lasso(steps=20, choose="bic")
    )
    assert values(fit, "sigma")[2] == pytest.approx(0.5, abs=0.15)
    assert np.count_nonzero(values(fit, "sigma")) < 6


def test_weights_are_repeats_and_sparse_is_dense():
    counts, penalty, thin = np.arange(len(Y)) % 3 + 1, ls.ElasticNet(0.05), np.where(X > 2, X, 0)
    weighted = ls.fit_arrays(scipy.sparse.csr_array(thin), Y, weights=counts, penalty=penalty)
    repeated = ls.fit_arrays(thin.repeat(counts, axis=0), Y.repeat(counts), penalty=penalty)
    np.testing.assert_allclose(values(weighted), values(repeated), atol=1e-9)
    assert weighted.aic == pytest.approx(repeated.aic)


def test_repeated_and_constant_columns():
    with pytest.warns(ls.LossmithWarning, match="'x13' never vary"):
        fit = ls.fit_arrays(np.c_[X, X[:, 0], np.full(len(Y), 0.1)], Y, penalty=ls.Lasso(0.1))
    np.testing.assert_allclose(fit.predict(), ls.fit_arrays(X, Y, penalty=ls.Lasso(0.1)).predict(), atol=1e-7)


def test_a_lasso_has_no_standard_errors_and_a_weak_ridge_has_the_usual_ones():
    with pytest.raises(ls.InputError, match="no standard errors"):
        ls.fit_arrays(X, Y, penalty=ls.Lasso(0.1)).std_errors()
    ridge, plain = ls.fit_arrays(X, Y, penalty=ls.Ridge(1e-10)), ls.fit_arrays(X, Y)
    assert ridge.std_errors()["mu"] == pytest.approx(plain.std_errors()["mu"], rel=1e-6)


def test_a_penalty_by_name_saves_and_prints(tmp_path):
    table = pd.DataFrame(X).add_prefix("x").assign(y=Y)
    fit = ls.fit("y ~ .", table, penalty="lasso")
    fit.save(tmp_path / "model.json")
    loaded = ls.load(tmp_path / "model.json")
    np.testing.assert_array_equal(loaded.interval(table), fit.interval(table))
    pd.testing.assert_frame_equal(loaded.path(), fit.path())
    assert "cross-validation" in str(loaded)
    assert fit.log_likelihood == pytest.approx(fit.distribution().log_prob(Y).sum())


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: ls.Lasso(-1), "above zero"),
        (lambda: ls.Lasso("much"), "above zero"),
        (lambda: ls.ElasticNet(l1_ratio=2), "l1_ratio"),
        (lambda: ls.Ridge(folds=1), "folds"),
        (lambda: ls.Ridge(choose="best"), "'cv'"),
        (lambda: ls.fit_arrays(X, Y, penalty="laso"), "Did you mean 'lasso'"),
        (lambda: ls.fit("y ~ 1", {"y": Y}, penalty="lasso"), "only intercepts"),
        (lambda: ls.fit_arrays(X, Y).path(), "no path"),
    ],
)
def test_misuse_is_named(call, words):
    with pytest.raises(ls.InputError, match=words):
        call()


def test_a_whole_path_is_scikit_learns():
    fit = ls.fit_arrays(X, Y, penalty=ls.Lasso(standardize=False, choose="bic"))
    centred = X - X.mean(axis=0), Y - Y.mean()
    expected = linear_model.lasso_path(*centred, alphas=fit.path().index, **EXACT)[1].T
    np.testing.assert_allclose(fit.coefficient_path().to_numpy()[:, 1:], expected, atol=1e-7)


def curved(rng, rows=400, columns=8):
    table = pd.DataFrame(rng.normal(size=(rows, columns))).add_prefix("x")
    table = table.assign(t=rng.uniform(size=rows), g=rng.integers(15, size=rows))
    table["x0"] += 3 * table.t
    truth = table.x0 - table.x1 + np.sin(6 * table.t) + rng.normal(0, 0.7, 15)[table.g]
    return table, truth, "y ~ " + " + ".join(table.columns[:columns]) + " + s(t) + re(g)"


@pytest.mark.parametrize(("family", "options"), [("gaussian", {}), ("poisson", {}), ("gaussian", {"sigma": "~ s(t)"})])
def test_a_faint_penalty_beside_smooths_leaves_their_own_fit(rng, family, options):
    table, truth, formula = curved(rng)
    table["y"] = rng.poisson(np.exp(truth / 2)) if family == "poisson" else rng.normal(truth, 0.5)
    free, faint = (ls.fit(formula, table, family, **options, penalty=penalty) for penalty in (None, ls.Lasso(1e-9)))
    np.testing.assert_allclose(faint.predict(), free.predict(), atol=0.02)
    np.testing.assert_allclose(faint.smooths().edf, free.smooths().edf, atol=0.2)


@pytest.mark.parametrize(("rows", "columns", "penalty"), [(400, 8, ls.Lasso(choose="bic")), (200, 320, "lasso")])
def test_a_lasso_beside_smooths_chooses_among_the_plain_columns(rng, tmp_path, rows, columns, penalty):
    table, truth, formula = curved(rng, rows, columns)
    fit = ls.fit(formula, table.assign(y=rng.normal(truth, 0.3)), penalty=penalty)
    path = fit.coefficient_path()["mu"]
    assert not path.iloc[0, 1:].any()
    assert fit.coefficients["mu"]["x1"] == pytest.approx(-1, abs=0.15)
    assert np.count_nonzero(path.loc[fit.strength]) < 4 + columns / 5
    assert np.std(fit.predict() - truth) < 0.25
    fit.save(tmp_path / "model.json")
    loaded = ls.load(tmp_path / "model.json")
    assert str(loaded) == str(fit)
    np.testing.assert_array_equal(loaded.interval(table), fit.interval(table))
    assert np.ptp(loaded.effect("t").effect) > 1


@pytest.mark.parametrize("penalty", [ls.Lasso(choose="bic", steps=20), ls.Lasso(0.1), ls.Ridge(steps=12, folds=3)])
def test_a_penalised_mixture_keeps_lines_that_cross(rng, penalty):
    columns = rng.normal(size=(300, 5))
    y = 2 * rng.choice([-1, 1], 300) * columns[:, 0] + rng.normal(0, 0.4, 300)
    fit = ls.fit_arrays(columns, y, ls.mixture("gaussian"), penalty=penalty)
    slopes = np.array([values(fit, name)[1:] for name in ("mu[1]", "mu[2]")])
    assert sorted(slopes[:, 0]) == pytest.approx([-2, 2], abs=0.2)
    assert np.count_nonzero(slopes[:, 1:]) <= (3 if penalty.l1_ratio else 8)
    assert (np.diff(fit.path().index) < 0).all()


def test_streamed_rows_are_cross_validated(rng, tmp_path):
    table = pd.DataFrame(rng.normal(size=(24_000, 6))).add_prefix("x")
    table = table.assign(y=rng.normal(table.x0 + 0.1 * table.x1)).sort_values("y")
    for part in range(2):
        table[12_000 * part :][:12_000].to_parquet(tmp_path / f"{part}.parquet")
    sources = ls.File(tmp_path / "*.parquet", memory="1MB"), table
    streamed, whole = (ls.fit("y ~ .", rows, penalty=ls.Lasso(steps=20, folds=3)).path() for rows in sources)
    np.testing.assert_allclose(streamed.loss, whole.loss, rtol=1e-9)
    np.testing.assert_allclose(streamed.held_out[6:], whole.held_out[6:], atol=1e-4)  # the folds differ
    assert (streamed.held_out > streamed.loss).iloc[-1]


def test_a_faint_ridge_beside_a_smooth_has_its_bands(rng):
    table, truth, _ = curved(rng)
    table["y"] = rng.normal(truth)
    free, faint = (ls.fit("y ~ x0 + x1 + s(t)", table, penalty=penalty) for penalty in (None, ls.Ridge(1e-9)))
    np.testing.assert_allclose(faint.effect("t"), free.effect("t"), atol=2e-3)
    assert faint.std_errors("robust")["mu"]["x0"] == pytest.approx(free.std_errors("robust")["mu"]["x0"], rel=0.01)


def test_a_lasso_settles_a_skew_that_can_stand_in_for_the_intercept():
    fit = ls.fit_arrays(X, Y, "skew_normal", penalty=ls.Lasso(1e-9))
    assert fit.log_likelihood == pytest.approx(ls.fit_arrays(X, Y, "skew_normal").log_likelihood, abs=1e-4)
