"""What a fit promises, one situation at a time."""

import functools
import math

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import lossmith as ls
from lossmith.solvers import newton


def make(rows=300, seed=0):
    rng = np.random.default_rng(seed)
    x, z, group = rng.normal(size=rows), rng.normal(size=rows), rng.choice(list("abc"), rows)
    eta = 0.3 + 0.6 * x - 0.3 * z + 0.4 * (group == "b")
    return pd.DataFrame(
        {
            "x": x,
            "z": z,
            "group": group,
            "gaussian": eta + np.exp(0.3 * x) * rng.normal(size=rows),
            "student_t": eta + rng.standard_t(3, size=rows),
            "laplace": eta + rng.laplace(size=rows),
            "gamma": rng.gamma(3, np.exp(eta) / 3),
            "poisson": rng.poisson(np.exp(eta)),
            "bernoulli": (rng.random(rows) < 1 / (1 + np.exp(-eta))).astype(int),
            "categorical": np.array(list("uvw"))[np.digitize(eta + rng.logistic(size=rows), [0, 1])],
        }
    )


DATA = make()
CONTINUOUS = ["gaussian", "student_t", "laplace", "gamma"]
FAMILIES = [*CONTINUOUS, "poisson", "bernoulli", "categorical"]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("unit", "shift"), [(1e-12, 0), (1e12, 0), (1, 1e9), (1e3, 1.7e12), (1e-100, 0)])
def test_units_and_offset_of_a_column_change_nothing(family, unit, shift):
    formula = f"{family} ~ x * group + z"
    plain, moved = ls.fit(formula, DATA, family), ls.fit(formula, DATA.assign(x=DATA.x * unit + shift), family)
    assert moved.log_likelihood == pytest.approx(plain.log_likelihood, rel=1e-7)
    first = next(iter(plain.coefficients))
    assert moved.coefficients[first]["x"] * unit == pytest.approx(plain.coefficients[first]["x"], rel=1e-4)
    assert moved.std_errors()[first]["x"] * unit == pytest.approx(plain.std_errors()[first]["x"], rel=1e-4)


