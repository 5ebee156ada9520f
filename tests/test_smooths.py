import json
import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.interpolate import BSpline
from scipy.optimize import minimize_scalar

import lossmith as ls
from lossmith.hypotheses.formulas.features import Plain
from lossmith.hypotheses.smooths import Smooth
from lossmith.hypotheses.splines import Margin
from lossmith.model.problem import prepare
from lossmith.tables.opening import as_table

RANDOM = np.random.default_rng(1)
ROWS = 600
DATA = pd.DataFrame({name: RANDOM.uniform(size=ROWS) for name in "xz"} | {"g": RANDOM.choice(list("abc"), ROWS)})
NOISE = RANDOM.normal(size=ROWS)
WAVE = np.sin(6 * DATA.x.to_numpy())
DATA["y"] = WAVE + 0.3 * NOISE
GRID = pd.DataFrame({"x": np.linspace(DATA.x.min(), DATA.x.max(), 400)})

gaps = st.lists(st.floats(0.01, 10), min_size=4, max_size=12)


def margin(gaps, cyclic=False):
    return Margin(Plain("x"), tuple(np.cumsum([3, *gaps]).tolist()), cyclic)


def splines(margin, x):
    return Smooth((margin,)).curve_at([x]).toarray()


def scipy_splines(margin):
    return BSpline(np.pad(margin.knots, 3, mode="edge"), np.eye(margin.size), 3)


def error(fit, truth):
    return np.sqrt(np.mean((fit.distribution().parameters["mu"] - truth) ** 2))


@given(gaps)
def test_the_splines_are_scipys(gaps):
    found = margin(gaps)
    x = np.r_[found.knots, np.linspace(found.knots[0], found.knots[-1], 50)]
    np.testing.assert_allclose(splines(found, x), scipy_splines(found)(x), atol=1e-10)


@given(gaps, st.booleans())
def test_the_shapes_make_roughness_a_sum_of_squares(gaps, cyclic):
    found = margin(np.clip(gaps, 1, 3), cyclic)
    shapes, roughness = found.shapes
    bends = np.diff(splines(found, np.linspace(found.knots[0], found.knots[-1], 5_000)) @ shapes, 2, axis=0)
    integrals = bends.T @ bends
    np.testing.assert_allclose(integrals / integrals[-1, -1], np.diag(roughness / roughness[-1]), atol=5e-3, rtol=5e-3)


def test_a_gaussian_smooth_is_the_one_that_reml_chooses():
    fit = ls.fit("y ~ s(x, k=12)", DATA)
    basis = scipy_splines(fit.model.predictors.encoders[0].products[1].parts[0].feature.margins[0])
    X, y, bends = basis(DATA.x), DATA.y.to_numpy(), basis(np.linspace(basis.t[0], basis.t[-1], 100_000), nu=2)
    roughness = bends.T @ bends / len(bends)

    def solved(log_strength):
        precision = X.T @ X + np.exp(log_strength) * roughness
        coefficients = np.linalg.solve(precision, X.T @ y)
        return precision, coefficients, (y @ y - y @ X @ coefficients) / (ROWS - 2)

    def reml(log_strength):
        precision, _, variance = solved(log_strength)
        return (ROWS - 2) * np.log(variance) + np.linalg.slogdet(precision)[1] - 10 * log_strength

    precision, coefficients, variance = solved(minimize_scalar(reml, bounds=(-15, 5)).x)
    np.testing.assert_allclose(fit.predict(), X @ coefficients, atol=2e-4)
    assert fit.distribution().std()[0] == pytest.approx(np.sqrt(variance), rel=1e-4)
    degrees = np.trace(np.linalg.solve(precision, X.T @ X))
    assert fit.smooths().edf.item() == pytest.approx(degrees - 1, abs=0.03)
    assert fit.aic == pytest.approx(2 * (degrees + 1 - fit.log_likelihood), abs=0.06)
    lower, upper = fit.confidence_band()
    errors = np.sqrt(variance * np.einsum("ij,ji->i", X, np.linalg.solve(precision, X.T)))
    np.testing.assert_allclose((upper - lower) / 2, 1.96 * errors, rtol=0.01)
    assert fit.log_likelihood == pytest.approx(fit.distribution().log_prob(y).sum(), rel=1e-8)


