"""Arrays, and the compiled, threaded, sampled path that large fits take."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import statsmodels.api as sm
from numpy.testing import assert_allclose

import lossmith as ls
from lossmith.kernels.kernel import COMPILED_FROM_ROWS

ROWS = 2 * COMPILED_FROM_ROWS + 37


def logistic_rows(rng, rows, intercept=0.0):
    X = rng.normal(size=(rows, 5)).astype("float32").astype(float) * (rng.random((rows, 5)) < 0.7)
    return X, 1.0 * (rng.random(rows) < 1 / (1 + np.exp(-intercept - X @ np.linspace(-0.5, 0.8, 5))))


def assert_agrees(fit, expected):
    assert fit.log_likelihood == pytest.approx(expected.llf, rel=1e-11)
    assert_allclose((list(fit.coefficients["mu"].values()) - expected.params) / expected.bse, 0, atol=1e-5)
    assert_allclose(list(fit.std_errors()["mu"].values()), expected.bse, rtol=2e-4)


def logit(X, y):
    return sm.Logit(y, sm.add_constant(X)).fit(disp=False, tol=1e-12)


@pytest.mark.parametrize("rows", [200, ROWS])
@pytest.mark.parametrize(
    "convert",
    [np.array, np.asfortranarray, np.float32, lambda X: np.repeat(X, 2, 1)[:, ::2], scipy.sparse.csc_matrix],
    ids=["C", "Fortran", "float32", "strided", "sparse"],
)
def test_every_layout_reaches_the_same_optimum(rng, rows, convert):
    X, y = logistic_rows(rng, rows)
    fit, expected = ls.fit_arrays(convert(X), y, "bernoulli"), logit(X, y)
    assert list(fit.coefficients["mu"]) == ["Intercept", "x0", "x1", "x2", "x3", "x4"]
    assert_agrees(fit, expected)
    assert_allclose(fit.predict(convert(X[:9])), expected.predict()[:9], rtol=1e-6)


@pytest.mark.parametrize("intercept", [0, -6, -8.5])
def test_sorted_rows_and_rare_events(rng, intercept):
    X, y = logistic_rows(rng, ROWS, intercept)
    order = np.lexsort((X[:, 0], y))
    assert_agrees(ls.fit_arrays(X[order], y[order], "bernoulli"), logit(X, y))


def test_a_column_that_a_sample_would_miss(rng):
    X, y = logistic_rows(rng, ROWS)
    X[:, 2] = 0
    X[100:106, 2], y[100:106] = 1, [0, 1, 1, 0, 1, 1]
    assert_agrees(ls.fit_arrays(X, y, "bernoulli"), logit(X, y))


def test_factors_weights_and_offset_on_many_rows(rng):
    table = pd.DataFrame({"x": rng.normal(size=ROWS), "w": rng.integers(1, 4, ROWS), "o": rng.normal(size=ROWS) / 3})
    table["g"], table["h"] = rng.choice(list("abcd"), ROWS), rng.choice(["p", "q", "rare"], ROWS, p=[0.6, 0.3998, 2e-4])
    table["y"] = rng.poisson(np.exp(0.3 * table.x + 0.5 * (table.g == "b") + table.o))
    fit = ls.fit("y ~ x + g + h + x:g", table, "poisson", weights="w", offset="o")
    design = np.column_stack(
        [np.ones(ROWS), table.x, *(table.g == g for g in "bcd"), table.h == "q", table.h == "rare"]
    )
    design = np.column_stack([design, *((table.g == g) * table.x for g in "bcd")])
    model = sm.GLM(table.y.to_numpy(), design, sm.families.Poisson(), offset=table.o, freq_weights=table.w)
    assert_agrees(fit, model.fit(tol=1e-12))


def test_least_squares_on_many_rows_with_a_time_stamp(rng):
    X = rng.normal(size=(ROWS, 3))
    X[:, 1] = np.round(1e3 * X[:, 1])
    y = X @ [1, 1e-3, 0] + rng.normal(size=ROWS)
    expected = sm.OLS(y, sm.add_constant(X)).fit()
    assert_agrees(ls.fit_arrays(X, y), expected)
    shifted = ls.fit_arrays(X + np.array([0, 1.7e12, 0]), y)
    assert shifted.log_likelihood == pytest.approx(expected.llf, rel=1e-10)
    assert shifted.std_errors()["mu"]["x1"] == pytest.approx(expected.bse[2], rel=1e-8)


def test_boundaries_and_separation_on_many_rows(rng):
    X, y = logistic_rows(rng, ROWS)
    table = pd.DataFrame({"x": X[:, 0], "g": np.where(np.arange(ROWS) < 4, "a", "b"), "y": y})
    table.loc[:3, "y"] = 1
    with pytest.warns(ls.LossmithWarning, match="'g'"):
        fit = ls.fit("y ~ x + g", table, "bernoulli")
    assert fit.log_likelihood == pytest.approx(logit(X[4:, :1], y[4:]).llf, rel=1e-9)
    with pytest.raises(ls.SeparationError, match="'x3'"):
        ls.fit_arrays(X, X[:, 3] > 0.5, "bernoulli")


def test_the_same_call_gives_the_same_bits_and_threads_change_only_rounding(rng, monkeypatch):
    X, y = logistic_rows(rng, 3 * ROWS)
    first = ls.fit_arrays(X, y, "bernoulli")
    assert ls.fit_arrays(X, y, "bernoulli").coefficients == first.coefficients
    monkeypatch.setenv("LOSSMITH_THREADS", "5")
    assert ls.fit_arrays(X, y, "bernoulli").coefficients["mu"] == pytest.approx(first.coefficients["mu"], abs=1e-10)


def test_further_parameters_take_matrices_of_their_own(rng):
    X, Z = rng.normal(size=(400, 2)), rng.normal(size=(400, 1))
    y, offset = X @ [1, -1] + np.exp(Z[:, 0] / 2) * rng.normal(size=400), rng.normal(size=400)
    table = {"y": y, "a": X[:, 0], "b": X[:, 1], "z": Z[:, 0], "o": offset}
    fit, expected = ls.fit_arrays(X, y, sigma=Z, offset=offset), ls.fit("y ~ a + b", table, sigma="~ z", offset="o")
    assert fit.log_likelihood == pytest.approx(expected.log_likelihood)
    assert_allclose(fit.distribution(X, sigma=Z, offset=offset).std(), expected.distribution(table).std())
    assert_allclose(fit.predict(X, offset=offset), expected.predict(table))
    with pytest.raises(ls.InputError, match="offset="):
        fit.predict(X, sigma=Z)
    assert ls.fit_arrays(X, y, sigma=X).distribution(X[:3]).std().shape == (3,)


@pytest.mark.parametrize("convert", [np.array, scipy.sparse.csr_array])
def test_gaps_and_faults_in_a_matrix(rng, convert):
    X, y = logistic_rows(rng, 200)
    X[7, 1] = np.nan
    with pytest.warns(ls.LossmithWarning, match="Dropped 1 of 200"):
        fit = ls.fit_arrays(convert(X), y, "bernoulli")
    assert np.flatnonzero(np.isnan(fit.predict(convert(X)))).tolist() == [7]
    with pytest.raises(ls.InputError, match="5 columns.*now has 4"):
        fit.predict(convert(X[:, :4]))
    with pytest.raises(ls.InputError, match="199 rows where 200"):
        ls.fit_arrays(convert(X), y[1:], "bernoulli")
    X[11, 0] = np.inf
    with pytest.raises(ls.InputError, match="X.* infinite value in row 11"):
        ls.fit_arrays(convert(X), y, "bernoulli")


@pytest.mark.parametrize("family", ["bernoulli", "poisson"])
def test_separation_by_a_column_that_is_zero_in_most_rows(rng, family):
    X, y = logistic_rows(rng, ROWS)
    dose = np.zeros(ROWS)
    dose[:5], y[:5] = rng.uniform(1, 2, 5), 0
    with pytest.raises(ls.SeparationError, match="'dose'"):
        ls.fit("y ~ x + dose", {"y": y, "x": X[:, 0], "dose": dose}, family)


@pytest.mark.parametrize(("family", "rows"), [("laplace", 10_000), ("gamma", ROWS)])
@pytest.mark.parametrize("tied", [1, 2])
def test_a_level_that_is_fitted_exactly_among_many_rows(rng, family, rows, tied):
    y, group = rng.gamma(3, size=rows), rng.choice(list("abc"), rows)
    y[:tied], group[:tied] = 2, "r"
    with pytest.raises(ls.ConvergenceError, match=r"unbounded.*sigma.*group\[T.r\]"):
        ls.fit("y ~ group", {"y": y, "group": group}, family, sigma="~ group")


@pytest.mark.parametrize("link", ["logit", "cloglog"])
@pytest.mark.parametrize("weight", [1, 1e-3])
@pytest.mark.parametrize("rows", [300, 60_000])
def test_separation_by_a_column_that_is_mostly_zero(rng, link, weight, rows):
    X, y = logistic_rows(rng, rows)
    X[:, 2], weights = 0, np.ones(rows)
    X[:6, 2], y[:6], weights[:6] = [1.5, 2, 2.5, 4, 7, 30], 1, weight
    with pytest.raises(ls.SeparationError, match="'x2'"):
        ls.fit_arrays(X, y, "bernoulli", link=link, weights=weights)


@pytest.mark.parametrize("layout", ["C", "F", "float32", "narrow"])
def test_a_fused_pass_gives_the_sums_of_the_plain_one(layout, rng):
    X = rng.normal(size=(1_301, 3 if layout == "narrow" else 13))
    X = {"F": np.asfortranarray(X), "float32": X.astype(np.float32)}.get(layout, X)
    options = {"weights": rng.uniform(0, 2, len(X)), "offset": rng.normal(size=len(X)), "sigma": X[:, :2].copy()}
    training = ls.fit_arrays(X, X[:, 0] + rng.standard_t(4, len(X)), "student_t", **options).model.training
    loss, batch, point = training.setup.objective.loss, training.setup.problem.batches.first, training.point + 0.1
    fused = dataclasses.replace(loss, compiled=True).sums(point, 2, batch)
    for ours, plain in zip(fused, loss.sums(point, 2, batch), strict=True):
        assert_allclose(ours, plain, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("family", ["bernoulli", "gaussian", "gamma"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_one_bad_cell_of_a_large_matrix_is_found(family, order, rng, monkeypatch):
    monkeypatch.setattr("lossmith.model.unchecked._LARGE_CELLS", 1)
    X = np.asarray(rng.normal(size=(60_000, 9)), order=order)
    y = 1.0 * (rng.random(len(X)) < 0.4) if family == "bernoulli" else rng.gamma(2, size=len(X))
    expected = ls.fit_arrays(np.delete(X, 31_415, axis=0), np.delete(y, 31_415), family)
    X[31_415, 4] = np.nan
    with pytest.warns(ls.LossmithWarning, match="Dropped 1 of 60000"):
        assert ls.fit_arrays(X, y, family).coefficients["mu"] == pytest.approx(expected.coefficients["mu"], rel=1e-9)
    for infinity in (np.inf, -np.inf):
        X[31_415, 4] = infinity
        with pytest.raises(ls.InputError, match="infinite value in row 31415"):
            ls.fit_arrays(X, y, family)


def test_columns_that_only_one_row_parts(rng):
    X = rng.normal(size=(60_000, 2))
    X[:, 1] = X[:, 0] + 1e-9 * X[:, 1]
    X[31_415, 1] += 1
    y = rng.poisson(np.exp(0.3 * X[:, 0]))
    y[31_415] = 4
    fit = ls.fit_arrays(X, y, "poisson")
    assert not len(fit.model.predictors.bases[0].replaced)
    assert fit.predict(X[31_415:31_416]) == pytest.approx(4, rel=1e-5)
    assert np.isfinite(list(fit.std_errors("robust")["mu"].values())).all()
