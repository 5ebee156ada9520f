import contextlib
import itertools
import json
import pickle
import xml.etree.ElementTree as ET

import numpy as np
import pytest
import scipy.integrate
import scipy.optimize
import scipy.special
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st

import lossmith as ls
from lossmith.families.registry import registered_families

RECOGNISED = [
    ("(y - mu)**2", "gaussian", {}),
    ("y*y - 2*y*mu + mu*mu", "gaussian", {}),
    ("log(sigma) + (y - mu)^2/(2*sigma^2)", "gaussian", {}),
    ("abs(y_true - y_pred)", "laplace", {}),
    ("max(r, -r)", "laplace", {}),
    ("max(0.9*(y - mu), 0.1*(mu - y))", "asymmetric_laplace", {"quantile": 0.9}),
    ("(y - mu)*(0.25 - (y < mu))", "asymmetric_laplace", {"quantile": 0.25}),
    ("-y*log(mu) - (1 - y)*log(1 - mu)", "bernoulli", {}),
    ("-log(where(y == 1, p, 1 - p))", "bernoulli", {}),
    ("log(1 + exp(mu)) - y*mu", "bernoulli", {}),
    ("log(1 + exp(-y*mu))", "bernoulli", {}),
    ("mu - y*log(mu)", "poisson", {}),
    ("2*(y*log(y/mu) - (y - mu))", "poisson", {}),
    ("(log(y) - log(mu))^2", "lognormal", {}),
    ("y/mu + log(mu)", "gamma", {}),
    ("(y + 2)*log(1 + mu/2) - y*log(mu)", "negative_binomial", {"sigma": 0.5}),
    ("2*sqrt(mu) + 2*y/sqrt(mu)", "tweedie", {"nu": 1.5}),
    ("log(1 + r^2)", "cauchy", {}),
    ("log(1 + r^2/4)", "student_t", {"nu": 4}),
    ("where(abs(r) <= 1, r^2/2, abs(r) - 1/2)", "huber", {"nu": 1}),
    ("1 - cos(y - mu)", "von_mises", {}),
    ("abs(r)^1.5", "generalized_normal", {"nu": 1.5}),
    ("-y*log(p) - (n - y)*log(1 - p)", "binomial", {}),
    ("where(y == 0, mu, y*log(y/mu) - y + mu)", "poisson", {}),
]
OWN = {
    "log(cosh(y - mu))": lambda r: np.logaddexp(r, -r) - np.log(2),
    "sqrt(1 + r^2) - 1": lambda r: np.sqrt(1 + r * r) - 1,
    "max(abs(r) - 0.1, 0)": lambda r: np.maximum(abs(r) - 0.1, 0),
    "3*log(1 + abs(r))": lambda r: 3 * np.log1p(abs(r)),
    "r^2*where(r < 0, 0.2, 0.8) + 5000": lambda r: r * r * np.where(r < 0, 0.2, 0.8),
}


def held(family):
    return {p.name: p.held for p in family.parameters if p.held is not None}


@pytest.mark.parametrize(("loss", "name", "values"), RECOGNISED)
def test_a_catalogue_family_is_recognised(loss, name, values):
    family = ls.family_from_loss(loss)
    assert (family.name, held(family)) == (name, values)


@given(st.sampled_from(RECOGNISED[:15]), st.floats(1e-6, 1e6), st.floats(-1e6, 1e6))
@settings(max_examples=12)
def test_no_constant_or_positive_factor_hides_a_family(case, factor, constant):
    family = ls.family_from_loss(f"{factor!r}*({case[0]}) + {constant!r}")
    assert (family.name, held(family)) == case[1:]


ONE_OF_EACH_KIND = "gaussian student_t asymmetric_laplace negative_binomial gumbel gev binomial ordinal skew_normal"


@pytest.mark.parametrize(
    "name",
    [
        *(
            pytest.param(f.name, marks=() if f.name in ONE_OF_EACH_KIND.split() else pytest.mark.slow)
            for f in registered_families()
        ),
        "hurdle_gamma",
    ],
)
def test_a_derived_loss_leads_back_to_its_family(name):
    # The exponential is the gamma with its dispersion held, which the loss of the mean cannot show.
    assert ls.family_from_loss(ls.derive(name).loss).name == name.replace("exponential", "gamma")


