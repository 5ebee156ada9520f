"""Vector maths, and the cache of compiled kernels."""

import os
import subprocess
import sys

import mpmath
import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from lossmith.hypotheses.designs import compiled_products, products
from lossmith.kernels import vector_maths

EDGES = np.array([np.nan, np.inf, -np.inf, 0, -0.0, -1, -2, 1e308, -1e308, 709.8, -745.2, -800])


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p"])
def test_vector_maths_is_accurate_and_carries_nan_and_infinity(name, rng):
    function = getattr(vector_maths, name)

    @numba.njit(**vector_maths.OPTIONS)
    def each(x):
        out = np.empty_like(x)
        for i in range(len(x)):
            out[i] = function(x[i])
        return out

    small = 10 ** rng.uniform(-20, 0, 300)
    wide = rng.uniform(-700, 709.7, 300) if name.startswith("exp") else 10 ** rng.uniform(-323, 308, 300)
    x = np.concatenate([wide, small, 1 + small, *([1 - small] if name == "log" else [-small])])
    with mpmath.workdps(40):
        assert_allclose(each(x), [float(getattr(mpmath, name)(value)) for value in x], rtol=1.5e-15, atol=0)
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(EDGES)
    assert_allclose(each(EDGES), expected, rtol=1e-15, atol=0)
    assert_array_equal(np.isnan(each(EDGES)), np.isnan(expected))


LARGE_FITS = """
import numpy as np, lossmith as ls
from concurrent.futures import ThreadPoolExecutor
random = np.random.default_rng(0)
X = random.normal(size=(60_000, 2))
y = random.poisson(np.exp(X[:, 0] / 2))
with ThreadPoolExecutor(3) as pool:
    print(*set(pool.map(lambda _: ls.fit_arrays(X, y, "poisson").log_likelihood, range(3))))
"""


def start(code, cache):
    environment = {**os.environ, "LOSSMITH_CACHE": str(cache)}
    return subprocess.Popen([sys.executable, "-W", "error", "-c", code], env=environment, stdout=subprocess.PIPE)


def finish(process):
    output, _ = process.communicate()
    assert process.returncode == 0
    return output.decode().strip()


def test_processes_and_threads_can_start_together_on_an_empty_cache(tmp_path):
    (tmp_path / "file").touch()
    caches = [tmp_path / "cache", tmp_path / "cache", tmp_path / "file" / "unwritable"]
    answers = {finish(process) for process in [start(LARGE_FITS, cache) for cache in caches]}
    stamps = {path: path.stat().st_mtime_ns for path in (tmp_path / "cache").rglob("*.*")}
    assert any(path.suffix == ".nbc" for path in stamps)
    answers.add(finish(start(LARGE_FITS, tmp_path / "cache")))
    assert stamps == {path: path.stat().st_mtime_ns for path in (tmp_path / "cache").rglob("*.*")}
    assert len(answers) == 1
    assert float(answers.pop()) < 0


def test_a_small_fit_never_waits_for_a_compiler(tmp_path):
    code = """
import sys, lossmith as ls
fit = ls.fit("y ~ x", {"y": [1, 3, 2, 6, 4, 9, 5], "x": [1, 2, 3, 4, 5, 6, 7]}, "gamma", sigma="~ x")
str(fit), fit.predict()
print([name for name in ("numba", "matplotlib", "scipy.stats") if name in sys.modules])
"""
    assert finish(start(code, tmp_path)) == "[]"
    assert not list(tmp_path.iterdir())


@given(st.integers(1, 150), st.integers(1, 60), st.integers(1, 60), st.booleans(), st.booleans())
def test_compiled_products_equal_numpys(rows, height, width, symmetric, fortran):
    random = np.random.default_rng(rows)
    left = np.asarray(random.normal(size=(rows + 5, height)), order="F" if fortran else "C")
    right = left if symmetric else random.normal(size=(rows + 5, width))
    part, weights, coefficients = slice(3, 3 + rows), random.normal(size=rows), random.normal(size=height)
    results = []
    for backend in (products, compiled_products):
        outs = np.ones(rows), np.ones(height), np.ones((height, right.shape[1]))
        backend.add_product(left, part, coefficients, outs[0])
        backend.add_transposed(left, part, weights, outs[1])
        backend.add_cross(left, right, part, weights, outs[2])
        results.append(np.concatenate([out.ravel() for out in outs]))
    assert_allclose(*results, atol=1e-12)
