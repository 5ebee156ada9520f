"""Every family against an outside witness, in NumPy and compiled; its names; and its start values."""

import itertools
import math
import runpy
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import lossmith as ls
from lossmith.algebra.emit import evaluate
from lossmith.families.family import PROBABILITY, declare, parameter
from lossmith.families.likelihood import Likelihood
from lossmith.families.listing import markdown_table
from lossmith.families.modifiers import tails
from lossmith.families.modifiers.recorded import is_ordered, observed
from lossmith.families.registry import family_named, registered_families
from lossmith.kernels.kernel import kernel_for

SINGLE = [family.name for family in registered_families() if len(family.responses) == 1]


def value_of(family, expression, values, y=0.0, probability=0.5):
    """An expression at parameters and known values, through the links as a fit would compute it."""
    likelihood, count = Likelihood.usual(family), len(family.parameters)
    predictors = (link.to_predictor(value) for link, value in zip(likelihood.links, values, strict=False))
    given = dict(zip(likelihood.predictors, predictors, strict=True))
    given |= dict(zip(family.data_symbols, (y, *values[count:]), strict=True))
    return evaluate(likelihood.composed(expression), given | {PROBABILITY: probability})


def generalized_gamma(mu, sigma, nu):
    shape = 1 / (sigma * nu) ** 2
    return stats.gengamma(shape, nu, scale=mu / shape ** (1 / nu))


SCIPY = [
    ("gaussian", (1, 2), stats.norm(1, 2)),
    ("laplace", (1, 2), stats.laplace(1, 2)),
    ("asymmetric_laplace", (1, 2, 0.8), stats.laplace_asymmetric(2, 1, 5)),
    ("student_t", (1, 2, 4.5), stats.t(4.5, 1, 2)),
    ("logistic", (1, 2), stats.logistic(1, 2)),
    ("cauchy", (1, 2), stats.cauchy(1, 2)),
    ("gumbel", (1, 2), stats.gumbel_r(1, 2)),
    *(("gev", (1, 2, nu), stats.genextreme(-nu, 1, 2)) for nu in (-0.3, 0, 0.2)),
    *(("generalized_pareto", (2, nu), stats.genpareto(nu, 0, 2)) for nu in (-0.3, 0, 0.2)),
    ("skew_normal", (1, 2, -3), stats.skewnorm(-3, 1, 2)),
    ("skew_t", (1, 2, 0, 5), stats.t(5, 1, 2)),
    ("generalized_normal", (1, 2, 1.4), stats.gennorm(1.4, 1, 2)),
    ("lognormal", (1, 0.5), stats.lognorm(0.5, scale=math.e)),
    ("gamma", (3, 0.5), stats.gamma(4, scale=0.75)),
    ("exponential", (3,), stats.expon(scale=3)),
    ("weibull", (3, 1.7), stats.weibull_min(1.7, scale=3)),
    ("log_logistic", (3, 4), stats.fisk(4, scale=3)),
    ("inverse_gaussian", (3, 0.5), stats.invgauss(0.75, scale=4)),
    *(("generalized_gamma", (3, 0.5, nu), generalized_gamma(3, 0.5, nu)) for nu in (-0.8, 0.05, 1.6)),
    ("generalized_gamma", (3, 0.5, 0), stats.lognorm(0.5, scale=3)),
    ("box_cox_normal", (3, 0.5, 0), stats.lognorm(0.5, scale=3)),
    ("beta", (0.25, 1 / 3), stats.beta(2, 6)),
    ("bernoulli", (0.3,), stats.bernoulli(0.3)),
    ("binomial", (0.3, 20), stats.binom(20, 0.3)),
    ("beta_binomial", (0.25, 0.125, 20), stats.betabinom(20, 2, 6)),
    ("poisson", (7,), stats.poisson(7)),
    ("geometric", (4,), stats.geom(0.2, loc=-1)),
    ("negative_binomial", (6, 0.5), stats.nbinom(2, 0.25)),
]

