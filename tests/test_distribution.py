"""The predictive distribution, above all where a family states nothing but its density."""

import dataclasses
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, stats

import lossmith as ls
from lossmith.families.family import declare, parameter
from lossmith.families.numerics import laws
from lossmith.families.numerics.members import Members
from lossmith.families.registry import family_named

LEVELS = np.array([1e-12, 1e-4, 0.03, 0.5, 0.8, 1 - 1e-6])[:, None]


def member(family, **values):
    members = Members.at(family_named(family), values)
    count = len(members.family.parameters)
    return ls.Distribution(members.likelihood, members.values[:count], members.values[count:], members.rows)


def bare(name):
    return dataclasses.replace(family_named(name), name="bare", forms=())


def typed(density, support, **domains):
    atoms = (0.0,) if "y == 0" in density else ()
    return declare("typed", density, support, *(parameter(*pair) for pair in domains.items()), atoms=atoms)


CONTINUOUS = [
    ("gaussian", {"mu": 3e9, "sigma": 2e7}, stats.norm(3e9, 2e7)),
    ("laplace", {"mu": -1e-9, "sigma": 3e-12}, stats.laplace(-1e-9, 3e-12)),
    ("student_t", {"mu": 1, "sigma": 2, "nu": 2.01}, stats.t(2.01, 1, 2)),
    ("student_t", {"mu": 1, "sigma": 2, "nu": 1e7}, stats.t(1e7, 1, 2)),
    ("gamma", {"mu": 1e-9, "sigma": 4}, stats.gamma(1 / 16, scale=16e-9)),
    ("gamma", {"mu": 1e9, "sigma": 1e-2}, stats.gamma(1e4, scale=1e5)),
    ("lognormal", {"mu": 20, "sigma": 4}, stats.lognorm(4, scale=np.exp(20))),
    ("log_logistic", {"mu": 5, "sigma": 2.05}, stats.fisk(2.05, scale=5)),
    ("inverse_gaussian", {"mu": 2, "sigma": 3}, stats.invgauss(18, scale=1 / 9)),
    ("beta", {"mu": 0.25, "sigma": 0.5}, stats.beta(0.75, 2.25)),
    ("gev", {"mu": 10, "sigma": 2, "nu": -0.4}, stats.genextreme(0.4, 10, 2)),
    ("generalized_pareto", {"mu": 2, "nu": 0.3}, stats.genpareto(0.3, scale=2)),
]
DISCRETE = [
    ("poisson", {"mu": 0.01}, stats.poisson(0.01)),
    ("poisson", {"mu": 700}, stats.poisson(700)),
    ("poisson", {"mu": 1e5}, stats.poisson(1e5)),
    ("negative_binomial", {"mu": 3e5, "sigma": 2}, stats.nbinom(0.5, 1 / (1 + 6e5))),
    ("binomial", {"mu": 0.999, "trials": 5_000}, stats.binom(5_000, 0.999)),
    ("beta_binomial", {"mu": 0.4, "sigma": 2, "trials": 3_000}, stats.betabinom(3_000, 0.2, 0.3)),
]


@pytest.mark.parametrize(("name", "values", "witness"), CONTINUOUS + DISCRETE, ids=lambda v: str(v)[:20])
def test_the_density_alone_gives_what_scipy_has_in_closed_form(name, values, witness):
    d, y = member(bare(name), **values), witness.ppf(LEVELS)
    assert_allclose(d.cdf(y), witness.cdf(y), rtol=1e-8)
    assert_allclose(d.sf(y), witness.sf(y), rtol=1e-8, atol=1e-11 * (name == "beta_binomial"))
    assert_allclose(d.quantile(LEVELS), y, rtol=1e-8)
    assert_allclose([d.mean()[0], d.variance()[0]], witness.stats(), rtol=1e-8)


