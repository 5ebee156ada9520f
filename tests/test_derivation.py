import json
import xml.etree.ElementTree as ET

import numpy as np
import pytest
import sympy

import lossmith as ls
from lossmith.algebra.domains import domain_named
from lossmith.algebra.emit import evaluate
from lossmith.algebra.links import LINKS
from lossmith.algebra.parser import parse
from lossmith.algebra.symbolic import FUNCTIONS
from lossmith.families.derivation.loss_names import scattered
from lossmith.families.family import declare, parameter
from lossmith.families.modifiers.recorded import observed
from lossmith.families.registry import family_named, registered_families

FAMILIES = [*registered_families(), observed(family_named("weibull"), ["event"])]
FAMILIES += [observed(family_named("gaussian"), ["upper"]), ls.mixture("gaussian", components=2)]
y, mu, sigma = sympy.symbols("y mu sigma")


def plain(expression):
    return expression.xreplace({symbol: sympy.Symbol(symbol.name) for symbol in expression.free_symbols})


def points(family, rng, count=40):
    values = {symbol: scattered(family.domain, rng, count, reach=1) for symbol in family.responses}
    for each in (*family.parameters, *family.known):
        values[each.symbol] = scattered(domain_named(each.domain), rng, count, reach=0.5) + 3 * (each.name == "trials")
    return values


def value(expression, at):
    if expression.has(sympy.besseli):
        return sympy.lambdify(list(at), expression, "scipy")(*at.values())
    return evaluate(expression, at)


@pytest.mark.parametrize(
    ("family", "name", "loss"),
    [
        ("gaussian", "squared error", (y - mu) ** 2),
        ("laplace", "absolute error", abs(y - mu)),
        ("bernoulli", "cross-entropy", -y * sympy.log(mu) - (1 - y) * sympy.log(1 - mu)),
        ("poisson", "Poisson deviance", mu - y * sympy.log(mu)),
        ("gamma", "gamma deviance", sympy.log(mu) + y / mu),
        ("lognormal", "squared error of logs", (sympy.log(y) - mu) ** 2),
    ],
)
def test_the_textbook_losses(family, name, loss):
    derivation = ls.derive(family)
    assert derivation.name == name
    assert sympy.expand(plain(derivation.loss) - loss) == 0


def test_names_come_from_the_loss_and_not_from_the_family():
    mine = declare("mine", "-(mu*mu - 2*mu*y + y*y) - log(pi)/2", "real", parameter("mu", "real"))
    assert ls.derive(mine).name == "squared error"
    assert ls.derive("categorical").name == ls.derive("binomial").name == "cross-entropy"
    assert ls.derive("asymmetric_laplace", quantile=0.9).name == "pinball loss"
    assert ls.derive("asymmetric_laplace", quantile=0.5).name == "absolute error"
    assert ls.derive("tweedie").name == "Tweedie deviance"
    assert ls.derive("gumbel").name == "gumbel negative log-likelihood"


def test_what_is_constant_depends_on_what_is_estimated():
    assert plain(ls.derive("gaussian").factor) == 1 / (2 * sigma**2)
    both = ls.derive("gaussian", estimate=["mu", "sigma"])
    assert plain(both.loss) == sympy.log(sigma) + (y - mu) ** 2 / (2 * sigma**2)
    assert (both.constant, both.factor) == (sympy.log(2 * sympy.pi) / 2, 1)
    assert ls.derive("gaussian", sigma=1).factor == sympy.S.Half