def test_held_out_loss_is_level_with_mgcv_and_gamlss(shared):
    for case in json.loads((shared / "reference/smooth_cases.json").read_text()):
        table = pd.read_csv(shared / "reference" / case["data"])
        fit = ls.fit(case["formula"], table[table.split == "train"], case["family"], **case["options"])
        best = min(case["peers"][peer]["test_nll"] for peer in ("mgcv", "gamlss_pb"))
        assert fit.evaluate(table[table.split == "test"]).nll <= best + max(0.005, 2 * case["paired_se"])


def test_a_straight_line_stays_straight():
    straight = DATA.assign(y=2 * DATA.x + NOISE)
    fit = ls.fit("y ~ s(x)", straight)
    assert fit.smooths().edf.item() == pytest.approx(1, abs=0.01)
    np.testing.assert_allclose(fit.predict(), ls.fit("y ~ x", straight).predict(), atol=1e-3)


@pytest.mark.parametrize("formula", ["y ~ 0 + s(x)", "y ~ x + s(x)", "y ~ s(I(1e9 + 1e3 * x))", "y ~ s(I(-1e-9 * x))"])
def test_the_same_curve_written_another_way(formula):
    np.testing.assert_allclose(ls.fit(formula, DATA).predict(), ls.fit("y ~ s(x)", DATA).predict(), atol=1e-3)


@pytest.mark.parametrize(("unit", "offset"), [(1e-12, 0), (1e12, 0), (1, 1e9)])
def test_the_units_of_the_response_do_not_matter(unit, offset):
    fit = ls.fit("y ~ s(x)", DATA.assign(y=offset + unit * DATA.y))
    np.testing.assert_allclose((fit.predict() - offset) / unit, ls.fit("y ~ s(x)", DATA).predict(), atol=1e-3)


def test_weights_are_repeats():
    counts = np.arange(ROWS) % 3 + 1
    weighted = ls.fit("y ~ s(x, k=15)", DATA, weights=counts)
    repeated = ls.fit("y ~ s(x, k=15)", DATA.loc[DATA.index.repeat(counts)])
    np.testing.assert_allclose(weighted.predict(GRID), repeated.predict(GRID), atol=1e-3)


def test_a_busy_curve_gets_more_splines_unless_k_is_given():
    truth = np.sin(60 * DATA.x)
    busy = DATA.assign(y=truth + 0.3 * NOISE)
    assert error(ls.fit("y ~ s(x)", busy), truth) < 0.1
    assert ls.fit("y ~ s(x, k=20)", busy).smooths().most.item() == 19


def test_beyond_the_range_a_curve_is_a_line_with_a_warning():
    fit, end = ls.fit("y ~ s(x)", DATA), DATA.x.max()
    slope = np.diff(fit.predict({"x": [end - 1e-7, end]})).item() / 1e-7
    with pytest.warns(ls.LossmithWarning, match="2 value.*'x'.*straight line"):
        beyond = fit.predict({"x": [end, end + 1, end + 5, np.nan]})
    np.testing.assert_allclose(beyond, beyond[0] + slope * np.array([0, 1, 5, np.nan]), rtol=1e-4)


@pytest.mark.parametrize("formula", ["y ~ s(x, by=g)", "y ~ g + s(x, by=g)", "y ~ g + s(x) + s(x, by=g)"])
def test_each_level_gets_its_own_curve_and_height(formula):
    truth = WAVE * (DATA.g == "a") + DATA.x * (DATA.g == "b") + 3 * (DATA.g == "c")
    fit = ls.fit(formula, DATA.assign(y=truth + 0.3 * NOISE))
    assert error(fit, truth) < 0.06
    assert fit.smooths().edf["mu", "s(x, by=g)[a]"] > 2 * fit.smooths().edf["mu", "s(x, by=g)[b]"]


def test_a_numeric_by_gives_a_varying_coefficient():
    truth = (1 + WAVE) * DATA.z
    assert error(ls.fit("y ~ s(x, by=z)", DATA.assign(y=truth + 0.3 * NOISE)), truth) < 0.05


def test_a_cyclic_curve_repeats_without_a_seam():
    hours = DATA.assign(hour=np.arange(ROWS) % 24)
    truth = np.cos(hours.hour * np.pi / 12 + 1)
    fit = ls.fit("y ~ s(hour, period=24)", hours.assign(y=truth + 0.3 * NOISE))
    assert error(fit, truth) < 0.05
    before, at, after, next_day = fit.predict({"hour": [-1e-4, 0, 1e-4, 48]})
    assert next_day == pytest.approx(at)
    assert after - at == pytest.approx(at - before, rel=1e-3)