def test_moments_that_do_not_exist_are_not_made_up():
    d = member(bare("student_t"), mu=1, sigma=1e-6, nu=[0.1, 1, 1.001, 2, 2.5])
    assert_allclose(d.mean(), [np.nan, np.nan, 1, 1, 1])
    assert_allclose(d.variance(), [np.nan, np.nan, np.inf, np.inf, 5e-12], rtol=1e-8)
    assert_array_equal(np.isinf(d.crps(1)), [True, False, False, False, False])
    assert_allclose(d.cdf(d.quantile(1e-9)), 1e-9, rtol=1e-6)
    one_sided = member(bare("generalized_pareto"), mu=1, nu=[0.49, 0.5, 0.99, 1, 3])
    assert_allclose(one_sided.mean(), [1 / 0.51, 2, 100, np.inf, np.inf], rtol=1e-8)
    assert_allclose(one_sided.variance(), [1 / (0.51**2 * 0.02), *[np.inf] * 4], rtol=1e-8)


def test_counts_with_a_power_tail():
    yule = typed("log(a) + lgamma(y + 1) + lgamma(a + 1) - lgamma(y + a + 2)", "count", a="positive")
    shapes = np.array([0.8, 2, 3.5])
    d = member(yule, a=shapes)
    assert_allclose(d.sf(40), stats.yulesimon(shapes, -1).sf(40), rtol=1e-8)
    assert_allclose(d.mean(), [np.inf, 1, 0.4], rtol=1e-8)
    assert_allclose(d.variance(), [np.inf, np.inf, 3.5**2 / (2.5**2 * 1.5)], rtol=1e-8)


def test_mass_piled_against_an_end_is_not_lost_to_rounding():
    d = member(bare("beta"), mu=0.9, sigma=0.9)
    precision = 0.19 / 0.81
    assert_allclose(d.cdf(0.5), stats.beta(0.9 * precision, 0.1 * precision).cdf(0.5), rtol=1e-8)


def test_a_support_that_moves_with_the_parameters():
    d = member(typed("where((y > a) & (y < a + w), -log(w), -inf)", "real", a="real", w="positive"), a=5e3, w=1e-3)
    assert_allclose(d.quantile([0, 0.25, 1]) - 5e3, [[0, 2.5e-4, 1e-3]], atol=1e-11)
    assert_allclose(d.cdf([0, 5e3 + 5e-4, 1e4]), [0, 0.5, 1], atol=1e-8)
    assert_allclose(d.variance(), 1e-6 / 12, rtol=1e-8)


def test_two_narrow_peaks_far_apart():
    text = "logsumexp(-((y - a)/s)**2/2, log(3) - ((y - b)/s)**2/2) - log(4*s) - log(2*pi)/2"
    d = member(typed(text, "real", a="real", b="real", s="positive"), a=-1e4, b=2e4, s=1)
    assert_allclose(d.cdf([-1e4, 0, 2e4]), [1 / 8, 1 / 4, 5 / 8], rtol=1e-8)
    assert_allclose(d.mean(), 1.25e4, rtol=1e-8)


def test_a_mass_at_zero():
    text = "where(y == 0, log(p), log(1 - p) - log(mu) - y/mu)"
    d = member(typed(text, "nonnegative", mu="positive", p="unit"), mu=2, p=0.3)
    assert_allclose(d.cdf([-1, 0, 2]), [0, 0.3, 1 - 0.7 / np.e])
    assert_allclose(d.mass([0, 2]), [0.3, 0])
    assert_allclose(d.quantile([0.1, 0.3, 0.65]), [[0, 0, 2 * np.log(2)]])
    assert_allclose([d.mean()[0], d.variance()[0]], [1.4, 0.7 * 8 - 1.4**2])
    assert_allclose(d.crps([0, 1]), [0.49, 0.49 + 1 - 2.8 * (1 - np.exp(-0.5))])
    assert (d.sample(20_000, seed=0) == 0).mean() == pytest.approx(0.3, abs=0.01)


def test_a_mass_at_zero_inside_the_support():
    text = "where(y == 0, log(p), log(1 - p) - (y - mu)**2/2 - log(2*pi)/2)"
    d = member(typed(text, "real", mu="real", p="unit"), mu=0, p=0.2)
    assert_allclose(d.cdf([-1e-300, 0]), [0.4, 0.6])
    assert_allclose(d.quantile([0.2, 0.45, 0.8]), [[stats.norm.ppf(0.25), 0, stats.norm.ppf(0.75)]])


