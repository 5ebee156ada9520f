import json
import runpy

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st

import lossmith as ls
from lossmith.assess import validation
from lossmith.assess.responses import read_response
from lossmith.tables.folds import folds
from lossmith.tables.opening import as_table

PLAIN = {"sigma": "~ 1"}


@pytest.fixture
def rows(rng):
    x = rng.normal(size=300)
    columns = {"y": 1 + x + rng.normal(size=300), "cost": rng.gamma(4, np.exp(x) / 4), "n": rng.poisson(np.exp(x))}
    return pd.DataFrame({"x": x, "g": rng.choice(list("abc"), 300), **columns})


@pytest.fixture
def fitted(monkeypatch):
    """The tables that the folds were fitted to."""
    tables, fit_model = [], validation.fit_model
    monkeypatch.setattr(validation, "fit_model", lambda recipe, table: tables.append(table) or fit_model(recipe, table))
    return tables


def test_the_table_matches_cross_validation_by_hand(rows, rng):
    formula, rows["cost"] = "cost ~ poly(x, 2)", rng.exponential(np.exp(rows.x))
    ranking = ls.compare(formula, rows, ["lognormal", "gamma"], folds=3, **PLAIN)
    losses, crps = {}, {}
    for family in ("gamma", "lognormal"):
        parts = [
            (ls.fit(formula, rows.iloc[train], family).distribution(rows.iloc[test]), rows.cost.iloc[test])
            for train, test in folds(as_table(rows), 3)
        ]
        losses[family] = np.concatenate([-predicted.log_prob(y) for predicted, y in parts])
        crps[family] = np.concatenate([predicted.crps(y) for predicted, y in parts]).mean()
    table, gaps = ranking.table, losses["lognormal"] - losses["gamma"]
    assert list(table.index) == list(table.family) == ["gamma", "lognormal"]
    assert list(table.loss) == ["gamma deviance", "squared error of logs"]
    assert list(table.nll) == pytest.approx([each.mean() for each in losses.values()])
    assert list(table.difference) == pytest.approx([0, gaps.mean()])
    assert list(table.std_error) == pytest.approx([0, scipy.stats.sem(gaps)])
    assert list(table.crps) == pytest.approx(list(crps.values()))
    assert ranking.best.log_likelihood == pytest.approx(ls.fit(formula, rows, "gamma").log_likelihood)
    assert json.loads(json.dumps(ranking.as_dict(), allow_nan=False))["best"] == "gamma"


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    ["gaussian", "student_t", "laplace", "gamma", "lognormal", "poisson", "negative_binomial", "zero_inflated_poisson"],
)
def test_the_verdict_finds_the_true_family(root, family):
    study = runpy.run_path(str(root / "benchmarks" / "verdicts.py"))
    ranking = ls.compare(study["FORMULA"], study["simulate"](family, 3_000, seed=0))
    assert ranking.verdict.startswith(f"Choose {family}.")
    assert ranking.best.family.name == family


@pytest.mark.slow
def test_doctor_visits_are_not_poisson():
    visits = pytest.importorskip("statsmodels.datasets.randhie").load_pandas().data
    ranking = ls.compare("mdvis ~ .", visits, **PLAIN)
    table = ranking.table
    assert "negative_binomial" in ranking.best.family.name
    assert table.nll["poisson"] - table.nll["negative_binomial"] > 10 * table.std_error["poisson"]
    assert table.index[-1] == "poisson"


def test_the_simplest_of_the_tied_is_chosen(rows):
    ranking = ls.compare("y ~ x", rows, ["student_t", "gaussian"])
    assert set(ranking.table.spread) == {"constant", "modelled"}
    assert ranking.table.tied.all()
    assert ranking.verdict.startswith("Choose gaussian. On held-out rows it cannot be told apart from")
    assert list(ranking.best.coefficients["sigma"]) == ["Intercept"]


def test_an_unusual_link_has_to_earn_its_place(rows):
    rows["yes"] = rows.x + np.linspace(-2, 2, 300) > 0  # uniform noise is nearer to probit's than to logit's
    ranking = ls.compare("yes ~ x", rows)
    assert ranking.table.index[0] != "bernoulli"
    assert ranking.verdict.startswith("Choose bernoulli. ")


