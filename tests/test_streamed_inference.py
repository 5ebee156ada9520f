"""Inference on rows that are streamed equals that on the same rows in memory."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import lossmith as ls
from lossmith.tables.large.partitioned import Surveyed

pytest.importorskip("pyarrow")


@pytest.fixture(scope="module")
def rows():
    rng, count = np.random.default_rng(0), 24_000
    x, z, firm = rng.normal(size=count), rng.normal(size=count), rng.integers(40, size=count)
    y = rng.gamma(3, np.exp(0.3 * x + 0.01 * z + 0.1 * rng.normal(size=40)[firm]))
    firm[-20:] = 99  # a cluster that only the last file has
    columns = {"y": y, "x": x, "z": z, "g": rng.choice(list("abc"), count), "w": rng.integers(3, size=count)}
    return pd.DataFrame({**columns, "firm": firm, "gap": np.where(np.arange(count) % 1000, firm, np.nan)})


def written(rows, folder):
    for k in range(3):
        rows[8000 * k : 8000 * (k + 1)].to_parquet(folder / f"{k}.parquet")
    return ls.File(folder / "*.parquet", memory="1MB")


@pytest.fixture(scope="module", params=["files", pytest.param("dask", marks=pytest.mark.slow)])
def source(request, rows, tmp_path_factory):
    if request.param == "dask":
        return pytest.importorskip("dask.dataframe").from_pandas(rows, npartitions=3)
    return written(rows, tmp_path_factory.mktemp("rows"))


def fitted(table, terms="x + z + g"):
    return ls.fit(f"y ~ {terms}", table, "gamma", weights="w")


@pytest.fixture(scope="module")
def fits(rows, source):
    streamed = fitted(source)
    assert isinstance(streamed.model.training.setup.problem.table, Surveyed)
    return streamed, fitted(rows)


@pytest.mark.parametrize("choice", [{"kind": "HC1"}, {"kind": "HC3"}, {"cluster": "firm"}], ids=str)
def test_sandwich_errors(fits, choice):
    streamed, whole = (fit.std_errors(**choice)["mu"] for fit in fits)
    assert streamed == pytest.approx(whole, rel=1e-5)


@pytest.mark.slow
def test_profiles_and_tests(fits, rows, source):
    streamed, whole = (fit.coefficient_intervals(method="profile", only="z")["mu"]["z"] for fit in fits)
    assert_allclose(streamed, whole, atol=1e-7)
    expected = fits[1].term_tests()
    assert_allclose(fits[0].term_tests(), expected, atol=1e-4)
    for table in (source, rows):
        test = ls.likelihood_ratio_test(fitted(table, "x + g"), fits[0])
        assert test.statistic == pytest.approx(expected.statistic["mu", "z"], abs=1e-4)


def test_what_cannot_be_done_is_named(fits, rows, source):
    streamed = fits[0]
    for call, words in [
        (streamed.bootstrap, "The bootstrap needs all the rows in memory"),
        (lambda: streamed.std_errors(cluster=rows.firm), "must name a column"),
        (lambda: streamed.std_errors(cluster="gap"), "'gap' is missing in"),
        (lambda: ls.likelihood_ratio_test(fitted(source, "I(x**2)"), streamed), "cannot give mu"),
        (lambda: ls.likelihood_ratio_test(fitted(rows.assign(y=2 * rows.y), "x"), streamed), "differ in their rows"),
    ]:
        with pytest.raises(ls.InputError, match=words):
            call()


def test_firth(rows, source):
    streamed, whole = (ls.fit("I(y > 3) ~ x + z", table, "bernoulli", penalty="firth") for table in (source, rows))
    assert streamed.coefficients["mu"] == pytest.approx(whole.coefficients["mu"], abs=1e-8)


def test_a_file_that_was_written_again_is_noticed(rows, tmp_path):
    fit = fitted(written(rows, tmp_path))
    written(rows.assign(x=-rows.x), tmp_path)
    with pytest.raises(ls.InputError, match="changed"):
        fit.std_errors("robust")
