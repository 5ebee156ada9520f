"""A family from a line of text or a Python function."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special, stats

import lossmith as ls
from lossmith import testing

GUMBEL = "-log(sigma) - (y - mu)/sigma - exp(-(y - mu)/sigma)"
LOCATION_SCALE = {"mu": "real", "sigma": "positive"}


@pytest.fixture(scope="module")
def gumbel():
    return ls.family_from_log_density(GUMBEL, support="real", parameters=LOCATION_SCALE)


@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
def test_a_typed_gumbel_is_the_built_in_one(gumbel, rng, unit):
    x = rng.normal(size=300)
    rows = {"x": x, "y": unit * (50 + x + rng.gumbel(size=300) * np.exp(0.3 * x))}
    ours, theirs = (ls.fit("y ~ x", rows, family, sigma="~ x") for family in (gumbel, "gumbel"))
    assert ours.log_likelihood == pytest.approx(theirs.log_likelihood, rel=1e-10)
    assert ours.std_errors()["mu"] == pytest.approx(theirs.std_errors()["mu"], rel=1e-6)
    d, e = ours.distribution(), theirs.distribution()
    assert_allclose([d.mean(), d.std(), d.quantile(0.99)], [e.mean(), e.std(), e.quantile(0.99)], rtol=1e-7)
    assert_allclose(d.cdf(rows["y"]), e.cdf(rows["y"]), rtol=1e-6)


def test_a_typed_family_keeps_the_contract_and_saves(gumbel, rng, tmp_path):
    testing.check_family(gumbel, skip=["compiled"])
    fit = ls.fit_distribution(rng.gumbel(size=50), gumbel)
    fit.save(tmp_path / "model.json")
    assert (
        ls.load(tmp_path / "model.json").distribution({"y": [0]}).quantile(0.9) == fit.distribution().quantile(0.9)[0]
    )


def test_a_python_function_declares_a_family(rng):
    @ls.family(support="count", rate="positive", extra="unit")
    def inflated(y, rate, extra):
        """Poisson with extra zeros.

        More.
        """
        counted = np.log1p(-extra) + special.xlogy(y, rate) - rate - special.gammaln(y + 1)
        return np.where(y == 0, np.logaddexp(np.log(extra), counted), counted)

    assert (inflated.name, inflated.about) == ("inflated", "Poisson with extra zeros.")
    y = rng.poisson(40, 400) * (rng.random(400) < 0.7)
    ours, theirs = ls.fit_distribution(y, inflated), ls.fit_distribution(y, "zero_inflated_poisson")
    assert ours.log_likelihood == pytest.approx(theirs.log_likelihood, rel=1e-10)
    assert_allclose(ours.distribution().quantile([0.1, 0.5, 0.99]), theirs.distribution().quantile([0.1, 0.5, 0.99]))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda y, mu: -math.log(mu) - y / mu, "np.log, not math.log"),
        (lambda y, mu: -y / mu if y > 0 else 0, "np.where"),
        (lambda y, mu: np.cumsum(y) * mu, "no function 'cumsum'"),
        (lambda y, scale: -y / scale, "Make the two agree"),
    ],
)
def test_what_a_declaration_cannot_hold_is_named(function, message):
    with pytest.raises(ls.InputError, match=message):
        ls.family("positive", mu="positive")(function)


@pytest.mark.parametrize("name", ["beta", "E", "lambda", "gamma", "I", "S", "N", "probability", "pi", "mean"])
def test_any_name_may_be_a_parameter(name, rng):
    family = ls.family_from_log_density(f"log({name}) - {name}*y", "positive", {name: "positive"})
    y = rng.exponential(3e-7, 50)
    fit = ls.fit_distribution(y, family)
    assert fit.parameters[name] == pytest.approx(1 / y.mean())
    assert_allclose(fit.distribution().quantile(0.5), y.mean() * np.log(2))


@pytest.mark.parametrize("name", ["offset", "weights", "seed", "family", "event", "lambda"])
def test_a_name_that_fit_or_python_has_taken_gets_an_underscore(name, rng):
    family = ls.family_from_log_density(f"-log(2*pi)/2 - log({name}) - ((y - mu)/{name})**2/2")
    rows = {"y": rng.normal(size=60), "x": rng.normal(size=60)}
    fit = ls.fit("y ~ x", rows, family, **{f"{name}_": "~ x"})
    assert fit.coefficients[name] == pytest.approx(ls.fit("y ~ x", rows, sigma="~ x").coefficients["sigma"], abs=1e-6)


@pytest.mark.parametrize(
    ("text", "support", "domains"),
    [
        (GUMBEL, "real", ["real", "positive"]),
        ("-log(2*pi*s**2)/2 - (y - mu)**2/(2*s**2)", "real", ["real", "positive"]),
        ("log(p) + y*log(1 - p)", "count", ["unit"]),
        ("a*log(b) - lgamma(a) + (a - 1)*log(y) - b*y", "positive", ["positive", "positive"]),
    ],
)
def test_domains_that_are_left_out_are_found(text, support, domains):
    assert [p.domain for p in ls.family_from_log_density(text, support).parameters] == domains


def test_a_test_for_zero_gives_zero_a_probability(rng):
    text = "where(y == 0, log(p), log(1 - p) - log(mu) - y/mu)"
    family = ls.family_from_log_density(text, "nonnegative", {"mu": "positive", "p": "unit"})
    y = rng.exponential(5e6, 200) * (rng.random(200) < 0.6)
    fit = ls.fit_distribution(y, family)
    assert fit.parameters == pytest.approx({"mu": y[y > 0].mean(), "p": (y == 0).mean()})
    assert_allclose(fit.predict(), y.mean())


def test_a_kinked_density_reaches_the_optimum_with_sound_errors(rng):
    family = ls.family_from_log_density("-log(2*b) - max(y - m, m - y)/b", "real", {"m": "real", "b": "positive"})
    y = rng.laplace(3, 2, 2_001)
    fit = ls.fit_distribution(y, family)
    assert fit.parameters["m"] == pytest.approx(np.median(y))
    assert fit.std_errors()["m"]["Intercept"] == pytest.approx(2 / np.sqrt(2_001), rel=0.3)


def test_values_that_come_with_each_row(rng):
    text = "lgamma(n + 1) - lgamma(y + 1) - lgamma(n - y + 1) + y*log(p) + (n - y)*log(1 - p)"
    family = ls.family_from_log_density(text, "count", {"p": "unit"}, known={"n": "count"}, highest="n")
    n = rng.integers(1, 30, 80)
    fit = ls.fit("y ~ 1", {"y": (y := rng.binomial(n, 0.3)), "n": n}, family, n="n")
    assert_allclose(fit.distribution().cdf(y), stats.binom(n, y.sum() / n.sum()).cdf(y), rtol=1e-7)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("-(y - mu)**2/2", {}, r"integrates to 2\.5066.* Add -0\.9189385"),
        ("-(y - mu)**2/(2*sigma**2) - log(2*pi)/2", {"parameters": LOCATION_SCALE}, r"integrates to 5, .*sigma = 5"),
        ("y*log(mu) - lgamma(y + 1)", {"support": "count"}, r"sums to 2\.71828"),
        ("(y - mu)**2", {"support": "real"}, "integrates to infinity"),
        ("-log(1 + abs(y - mu))", {}, "integrates to infinity"),
        ("-log(mu) - y/mu", {"support": "real", "parameters": {"mu": "positive"}}, "integrates to infinity"),
        ("log(-1 - (y - mu)**2)", {}, "nowhere finite"),
        (GUMBEL, {"parameters": {"mu": "real"}}, "no name 'sigma'"),
        (GUMBEL, {"parameters": {**LOCATION_SCALE, "nu": "real"}}, "does not use 'nu'"),
        (GUMBEL, {"parameters": {"mu": "real", "sigma": "postive"}}, "Did you mean 'positive'"),
        (GUMBEL, {"parameters": {"y": "real"}}, "called y"),
        (GUMBEL, {"parameters": "mu"}, "gives each name a domain"),
        (GUMBEL, {"support": "reel"}, "Did you mean 'real'"),
        (GUMBEL, {"mean": "mu"}, "stated mean differs"),
        (GUMBEL, {"quantlie": "mu"}, "Did you mean 'quantile'"),
        (GUMBEL, {"start": {"mu": "avrage"}}, "avrage"),
        ("y.real + open(mu)", {}, "called y|no function"),
    ],
)
def test_what_is_not_a_density_is_refused(text, options, message):
    with pytest.raises(ls.InputError, match=message):
        ls.family_from_log_density(text, **options)


ATOMS = st.sampled_from(["y", "mu", "s", "2", "0", "(y - mu)"])
TEXTS = st.recursive(
    ATOMS,
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from(["+", "-", "*", "/", "**", "<", "=="]), inner)
        | st.builds("{}({})".format, st.sampled_from(["-", "log", "exp", "abs", "sqrt", "lgamma", "floor"]), inner)
    ),
    max_leaves=5,
)


@settings(max_examples=40)
@given(TEXTS, st.sampled_from(["real", "positive", "unit", "count", "nonnegative"]))
def test_any_text_gives_a_family_or_our_own_error(text, support):
    try:
        family = ls.family_from_log_density(f"{text} - abs(y - mu)", support)
    except ls.InputError:
        return
    testing.check_mass(family)


def test_a_density_written_with_erfc_keeps_its_far_tail():
    skewed = ls.family_from_log_density("log(erfc(-nu*y/sqrt(2))) - y^2/2 - log(2*pi)/2", parameters={"nu": "real"})
    y = np.array([-30.0, -3, 2])
    np.testing.assert_allclose(ls.nll(skewed, y, nu=2), -stats.skewnorm(2).logpdf(y), rtol=1e-12)


@pytest.mark.parametrize(
    ("text", "options", "y", "values", "outside"),
    [
        ("log(choose(n, y)) + y*log(p) + (n - y)*log(1 - p)", {"support": "count", "known": {"n": "count"}},
         300, {"n": 2000, "p": 0.2}, stats.binom(2000, 0.2).logpmf(300)),
        ("log(y) - (y^2 + b^2)/2 + log(scipy.special.i0(y*b))", {"support": "positive"},
         41.0, {"b": 40}, stats.rice(40).logpdf(41)),
    ],
    ids=["choose", "i0"],
)  # fmt: skip
def test_functions_that_overflow_are_safe_under_a_logarithm(text, options, y, values, outside):
    assert ls.nll(ls.family_from_log_density(text, **options), y, **values) == pytest.approx(-outside, rel=1e-10)


def test_what_cannot_declare_a_family_is_named():
    with pytest.raises(ls.InputError, match="no support 'gamma'"):
        ls.family("gamma")
    with pytest.raises(ls.InputError, match=r"cannot call scipy\.stats"):
        ls.family("positive")(lambda y, scale: stats.expon.logpdf(y, scale=scale))


@pytest.mark.parametrize(
    ("text", "support"),
    [
        ("-(y - mu)^2/2 - log(2*pi)/2", "real"),
        ("-log(y - mu) - log(y - mu)^2/2 - log(2*pi)/2", "real"),
        ("log(y) - 2*log(s) - y^2/(2*s^2)", "positive"),
        ("log(rate) - rate*y", "positive"),
        ("(a - 1)*log(y) + (b - 1)*log(1 - y) - log(beta(a, b))", "unit"),
        ("y*log(mu) - mu - lgamma(y + 1)", "count"),
    ],
)
def test_a_support_that_is_left_out_is_found(text, support):
    assert ls.family_from_log_density(text).support == support


@pytest.mark.parametrize("unit", [1, 1e3, 1e-6])
def test_a_family_with_two_scales_is_fitted_in_any_units(unit, rng):
    text = "log(rate) + rate*(mu - y + rate*sigma^2/2) + log(normal_cdf((y - mu)/sigma - rate*sigma))"
    x = rng.uniform(0, 2, 400)
    y = unit * (0.4 + 0.1 * x + rng.normal(0, 0.05, 400) + rng.exponential(0.15, 400))
    fit = ls.fit("y ~ x", {"x": x, "y": y}, ls.family_from_log_density(text))
    truth = stats.exponnorm.logpdf(y, 3, unit * (0.4 + 0.1 * x), unit * 0.05).sum()
    assert truth < fit.log_likelihood < truth + 10


def test_a_threshold_starts_below_every_row(rng):
    shifted = ls.family_from_log_density(
        "-log(y - t) - log(s) - log(2*pi)/2 - (log(y - t) - m)^2/(2*s^2)", parameters=["m", "s", "t"]
    )
    y = 3_000 + rng.lognormal(7, 0.5, 400)
    truth = stats.lognorm.logpdf(y, 0.5, 3_000, np.exp(7)).sum()
    assert truth < ls.fit_distribution(y, shifted).log_likelihood < truth + 10