def test_a_spread_that_varies_is_found(rows, rng):
    rows["y"] = rows.x + np.exp(rows.x) * rng.normal(size=300)
    assert list(ls.compare("y ~ x", rows, "gaussian").best.coefficients["sigma"]) == ["Intercept", "x"]
    assert "g[T.b]" in ls.compare("y ~ x", rows, "gaussian", sigma="~ x + g").best.coefficients["sigma"]


def test_one_huge_outlier_does_not_excuse_least_squares(rows):
    rows.loc[0, "y"] = 25
    table = ls.compare("y ~ x", rows, ["gaussian", "student_t"], **PLAIN).table
    assert table.difference["gaussian"] < 2 * table.std_error["gaussian"]
    assert not table.tied["gaussian"]


@pytest.mark.parametrize(
    ("draw", "options", "words"),
    [
        (lambda r: r.normal(size=200), {}, "real numbers"),
        (lambda r: r.gamma(2, size=200), {}, "positive amounts"),
        (lambda r: r.beta(2, 3, 200), {}, "shares"),
        (lambda r: r.beta(2, 3, 200) * r.integers(0, 2, 200), {}, "shares with exact zeros"),
        (lambda r: r.gamma(2, size=200) * r.integers(0, 2, 200), {}, "amounts with exact zeros"),
        (lambda r: r.poisson(2, 200), {}, "counts"),
        (lambda r: r.poisson(2000, 200), {}, "counts"),
        (lambda r: r.negative_binomial(10, 0.1, 200), {}, "counts"),
        (lambda r: r.integers(1, 6, 200), {}, "counts or grades"),
        (lambda r: r.normal(170, 7, 200).round(), {}, "positive amounts"),
        (lambda r: r.gamma(2, 900, 200).round() * r.integers(0, 2, 200), {}, "amounts with exact zeros"),
        (lambda r: r.integers(0, 2, 200), {}, "yes or no"),
        (lambda r: r.integers(0, 2, 200), {"offset": "log(time)"}, "yes or no, or rare counts"),
        (lambda r: r.choice(["no", "yes"], 200), {}, "yes or no"),
        (lambda r: r.choice(list("abc"), 200), {}, "classes"),
        (lambda r: r.binomial(9, 0.3, 200), {"trials": 9}, "successes in a known number of trials"),
        (lambda r: r.integers(1, 50, 200), {"event": "died"}, "censored positive amounts"),
        (lambda r: r.normal(size=200).clip(0), {"censor_below": 0}, "censored real numbers"),
    ],
)
def test_candidates_follow_from_the_response(rng, draw, options, words):
    assert read_response("y ~ 1", as_table({"y": draw(rng)}), options).words == words


@pytest.mark.slow
def test_censoring_and_exact_zeros_are_compared_among_their_kind(rng):
    x, end = rng.normal(size=1_000), rng.exponential(6, 1_000)
    life, claim = np.exp(x / 2) * rng.weibull(3, 1_000), rng.lognormal(x) * (rng.random(1_000) < 0.6)
    table = {"x": x, "time": np.minimum(life, end), "died": life <= end, "claim": claim}
    lifetimes, claims = ls.compare("time ~ x", table, event="died", **PLAIN), ls.compare("claim ~ x", table, **PLAIN)
    assert (lifetimes.best.family.name, claims.best.family.name) == ("weibull", "hurdle_lognormal")
    assert lifetimes.table.crps.isna().all()
    assert not lifetimes.failures | claims.failures


def test_a_mass_is_never_ranked_against_a_density(rows):
    with pytest.raises(ls.InputError, match="poisson family gives a probability .* gaussian gives a density"):
        ls.compare("n ~ x", rows, ["gaussian", "poisson"], **PLAIN)
    with pytest.raises(ls.InputError, match="hurdle_gamma family gives a probability"):
        ls.compare("I(cost * (n > 0)) ~ x", rows, ["hurdle_gamma", "gaussian"], **PLAIN)