@pytest.mark.parametrize(
    ("name", "values", "witness"), [CONTINUOUS[k] for k in (2, 8, 9, 10)], ids=lambda v: str(v)[:20]
)
def test_crps_is_the_integral_that_defines_it(name, values, witness):
    low, high = witness.support()
    for y in (witness.ppf(0.2), witness.ppf(0.999), -30.0):
        cut = np.clip(y, low, high)
        left = integrate.quad(lambda x: witness.cdf(x) ** 2, low, cut, epsabs=1e-12)[0]
        right = integrate.quad(lambda x: witness.sf(x) ** 2, cut, high, epsabs=1e-12)[0]
        assert_allclose(member(name, **values).crps(y), left + right + abs(y - cut), rtol=1e-7)


@pytest.mark.parametrize(("name", "values", "witness"), DISCRETE[:3] + DISCRETE[4:], ids=lambda v: str(v)[:20])
def test_crps_of_counts_is_the_sum_that_defines_it(name, values, witness):
    k = np.arange(-5, 150_000)
    cdf = witness.pmf(k).cumsum()
    for y in (-5, 0, witness.ppf(0.7), 140_000):
        assert_allclose(member(name, **values).crps(y), ((cdf - (k >= y)) ** 2).sum(), rtol=1e-8)


@pytest.mark.parametrize("varying", [False, True])
def test_many_rows_are_as_accurate_as_one(rng, varying):
    rows = 6_000
    mu, sigma, nu = rng.normal(size=rows), rng.lognormal(size=rows), rng.uniform(3, 6, rows) if varying else 4.0
    d, witness = member(bare("student_t"), mu=mu, sigma=sigma, nu=nu), stats.t(nu, mu, sigma)
    y, level = witness.rvs(random_state=rng), rng.random(rows)
    assert_allclose(d.cdf(y), witness.cdf(y), rtol=1e-8)
    assert_allclose(witness.cdf(d.quantile(level)), level, rtol=1e-8)
    assert_allclose(d.variance(), witness.var(), rtol=1e-8)
    assert_allclose(d.crps(y)[:50], d.take(slice(50)).crps(y[:50]), rtol=1e-8)


def test_many_rows_of_a_bounded_response_share_integrals_accurately(rng):
    mu = rng.uniform(0.1, 0.6, 3_000)
    d, witness = member(bare("beta"), mu=mu, sigma=0.5), stats.beta(3 * mu, 3 * (1 - mu))
    y = witness.rvs(random_state=rng)
    assert_allclose([d.cdf(y), d.sf(y)], [witness.cdf(y), witness.sf(y)], rtol=1e-8)
    assert_allclose(d.crps(y)[:100], d.take(slice(100)).crps(y[:100]), rtol=1e-8)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("student_t", {"nu": 1.5}),
        ("student_t", {"nu": 300}),
        ("gamma", {"sigma": 3}),
        ("gamma", {"sigma": 0.02}),
        ("weibull", {"sigma": 0.7}),
    ],
)
def test_tables_of_a_closed_form_agree_with_it_far_into_the_tails(rng, name, values):
    rows = 5_000
    d = member(name, **{"mu": rng.lognormal(size=rows), "sigma": rng.lognormal(size=rows)} | values)
    level = np.append(rng.random(rows - 3), [1e-13, 1e-6, 1 - 1e-9])
    y, parts = d.quantile(level), np.array_split(np.arange(rows), 5)
    assert_allclose(y, np.concatenate([d.take(part).quantile(level[part]) for part in parts]), rtol=1e-11, atol=1e-12)
    y[:2] = -1, np.inf
    for law in (ls.Distribution.cdf, ls.Distribution.crps):
        assert_allclose(law(d, y), np.concatenate([law(d.take(part), y[part]) for part in parts]), rtol=1e-11)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("student_t", {"sigma": 2, "nu": np.array([0.6, 0.8, 1, 1.002, 3, 1e3, 1e12])}),
        ("gamma", {"sigma": np.array([1e-4, 0.1, 1, 5])}),
        ("beta", {"sigma": np.array([1e-3, 0.3, 0.8])}),
        ("weibull", {"sigma": np.array([0.2, 1, 300])}),
        ("generalized_pareto", {"nu": np.array([-0.9, 0, 0.9, 1, 1.5, 1.9])}),
        ("asymmetric_laplace", {"sigma": 2, "quantile": np.array([0.01, 0.5, 0.9])}),
        (ls.mixture("gaussian"), {"mu[1]": -3, "mu[2]": [0, 9], "sigma[1]": 1, "sigma[2]": 0.1, "odds[2]": 0.2}),
    ],
    ids=lambda v: str(v)[:20],
)
def test_a_stated_crps_holds_at_extreme_parameters(name, values):
    stated = member(name, mu=0.4, **values)
    gaussian = typed("-((y - mu)/sigma)**2/2 - log(sigma*sqrt(2*pi))", "real", mu="real", sigma="positive")
    without = bare(name) if isinstance(name, str) else ls.mixture(gaussian)
    y = stated.quantile(np.array([[1e-4], [0.4], [0.999]]))
    assert_allclose(stated.crps(y), member(without, mu=0.4, **values).crps(y), rtol=1e-7)


