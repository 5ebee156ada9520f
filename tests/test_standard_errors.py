import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import lossmith as ls
from lossmith.model.inference import clusters
from lossmith.tables.opening import as_table

smf = pytest.importorskip("statsmodels.formula.api")
sm = pytest.importorskip("statsmodels.api")


def rows_of(seed, count=240):
    rng = np.random.default_rng(seed)
    x, firm = rng.normal(size=count), rng.integers(20, size=count)
    eta = 0.5 + 0.4 * x + 0.4 * rng.normal(size=20)[firm]
    columns = {
        "x": x,
        "g": rng.choice(list("abc"), count),
        "firm": firm,
        "w": rng.integers(1, 4, count),
        "real": eta + np.exp(0.4 * x) * rng.normal(size=count),
        "amount": rng.gamma(3, np.exp(eta) / 3),
        "visits": rng.poisson(np.exp(eta) * rng.gamma(2, 1, count)),
        "yes": (rng.logistic(size=count) < eta).astype(int),
    }
    return pd.DataFrame(columns)


@pytest.fixture
def rows():
    return rows_of(0)


def errors(fit, *kind, **options):
    return list(fit.std_errors(*kind, **options)["mu"].values())


def in_our_order(theirs, fit):
    return theirs[list(fit.coefficients["mu"])]


def gamma_glm(formula, rows):
    return smf.glm(formula, rows, family=sm.families.Gamma(sm.families.links.Log()))


PEERS = {
    "gaussian": ("real", {}, smf.ols),
    "poisson": ("visits", {}, smf.poisson),
    "bernoulli": ("yes", {}, smf.logit),
    "binary": ("yes", {"link": "probit"}, smf.probit),
    "negative_binomial": ("visits", {}, smf.negativebinomial),
    "gamma": ("amount", {}, gamma_glm),
}


@pytest.mark.parametrize("family", PEERS)
@pytest.mark.parametrize("clustered", [False, True])
def test_sandwich_errors_match_statsmodels(rows, family, clustered):
    response, options, peer = PEERS[family]
    formula, cluster = f"{response} ~ x + g", "firm" if clustered else None
    fit = ls.fit(formula, rows, family, **options)
    asked = {"cov_type": "cluster", "cov_kwds": {"groups": rows.firm}} if clustered else {"cov_type": "HC0"}
    if family != "gaussian":
        asked |= {"method": "newton", "disp": 0, "start_params": peer(formula, rows).fit(disp=0).params}
    theirs = peer(formula, rows).fit(**asked)
    assert_allclose(errors(fit, "robust", cluster=cluster), in_our_order(theirs.bse, fit), rtol=1e-6)


@pytest.mark.parametrize("kind", ["HC0", "HC1", "hc3"])
def test_each_correction_matches_statsmodels_for_least_squares(rows, kind):
    fit, theirs = ls.fit("real ~ x + g", rows), smf.ols("real ~ x + g", rows).fit(cov_type=kind.upper())
    assert_allclose(errors(fit, kind), in_our_order(theirs.bse, fit), rtol=1e-9)
    assert_allclose(fit.covariance(kind).loc["mu", "mu"].loc["x", "g[T.b]"], theirs.cov_params().loc["x", "g[T.b]"])


def test_hc3_of_a_logit_divides_scores_by_one_less_leverage(rows):
    theirs = smf.glm("yes ~ x", rows, family=sm.families.Binomial()).fit(tol=1e-13)
    scores = theirs.model.score_obs(theirs.params) / (1 - theirs.get_hat_matrix_diag())[:, None]
    expected = theirs.cov_params().to_numpy() @ scores.T
    assert_allclose(ls.fit("yes ~ x", rows, "bernoulli").covariance("HC3"), expected @ expected.T, rtol=1e-6)


@settings(max_examples=12)
@given(st.integers(0, 1000), st.sampled_from([("HC0", None), ("HC1", None), ("HC3", None), (None, "firm")]))
def test_weights_act_as_repeated_rows(seed, choice):
    rows, (kind, cluster) = rows_of(seed), choice
    weighted = ls.fit("amount ~ x + g", rows, "gamma", sigma="~ x", weights="w")
    repeated = ls.fit("amount ~ x + g", rows.loc[rows.index.repeat(rows.w)], "gamma", sigma="~ x")
    assert_allclose(weighted.covariance(kind, cluster=cluster), repeated.covariance(kind, cluster=cluster), atol=1e-9)


@settings(max_examples=12)
@given(st.integers(-9, 9), st.sampled_from([0, 1e4, 1e9]), st.sampled_from(["gaussian", "student_t"]))
def test_robust_errors_follow_the_units_and_ignore_an_offset(power, offset, family):
    rows = rows_of(1)
    changed = rows.assign(real=rows.real * 10.0**power, x=rows.x + offset)
    plain, other = (ls.fit("real ~ x", table, family).std_errors("HC3")["mu"]["x"] for table in (rows, changed))
    assert other == pytest.approx(plain * 10.0**power, rel=1e-5)