@pytest.mark.parametrize(
    ("formula", "options", "words"),
    [
        (["cost ~ x", "log(cost) ~ x"], {}, "different responses"),
        ("cost ~ x", {"families": ["gamma", {"formula": "log(cost) ~ x"}]}, "different responses"),
        ("cost ~ x", {"families": ["gamma", {"family": "gamma", "weights": "n"}]}, "cannot differ"),
        ("cost ~ x", {"families": ["gama"]}, "Did you mean 'gamma'"),
        ("cost ~ x", {"families": []}, "nothing to compare"),
        ("cost ~ x", {"family": "gamma"}, "families="),
        ("cost ~ x", {"sigm": "~ x"}, "Did you mean 'sigma'"),
        ("cost ~ x", {"groups": "g"}, "Did you mean 'group'"),
        ("cost ~ x", {"group": "gg"}, "no column 'gg'"),
        ("cost ~ x", {"folds": 1}, "number of folds"),
        ("I(0 * x) ~ g", {}, "is 0 in every row"),
        ("I(2 * x + 1) ~ x", {"families": "gaussian", **PLAIN}, "fits the rows exactly"),
        ("cost ~ xx", {}, "no column 'xx'"),
        ("y ~ x", {"families": ["gamma", "lognormal"]}, "'y' must be above 0"),
        ("y ~ g", {"families": "gaussian", "group": "g", "folds": 3}, "level that the other folds lack"),
    ],
)
def test_what_cannot_be_compared_is_refused(rows, formula, options, words):
    with pytest.raises(ls.InputError, match=words):
        ls.compare(formula, rows, **options)


def test_a_candidate_that_fails_is_listed_with_its_reason(rows):
    ranking = ls.compare("y ~ x", rows, ["gamma", "gaussian"], **PLAIN)
    assert list(ranking.table.index) == ["gaussian"]
    assert "'y' must be above 0" in ranking.failures["gamma"]
    assert "Not ranked: gamma." in str(ranking)


def test_a_rare_level_does_not_sink_the_run(rows):
    rows.loc[7, "g"] = "alone"
    ranking = ls.compare("cost ~ x + g", rows, ["gamma", "lognormal"])
    assert (len(ranking.table), ranking.failures) == (4, {})
    assert np.isfinite(ranking.table.nll).all()
    assert "g[T.alone]" in ranking.best.coefficients["mu"]
    assert any(note.startswith("1 held-out row") for note in ranking.notes)


def test_a_rare_class_does_not_sink_the_run(rows):
    rows.loc[rows.x.abs().idxmin(), "g"] = "alone"
    ranking = ls.compare(["g ~ x", "g ~ 1"], rows)
    assert np.isfinite(ranking.table.nll).all()
    assert "alone" in ranking.best.classes


def test_all_candidates_are_scored_on_the_same_rows(rows):
    rows.loc[:49, "g"] = None
    with pytest.warns(ls.LossmithWarning, match="Dropped 50 of 300 rows"):
        table = ls.compare(["y ~ x", "y ~ x + g"], rows, "gaussian", **PLAIN).table
    assert table.nll["gaussian, y ~ x"] == pytest.approx(
        ls.compare("y ~ x", rows[50:], "gaussian", **PLAIN).table.nll.item()
    )


def test_users_give_their_own_families_and_exact_candidates(rows):
    typed = ls.family_from_log_density(
        "-log(scale) - log(2*pi)/2 - ((y - m)/scale)**2/2",
        support="real",
        parameters={"m": "real", "scale": "positive"},
    )
    table = ls.compare("y ~ x", rows, [typed, {"family": "gaussian", "sigma": "~ x", "name": "mine"}]).table
    assert table.nll["mine"] == pytest.approx(table.nll[f"{typed.name}, modelled scale"])
    assert len(table) == 3


def test_curves_and_smooths_are_candidates_like_any_other(rng):
    dose = rng.uniform(0.05, 4, 300)
    table = {"dose": dose, "rate": 200 * dose / (0.5 + dose) * rng.lognormal(0, 0.1, 300)}
    curve = {"formula": "rate ~ top * dose / (k + dose)", "start": {"top": 150, "k": 1}}
    ranking = ls.compare(curve["formula"], table, ["gaussian", "gamma"], start=curve["start"])
    assert ranking.verdict.startswith("Choose gamma.")
    assert ranking.best.coefficients["mu"]["k"] == pytest.approx(0.5, rel=0.1)
    mixed = ls.compare(
        ["rate ~ dose", "rate ~ s(dose)"], table, ["gamma", {**curve, "family": "gamma", "name": "curve"}]
    )
    assert mixed.verdict.startswith("Choose curve.")
    assert mixed.table.nll["gamma, rate ~ s(dose)"] < mixed.table.nll["gamma, rate ~ dose"] - 0.3