@pytest.mark.parametrize("family", CONTINUOUS)
@pytest.mark.parametrize("sigma", ["~ 1", "~ x"])
@pytest.mark.parametrize("unit", [1e-30, 1e-9, 1e9, 1e30])
def test_units_of_the_response_only_shift_the_likelihood(family, sigma, unit):
    plain = ls.fit(f"{family} ~ x + group", DATA, family, sigma=sigma)
    scaled = ls.fit(f"I({family} * {unit}) ~ x + group", DATA, family, sigma=sigma)
    assert scaled.log_likelihood + len(DATA) * math.log(unit) == pytest.approx(plain.log_likelihood, rel=1e-8)
    assert_allclose(scaled.predict(DATA) / unit, plain.predict(DATA), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("family", ["gaussian", "student_t", "laplace"])
@pytest.mark.parametrize("sigma", ["~ 1", "~ x"])
def test_faint_noise_on_a_huge_response(family, sigma):
    table = DATA.assign(x=DATA.x.round(0), y=np.round(DATA[family] * 1024) / 1024)
    plain = ls.fit("y ~ x + z", table, family, sigma=sigma)
    huge = ls.fit("y ~ x + z", table.assign(y=table.y + 1e12 + 1e9 * table.x), family, sigma=sigma)
    assert huge.log_likelihood == pytest.approx(plain.log_likelihood, rel=1e-5)
    assert huge.coefficients["mu"]["z"] == pytest.approx(plain.coefficients["mu"]["z"], abs=1e-3)


@pytest.mark.parametrize("family", ["gaussian", "gamma", "poisson"])
def test_float32_gives_the_answer_for_the_same_numbers_in_float64(family):
    narrow = DATA.assign(x=DATA.x + 1e4)[["x", "z", family]].astype("float32")
    formula = f"{family} ~ x + I(x**2) + z"
    assert ls.fit(formula, narrow, family).coefficients == ls.fit(formula, narrow.astype(float), family).coefficients


def test_products_of_integers_do_not_wrap():
    whole = DATA.assign(a=(4e9 + 1e9 * DATA.x).astype("int64"), b=(4e9 + 1e9 * DATA.z).astype("int64"))
    formula = "gaussian ~ a * b + I(a**2)"
    assert ls.fit(formula, whole).coefficients == ls.fit(formula, whole.astype({"a": float, "b": float})).coefficients


def test_a_repeated_index_does_not_mix_up_rows():
    table = DATA.assign(x=DATA.x.mask(np.arange(len(DATA)) == 5))
    repeated = table.set_axis(np.arange(len(table)) % 3)
    with pytest.warns(ls.LossmithWarning, match="Dropped 1 of 300"):
        fit = ls.fit("gaussian ~ x + group", repeated, weights=repeated.gamma.set_axis(range(300, 0, -1)))
    expected = ls.fit("gaussian ~ x + group", table.dropna(), weights="gamma")
    assert fit.coefficients == expected.coefficients
    assert_allclose(fit.predict(repeated), expected.predict(table))


def test_running_out_of_steps_is_an_error_that_carries_the_last_iterate(monkeypatch):
    monkeypatch.setattr(newton, "minimise", functools.partial(newton.minimise, steps=1))
    with pytest.raises(ls.ConvergenceError, match="did not converge.*Try") as caught:
        ls.fit("poisson ~ x", DATA, "poisson")
    assert set(caught.value.last["mu"]) == {"Intercept", "x"}


def test_an_optimum_on_the_edge_of_a_links_range_names_the_link():
    table = {"y": [0, 0, 0, 0, 0, 1, 3, 6, 9, 14], "x": list(range(10))}
    with pytest.raises(ls.ConvergenceError, match="link lets mu leave"):
        ls.fit("y ~ x", table, "poisson", link="identity")


@given(
    st.sets(st.tuples(st.integers(0, 299), st.sampled_from(["x", "group", "gaussian", "z"])), min_size=1, max_size=9)
)
def test_gaps_drop_rows_at_fit_and_give_nan_at_predict(gaps):
    table = DATA.copy()
    for row, column in gaps:
        table.loc[row, column] = None
    with pytest.warns(ls.LossmithWarning, match=f"Dropped {len({row for row, _ in gaps})} of 300"):
        fit = ls.fit("gaussian ~ scale(x) + group", table, sigma="~ z")
    assert fit.coefficients == ls.fit("gaussian ~ scale(x) + group", table.dropna(), sigma="~ z").coefficients
    assert set(np.flatnonzero(np.isnan(fit.predict(table)))) == {row for row, column in gaps if column != "gaussian"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"group": ["a", "peat"]}, "'group'.*'peat' in row 1"),
        ({"group": [1, 2]}, "'group'.*value 1 in row 0"),
        ({"x": ["1.5", "tall"]}, "'x'.*'tall' in row 1"),
        ({"x": pd.to_datetime(["2020-01-02", "2020-01-03"])}, "'x'.*2020-01-02"),
        ({"x": [0, np.inf]}, "'x'.*infinite.*row 1"),
    ],
)
def test_a_changed_column_at_predict_is_named_with_its_value(change, message):
    with pytest.raises(ls.InputError, match=message):
        ls.fit("gaussian ~ x + group", DATA).predict(DATA.head(2).assign(**change))


@pytest.mark.parametrize(
    ("family", "column", "value", "formula", "options"),
    [
        ("gamma", "gamma", 0.0, "x", {}),
        ("poisson", "poisson", -1, "x", {}),
        ("poisson", "poisson", 1.5, "x", {}),
        ("bernoulli", "bernoulli", 2, "x", {}),
        ("gaussian", "gaussian", np.inf, "x", {}),
        ("gaussian", "x", -np.inf, "x", {}),
        ("gaussian", "gamma", -1.0, "x", {"weights": "gamma"}),
        ("gaussian", "z", np.inf, "x", {"offset": "z"}),
        ("gaussian", "gamma", 0.0, "log(gamma)", {}),
        ("gaussian", "gamma", -2.0, "sqrt(gamma)", {}),
        ("poisson", "gamma", 0.0, "x", {"offset": "log(gamma)"}),
    ],
)
def test_a_bad_value_is_named_by_column_and_first_row(family, column, value, formula, options):
    table = DATA.astype({column: float})
    table.loc[[17, 40], column] = value
    table.loc[3, family] = np.nan  # the row keeps its number though an earlier one is dropped
    with pytest.raises(ls.InputError, match=r"row 17\b") as caught:
        ls.fit(f"{family} ~ {formula}", table, family, **options)
    assert repr(column) in str(caught.value)