def test_clusters_follow_their_rows_when_some_are_dropped(rows):
    rows.loc[[3, 50], "x"], rows.loc[7, "w"] = np.nan, 0
    kept = rows.drop(index=[3, 7, 50])
    expected = errors(ls.fit("real ~ x", kept, weights="w"), cluster="firm")
    with pytest.warns(ls.LossmithWarning, match="Dropped 2"):
        fit = ls.fit("real ~ x", rows, weights="w")
    for cluster in ("firm", rows.firm, kept.firm, [f"f{k}" for k in rows.firm], rows.firm.to_numpy() + 2**60):
        assert_allclose(errors(fit, cluster=cluster), expected)
    with pytest.raises(ls.InputError, match="5 values for 240 rows"):
        fit.std_errors(cluster=[1, 2, 3, 4, 5])


def test_clusters_summed_a_few_at_a_time(rows, monkeypatch):
    fit = ls.fit("real ~ x", rows)
    whole = fit.covariance(cluster="firm")
    monkeypatch.setattr(clusters, "_MOST_CELLS", 10)
    assert_allclose(fit.covariance(cluster="firm"), whole)


def test_tests_by_cluster_use_t_on_their_number(rows):
    theirs = smf.ols("real ~ x", rows).fit(cov_type="cluster", cov_kwds={"groups": rows.firm}, use_t=True)
    assert_allclose(
        ls.fit("real ~ x", rows).coefficient_intervals(cluster="firm")["mu"]["x"], theirs.conf_int().loc["x"]
    )


def test_bad_choices_are_named(rows):
    fit = ls.fit("real ~ x", rows.assign(one=1, gap=rows.firm.where(rows.index != 4)))
    for options, words in [
        ({"kind": "robuts"}, "Did you mean 'robust'"),
        ({"kind": "HC3", "cluster": "firm"}, "'HC1', the default"),
        ({"cluster": "frim"}, "Did you mean 'firm'"),
        ({"cluster": "one"}, "at least two"),
        ({"cluster": "gap"}, "missing in row 4"),
    ]:
        with pytest.raises(ls.InputError, match=words):
            fit.std_errors(**options)
    with pytest.warns(ls.LossmithWarning, match="only 3 clusters"):
        fit.std_errors(cluster="g")
    with pytest.raises(ls.InputError, match="row 0 .* alone settles"):
        ls.fit("real ~ g", rows.assign(g=["z", *rows.g[1:]])).std_errors("HC3")


def test_changed_rows_are_noticed_or_do_no_harm(rng):
    X = rng.normal(size=(30_000, 10))
    y = X[:, 0] + rng.normal(size=len(X))
    for array in (X, y):
        fit = ls.fit_arrays(X, y)
        fit.std_errors("robust")
        array[17] += 1
        with pytest.raises(ls.InputError, match="changed since the fit"):
            fit.std_errors("robust")


def test_sorting_the_table_after_the_fit_leaves_clusters_aligned(rows):
    expected, fit = errors(ls.fit("real ~ x", rows), cluster="firm"), ls.fit("real ~ x", rows)
    for name, column in rows.sort_values("x").items():
        rows[name] = column.to_numpy()
    assert_allclose(errors(fit, cluster="firm"), expected)


def test_faint_noise_is_not_taken_for_a_change(rows):
    fit = ls.fit("real ~ x", rows.assign(real=1e9 + 1e-3 * rows.real))
    assert_allclose(errors(fit, "HC0"), 1e-3 * np.array(errors(ls.fit("real ~ x", rows), "HC0")), rtol=1e-3)


def test_a_fit_without_its_rows_keeps_only_its_own_errors(rows):
    fit = ls.fit("real ~ x", rows)
    copy = pickle.loads(pickle.dumps(fit))
    assert copy.std_errors("observed") == fit.std_errors("observed")
    with pytest.raises(ls.InputError, match="needs the training rows"):
        copy.std_errors("robust")


@pytest.mark.parametrize("level", ["a", "c"])
def test_a_level_at_a_boundary_gets_no_robust_error_or_band(rows, level):
    rows.loc[rows.g == level, "yes"] = 0
    with pytest.warns(ls.LossmithWarning, match="one outcome"):
        fit = ls.fit("yes ~ x + g", rows, "bernoulli")
    rest, new = ls.fit("yes ~ x + g", rows[rows.g != level], "bernoulli"), {"x": [1.0, 1.0], "g": ["b", level]}
    assert np.isnan(fit.std_errors("HC0")["mu"]["g[T.c]"])
    assert fit.std_errors("HC0")["mu"]["x"] == pytest.approx(rest.std_errors("HC0")["mu"]["x"], rel=1e-5)
    for kind in (None, "HC0"):
        band = np.array(fit.confidence_band(new, kind=kind))
        assert np.isnan(band[:, 1]).all()
        assert_allclose(band[:, :1], rest.confidence_band({"x": [1.0], "g": ["b"]}, kind=kind), rtol=5e-3)