def test_a_new_group_is_predicted_where_groups_are_random(rows, rng):
    rows["site"] = np.arange(300) // 10
    rows["y"] += rng.normal(size=30)[rows.site]
    ranking = ls.compare("y ~ x + re(site)", rows, "gaussian", group="site", folds=2, **PLAIN)
    assert "300 held-out rows" in str(ranking)


def test_trees_that_only_tie_lose_to_a_formula(rows):
    pytest.importorskip("lightgbm")
    ranking = ls.compare("y ~ g", rows, ["gaussian", {"hypothesis": ls.Boosting()}], folds=2, **PLAIN)
    assert ranking.table.tied.all()
    assert ranking.verdict.startswith("Choose gaussian. ")


def test_groups_stay_together_and_out_of_the_dot(rows, fitted):
    rows = rows[["y", "x"]].assign(site=np.arange(300) // 10)
    ranking = ls.compare("y ~ .", rows, "gaussian", group="site", **PLAIN)
    assert list(ranking.best.coefficients["mu"]) == ["Intercept", "x"]
    assert len(fitted) == 5
    assert all(set(np.unique(table.column("site").values, return_counts=True)[1]) == {10} for table in fitted)


def test_copies_within_a_group_add_no_certainty(rows):
    rows["site"] = np.arange(300)
    once, thrice = (
        ls.compare("cost ~ x", table, ["gamma", "lognormal"], group="site", **PLAIN).table
        for table in (rows, pd.concat([rows] * 3))
    )
    assert list(thrice.std_error) == pytest.approx(list(once.std_error))


def test_in_time_order_only_the_past_is_learned_from(rows, rng, fitted):
    rows["day"] = pd.Timestamp("1970-01-01") + pd.to_timedelta(rng.permutation(300), "D")
    ls.compare("y ~ bs(x, df=4)", rows, "gaussian", time="day", **PLAIN)
    assert [sorted(table.column("day").values) for table in fitted] == [list(range(50 * k)) for k in range(1, 6)]


def test_a_table_of_frequencies_is_compared_as_its_rows_would_be(rng):
    long = pd.DataFrame({"n": rng.negative_binomial(3, 0.6, 5_000)})
    short, families = long.value_counts().reset_index(), ["poisson", "negative_binomial"]
    wanted, found = ls.compare("n ~ 1", long, families), ls.compare("n ~ .", short, families, weights="count")
    assert list(found.table.nll) == pytest.approx(list(wanted.table.nll), abs=1e-3)
    assert list(found.table.std_error) == pytest.approx(list(wanted.table.std_error), rel=0.02)
    assert found.best.log_likelihood == pytest.approx(wanted.best.log_likelihood)


def test_names_stay_text_in_the_terminal(rows):
    rows["\x1b[31m"] = rows.x
    assert "\x1b" not in str(ls.compare(["y ~ `\x1b[31m`", "y ~ 1"], rows, "gaussian"))


@settings(max_examples=5)
@given(st.floats(-9, 9), st.integers(0, 100))
def test_the_ranking_does_not_depend_on_units(power, seed):
    random = np.random.default_rng(seed)
    x, y = random.normal(size=120), random.gamma(3, size=120)
    one, scaled = (
        ls.compare("y ~ x", {"x": x, "y": unit * y}, ["gamma", "lognormal", "gaussian"], **PLAIN).table
        for unit in (1, 10**power)
    )
    assert list(scaled.tied.items()) == list(one.tied.items())
    assert list(scaled.difference) == pytest.approx(list(one.difference), abs=1e-7)


def test_the_probability_of_extra_zeros_is_tried_with_the_terms_too(rng):
    x = rng.normal(size=1_500)
    y = rng.gamma(3, size=len(x)) * (rng.logistic(size=len(x)) < 2 * x)
    ranking = ls.compare("y ~ x", {"x": x, "y": y}, ["hurdle_gamma"], folds=2)
    assert ranking.table.index[0] == "hurdle_gamma, modelled nu"
    assert len(ranking.table) == 3
    assert len(ls.compare("y ~ x", {"x": x, "y": y}, ["hurdle_gamma"], folds=2, nu="~ x").table) == 2