@pytest.mark.parametrize("family", ["gaussian", "bernoulli"])
@pytest.mark.parametrize(
    ("extra", "name"),
    [
        (lambda t: 0.1 * t.x - 3 * t.z + 7, "extra"),
        (lambda t: t.x * 1e6 + 1.7e12, "extra"),
        (lambda t: 0.1, "extra"),
        (lambda t: 0.0, "extra"),
        (lambda t: (t.group == "a") * 2.5, "extra"),
        (lambda t: t.group.map({"a": "p", "b": "q", "c": "q"}), r"extra\[T.q\]"),
    ],
)
def test_the_later_of_collinear_columns_is_dropped_by_name(family, extra, name):
    with pytest.warns(ls.LossmithWarning, match=f"Dropped '{name}' from mu"):
        fit = ls.fit(f"{family} ~ x + z + group + extra + gamma", DATA.assign(extra=extra), family)
    expected = ls.fit(f"{family} ~ x + z + group + gamma", DATA, family)
    assert fit.coefficients["mu"] == pytest.approx(expected.coefficients["mu"], rel=1e-7)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
@pytest.mark.parametrize("gap", [1e-4, 1e-7, 1e-10])
def test_nearly_collinear_columns_are_kept(family, gap):
    fit = ls.fit(f"{family} ~ x + twin", DATA.assign(twin=DATA.x + gap * DATA.z), family)
    expected = ls.fit(f"{family} ~ x + z", DATA, family)
    assert fit.log_likelihood == pytest.approx(expected.log_likelihood, rel=1e-6)
    assert fit.std_errors()["mu"]["twin"] * gap == pytest.approx(expected.std_errors()["mu"]["z"], rel=1e-4)


def test_light_tails_give_the_gaussian_limit(rng):
    table = DATA.assign(y=DATA.x + rng.uniform(size=len(DATA)))
    with pytest.warns(ls.LossmithWarning, match="nu goes to infinity"):
        fit = ls.fit("y ~ x", table, "student_t")
    limit = ls.fit("y ~ x", table)
    assert fit.log_likelihood == pytest.approx(limit.log_likelihood, rel=1e-9)
    assert fit.std_errors()["mu"] == pytest.approx(limit.std_errors("observed")["mu"], rel=1e-5)
    assert math.isnan(fit.std_errors()["nu"]["Intercept"])


@pytest.mark.parametrize(
    ("family", "outcome"), [("bernoulli", 1), ("bernoulli", 0), ("poisson", 0), ("categorical", "v")]
)
@pytest.mark.parametrize("level", ["a", "c"])
def test_a_level_with_one_outcome_gives_the_fit_to_the_other_rows(family, outcome, level):
    table = DATA.assign(y=DATA[family].mask(DATA.group == level, outcome))
    with pytest.warns(ls.LossmithWarning, match="group"):
        fit = ls.fit("y ~ x + group", table, family)
    others = ls.fit("y ~ x + group", table[table.group != level], family)
    first = next(iter(fit.coefficients))
    assert fit.log_likelihood == pytest.approx(others.log_likelihood, rel=1e-8)
    assert fit.std_errors()[first]["x"] == pytest.approx(others.std_errors()[first]["x"], rel=1e-4)
    assert math.isnan(fit.std_errors()[first]["group[T.c]"])


def test_a_level_with_one_outcome_may_have_a_slope_of_its_own():
    table = DATA.assign(y=DATA.bernoulli.mask(DATA.group == "c", 1))
    with pytest.warns(ls.LossmithWarning, match=r"group\[T.c\]"):
        fit = ls.fit("y ~ x * group", table, "bernoulli")
    assert math.isnan(fit.std_errors()["mu"]["x:group[T.c]"])


@pytest.mark.parametrize("family", ["gaussian", "student_t", "laplace"])
def test_residuals_that_are_all_zero_give_the_exact_fit(family):
    with pytest.warns(ls.LossmithWarning, match="residuals are all zero"):
        fit = ls.fit("y ~ x + z", DATA.assign(y=0.1 + 0.3 * DATA.x - DATA.z), family)
    assert fit.coefficients["mu"] == pytest.approx({"Intercept": 0.1, "x": 0.3, "z": -1}, rel=1e-13)
    assert fit.log_likelihood == math.inf
    assert np.isnan(list(fit.std_errors()["mu"].values())).all()
    assert_allclose(fit.predict(DATA), 0.1 + 0.3 * DATA.x - DATA.z, atol=1e-13)
    assert "sigma is 0" in str(fit)


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
@pytest.mark.parametrize("tied", [False, True])
def test_separation_by_a_number_names_it(link, unit, tied):
    x = DATA.x.round(0) if tied else DATA.x
    table = DATA.assign(dose=(x + 5) * unit, y=np.where(x == 0, DATA.bernoulli, x > 0))
    with pytest.raises(ls.SeparationError, match="Separation: 'dose'"):
        ls.fit("y ~ z + dose + group", table, "bernoulli", link=link)


