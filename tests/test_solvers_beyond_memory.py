import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import lossmith as ls

CURVE = {"start": {"top": 1, "k": 1}}
FITS = {
    "median": ("y ~ x + g", {"family": "laplace", "sigma": "~ x"}),
    "tied quantile": ("I(floor(y)) ~ g", {"family": "asymmetric_laplace", "quantile": 0.8}),
    "curve": ("y ~ top * x / (k + x)", CURVE),
    "median curve": ("y ~ top * x / (k + x)", {"family": "laplace", "bounds": {"k": (0, None)}, **CURVE}),
    "descent": ("y ~ x", {"sigma": 1.0, "solver": ls.GradientDescent(0.9)}),
}


@pytest.fixture(scope="module")
def rows():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 3, 30_000)
    table = pd.DataFrame(
        {"x": x, "g": rng.choice(list("abc"), len(x)), "y": 5 * x / (0.5 + x) + rng.laplace(size=len(x))}
    )
    return table.sort_values("y", ignore_index=True)


@pytest.fixture(scope="module")
def files(rows, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    for k in range(3):
        rows[10_000 * k : 10_000 * (k + 1)].to_parquet(folder / f"{k}.parquet")
    return ls.File(str(folder / "*.parquet"), memory="1MB")


def assert_same_fit(found, expected):
    assert_allclose(found.log_likelihood, expected.log_likelihood, rtol=1e-12)
    errors = expected.table().std_error
    assert_allclose((found.table().estimate - expected.table().estimate) / errors, 0, atol=1e-5)
    assert_allclose(found.table().std_error, errors, rtol=0.1)


@pytest.mark.parametrize("name", FITS)
def test_streamed_rows_give_the_optimum_of_rows_in_memory(name, rows, files):
    formula, options = FITS[name]
    assert_same_fit(ls.fit(formula, files, **options), ls.fit(formula, rows, **options))


@pytest.mark.slow
def test_so_do_the_workers_of_a_cluster(rows):
    distributed, frames = pytest.importorskip("distributed"), pytest.importorskip("dask.dataframe")
    options = {"n_workers": 1, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster):
        for formula, options in (FITS["median"], FITS["median curve"]):
            assert_same_fit(ls.fit(formula, frames.from_pandas(rows, 3), **options), ls.fit(formula, rows, **options))


@pytest.mark.parametrize("solver", [ls.Adam(batch_size=100), ls.Adam(validation=0.2)], ids=["batches", "validation"])
def test_what_needs_the_rows_in_memory_says_so(solver, files):
    with pytest.raises(ls.InputError, match="in memory"):
        ls.fit("y ~ x", files, solver=solver)