# From R's gamlss.dist 6.1-1, as dXX(y, ..., log = TRUE) and pXX(y, ...); for ST2, integrate(dST2).
AMOUNTS, COUNTS = (0.4, 2.5, 7), (0, 3, 40)
GAMLSS = [
    ("box_cox_normal", "BCCG", (2, 0.4, 1.5), AMOUNTS,
     [-2.6030918903731, -0.75475319506181, -42.769331150591], [0.017609412775828, 0.73345918543449, 1]),
    ("box_cox_normal", "BCCG", (2, 0.6, -1), AMOUNTS,
     [-20.055636437118, -1.5541326979482, -4.2664327568003], [1.3740592439158e-11, 0.66220570367388, 0.92739068624374]),
    ("box_cox_t", "BCT", (2, 0.4, 1.5, 4), AMOUNTS,
     [-2.6099432003585, -0.81712297198694, -7.8117748277097], [0.017939176353763, 0.70267535787044, 0.9995842053042]),
    ("box_cox_t", "BCT", (2, 0.6, -1, 4), AMOUNTS,
     [-4.0902553372867, -1.5886074380213, -4.337576113811], [0.0014381063509563, 0.68032519332249, 0.92959804796669]),
    ("sinh_arcsinh", "SHASHo", (1, 2, 0.5, 0.8), AMOUNTS,
     [-1.9525298654925, -2.0583750248638, -3.1990031233679], [0.21042073069642, 0.52174942368582, 0.86575941106114]),
    ("skew_t", "ST2", (1, 2, 1.5, 4), AMOUNTS,
     [-2.1760346789382, -1.4675429986362, -3.9468582497521], [0.097016531818934, 0.53781870378223, 0.96068009478229]),
    ("poisson_inverse_gaussian", "PIG", (4, 0.7), COUNTS,
     [-2.2414950224758, -1.9919519767344, -10.72008017864], [0.10629946543549, 0.57219197168741, 0.99989808937375]),
    ("zero_inflated_poisson", "ZIP", (4, 0.3), COUNTS,
     [-1.1621243057305, -1.9895513298071, -59.225540213901], [0.31282094722211, 0.6034290842567, 1]),
    ("zero_inflated_negative_binomial", "ZINBI", (4, 0.7, 0.3), COUNTS,
     [-0.90645749583157, -2.4956019226343, -12.76959060282], [0.40395269646608, 0.69372898403445, 0.99999172561507]),
    ("hurdle_poisson", "ZAP", (4, 0.3), COUNTS,
     [-1.2039728043259, -1.9710658829812, -59.207054767075], [0.3, 0.59603011777188, 1]),
    ("hurdle_negative_binomial", "ZANBI", (4, 0.7, 0.3), COUNTS,
     [-1.2039728043259, -2.3348416198522, -12.608830300038], [0.3, 0.64031426716506, 0.99999028253392]),
    ("hurdle_gamma", "ZAGA", (2, 0.5, 0.3), (0, 0.4, 7),
     [-1.2039728043259, -2.9247178865495, -7.5381152437611], [0.3, 0.30635590046011, 0.99966802601771]),
]  # fmt: skip
WITNESSED_ALONE = {"categorical", "huber", "ordinal", "tweedie", "von_mises"}


@pytest.fixture(scope="module")
def documented(root):
    """The lines of the manual's catalogue, by family. A new family needs none until it is released."""
    text = (root / "docs" / "families.md").read_text().partition("## The catalogue")[2].partition("\n## ")[0]
    return {line.split("`")[1]: line for line in text.splitlines() if line.startswith("| `")}


def test_every_documented_family_has_a_witness_and_says_when_to_use_it(documented):
    assert set(SINGLE) & set(documented) <= {case[0] for case in SCIPY + GAMLSS} | WITNESSED_ALONE
    assert all(family.about for family in registered_families())


def check_tails(family, values, y, below, above):
    if is_ordered(family):
        assert_allclose(np.exp(value_of(family, tails.log_cdf(family), values, y)), below, rtol=1e-9)
        assert_allclose(np.exp(value_of(family, tails.log_sf(family), values, y)), above, rtol=1e-8, atol=1e-13)
    if (cdf := family.form("cdf")) is not None:
        assert_allclose(value_of(family, cdf, values, y), below, rtol=1e-9)


@pytest.mark.parametrize(("name", "values", "law"), SCIPY, ids=[case[0] for case in SCIPY])
def test_a_family_agrees_with_scipy(name, values, law):
    family, probabilities = family_named(name), np.array([1e-5, 0.02, 0.3, 0.5, 0.75, 0.97, 1 - 1e-5])
    y = law.ppf(probabilities)
    expected = law.logpmf(y) if family.domain.discrete else law.logpdf(y)
    assert_allclose(value_of(family, family.log_density, values, y), expected, rtol=1e-10)
    check_tails(family, values, y, law.cdf(y), law.sf(y))
    for form, wanted in (("mean", law.mean()), ("variance", law.var()), ("quantile", y)):
        if (stated := family.form(form)) is not None:
            assert_allclose(value_of(family, stated, values, probability=probabilities), wanted, rtol=1e-8)