@pytest.mark.parametrize("everything", [False, True], ids=["first", "all"])
@pytest.mark.parametrize("family", FAMILIES, ids=str)
def test_every_loss_is_the_likelihood_but_for_its_constant_and_factor(family, everything, rng):
    derivation = ls.derive(family, [p.name for p in family.parameters] if everything else None)
    estimated = {p.symbol for p in family.parameters if p.name in derivation.estimate}
    assert not derivation.constant.free_symbols & estimated
    assert not derivation.factor.free_symbols & {*estimated, *family.data_symbols}
    at = points(family, rng)
    full, factor = -evaluate(family.log_density, at), evaluate(derivation.factor, at)
    assert (factor > 0).all()
    assert np.isfinite(full).sum() > 10
    np.testing.assert_allclose(value(derivation.constant, at) + factor * value(derivation.loss, at), full, rtol=1e-7)
    inside = np.isfinite(full)
    np.testing.assert_allclose(value(derivation.steps[0].expression, at)[inside], np.exp(-full)[inside], rtol=1e-7)
    ET.fromstring(derivation.html())
    assert derivation.latex().count("{") == derivation.latex().count("}")
    assert str(derivation).isascii()
    json.dumps(derivation.as_dict())


@pytest.mark.parametrize("name", ["laplace", "student_t", "negative_binomial", "huber", "skew_normal", "weibull"])
def test_the_gradient_is_that_of_the_loss(name, rng):
    family = family_named(name)
    derivation, at = ls.derive(family, family.options), points(family, rng)
    for p in family.parameters:
        above, below = (evaluate(derivation.loss, at | {p.symbol: at[p.symbol] + h}) for h in (1e-6, -1e-6))
        exact = sympy.lambdify(list(at), derivation.gradient[p.name], "scipy")(*at.values())
        np.testing.assert_allclose(exact, (above - below) / 2e-6, rtol=1e-5, atol=1e-7)


def test_the_steps_read_as_in_a_textbook():
    derivation = ls.derive("gaussian")
    assert [step.title for step in derivation.steps] == [
        *["Density of one row", "Product over rows", "Logarithm", "Negation"],
        *["Drop constants", "Drop the positive factor", "The loss", "Gradient"],
    ]
    assert "p(y | mu, sigma) = exp(-(y - mu)^2/(2*sigma^2))/(sqrt(2*pi)*sigma)" in str(derivation)
    assert r"\sum_{i} \left( y_{i} - \mu_{i} \right)^{2}" in derivation.latex()
    assert "$$\n\\ell = \\left( y - \\mu \\right)^{2}\n$$" in derivation._repr_markdown_()
    assert "d loss/d eta = mu - y" in str(ls.derive("bernoulli"))
    tobit = ls.derive(observed(family_named("gaussian"), ["censor_below"])).as_dict()["loss"]
    assert tobit == "where(y <= censor_below, -log(normal_cdf((censor_below - mu)/sigma)), (y - mu)^2/(2*sigma^2))"
    assert ls.derive("weibull").headline.endswith("sigma*log(mu) + (y/mu)^sigma")


def test_a_written_loss_can_be_typed_back_in():
    derivation = ls.derive("student_t")
    names = {symbol.name: symbol for symbol in derivation.loss.free_symbols}
    assert parse(derivation.as_dict()["loss"], names) == derivation.loss


def test_an_identity_covariance_gives_summed_squared_error():
    assert ls.derive("multivariate_gaussian").name == "squared Mahalanobis distance"
    last = ls.derive("multivariate_gaussian").steps[-1]
    assert "summed squared error" in last.words
    y1, y2, mu1, mu2 = (sympy.Symbol(name) for name in ("y[1]", "y[2]", "mu[1]", "mu[2]"))
    assert plain(last.expression) == (y1 - mu1) ** 2 + (y2 - mu2) ** 2
    assert ls.derive("multivariate_gaussian", sigma=1, phi=0).name == "summed squared error"


def test_a_penalty_is_a_prior():
    ridge, lasso = (str(ls.derive("gaussian", penalty=name)) for name in ("ridge", "lasso"))
    assert "Gaussian prior" in ridge
    assert "J = sum_i (y_i - mu_i)^2 + lambda*sum_j beta_j^2" in ridge
    assert "lambda = sigma^2/s^2" in ridge
    assert "Laplace prior" in lasso
    assert "lambda*sum_j abs(beta_j)" in lasso
    assert len(ls.derive("poisson", penalty="elastic_net").steps[-1].equations) == 3


