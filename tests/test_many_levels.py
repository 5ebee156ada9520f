"""A factor of many levels is fitted through sparse matrices, and must give what the dense ones give."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import lossmith as ls
from lossmith.hypotheses.designs.design import Design

LEVELS = 520


def table(seed=0, rows=4 * LEVELS):
    random = np.random.default_rng(seed)
    place = random.permutation(np.arange(rows) % LEVELS)
    x, effect = random.normal(size=rows), 0.3 * random.normal(size=LEVELS)[place]
    mean = np.exp(2 + 0.3 * x + effect)
    columns = {
        "x": x,
        "stamp": 1.7e9 + random.normal(size=rows),
        "place": [f"p{code:03}" for code in place],
        "region": [f"r{code % 7}" for code in place],
        "area": np.sqrt(place + 1.0),
        "plan": random.choice(list("abc"), rows),
        "w": random.integers(1, 4, rows),
        "count": random.poisson(mean),
        "rare": random.poisson(mean / 10),
        "amount": random.gamma(5, mean / 5),
    }
    return pd.DataFrame(columns)


def fitted(formula, rows, family, options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ls.LossmithWarning)
        return ls.fit(formula, rows, family, **options)


@pytest.mark.parametrize(
    ("formula", "family", "options"),
    [
        ("count ~ x + place + plan", "poisson", {"weights": "w"}),
        ("count ~ 0 + place + stamp", "poisson", {}),
        ("amount ~ stamp + place + x", "gaussian", {}),
        ("amount ~ x + place", "gamma", {"sigma": "~ plan"}),
        ("amount ~ region + x + place + area", "gaussian", {}),
        ("count ~ area + stamp + place + region", "poisson", {}),
        ("rare ~ x + place", "poisson", {}),
    ],
)
def test_sparse_and_dense_fits_agree(formula, family, options, monkeypatch):
    rows = table()
    sparse = fitted(formula, rows, family, options)
    monkeypatch.setattr(Design, "has_levels", False)
    dense = fitted(formula, rows, family, options)
    assert sparse.model.training.setup.hypothesis.is_sparse
    assert not dense.model.training.setup.hypothesis.is_sparse
    assert sparse.notes == dense.notes
    assert sparse.log_likelihood == pytest.approx(dense.log_likelihood, rel=1e-9)
    ours, theirs = sparse.table(), dense.table()
    assert list(ours.index) == list(theirs.index)
    assert_allclose(ours.iloc[:, 1], theirs.iloc[:, 1], rtol=1e-5)
    assert np.nanmax(np.abs(ours.iloc[:, 0] - theirs.iloc[:, 0]) / theirs.iloc[:, 1]) < 1e-5


def test_a_reference_level_with_no_events_is_a_boundary():
    rows = table()
    rows.loc[rows["place"] == "p000", "count"] = 0
    with pytest.warns(ls.LossmithWarning, match="reference level of 'place'"):
        fit = ls.fit("count ~ x + place", rows, "poisson")
    without = ls.fit("count ~ x + place", rows[rows["place"] != "p000"], "poisson")
    assert fit.coefficients["mu"]["x"] == pytest.approx(without.coefficients["mu"]["x"], rel=1e-7)
    assert fit.std_errors()["mu"]["x"] == pytest.approx(without.std_errors()["mu"]["x"], rel=1e-5)


def test_later_inference_sees_the_same_rows(monkeypatch):
    rows = table()
    sparse = ls.fit("count ~ x + place", rows, "poisson").std_errors("robust")["mu"]
    monkeypatch.setattr(Design, "has_levels", False)
    assert sparse == pytest.approx(ls.fit("count ~ x + place", rows, "poisson").std_errors("robust")["mu"], rel=1e-6)