def test_separation_of_one_class_names_the_column():
    with pytest.raises(ls.SeparationError, match="'x'"):
        ls.fit("y ~ z + x", DATA.assign(y=DATA.categorical.mask(DATA.x > 1, "far")), "categorical")


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
@pytest.mark.parametrize("distance", [1e2, 1e5, 1e8])
def test_far_rows_are_not_separation(link, distance):
    far = pd.DataFrame({"x": [distance, -distance], "bernoulli": [1, 0]})
    fit = ls.fit("bernoulli ~ x", pd.concat([DATA[["x", "bernoulli"]], far]), "bernoulli", link=link)
    expected = ls.fit("bernoulli ~ x", DATA, "bernoulli", link=link)
    assert fit.coefficients["mu"] == pytest.approx(expected.coefficients["mu"], rel=1e-6)


@pytest.mark.parametrize("family", CONTINUOUS)
def test_a_constant_response_is_named(family):
    with pytest.raises(ls.InputError, match="'fill' is 0.1 in every row"):
        ls.fit("fill ~ x", DATA.assign(fill=0.1), family)


@pytest.mark.parametrize("family", CONTINUOUS)
@pytest.mark.parametrize("rows", [1, 4])
def test_a_level_that_is_fitted_exactly_makes_sigma_unbounded(family, rows):
    table = DATA.copy()
    table.loc[: rows - 1, ["group", family]] = ["lone", 0.7]
    with pytest.raises(ls.ConvergenceError, match="unbounded.*sigma"):
        ls.fit(f"{family} ~ group", table, family, sigma="~ group")


def test_gaussian_inference_uses_n_minus_p_and_t():
    small = DATA.head(12)
    fit, expected = ls.fit("gaussian ~ x + z", small), sm.OLS(small.gaussian, sm.add_constant(small[["x", "z"]])).fit()
    table = fit.table().loc["mu"]
    assert_allclose(table.std_error, expected.bse, rtol=1e-10)
    assert_allclose(table.p_value, expected.pvalues, rtol=1e-8)
    assert_allclose(table[["lower", "upper"]], expected.conf_int(), rtol=1e-8)
    assert fit.log_likelihood == pytest.approx(expected.llf)
    assert fit.aic == pytest.approx(expected.aic + 2)  # sigma counts too
    assert fit.bic == pytest.approx(expected.bic + math.log(12))


@pytest.mark.parametrize(
    "term",
    [
        "I(open({path!r}, 'w'))",
        "I(__import__('pathlib').Path({path!r}).touch())",
        "{{open({path!r}, 'w')}}",
        "C(x, levels=open({path!r}, 'w'))",
        "I([open({path!r}, 'w') for _ in x])",
        "I((lambda: open({path!r}, 'w'))())",
    ],
)
def test_a_formula_is_never_run(term, tmp_path):
    with pytest.raises(ls.InputError):
        ls.fit("gaussian ~ " + term.format(path=str(tmp_path / "made")), DATA)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sigam": "~ x"}, "Did you mean 'sigma'"),
        ({"weight": "gamma"}, "Did you mean 'weights'"),
        ({"family": "gama"}, "Did you mean 'gamma'"),
        ({"link": "logg"}, "Did you mean 'log'"),
        ({"sigma": "~ gruop"}, "Did you mean 'group'"),
        ({"sigma": -1}, "sigma must be above 0"),
        ({"sigma": "x"}, "formula such as '~ x'"),
    ],
)
def test_a_mistaken_option_suggests_the_right_one(arguments, message):
    with pytest.raises(ls.InputError, match=message):
        ls.fit("gaussian ~ x", DATA, **arguments)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"solver": "newton"}, "solver must be"),
        ({"solver": ls.Adam}, "solver must be"),
        ({"penalty": "laso"}, "Did you mean 'lasso'"),
        ({"penalty": np.ones(2)}, "no penalty called"),
        ({"hypothesis": "forest"}, "hypothesis must be"),
        ({"solver": ls.Adam(), "penalty": "firth"}, "takes no 'solver'"),
        ({"hypothesis": "mlp", "start": {"a": 1}}, "takes no 'hypothesis'"),
        ({"bounds": {"x": (0, 1)}}, "needs start"),
        *(({"seed": seed}, "seed must be a whole number") for seed in (-1, 0.5, "1", True)),
    ],
)
def test_a_misfit_of_methods_is_refused(options, message):
    with pytest.raises(ls.InputError, match=message):
        ls.fit("gaussian ~ x", DATA, **options)