@pytest.mark.parametrize(("direction", "sign"), [("increasing", 1), ("decreasing", -1)])
def test_a_monotone_curve_never_turns(direction, sign):
    truth = sign * np.tanh(15 * (DATA.x - 0.5))
    table = DATA.assign(y=truth + 0.3 * NOISE)
    free, held = ls.fit("y ~ s(x)", table), ls.fit(f"y ~ s(x, monotone='{direction}')", table)
    assert (sign * np.diff(free.predict(GRID))).min() < -1e-4
    assert (sign * np.diff(held.predict(GRID))).min() > -1e-14
    assert error(held, truth) < error(free, truth)


def test_a_monotone_curve_against_the_trend_is_flat():
    fit = ls.fit("y ~ s(x, monotone='decreasing')", DATA.assign(y=DATA.x + 0.1 * NOISE))
    np.testing.assert_allclose(fit.predict(), np.mean(DATA.x + 0.1 * NOISE), atol=1e-5)


def test_the_scale_allows_only_for_the_freedom_that_a_monotone_curve_keeps():
    rows = DATA[:15].assign(y=np.exp(3 * DATA.x[:15]) + 0.01 * NOISE[:15])
    fit = ls.fit("y ~ s(x, monotone='decreasing')", rows)
    assert fit.distribution().std()[0] == pytest.approx(rows.y.std(), rel=0.01)


def test_a_surface_does_not_depend_on_the_units_of_its_sides():
    truth = np.sin(5 * DATA.x * DATA.z)
    table = DATA.assign(y=truth + 0.3 * NOISE)
    fit = ls.fit("y ~ te(x, z)", table)
    assert error(fit, truth) < 0.08 < error(ls.fit("y ~ s(x) + s(z)", table), truth)
    np.testing.assert_allclose(ls.fit("y ~ s(x, z)", table.assign(z=1e6 * DATA.z)).predict(), fit.predict(), atol=1e-4)
    assert fit.effect("te(x,z)", points=5).index.names == ["x", "z"]


def test_the_spread_can_be_smooth():
    spread = np.exp(np.cos(5 * DATA.z) - 1)
    fit = ls.fit("y ~ s(x)", DATA.assign(y=WAVE + spread * NOISE), sigma="~ s(z)")
    assert np.std(np.log(fit.distribution().std() / spread)) < 0.1


@pytest.mark.parametrize("start", [180, 360, 420])
def test_twenty_rows_do_not_collapse_a_smooth_spread(start):
    fit = ls.fit("y ~ s(x)", DATA[start : start + 20], sigma="~ s(x)")
    assert 0.1 < np.median(fit.distribution().std()) < 0.6


@pytest.mark.parametrize(
    ("family", "response", "options"),
    [
        ("student_t", lambda random: WAVE + 0.3 * random.standard_t(3, ROWS), {}),
        ("gev", lambda random: WAVE + 0.3 * random.gumbel(size=ROWS), {}),
        ("laplace", lambda random: random.laplace(WAVE, 0.3), {}),
        ("gaussian", lambda random: np.maximum(DATA.y, -0.9), {"censor_below": -0.9}),
    ],
)
def test_other_families_find_the_curve(family, response, options, rng):
    assert error(ls.fit("y ~ s(x)", DATA.assign(y=response(rng)), family, **options), WAVE) < 0.07


@pytest.mark.parametrize("quantile", [0.1, 0.98])
def test_a_quantile_curve_has_its_share_of_rows_below(quantile):
    fit = ls.fit("y ~ s(x)", DATA, "asymmetric_laplace", quantile=quantile)
    curve = fit.distribution().parameters["mu"]
    assert np.mean(curve > DATA.y) == pytest.approx(quantile, abs=0.01)
    assert np.std(curve - WAVE) < 0.12
    assert fit.log_likelihood == pytest.approx(fit.distribution().log_prob(DATA.y).sum())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:At the optimum tau")
@pytest.mark.parametrize(("rows", "tau"), [(3_000, "~ 1"), (400, "~ s(x)")])
def test_a_steep_trend_is_not_taken_for_skew(rows, tau, rng):
    x = rng.uniform(0, 18, rows)
    median, skew = 3.5 + 6 * np.sqrt(x) + 32 / (1 + np.exp((12.5 - x) / 1.8)), -0.3 - x / 30
    y = median * (1 + skew * 0.13 * rng.standard_t(30, rows)) ** (1 / skew)
    fit = ls.fit("y ~ s(sqrt(x))", {"x": x, "y": y}, "box_cox_t", sigma="~ s(x)", nu="~ s(x)", tau=tau)
    assert error(fit, median) < 1