@pytest.mark.parametrize(("name", "_", "values", "y", "log_density", "cdf"), GAMLSS, ids=[case[1] for case in GAMLSS])
def test_a_family_agrees_with_gamlss(name, _, values, y, log_density, cdf):
    family, y, cdf = family_named(name), np.array(y, dtype=float), np.array(cdf)
    assert_allclose(value_of(family, family.log_density, values, y), log_density, rtol=1e-11)
    check_tails(family, values, y, cdf, 1 - cdf)
    if (quantile := family.form("quantile")) is not None:
        assert_allclose(value_of(family, quantile, values, probability=cdf[1]), y[1], rtol=1e-9)


@pytest.mark.parametrize("sigma", [0.02, 0.22, 0.23, 1, 30])
def test_von_mises_agrees_with_scipy(sigma):
    family, y = family_named("von_mises"), np.array([-3, 0.9, 1.2, 6])
    expected = stats.vonmises(sigma**-2, 1).logpdf(y)
    assert_allclose(value_of(family, family.log_density, (1, sigma), y), expected, rtol=1e-12)


def test_huber_is_scipys_loss_made_into_a_density():
    def moment(power, end=np.inf):
        pieces = np.minimum([-np.inf, -1.2, 1.2, np.inf], end)
        parts = itertools.pairwise(pieces)
        return sum(integrate.quad(lambda z: z**power * np.exp(-special.huber(1.2, z)), *part)[0] for part in parts)

    family, values, z = family_named("huber"), (1, 2, 1.2), np.array([-4, -0.6, 0.3, 2])
    expected, cdf = -special.huber(1.2, z) - np.log(2 * moment(0)), np.array([moment(0, end) for end in z]) / moment(0)
    assert_allclose(value_of(family, family.log_density, values, 1 + 2 * z), expected)
    check_tails(family, values, 1 + 2 * z, cdf, 1 - cdf)
    assert_allclose(value_of(family, family.form("quantile"), values, probability=cdf), 1 + 2 * z)
    assert_allclose(value_of(family, family.form("variance"), values), 4 * moment(2) / moment(0))


@pytest.mark.parametrize("values", [(2, 1.5, 1.5), (2, 0.4, 1.03), (2, 0.8, 1.97), (2, 0.003, 1.4), (0.5, 40, 1.6)])
def test_tweedie_is_a_poisson_sum_of_gamma_amounts(values):
    family, (mu, sigma, nu) = family_named("tweedie"), values
    y = mu * np.exp(min(math.sqrt(sigma), 1) * np.array([-3, -0.2, 0.5, 2.5]))
    counts, events = np.arange(1, 3000)[:, None], stats.poisson(mu ** (2 - nu) / (sigma * (2 - nu)))
    sums = stats.gamma(counts * (2 - nu) / (nu - 1), scale=sigma * (nu - 1) * mu ** (nu - 1))
    expected = special.logsumexp(events.logpmf(counts) + sums.logpdf(y), axis=0)
    assert_allclose(value_of(family, family.log_density, values, np.append(y, 0)), [*expected, events.logpmf(0)], 1e-10)
    below, above = ((events.pmf(counts) * tail(y)).sum(axis=0) for tail in (sums.cdf, sums.sf))
    check_tails(family, values, y, events.pmf(0) + below, above)


@np.errstate(all="ignore")
@pytest.mark.parametrize("predictors", [(0, 0), (-2, 2), (1, -3), (-2.5, 0.3), (5, 4)])
def test_tweedie_under_one_shape_has_the_derivatives_of_its_series(predictors):
    y, likelihood = np.array([0, 1e-9, 0.01, 0.7, 3]), Likelihood.usual(family_named("tweedie"))
    once = kernel_for(likelihood, (False, True, True), 2, False).bind(y)(0 * y, *map(np.float64, predictors))
    by_row = kernel_for(likelihood, (False,) * 3, 2, False).bind(y)(0 * y, *(each + 0 * y for each in predictors))
    assert_allclose(once, by_row, rtol=1e-9, atol=1e-9)


def test_classes_have_the_probabilities_of_their_definitions():
    categorical, ordinal = family_named("categorical"), family_named("ordinal").adapted(tuple("abcd"))
    found = value_of(categorical, categorical.log_density, (0.5, -1), np.arange(3))
    assert_allclose(found, special.log_softmax([0, 0.5, -1]))
    found = value_of(ordinal, ordinal.log_density, (0.5, 1, 2), np.arange(4))
    assert_allclose(np.exp(found), np.diff(stats.logistic(0.5).cdf([-np.inf, 0, 1, 3, np.inf])))