@pytest.mark.parametrize("name", ["poisson", "negative_binomial", "beta_binomial", "hurdle_negative_binomial"])
def test_small_and_large_counts_side_by_side(rng, name):
    rows, k = 300, np.arange(6_000)[:, None]
    mu = rng.random(rows) if name == "beta_binomial" else 10 ** rng.uniform(-3, 2.5, rows)
    d = member(name, mu=mu, sigma=rng.uniform(0.01, 0.4, rows), nu=0.3, trials=rng.integers(1, 200, rows))
    cdf, y, level = d.mass(k).cumsum(axis=0), d.sample(seed=0), rng.random(rows)
    assert_allclose(d.cdf(y), cdf[y.astype(int), np.arange(rows)], rtol=1e-10)
    assert_array_equal(d.quantile(level), (cdf < level).sum(axis=0))
    assert_allclose(d.crps(y), ((cdf - (k >= y)) ** 2).sum(axis=0), rtol=1e-8)
    assert not np.signbit(d.quantile(1e-3)).any()


def test_a_tabulated_quantile_stays_in_the_support(rng):
    assert member("beta", mu=rng.random(5_000), sigma=0.6).quantile([0.3, 0.999]).max() <= 1


def test_extra_zeros_that_hide_a_far_peak_do_not_end_the_crps():
    d, cdf = member("zero_inflated_poisson", mu=90, sigma=1 - 1e-6), stats.poisson(90).sf(np.arange(400))
    assert_allclose(d.crps(0), ((1e-6 * cdf) ** 2).sum(), rtol=1e-5)


def test_a_sum_that_diverges_is_given_up():
    growing = typed("y*log(rate) - nu*lgamma(y + 1)", "count", rate="positive", nu="real")
    assert not np.isclose(laws.total_mass(Members.at(growing, {"rate": 2, "nu": [-1]})), 1).any()


def test_many_draws_do_not_depend_on_the_threads(monkeypatch):
    d, drawn = member("gamma", mu=np.linspace(1, 2, 70_001), sigma=0.5), []
    for threads in "137":
        monkeypatch.setenv("LOSSMITH_THREADS", threads)
        drawn.append(d.sample(seed=1))
    assert_array_equal(drawn[1:], drawn[:2])
    assert len(np.unique(drawn[0] / d.mean())) == len(d)
    assert stats.kstest(d.cdf(drawn[0]), "uniform").pvalue > 1e-3


@settings(max_examples=25)
@given(st.floats(-30, 30), st.floats(-1.5, 1.5), st.floats(1e-10, 1 - 1e-10))
def test_quantile_undoes_cdf_at_any_units(log_unit, log_shape, level):
    d = member(bare("weibull"), mu=10**log_unit, sigma=10**log_shape / 3 + 0.1)
    assert_allclose(d.cdf(d.quantile(level)), level, rtol=1e-8)


@pytest.mark.parametrize("name", ["poisson", "negative_binomial"])
def test_a_counts_quantile_at_a_step_of_its_cdf_is_that_count(name):
    counts = np.arange(12.0)
    for family in (name, bare(name)):
        d = member(family, mu=4, sigma=0.5)
        assert_array_equal(d.quantile(d.cdf(counts)), counts)
        assert_array_equal(d.quantile([0, 1]), [[0, np.inf]])


