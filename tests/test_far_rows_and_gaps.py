"""Rows that a shortcut overlooks: one that the sample misses, one with a gap, and a model with nothing to move."""

import numpy as np
import pytest

import lossmith as ls


@pytest.mark.parametrize("far", [999_999, -999_999])
def test_a_far_row_counts_the_same_wherever_it_stands(far):
    rng = np.random.default_rng(0)
    x = rng.normal(size=12_000)
    y, x[0] = rng.gamma(3, size=len(x)), far
    fits = [ls.fit("y ~ x", {"x": np.roll(x, k), "y": np.roll(y, k)}, family="gamma") for k in range(6)]
    assert [fit.log_likelihood for fit in fits] == pytest.approx([fits[0].log_likelihood] * 6, rel=1e-9)


def test_a_row_with_a_gap_is_predicted_as_missing_whatever_else_it_holds():
    rng = np.random.default_rng(0)
    table = {"x": rng.normal(size=20), "z": rng.random(20), "g": ["a", "b"] * 10, "y": rng.normal(size=20)}
    new = {"x": [np.nan, np.nan, 1], "z": [0, 1, 1], "g": ["a", "unseen", "a"]}
    assert np.isnan(ls.fit("y ~ x + log(z) + g", table).predict(new)).tolist() == [True, True, False]


def test_a_laplace_fit_may_have_no_terms():
    y = np.random.default_rng(0).normal(size=100)
    fit = ls.fit("y ~ 0", {"y": y}, family="laplace")
    assert fit.log_likelihood == pytest.approx(-100 * (np.log(2 * np.abs(y).mean()) + 1))


def test_a_far_row_that_the_sample_misses_does_not_stop_a_smooth():
    rng = np.random.default_rng(0)
    a, x = rng.normal(size=(2, 12_000))
    y, x[700] = rng.gamma(3, np.exp(0.4 * a) / 3), 999_999
    table = {"a": a, "x": x, "y": y / (1 + y)}
    smooth, plain = (ls.fit(formula, table, family="beta") for formula in ("y ~ s(a) + x", "y ~ a + x"))
    assert smooth.log_likelihood > plain.log_likelihood - 0.01