@pytest.mark.parametrize("size", [1e11, 1e12, 1e13])
@pytest.mark.parametrize("seed", range(4))
def test_counts_so_large_that_rounding_blurs_the_loss(size, seed):
    y = np.random.default_rng(seed).poisson(size * np.exp(0.3 * DATA.x))
    fit = ls.fit("y ~ x", DATA.assign(y=y), "poisson")
    assert abs(fit.coefficients["mu"]["x"] - 0.3) < 4 * fit.std_errors()["mu"]["x"] < 1e-6


def test_a_large_intercept_does_not_round_the_slopes_away():
    y = np.round(DATA.gaussian * 1024) / 1024
    plain, shifted = (ls.fit("y ~ x", DATA.assign(y=y + shift), sigma="~ x") for shift in (0, 2.0**36))
    assert shifted.log_likelihood == pytest.approx(plain.log_likelihood, rel=1e-10)


@pytest.mark.parametrize(("link", "weight"), [("probit", 1), ("cloglog", 1), ("logit", 1e-3)])
def test_a_level_of_one_row_is_noticed_however_slowly_it_runs_off(link, weight):
    table = DATA.assign(w=1.0)
    table.loc[0, ["group", "bernoulli", "w"]] = ["lone", 1, weight]
    with pytest.warns(ls.LossmithWarning, match="lone"):
        fit = ls.fit("bernoulli ~ x + group", table, "bernoulli", link=link, weights="w")
    assert math.isnan(fit.std_errors()["mu"]["group[T.lone]"])


def test_a_sparse_column_that_makes_sigma_unbounded_is_named():
    table = make(5_000).assign(flag=lambda rows: 3.0 * (rows.index == 7))
    with pytest.raises(ls.ConvergenceError, match="unbounded.*sigma.*'flag'"):
        ls.fit("gaussian ~ x + flag", table, sigma="~ flag")


@pytest.mark.parametrize(("family", "option", "seed"), [("negative_binomial", "sigma", 16), ("student_t", "nu", 9)])
def test_a_shape_with_a_formula_may_run_to_its_limit_in_most_rows(family, option, seed):
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=(2, 1000))
    table = {"x": x, "z": z, "y": x + rng.normal(size=1000) if option == "nu" else rng.poisson(np.exp(1 + 0.4 * x))}
    with pytest.warns(ls.LossmithWarning, match=f"{option} goes"):
        fit = ls.fit("y ~ x + z", table, family, **{option: "~ x + z"})
    limit = ls.fit("y ~ x + z", table, "gaussian" if option == "nu" else "poisson")
    assert limit.log_likelihood <= fit.log_likelihood < limit.log_likelihood + 10
    assert fit.evaluate(table).nll == pytest.approx(-fit.log_likelihood / 1000)


def test_a_ridge_to_infinity_is_named_by_the_way_that_it_ran():
    burr = ls.family_from_log_density(
        "log(c) + log(k) - log(s) + (c - 1)*log(y/s) - (k + 1)*log(1 + (y/s)^c)",
        support="positive",
        parameters=dict.fromkeys("sck", "positive"),
    )
    y = np.random.default_rng(5).uniform(1, 3, 300)
    with pytest.warns(ls.LossmithWarning) as caught:
        ls.fit("y ~ 1", {"y": y}, burr)
    words = " ".join(str(each.message) for each in caught)
    assert "k goes to infinity" in words
    assert "goes to 0" not in words


def test_a_fit_that_determines_nothing_is_an_error():
    twins = ls.family_from_log_density(
        "-log(a*b) - y/(a*b)", support="positive", parameters=dict.fromkeys("ab", "positive")
    )
    with pytest.raises(ls.ConvergenceError, match="none of its coefficients"):
        ls.fit("y ~ 1", {"y": [0.5, 1.0, 2.5, 4.0]}, twins)