def test_a_kinked_loss_has_a_sandwich_already_and_clusters_count_repeats_once(rows):
    fit, doubled = ls.fit("real ~ x", rows, "laplace"), ls.fit("real ~ x", rows.assign(w=2), "laplace", weights="w")
    assert_allclose(errors(fit, "robust"), errors(fit), rtol=1e-6)
    assert_allclose(errors(fit, "HC3"), errors(fit), rtol=0.03)
    assert_allclose(errors(doubled, cluster=np.arange(len(rows))), np.sqrt(2) * np.array(errors(doubled)), rtol=0.03)


def test_a_smooth_keeps_its_own_errors_and_refuses_the_rest(rows):
    fit = ls.fit("real ~ s(x)", rows)
    assert np.sqrt(fit.covariance().iloc[0, 0]) == pytest.approx(fit.std_errors()["mu"]["Intercept"])
    (lower, upper), (below, above) = fit.confidence_band(), fit.interval()
    assert (np.diff([below, lower, fit.predict(), upper, above], axis=0) > 0).all()
    with pytest.raises(ls.InputError, match="does not hold for a fit with smooths"):
        fit.term_tests()
    with pytest.raises(ls.InputError, match=r"not offered beside re\(\)"):
        ls.fit("real ~ s(x) + re(firm)", rows).std_errors("HC3")


@pytest.mark.parametrize("cluster", [None, "g"])
@pytest.mark.parametrize("other", ["", " + re(h)"])
def test_a_sandwich_beside_group_effects_is_that_of_the_whole_design(rng, cluster, other):
    table = pd.DataFrame({"x": rng.normal(size=600), "g": np.arange(600) % 40, "h": rng.integers(6, size=600)})
    table["y"] = rng.normal(table.x + rng.normal(size=40)[table.g] + table.h / 3, 0.2 + table.x.abs())
    fit = ls.fit("y ~ x + re(g)" + other, table, sigma=1.0)
    groups = [np.eye(40)[table.g], np.eye(6)[table.h]][: len(fit.smooths())]
    X = np.column_stack([np.ones(600), table.x, *groups])
    prior = np.diag(np.r_[0, 0, np.repeat(fit.smooths()["std"].to_numpy() ** -2.0, [z.shape[1] for z in groups])])
    scores = X * (table.y - fit.predict()).to_numpy()[:, None]
    scores = scores if cluster is None else groups[0].T @ scores
    bread = np.linalg.inv(X.T @ X + prior)
    expected = np.sqrt(np.diag(bread @ (scores.T @ scores + prior) @ bread))[:2]
    assert [*fit.std_errors("HC0", cluster=cluster)["mu"].values()] == pytest.approx(expected, rel=1e-6)


def test_errors_by_cluster_of_a_smooth_quantile_grow_with_repeated_rows(rows):
    repeated = rows.assign(row=np.arange(len(rows))).loc[rows.index.repeat(4)]
    fit = ls.fit("real ~ s(x, k=5)", repeated, "laplace")
    usual, robust, clustered = (
        errors["mu"]["Intercept"]
        for errors in (fit.std_errors(), fit.std_errors("robust"), fit.std_errors(cluster="row"))
    )
    assert robust == pytest.approx(usual, rel=0.2)
    assert clustered == pytest.approx(2 * robust, rel=0.05)


@pytest.mark.parametrize("by_firm", [False, True])
@pytest.mark.parametrize(
    ("formula", "options"), [("real ~ g + s(x, k=8)", {}), ("real ~ g + x", {"penalty": ls.Ridge(0.3)})]
)
def test_under_a_prior_the_sandwich_swaps_the_information_for_the_scores(rows, formula, options, by_firm):
    rows["real"] += np.sin(2 * rows.x)
    fit = ls.fit(formula, rows, **options)
    design = fit.model.predictors.encoders[0].design(as_table(rows)).dense()
    sigma, residuals = np.exp(fit.coefficients["sigma"]["Intercept"]), rows.real.to_numpy() - fit.predict()
    scores = np.c_[design * residuals[:, None] / sigma**2, (residuals / sigma) ** 2 - 1]
    information = np.c_[design.T @ design / sigma**2, 2 * scores[:, :-1].sum(axis=0)]
    information = np.r_[information, [np.r_[information[:, -1], 2 * np.sum((residuals / sigma) ** 2)]]]
    if by_firm:
        scores = pd.DataFrame(scores).groupby(rows.firm).sum().to_numpy()
    bayesian = fit.covariance().to_numpy()
    expected = bayesian + bayesian @ (scores.T @ scores - information) @ bayesian
    found = fit.covariance("HC0", cluster="firm" if by_firm else None).to_numpy()
    assert_allclose(found[:-1, :-1], expected[:-1, :-1], rtol=1e-3, atol=1e-5 * expected.max())