def test_ordinal_words_need_their_order(rng):
    x = rng.normal(size=200)
    codes, words = np.digitize(x + rng.logistic(size=200), [-1, 1]), ["low", "mid", "high"]
    table = pd.DataFrame({"x": x, "code": codes, "word": np.array(words)[codes]})
    table["typed"] = pd.Categorical(table.word, words, ordered=True)
    with pytest.raises(ls.InputError, match="order of the classes of 'word'.*C\\(word, levels="):
        ls.fit("word ~ x", table, "ordinal")
    fits = [ls.fit(f"{y} ~ x", table, "ordinal") for y in ("code", "typed", f"C(word, levels={words})")]
    assert [fit.classes for fit in fits[1:]] == [tuple(words)] * 2
    assert_allclose([fit.log_likelihood for fit in fits], fits[0].log_likelihood)


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ("Normal", "gaussian"),
        ("T", "student_t"),
        ("NB", "negative_binomial"),
        ("Log-Normal", "lognormal"),
        ("generalised gamma", "generalized_gamma"),
        ("zero-inflated NB", "zero_inflated_negative_binomial"),
        ("hurdle_lognormal", "hurdle_lognormal"),
    ],
)
def test_aliases_and_letter_case(given, name):
    assert family_named(given).name == name


@pytest.mark.parametrize(
    ("given", "advice"), [("logit", "'bernoulli'"), ("NBI", "'negative_binomial'"), ("Cox", "event")]
)
def test_a_name_from_another_package_points_the_way(given, advice):
    with pytest.raises(ls.InputError, match=advice):
        family_named(given)


def test_the_manual_describes_families_as_the_registry_does(documented):
    assert {case[0] for case in SCIPY} | WITNESSED_ALONE <= set(documented)
    assert set(documented.values()) <= set(markdown_table().splitlines()), "Paste in listing.markdown_table()."


@pytest.fixture(scope="module")
def sweep(root):
    return SimpleNamespace(**runpy.run_path(str(root / "benchmarks" / "family_sweep.py")))


@pytest.mark.parametrize("name", SINGLE)
def test_a_fit_beats_the_true_parameters_in_any_units(name, sweep):
    assert sweep.shortfall(name, "plain", 150, 1e-9, seed=0) < 0
    assert sweep.shortfall(name, "plain", 150, 1e9, seed=1) < 0


@pytest.mark.parametrize("unit", [1e-9, 1e9])
@pytest.mark.parametrize("name", ["student_t", "gev", "weibull", "lognormal", "inverse_gaussian", "sinh_arcsinh"])
def test_start_values_are_found_for_a_family_that_declares_none(name, unit, sweep):
    assert sweep.shortfall(name, "searched", 150, unit, seed=2) < 0


def test_a_search_among_residuals_takes_no_size_from_their_mean(rng):
    density = "log(rate) + rate*(2*mu + rate*sigma**2 - 2*y)/2 + log(normal_cdf((y - mu - rate*sigma**2)/sigma))"
    parameters = parameter("mu", "real"), parameter("rate", "positive"), parameter("sigma", "positive")
    x = rng.uniform(0, 2, 400)
    noise = rng.normal(0, 50, 400) + rng.exponential(150, 400)
    fit = ls.fit("y ~ x", {"x": x, "y": 400 + 100 * x + noise}, declare("ex_gaussian", density, "real", *parameters))
    assert 0 < fit.log_likelihood - stats.exponnorm(3, scale=50).logpdf(noise).sum() < 10


@pytest.mark.slow
def test_censoring_does_not_turn_a_skewness_the_wrong_way(sweep):
    assert sweep.shortfall("skew_normal", "censored", 400, 1e-9, seed=0) < 0


def test_a_share_is_tried_on_both_sides_of_a_half():
    density = "log((1 - p)*exp(-z**2/2) + p*exp(-z**2/50)/5) - log(sigma) - log(2*pi)/2"
    parameters = parameter("mu", "real", "mean"), parameter("sigma", "positive", "sd/3.6"), parameter("p", "unit")
    family = declare("contaminated", density, "real", *parameters, let={"z": "(y - mu)/sigma"})
    for rng in map(np.random.default_rng, range(4)):
        y = rng.normal(size=400) * np.where(rng.random(400) < 0.1, 5, 1)
        truth = np.log(0.9 * stats.norm.pdf(y) + 0.1 * stats.norm.pdf(y, scale=5)).sum()
        assert ls.fit("y ~ 1", {"y": y}, family).log_likelihood > truth