def test_class_labels_stay_text():
    derivation = ls.derive(family_named("categorical").adapted(("a", "<b>&$", "}\\input{f}\x1b")))
    assert "b" not in {element.tag for element in ET.fromstring(derivation.html()).iter() if element.text == "&$"}
    assert "&lt;b&gt;" in derivation.html()
    assert "\\input" not in derivation.latex()
    assert "<b>" not in derivation.markdown()
    assert "\x1b" not in str(derivation)
    assert "input" not in derivation.code()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"estimate": ["mu", "sgima"]}, "Did you mean 'sigma'"),
        ({"estimate": []}, "one or more"),
        ({"sigma": -1}, "above 0"),
        ({"estimate": "sigma", "sigma": 1}, "both estimated and held"),
        ({"penalty": "rigde"}, "Did you mean 'ridge'"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ls.InputError, match=message):
        ls.derive("gaussian", **options)


def standalone(derivation, library="numpy"):
    source, scope = derivation.code(library), {}
    assert "lossmith" not in source
    exec(source, scope)
    return scope["loss"]


@pytest.mark.parametrize("everything", [False, True], ids=["first", "all"])
@pytest.mark.parametrize("family", FAMILIES, ids=str)
def test_standalone_code_computes_the_loss(family, everything, rng):
    derivation = ls.derive(family, [p.name for p in family.parameters] if everything else None)
    if derivation.computable.has(*(FUNCTIONS[name] for name in ("log_student_cdf", "tweedie_series", "bessel_series"))):
        with pytest.raises(ls.InputError, match="Use lossmith.nll"):
            derivation.code()
        return
    function, at = standalone(derivation), points(family, rng)
    estimated = [p for p in family.parameters if p.name in derivation.estimate]
    moved = at | {p.symbol: at[p.symbol][::-1] for p in estimated}

    def computed(values):
        first = [
            *(values[y] for y in family.responses),
            *(LINKS[p.link].to_predictor(values[p.symbol]) for p in estimated),
        ]
        others = [each for each in (*family.known, *family.parameters) if each not in estimated]
        return function(*first, *(values[each.symbol] for each in others if derivation.computable.has(each.symbol)))

    with np.errstate(all="ignore"):
        change, expected = computed(at) - computed(moved), value(derivation.loss, at) - value(derivation.loss, moved)
    np.testing.assert_allclose(change, expected, rtol=1e-7, atol=1e-9)


def test_standalone_code_keeps_its_digits():
    assert standalone(ls.derive("bernoulli"))(np.array([0.0, 1.0]), np.array([800.0, 40.0])) == pytest.approx(
        [800, np.exp(-40)], rel=1e-12, abs=0
    )
    nearly_poisson = standalone(ls.derive("negative_binomial", ["mu", "sigma"]))(3.0, np.log(2.0), -40.0)
    assert nearly_poisson == pytest.approx(2 - 3 * np.log(2), rel=1e-12)
    assert standalone(ls.derive("categorical"))(1, 1000.0, 999.0) == pytest.approx(np.log1p(np.exp(-1)))


@pytest.mark.slow
@pytest.mark.parametrize("library", ["torch", "jax"])
def test_standalone_code_has_sound_gradients(library):
    module = pytest.importorskip(library)

    def slope(function, response, at, *others):
        if library == "jax":
            return float(module.grad(function, 1)(response, at, *others))
        at = module.tensor(at, requires_grad=True)
        return module.autograd.grad(function(response, at, *others), at)[0].item()

    assert slope(standalone(ls.derive("bernoulli"), library), 1.0, 0.0) == pytest.approx(-0.5)
    # The branch that is not taken here is 0/0.
    assert slope(standalone(ls.derive("gev"), library), 1.0, 0.0, 1.0, 0.0) == pytest.approx(np.exp(-1) - 1)
    assert slope(standalone(ls.derive("skew_normal"), library), 0.0, 0.0, 1.0, 2.0) == pytest.approx(
        4 / np.sqrt(2 * np.pi)
    )