@pytest.mark.slow
def test_streamed_rows_give_the_curves_and_groups_of_rows_in_memory(rng, tmp_path):
    table = pd.DataFrame({"x": rng.integers(300, size=30_000) / 50, "g": rng.integers(200, size=30_000)})
    table = table.assign(y=rng.normal(np.sin(table.x) + rng.normal(size=200)[table.g])).sort_values("y")
    for part in range(3):
        table[10_000 * part :][:10_000].to_parquet(tmp_path / f"{part}.parquet")
    files = ls.File(tmp_path / "*.parquet", memory="1MB")
    streamed, whole = (ls.fit("y ~ s(x) + re(g)", rows, sigma="~ s(x)") for rows in (files, table))
    np.testing.assert_allclose(streamed.predict(table), whole.predict(), atol=0.01)


def test_a_mixture_finds_curves_that_cross(rng):
    signs = rng.choice([-1, 1], ROWS)
    fit = ls.fit("y ~ s(x)", DATA.assign(y=signs * WAVE + 0.15 * NOISE), ls.mixture("gaussian", 2))
    assert np.std(np.abs(fit.distribution().parameters["mu[1]"]) - np.abs(WAVE)) < 0.06


def test_boundaries_are_named_as_in_a_plain_fit():
    outcome = 1 * ((DATA.g != "b") & (WAVE + NOISE > 0))
    with pytest.warns(ls.LossmithWarning, match=r"g\[T.b\].*one outcome"):
        fit = ls.fit("y ~ g + s(x)", DATA.assign(y=outcome), "bernoulli")
    assert np.isnan(fit.std_errors()["mu"]["g[T.b]"])
    with pytest.raises(ls.SeparationError, match=r"s\(x\)"):
        ls.fit("y ~ s(x)", DATA.assign(y=1 * (DATA.x > 0.5)), "bernoulli")


def test_a_smooth_prints_one_line_and_its_effect_adds_to_the_intercept():
    fit = ls.fit("y ~ s(x) + s(z)", DATA)
    assert str(fit).count("s(x)") == 1
    assert fit.smooths().p_value["mu", "s(x)"] < 1e-9 < 0.01 < fit.smooths().p_value["mu", "s(z)"]
    assert fit.coefficients["mu"]["Intercept"] == pytest.approx(DATA.y.mean())
    x, z = fit.effect("s(x)"), fit.effect("s(z)")
    np.testing.assert_allclose(
        fit.predict({"x": x.index, "z": z.index}), DATA.y.mean() + x.effect.array + z.effect.array
    )


def test_saving_and_pickling_keep_predictions_and_intervals(tmp_path):
    fit = ls.fit("y ~ s(x, by=g, monotone='decreasing') + te(x, z, k=5)", DATA, sigma="~ s(z, period=1)")
    fit.save(tmp_path / "model.json")
    for other in (ls.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(fit))):
        np.testing.assert_array_equal(other.interval(DATA[:9]), fit.interval(DATA[:9]))
        assert str(other) == str(fit)


@pytest.mark.slow
def test_the_compiled_road_gives_the_same_curves(rng, monkeypatch):
    table = pd.DataFrame({"x": rng.uniform(size=60_000), "z": rng.uniform(size=60_000)})
    table["y"] = rng.normal(np.sin(6 * table.x) + table.z**2, np.exp(table.z))
    compiled = ls.fit("y ~ s(x) + s(z)", table, sigma="~ s(z)")
    monkeypatch.setattr("lossmith.model.setup.COMPILED_FROM_ROWS", 10**9)
    np.testing.assert_allclose(
        compiled.predict(), ls.fit("y ~ s(x) + s(z)", table, sigma="~ s(z)").predict(), atol=1e-4
    )