@pytest.mark.parametrize("name", ["hurdle_poisson", "zero_inflated_geometric", "von_mises", "multivariate_gaussian"])
def test_so_does_the_loss_of_all_its_parameters(name):
    derivation = ls.derive(name, estimate=ls.derive(name).family.options)
    assert ls.family_from_loss(derivation.as_dict()["loss"]).name == name


def test_so_does_the_loss_of_a_fit_to_labelled_classes(rng):
    fit = ls.fit("y ~ 1", {"y": rng.choice(["ant", "bee", "cat", "dog"], 50)}, "categorical")
    assert ls.family_from_loss(fit.derivation.loss).name == "categorical"


def test_a_link_in_the_loss_becomes_the_link_of_the_family():
    assert ls.family_from_loss("(y - exp(mu))^2").parameters[0].link == "log"
    probit = ls.family_from_loss("-y*log(normal_cdf(mu)) - (1 - y)*log(1 - normal_cdf(mu))")
    assert (probit.name, probit.parameters[0].link) == ("bernoulli", "probit")


def test_a_loss_that_only_looks_squared_near_zero_is_not_gaussian():
    assert ls.family_from_loss("where(abs(r) < c, r^2/2, c*abs(r) - c^2/2)", c=1e4).name != "gaussian"
    assert ls.family_from_loss("r^2 + 1e-9*r^4").name != "gaussian"


@pytest.mark.parametrize("loss", OWN)
def test_any_other_loss_is_normalised_and_given_a_scale(loss):
    family, r = ls.family_from_loss(loss), np.array([-3.0, 0.05, 1.2])
    edges = [-np.inf, -0.1, 0, 0.1, np.inf]
    mass = sum(scipy.integrate.quad(lambda z: np.exp(-OWN[loss](z)), *ends)[0] for ends in itertools.pairwise(edges))
    np.testing.assert_allclose(ls.nll(family, 7 + 2 * r, mu=7, sigma=2), OWN[loss](r) + np.log(2 * mass), rtol=1e-8)


@pytest.mark.parametrize("loss", ["log(cosh(y - mu))", "abs(r)^1.5", "where(abs(r) <= 1, r^2/2, abs(r) - 1/2)"])
def test_the_family_fits_predicts_and_samples(loss, rng, tmp_path):
    cost = OWN.get(loss) or (lambda r: abs(r) ** 1.5 if "1.5" in loss else scipy.special.huber(1, r))
    x = rng.normal(size=300)
    table, family = {"x": x, "y": 1 + 2 * x + rng.standard_t(4, 300)}, ls.family_from_loss(loss)
    best = scipy.optimize.minimize(lambda b: cost(table["y"] - b[0] - b[1] * x).sum(), [0, 0]).x
    assert list(ls.fit("y ~ x", table, family, sigma=1).coefficients["mu"].values()) == pytest.approx(best, abs=1e-5)
    fit = ls.fit("y ~ x", table, family)
    fit.save(tmp_path / "model.json")
    predicted = ls.load(tmp_path / "model.json").distribution(table)
    np.testing.assert_allclose(predicted.mean(), fit.distribution().parameters["mu"], atol=1e-7)
    assert (predicted.sample(20, seed=0) < predicted.quantile(0.8)).mean() == pytest.approx(0.8, abs=0.02)
    in_other_units = ls.fit("y ~ x", {"x": x, "y": 1e6 * table["y"]}, pickle.loads(pickle.dumps(family)))
    assert in_other_units.coefficients["mu"]["x"] == pytest.approx(1e6 * fit.coefficients["mu"]["x"], rel=1e-6)


def test_absolute_error_of_logs_gives_a_family_of_positive_amounts():
    family = ls.family_from_loss("abs(log(y) - log(mu))")
    assert family.support == "positive"
    assert ls.nll(family, 3.0, mu=2, sigma=0.5) == pytest.approx(-scipy.stats.loglaplace(2, scale=2).logpdf(3))


