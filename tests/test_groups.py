import numpy as np
import pandas as pd
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st

import lossmith as ls
from lossmith.solvers.arrow import Arrow

RANDOM = np.random.default_rng(2)
GROUPS, EACH = 80, 3
ROWS = GROUPS * EACH
DATA = pd.DataFrame(
    {"g": np.arange(ROWS) % GROUPS, "h": RANDOM.choice(list("abcdefgh"), ROWS), "x": RANDOM.normal(size=ROWS)}
)
DATA["y"] = 5 + 1.5 * RANDOM.normal(size=GROUPS)[DATA.g] + RANDOM.normal(size=ROWS)


@given(st.integers(1, 4), st.integers(0, 3), st.integers(1, 5), st.integers(0, 99))
def test_an_arrow_solves_as_the_dense_matrix_does(shared, runs, groups, seed):
    random, size = np.random.default_rng(seed), shared + runs * groups
    group_of = np.r_[np.full(shared, -1), np.tile(np.arange(groups), runs)]
    rows = random.normal(size=(20 * groups, size)) * (
        (group_of < 0) | (np.arange(20 * groups)[:, None] % groups == group_of)
    )
    dense, vector = rows.T @ rows, random.normal(size=size)
    own = dense[:, shared:].reshape(size, runs, groups)[np.arange(size), :, np.maximum(group_of, 0)]
    arrow = Arrow(np.c_[dense[:, :shared], own], runs)
    np.testing.assert_allclose(arrow.solve(vector), np.linalg.solve(dense, vector), atol=1e-10)
    np.testing.assert_allclose(arrow.variances(), np.linalg.inv(dense).diagonal())


def test_balanced_groups_give_the_variances_of_the_analysis_of_variance():
    means = DATA.groupby("g").y.mean()
    within = DATA.groupby("g").y.var().mean()
    between = means.var() - within / EACH
    fit = ls.fit("y ~ re(g)", DATA)
    assert fit.distribution().std()[0] ** 2 == pytest.approx(within, rel=2e-3)
    assert fit.smooths()["std"].item() ** 2 == pytest.approx(between, rel=2e-3)
    assert fit.std_errors()["mu"] == pytest.approx({"Intercept": means.sem()}, rel=2e-3)
    np.testing.assert_allclose(fit.effect("re(g)").effect, between / means.var() * (means - means.mean()), rtol=2e-3)


def test_an_unseen_group_gets_the_population_value_and_a_wider_interval():
    fit = ls.fit("y ~ re(g)", DATA)
    new = {"g": [0, 1_000]}
    assert fit.predict(new)[1] == fit.coefficients["mu"]["Intercept"]
    lower, upper = fit.interval(new, level=0.9)
    assert upper[1] - lower[1] == pytest.approx(2 * 1.645 * DATA.y.std(), rel=0.03)
    assert upper[0] - lower[0] < 0.75 * (upper[1] - lower[1])


def test_groups_that_changed_type_are_not_taken_for_new_ones():
    with pytest.raises(ls.InputError, match="'g'"):
        ls.fit("y ~ re(g)", DATA).predict({"g": ["0", "1"]})


def test_crossed_groups_and_slopes_solve_the_mixed_model_equations(rng, tmp_path):
    codes = pd.factorize(DATA.h, sort=True)[0]
    table = DATA.assign(y=DATA.y + rng.normal(size=8)[codes] + rng.normal(size=GROUPS)[DATA.g] * DATA.x)
    fit = ls.fit("y ~ x + re(g) + re(g, by=x) + re(h)", table, sigma=1.0)
    by_group, x = np.eye(GROUPS)[DATA.g], DATA.x.to_numpy()[:, None]
    X = np.c_[np.ones(ROWS), x, by_group, by_group * x, np.eye(8)[codes]]
    priors = (np.eye(count) / std**2 for count, std in zip(fit.smooths().most, fit.smooths()["std"], strict=True))
    covariance = np.linalg.inv(X.T @ X + scipy.linalg.block_diag(np.zeros((2, 2)), *priors))
    np.testing.assert_allclose(fit.predict(), X @ covariance @ X.T @ table.y, atol=1e-6)
    assert fit.aic / 2 + fit.log_likelihood == pytest.approx(np.trace(covariance @ X.T @ X))
    np.testing.assert_allclose(fit.effect("re(h)").std_error, np.sqrt(covariance.diagonal()[-8:]))
    fit.save(tmp_path / "model.json")
    lower, upper = ls.load(tmp_path / "model.json").confidence_band(table)
    np.testing.assert_allclose(
        (upper - lower) / 2, 1.959964 * np.sqrt(np.einsum("ij,ij->i", X @ covariance, X)), rtol=1e-5
    )


def test_small_groups_can_differ_in_mean_and_in_spread(rng):
    g = rng.integers(300, size=1_800)
    y = rng.normal(rng.normal(size=300)[g], np.exp(0.4 * rng.normal(size=300))[g])
    fit = ls.fit("y ~ re(g)", {"y": y, "g": g}, sigma="~ re(g)")
    assert fit.smooths()["std"].tolist() == pytest.approx([1, 0.4], rel=0.2)
    assert fit.coefficients["sigma"]["Intercept"] == pytest.approx(0, abs=0.1)


def test_many_groups_keep_no_square_of_their_number(rng):
    g = np.arange(36_000) % 12_000
    fit = ls.fit("y ~ re(g)", {"y": rng.poisson(np.exp(2 + 0.5 * rng.normal(size=12_000))[g]), "g": g}, "poisson")
    assert fit.smooths()["std"].item() == pytest.approx(0.5, rel=0.05)
    assert fit.model.uncertainty.covariance.shape == (3, 3)


@pytest.mark.parametrize(
    ("term", "words"),
    [("re(x)", "one row in each group"), ("re(one)", "two groups"), ("re(g + 1)", "name of a column")],
)
def test_misuse_is_named(term, words):
    with pytest.raises(ls.InputError, match=words):
        ls.fit(f"y ~ {term}", DATA.assign(one="a"))