@pytest.mark.parametrize(
    ("formula", "options", "words"),
    [
        ("y ~ s(g)", {}, "'g' should hold numbers"),
        ("y ~ s(I(x > 0.5))", {}, "three distinct"),
        ("y ~ s(x):g", {}, "by=g"),
        ("y ~ s(x, cyclic=True)", {}, "period=24"),
        ("y ~ s(x, period=-1)", {}, "above zero"),
        ("y ~ s(x, monotone='up')", {}, "increasing"),
        ("y ~ s(x, z, monotone='increasing')", {}, "one variable"),
        ("y ~ s(x, k=3)", {}, "from 4"),
        ("y ~ s(x, bs='cr')", {}, "option of s"),
        ("y ~ te(x, z, k=(5, 5, 5))", {}, "3 values of k"),
        ("y ~ log(s(x))", {}, "one number per row"),
        ("y ~ s(x)", {"penalty": "lasso"}, "never penalised"),
        ("y ~ z + s(x, monotone='increasing')", {"penalty": "lasso"}, "monotone"),
        ("y ~ s(x)", {"solver": ls.Adam()}, r"s\(x\).*default solver"),
    ],
)
def test_misuse_is_named(formula, options, words):
    with pytest.raises(ls.InputError, match=words):
        ls.fit(formula, DATA, **options)


@pytest.mark.parametrize("power", [1, 3])
def test_knots_of_very_many_values_depend_on_neither_units_nor_files(rng, tmp_path, power):
    x = rng.normal(size=60_000) ** power
    table = pd.DataFrame({"x": x, "y": rng.normal(size=len(x))})
    for name, part in enumerate((table[:25_000], table[25_000:])):
        part.to_parquet(tmp_path / f"{name}.parquet")

    def knots(rows):
        problem = prepare(ls.fit("y ~ s(x)", DATA).model.recipe, as_table(rows))
        return np.array(problem.encoders[0].penalised[0][0].feature.margins[0].knots)

    found = knots(table)
    np.testing.assert_array_equal(knots(ls.File(tmp_path / "*.parquet", memory="1MB")), found)
    np.testing.assert_array_equal(knots(table.assign(x=2.54e-9 * x)), 2.54e-9 * found)
    assert (found[0], found[-1]) == (x.min(), x.max())
    np.testing.assert_allclose(np.mean(x[:, None] <= found, axis=0), np.linspace(0, 1, len(found)), atol=1e-3)


@pytest.mark.parametrize(
    ("formula", "family", "degrees"),
    [
        ("I(1 + 2 * x) ~ s(x)", "gaussian", [1]),
        ("I(1e-9 * x) ~ s(x) + re(g)", "gaussian", [1, 0]),
        ("I(1 + 2 * x) ~ s(x)", "laplace", [1]),
        ("I(x**2) ~ s(x)", "gaussian", [19]),
        ("I(x + (g == 'b')) ~ x + re(g)", "gaussian", [3]),
    ],
)
def test_rows_without_noise_give_the_limiting_fit(tmp_path, formula, family, degrees):
    with pytest.warns(ls.LossmithWarning, match="residuals are all zero"):
        fit = ls.fit(formula, DATA, family)
    assert fit.log_likelihood == np.inf
    assert fit.smooths().edf.tolist() == degrees
    assert np.isnan(fit.std_errors()["mu"]["Intercept"])
    fit.save(tmp_path / "model.json")
    truth = ls.fit(formula.split("~")[0] + "~ 1", DATA).model.inputs.responses[0].values(as_table(DATA))
    for limit in ls.load(tmp_path / "model.json").interval(DATA):
        np.testing.assert_allclose(limit, truth, atol=1e-12 * truth.max())


def test_a_curve_whose_only_noise_is_in_the_tenth_digit_is_followed():
    fit = ls.fit("y ~ s(x, k=20)", DATA.assign(y=(DATA.x**2).round(10)))
    assert error(fit, DATA.x**2) < 1e-10


@pytest.mark.parametrize("noise", [0.1, 1e-4])
def test_a_few_groups_that_dwarf_the_noise_are_hardly_shrunk(noise):
    table = DATA.assign(y=DATA.g.map({"a": 1, "b": 7, "c": 3}) + DATA.x + noise * NOISE)
    shrunk, free = ls.fit("y ~ x + re(g)", table), ls.fit("y ~ x + g", table)
    np.testing.assert_allclose(shrunk.predict(), free.predict(), atol=0.01 * noise)


@pytest.mark.parametrize("family", ["gaussian", "student_t"])
@pytest.mark.parametrize("noise", [1e-11, 1e-13])
def test_noise_in_the_last_digits_is_still_noise(family, noise):
    truth = 1 + DATA.x**2
    fit = ls.fit(
        "y ~ s(x)", DATA.assign(y=truth + noise * NOISE), family, **({"nu": 5} if family != "gaussian" else {})
    )
    assert error(fit, truth) < 0.3 * noise
    assert fit.distribution().parameters["sigma"][0] == pytest.approx(noise, rel=0.25)


