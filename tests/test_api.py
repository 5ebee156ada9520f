"""What may stand in for a table or an option, at the public functions."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse

import lossmith as ls


@pytest.fixture
def rows(rng):
    X = pd.DataFrame(rng.normal(size=(80, 2)), columns=["a", "b"])
    return X, 3 * X.a + rng.normal(size=80)


@pytest.mark.parametrize("library", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
def test_frames_are_matched_by_name_after_fit_arrays(rows, library, tmp_path):
    X, y = rows
    fit = ls.fit_arrays(library(X), y, sigma=library(X))
    fit.save(tmp_path / "model.json")
    expected = fit.distribution(X.to_numpy(), sigma=X.to_numpy()).quantile(0.9)
    turned = library(X.assign(other="text")[["b", "other", "a"]])
    for each in (fit, ls.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(fit))):
        assert each.distribution(turned, sigma=turned).quantile(0.9) == pytest.approx(expected, rel=1e-12)
    with pytest.raises(ls.InputError, match="had the column 'b'"):
        fit.predict(library(X.rename(columns={"b": "c"})))


def test_frames_without_names_go_by_position(rows):
    X, y = rows
    fit, bare = ls.fit_arrays(X, y), pd.DataFrame(X.to_numpy())
    assert fit.predict(bare) == pytest.approx(fit.predict())
    assert ls.fit_arrays(bare, y).predict(X) == pytest.approx(fit.predict())


@pytest.mark.parametrize("kind", [np.array, scipy.sparse.csr_array])
def test_a_spread_that_shared_x_may_be_given_it_again(rows, kind):
    X, y = kind(rows[0].to_numpy()), rows[1]
    fit = ls.fit_arrays(X, y, sigma=X)
    assert (fit.distribution(X[:3], sigma=X[:3]).std() == fit.distribution(X[:3]).std()).all()
    with pytest.raises(ls.InputError, match="sigma was X itself"):
        fit.distribution(X[:3], sigma=X[3:6])


def test_values_alone_are_scored_without_a_table(rows):
    y = rows[1]
    fit = ls.fit_distribution(y)
    assert fit.evaluate(y).nll == pytest.approx(-fit.log_likelihood / len(y))
    assert fit.distribution([1, 2, 3]).mean() == pytest.approx([y.mean()] * 3)


def test_rounded_shares_are_compared_as_shares(rng):
    shares = rng.dirichlet([20, 50, 30], 60).round(2)
    assert np.abs(shares.sum(axis=1) - 1).max() > 0.005
    assert ls.compare("a + b + c ~ 1", dict(zip("abc", shares.T, strict=True))).best.family.name == "dirichlet"


def test_mistaken_options_get_our_own_errors(rows, tmp_path):
    X, y = rows
    table, path = X.assign(y=y, w=2), tmp_path / "out.csv"
    fit = ls.fit("y ~ a", table)
    for call, words in [
        (lambda: ls.fit_arrays(X, y, intercept="no"), "intercept must be"),
        (lambda: fit.table("robust"), "level must"),
        (lambda: ls.compare("y ~ a", table, "gaussian", seed=-1), "seed must"),
        (lambda: ls.compare("y ~ a", table, "gaussian", seed=-1, weights="w"), "seed must"),
        (lambda: fit.write_predictions(table, path, quantiles="0.5"), "quantiles must"),
        (lambda: ls.fit_arrays(X, y).write_predictions(X, path), "'X' as an array"),
    ]:
        with pytest.raises(ls.InputError, match=words):
            call()


def test_two_values_are_not_forced_to_be_counts(rng):
    x, exposure = rng.normal(size=200), rng.uniform(0.5, 2, 200)
    happened = 1 * (rng.random(200) < -np.expm1(-exposure * np.exp(x / 2)))
    table = {"x": x, "exposure": exposure, "happened": happened, "answer": happened + 1}
    assert ls.compare("happened ~ x", table, offset="log(exposure)", folds=3).best.family.name == "bernoulli"
    assert ls.compare("answer ~ x", table, folds=3).best.family.name == "categorical"


def test_other_libraries_spellings_are_taken_or_answered(rows):
    rows = rows[0].assign(y=rows[1])
    assert ls.fit("y ~ a", data=rows).coefficients == ls.fit("y ~ a", rows).coefficients
    with pytest.raises(ls.InputError, match="Give the rows"):
        ls.fit("y ~ a")
    for family, option, hint in [
        ("poisson", "exposure", "offset='log"),
        ("gaussian", "sigma_formula", "Did you mean 'sigma'"),
        ("weibull", "censored", "Did you mean 'event'"),
        ("poisson", "sigma", "no parameter 'sigma', only 'mu'"),
    ]:
        with pytest.raises(ls.InputError, match=hint):
            ls.fit("y ~ a", rows, family, **{option: "a"})


def test_several_responses_from_arrays(rng):
    X = rng.normal(size=(200, 2))
    Y = X @ rng.normal(size=(2, 3)) + rng.normal(size=(200, 3))
    fit = ls.fit_arrays(X, Y, "multivariate_gaussian")
    design = np.column_stack([np.ones(200), X])
    np.testing.assert_allclose(fit.predict(X), design @ np.linalg.lstsq(design, Y)[0], atol=1e-7)
    assert fit.evaluate(X, y=Y).nll == pytest.approx(-fit.log_likelihood / 200)
    with pytest.raises(ls.InputError, match="has one response"):
        ls.fit_arrays(X, Y)