def test_a_skewness_does_not_stall_at_zero(sweep):
    assert sweep.shortfall("skew_normal", "searched", 200, 1e9, seed=2) < 0


def test_tweedie_among_very_many_events_is_its_saddle_point():
    family, y = family_named("tweedie"), np.array([1e14, 1e17, 1e55])
    assert_allclose(value_of(family, family.log_density, (y, 1, 1.3), y), -np.log(2 * np.pi * y**1.3) / 2, rtol=1e-10)


def test_the_limits_of_tweedie_and_the_skew_normal_are_named(rng):
    table = {"y": rng.lognormal(0, 1, 200)}
    with pytest.warns(ls.LossmithWarning, match="nu goes to 2"):
        assert_allclose(*(ls.fit("y ~ 1", table, name).log_likelihood for name in ("tweedie", "gamma")), rtol=1e-9)
    with pytest.warns(ls.LossmithWarning, match="nu goes to infinity"):
        fit = ls.fit("y ~ 1", table, "skew_normal")
    assert_allclose(fit.log_likelihood, stats.halfnorm(*stats.halfnorm.fit(table["y"])).logpdf(table["y"]).sum(), 1e-8)


@pytest.mark.parametrize("spread", [1e-7, 1e-9])
def test_a_gamma_of_next_to_no_spread_is_the_lognormal(spread, rng):
    x = rng.normal(size=200)
    table = {"x": x, "y": np.exp(1 + 0.3 * x + spread * rng.normal(size=200))}
    assert_allclose(
        *(ls.fit("y ~ x", table, name).log_likelihood for name in ("gamma", "lognormal")), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("name", ["logistic", "binomial"])
def test_yes_or_no_under_a_family_that_sounds_right_is_sent_to_bernoulli(name):
    with pytest.raises(ls.InputError, match="bernoulli"):
        ls.fit("y ~ x", {"y": [0, 1, 0, 1, 1], "x": [1, 2, 3, 4, 5]}, name)


def test_an_edge_of_the_support_that_would_rest_on_a_row_is_named(rng):
    parameters = {"mu": "real", "sigma": "positive"}
    shifted = ls.family_from_log_density("where(y >= mu, -log(sigma) - (y - mu)/sigma, -inf)", "real", parameters)
    with pytest.raises(ls.ConvergenceError, match="support moves with 'mu'"):
        ls.fit("y ~ 1", {"y": 2 + rng.exponential(size=50)}, shifted)


def test_a_held_shape_gets_a_start_inside_the_support(rng):
    y = stats.genextreme(0.4).rvs(200, random_state=rng)
    fit = ls.fit("y ~ 1", {"y": y}, "gev", nu=-0.7)
    assert fit.log_likelihood >= stats.genextreme(*stats.genextreme.fit(y, fc=0.7)).logpdf(y).sum() - 1e-6


CENSORED = [("gamma", "event"), ("negative_binomial", "event"), ("skew_normal", "event"), ("weibull", "upper")]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "option"), [*((name, None) for name in SINGLE), *CENSORED])
def test_the_compiled_kernel_equals_numpys(name, option, sweep, rng):
    family, rows = family_named(name), 64
    predictors = sweep.true_predictors(family, rng.uniform(-1, 1, rows), rng)
    known = [1.0 * rng.integers(1, 30, rows) for _ in family.known]
    classes = (0, 1, 2) if family.support == "classes" else None
    y = ls.Distribution(Likelihood.usual(family), predictors, tuple(known), rows, classes).sample(seed=rng)
    known += {"event": [rng.integers(0, 2, rows)], "upper": [y + rng.choice([0, 2, np.inf], rows)], None: []}[option]
    likelihood, results = Likelihood.usual(observed(family, [option])), []
    for compiled in (False, True):
        kernel = kernel_for(likelihood, (False, *[True] * (len(predictors) - 1)), 2, compiled)
        sheet = kernel.sheet(rows)
        for line, values in zip([*sheet.data, *sheet.predictors], [y, *known, *predictors], strict=True):
            line[:rows] = values
        kernel.run(sheet, rows)
        results.append(np.vstack([sheet.loss, sheet.gradient, sheet.hessian])[:, :rows])
    assert np.isfinite(results).all()
    assert_allclose(*results, rtol=1e-9, atol=1e-11)