def test_a_loss_in_the_margin_is_for_two_classes():
    cauchit = ls.explain_loss("-log(1/2 + atan(y*mu)/pi)")
    assert ls.nll(cauchit.family, [0, 1], mu=2.0) == pytest.approx(-scipy.stats.cauchy.logcdf([-2, 2]))
    assert "has -1 and 1" in " ".join(str(cauchit).split())


def test_a_loss_with_a_constant_normaliser_needs_no_residual():
    family = ls.family_from_loss("y^2/mu + log(mu)/2", support="positive")
    assert ls.nll(family, 3.0, mu=8) == pytest.approx(-scipy.stats.halfnorm(scale=2).logpdf(3))


@pytest.mark.parametrize(
    ("loss", "options", "message"),
    [
        ("where(abs(r) < c, 1 - (1 - (r/c)^2)^3, 1)", {"c": 4.685}, "levels off .* not integrable"),
        ("min(r^2, 1e6)", {}, "levels off"),
        ("abs(y - mu)/y", {}, "levels off"),
        ("y - mu", {}, "keeps falling"),
        ("log(1 + abs(r))", {}, "too slowly .* not integrable"),
        ("(y - mu)^2/mu", {}, "normaliser depends on the prediction"),
        ("-y*(1 - mu)^2*log(mu) - (1 - y)*mu^2*log(1 - mu)", {}, "normaliser depends on the prediction"),
        ("(y - mu)^2", {"support": "positive"}, "normaliser depends on the prediction"),
        ("(y - mu)^2", {"support": "count"}, "normaliser depends on the prediction"),
        ("(y - mu)^1.5", {}, "need abs"),
        ("max(0, 1 - y*mu)", {}, "normaliser depends on the prediction.* 0 or 1"),
        ("y^2", {}, "must compare"),
        ("mean((y - mu)^2)", {}, "of one row"),
        ("(y[1] - mu[1])^2 + abs(y[2] - mu[2])", {}, "depends on 'mu"),
        ("-y*log(mu) - (trials - y)*log(1 - mu^2)", {}, "depends on 'trials'"),
        ("where(y == 0, -log(k), mu - 2*y*log(mu) - log(1 - k))", {}, "No distribution"),
        ("abs(y - mu)^k", {}, "depends on 'k'"),
        ("abs(r)", {"support": "reel"}, "Did you mean 'real'"),
        ("abs(r)^power", {"pwer": 1}, "Did you mean 'power'"),
        ("__import__('os')", {}, "not allowed|no function"),
    ],
)
def test_a_loss_that_no_distribution_has_is_refused_with_the_reason(loss, options, message):
    with pytest.raises(ls.InputError, match=message):
        ls.family_from_loss(loss, **options)


def test_the_explanation_shows_the_normaliser():
    closed, numerical = ls.explain_loss("log(cosh(r))"), ls.explain_loss("sqrt(1 + r^2)")
    assert "Z = pi" in str(closed)
    assert f"Z = {2 * scipy.special.k1(1):.9f}" in str(numerical)
    assert "laplace" in str(ls.explain_loss("abs(r)"))
    ET.fromstring(closed.html())
    assert json.loads(json.dumps(closed.as_dict()))["parameters"] == ["mu", "sigma"]


@given(
    st.recursive(
        st.sampled_from(["(y - mu)", "y", "mu", "2", "0.5"]),
        lambda inner: (
            st.builds("({} {} {})".format, inner, st.sampled_from("+-*/^<"), inner)
            | st.builds("{}({})".format, st.sampled_from(["abs", "log", "exp", "cosh", "floor", "lgamma"]), inner)
        ),
        max_leaves=5,
    )
)
@settings(max_examples=12)
def test_any_loss_gives_a_family_or_our_error(loss):
    with contextlib.suppress(ls.InputError):
        assert isinstance(ls.family_from_loss(f"abs(y - mu) + {loss}"), ls.Family)