@pytest.mark.parametrize(
    ("truth", "noise"),
    [
        (lambda x: (x - 0.5) ** 3, 1e-8),  # it rises though its splines' coefficients do not
        (lambda x: np.tanh(40 * (x - 0.5)), 1e-2),
        (lambda x: np.clip(3 * x - 1, 0, 1) ** 2, 1e-2),
        (lambda x: x + np.sin(20 * x) / 20, 1e-4),
    ],
    ids=["cube", "cliff", "plateaus", "stairs"],
)
def test_a_monotone_curve_follows_a_monotone_truth_however_little_the_noise(truth, noise):
    rows = DATA[:200].assign(y=lambda rows: truth(rows.x) + noise * NOISE[:200])
    fit = ls.fit("y ~ s(x, monotone='increasing')", rows)
    assert error(fit, truth(rows.x)) < 0.7 * noise
    assert np.diff(fit.predict({"x": np.linspace(rows.x.min(), rows.x.max(), 20_000)})).min() > -1e-14


@pytest.mark.parametrize(("family", "extra"), [("poisson", " + re(g)"), ("laplace", ""), ("gamma", "")])
def test_any_family_keeps_a_curve_monotone(family, extra, rng):
    table = DATA.assign(y=1 + rng.poisson(np.exp(1 + np.sin(5 * DATA.x))))
    fit = ls.fit("y ~ s(x, monotone='decreasing')" + extra, table, family)
    steps = np.diff(fit.predict(GRID.assign(g="a")))
    assert steps.min() < -0.01
    assert steps.max() < 1e-12


@pytest.mark.parametrize(
    ("term", "truth", "noise"),
    [
        ("s(x)", np.exp(8 * DATA.x) / 1e3, 1e-6),
        ("s(x, period=1)", np.exp(20 * (np.cos(2 * np.pi * DATA.x) - 1)), 1e-4),
        ("te(x, z)", np.sin(30 * DATA.x) + DATA.z, 0.03),
    ],
    ids=["plain", "cyclic", "surface"],
)
def test_splines_are_added_until_the_error_is_below_the_noise(term, truth, noise):
    assert error(ls.fit(f"y ~ {term}", DATA.assign(y=truth + noise * NOISE)), truth) < 0.6 * noise


def test_a_curve_that_can_grow_no_further_says_so():
    with pytest.warns(ls.LossmithWarning, match=r"s\(x\) has 160 splines.*k="):
        ls.fit("y ~ s(x)", DATA.assign(y=np.sin(200 * DATA.x) + 1e-4 * NOISE))


def test_the_spread_of_small_binary_groups_maximises_the_marginal_likelihood(rng):
    group = np.arange(300) // 3
    y = 1 * (1.5 * rng.normal(size=100)[group] + rng.logistic(size=300) > 0)
    X = np.c_[np.ones(300), np.eye(100)[group]]

    def laplace(log_std):
        prior, b = np.diag(np.r_[0, np.full(100, np.exp(-2 * log_std))]), np.zeros(101)
        for _ in range(12):
            p = 1 / (1 + np.exp(-X @ b))
            precision = X.T * (p * (1 - p)) @ X + prior
            b += np.linalg.solve(precision, (y - p) @ X - prior @ b)
        return -2 * np.log(np.abs(1 - y - p)).sum() + b @ prior @ b + 200 * log_std + np.linalg.slogdet(precision)[1]

    best = np.exp(minimize_scalar(laplace, bounds=(-1, 2)).x)
    fit = ls.fit("y ~ re(group)", {"y": y, "group": group}, "bernoulli")
    assert fit.smooths()["std"].item() == pytest.approx(best, rel=0.01)


def test_a_column_that_enters_by_a_curve_points_to_it():
    fit = ls.fit("y ~ z + s(x)", DATA)
    with pytest.raises(KeyError, match=r"fit.effect\('s\(x\)'\)"):
        fit.coefficients["mu"]["x"]
    with pytest.raises(ls.InputError, match="Did you mean 'Intercept'"):
        pickle.loads(pickle.dumps(fit.std_errors()))["mu"]["intercept"]


def test_a_curve_that_grows_follows_a_sparse_tail(rng):
    x = rng.gamma(3, size=20_000)
    fit, tail = ls.fit("y ~ s(x)", {"x": x, "y": rng.normal(np.sin(x), 0.3)}), np.linspace(8, 12, 50)
    assert np.abs(fit.predict({"x": tail}) - np.sin(tail)).max() < 0.15