def test_rows_with_gaps_stay_in_place_and_subsets_keep_theirs():
    d = member(bare("gamma"), mu=[1, np.nan, 3], sigma=0.5)
    for values in (d.mean(), d.cdf(1), d.quantile(0.3), d.crps(1), d.sample(seed=0), d.mass(1)):
        assert_array_equal(np.isnan(values), [False, True, False])
    assert_allclose(d.take([2, 0]).mean(), [3, 1])
    assert d.sample(4, seed=0).shape == (4, 3)
    assert d.take([]).quantile([0.1, 0.9]).shape == (0, 2)
    assert np.isnan(d.take([1]).sample(2)).all()


def test_a_density_that_cannot_be_integrated_to_one_gives_nan_and_says_so():
    d = member(typed("-(y - mu)**2", "real", mu="real"), mu=0)
    with pytest.warns(ls.LossmithWarning, match="could not be integrated"):
        assert np.isnan(d.cdf(0))


@pytest.mark.parametrize(
    ("name", "ends"), [("student_t", [-np.inf, np.inf]), ("hurdle_gamma", [0, np.inf]), ("poisson", [0, np.inf])]
)
def test_the_outermost_quantiles_are_the_ends_of_the_support(name, ends):
    assert_array_equal(member(name, mu=1e4, sigma=0.5, nu=0.3).quantile([0, 1]), [ends])


def test_a_fit_without_noise_predicts_a_point():
    with pytest.warns(ls.LossmithWarning, match="residuals are all zero"):
        d = ls.fit("y ~ x", {"x": [1, 2, 3, 4], "y": [2, 4, 6, 8]}).distribution({"x": [1]})
    y = d.mean() + np.array([-1, 0])
    assert_allclose([d.cdf(y), d.sf(y), d.crps(y)], [[0, 1], [1, 0], [1, 0]])


def test_an_angles_spread_does_not_depend_on_where_the_circle_is_cut():
    d = member("von_mises", mu=[0, 3.14], sigma=0.3)
    for values in (d.variance(), d.crps([0.2, 3.34])):
        assert values[0] == pytest.approx(values[1], rel=1e-8)
    assert_allclose(d.cdf(5), d.cdf(5 - 2 * np.pi))


def test_classes_are_ranked_in_their_order():
    d = ls.fit("y ~ 1", {"y": list("aabbbccccc")}, "categorical").distribution().take([0])
    assert_allclose(d.cdf(["a", "b", "c"]), [0.2, 0.5, 1])
    assert d.quantile([0.1, 0.4, 0.9]).tolist() == [["a", "b", "c"]]
    assert_allclose(d.crps("b"), 0.2**2 + 0.5**2)
    assert (d.sample(5_000, seed=0) == "c").mean() == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: d.quantile(95), "between 0 and 1"),
        (lambda d: d.cdf([1, 2]), "2 values for 3 rows"),
        (lambda d: d.cdf("tall"), "number"),
        (lambda d: d.sample(2.5), "whole number"),
        (lambda d: d.marginal(1), "numbered from 0"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ls.InputError, match=message):
        call(member("gaussian", mu=[1, 2, 3], sigma=1))


@pytest.mark.parametrize("formula", ["y ~ x + z", "y ~ x:z", "y ~ x + I(z > 0)", "y ~ x + z + I(2*z)"])
def test_gaps_and_infinities_in_new_rows_are_found_whatever_reads_them(rng, formula):
    rows = {"x": rng.normal(size=50), "z": rng.normal(size=50), "w": rng.normal(size=50), "y": rng.normal(size=50)}
    with warnings.catch_warnings(action="ignore", category=ls.LossmithWarning):
        fit = ls.fit(formula, rows, sigma="~ w")
    for name in "xzw":
        new = dict.fromkeys("xzw", (0.0, 0.0))
        assert_array_equal(np.isnan(fit.predict(new | {name: (0.0, np.nan)})), [False, True])
        with pytest.raises(ls.InputError, match=f"'{name}' has an infinite value in row 1"):
            fit.predict(new | {name: (0.0, np.inf)})


def test_new_rows_without_the_offset_are_told_what_it_is_for():
    fit = ls.fit("y ~ x", {"x": [1, 2, 3, 4], "y": [1, 3, 2, 5], "t": [1, 2, 1, 2]}, "poisson", offset="log(t)")
    with pytest.raises(ls.InputError, match=r"needs its offset.*no column 't'"):
        fit.predict({"x": [1]})
