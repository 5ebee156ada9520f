"""Tail probabilities and their derivatives, by continued fraction, series and quadrature, against mpmath."""

import dataclasses
import itertools

import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special, stats

import lossmith as ls
from lossmith.algebra import graph
from lossmith.algebra.emit import evaluate, numpy_function
from lossmith.algebra.primitives import PRIMITIVES, exp
from lossmith.algebra.symbolic import lower
from lossmith.families.family import declare, parameter
from lossmith.families.likelihood import Likelihood
from lossmith.families.modifiers import tails
from lossmith.families.numerics import laws
from lossmith.families.numerics.members import Members
from lossmith.families.registry import family_named

# Whole shapes end a continued fraction early, and its derivatives do not end there.
POINTS = {
    "log_gamma_cdf": [(0.01, 1e-8), (3, 2), (3, 9), (400, 30), (400, 395), (0.3, 2.2)],
    "log_gamma_sf": [(0.01, 0.5), (1, 7), (3, 800), (400, 1200), (400, 403), (2.5, 0.01)],
    "log_beta_cdf": [(2, 3, 0.1), (2, 3, 8), (0.05, 0.3, 1), (300, 200, 0.2), (300, 200, 1.5), (1, 1, 1e-9)],
    "log_student_cdf": [(1, -40), (4, -0.5), (4, 0), (0.3, 2), (300, -40), (30, 1.8), (2, 40)],
    "tweedie_series": [(-5, 1), (0.5, 0.05), (1, 20), (6, 1.5), (13.9, 2e-6)],
    "log_bessel_i0e": [(1e-3,), (19.9,), (20.1,), (1e5,)],
    "exprel": [(0,), (0.099,), (-0.101,)],
    "exprel2": [(0,), (0.099,), (-0.101,)],
    "logrel": [(0,), (0.099,), (-0.101,)],
}


def with_derivatives(value, inputs):
    """A function that gives the value, the gradient and the Hessian's upper triangle, and their orders."""
    orders = [o for n in range(3) for o in itertools.combinations_with_replacement(range(len(inputs)), n)]
    outputs = {(): value}
    for order in orders[1:]:
        outputs[order] = graph.derivative(outputs[order[:-1]], inputs[order[-1]])
    function = numpy_function(list(outputs.values()), inputs)

    def quietly(*values):
        with np.errstate(all="ignore"):
            return np.array(np.broadcast_arrays(*function(*(np.asarray(v, dtype=float) for v in values))))

    return quietly, orders


@pytest.mark.parametrize("name", POINTS)
def test_a_function_and_its_derivatives_agree_with_mpmath(name):
    primitive = PRIMITIVES[name]
    inputs = [graph.variable(k) for k in range(primitive.arity)]
    function, orders = with_derivatives(primitive(*inputs), inputs)
    for point, found in zip(POINTS[name], function(*np.transpose(POINTS[name])).T, strict=True):
        with mpmath.workdps(25):
            counts = ([order.count(k) for k in range(len(inputs))] for order in orders)
            expected = [float(mpmath.diff(primitive.exact, point, count)) for count in counts]
        assert_allclose(found[0], expected[0], rtol=1e-11, err_msg=str(point))
        assert_allclose(found, expected, rtol=1e-8, atol=1e-11 * abs(expected[0]), err_msg=str(point))


@given(st.floats(-6, 12), st.floats(-6, 12), st.floats(-5, 5))
def test_the_incomplete_beta_function_agrees_with_scipy(log_a, log_b, deviations):
    a, b = np.exp([log_a, log_b])
    odds = a / b * np.exp(deviations * np.sqrt(1 / (1 + a) + 1 / (1 + b)))
    inputs = [graph.variable(k) for k in range(3)]
    with np.errstate(all="ignore"):
        (found,) = numpy_function([exp(PRIMITIVES["log_beta_cdf"](*inputs))], inputs)(a, b, odds)
    expected = special.betainc(a, b, odds / (1 + odds)) if odds < 1 else special.betaincc(b, a, 1 / (1 + odds))
    assert_allclose(found, expected, rtol=1e-8)


def tail_function(family, tail):
    likelihood = Likelihood.usual(family)
    y, etas = graph.variable(family.responses[0]), [graph.variable(eta) for eta in likelihood.predictors]
    value = lower(likelihood.composed(tail(family)))
    outputs = [value, *(graph.derivative(value, eta) for eta in etas)]
    outputs += [graph.derivative(slope, eta) for slope in outputs[1:] for eta in etas]

    def function(at, *values):
        with np.errstate(all="ignore"):
            predictors = (link.to_predictor(v) for link, v in zip(likelihood.links, values, strict=True))
            return np.array(np.broadcast_arrays(*numpy_function(outputs, [y, *etas])(at, *predictors)))

    return function


@pytest.mark.parametrize(
    ("name", "values", "at"),
    [
        ("gaussian", (1e9, 1e7), 1e9 + 1e7 * np.array([-40, -2, 0, 1e-9, 1, 40])),
        ("gaussian", (0, 1e-9), 1e-9 * np.array([-40, -2, 0, 1, 40])),
        ("student_t", (0, 1, 1.5), np.array([-1e4, -40, 0, 0.3, 40])),
        ("skew_t", (0, 1, 2, 6), np.array([-60, -1, 0.5, 2, 60])),
        ("gumbel", (0, 1), np.array([-5, -1, 0.01, 2, 60])),
        ("laplace", (0, 1), np.array([-60, -1, 2, 60])),
        ("gamma", (2, 0.2), np.array([0.01, 1.9, 2.1, 18])),
        ("gamma", (2, 5), np.array([1e-30, 1, 2.1, 400])),
        ("weibull", (2, 3), np.array([1e-9, 1, 2.1, 28])),
        ("inverse_gaussian", (2, 0.3), np.array([0.01, 1, 2.1, 36])),
        ("beta", (0.2, 0.1), np.array([1e-6, 0.2, 0.3, 1 - 1e-6])),
        ("poisson", (100,), np.array([0, 90, 110, 150, 500])),
        ("negative_binomial", (5, 0.5), np.array([0, 3, 9, 170])),
    ],
)
def test_tails_from_the_density_alone_equal_the_closed_forms_far_out(name, values, at):
    family = family_named(name)
    for tail in (tails.log_cdf, tails.log_sf):
        closed, summed = (tail_function(f, tail)(at, *values) for f in (family, dataclasses.replace(family, forms=())))
        assert np.isfinite(closed).all()
        assert_allclose(summed[0], closed[0], rtol=1e-9, atol=1e-300)
        for found, expected in zip(summed[1:], closed[1:], strict=True):
            assert_allclose(found, expected, rtol=1e-6, atol=1e-7 * np.abs(expected).max())


def test_tails_keep_their_slope_as_a_family_nears_its_limit():
    for name, values, at, limit in [
        ("student_t", (0, 1, 1e10), np.array([-3, 0.5, 2]), stats.norm),
        ("negative_binomial", (5, 1e-10), np.array([0, 4, 12]), stats.poisson(5)),
    ]:
        found = tail_function(family_named(name), tails.log_sf)(at, *values)
        assert_allclose(found[0], limit.logsf(at), rtol=1e-8)
        # The gap to the limit is exp(-eta) or exp(eta) times a constant, so curvature and slope are of one size.
        assert_allclose(np.abs(found[-1]), np.abs(found[len(values)]), rtol=0.01)


def test_tails_hold_outside_the_support():
    family = family_named("gamma")
    values = {family.responses[0]: np.array([-1, 0, np.inf])} | {p.symbol: 1 for p in family.parameters}
    assert evaluate(tails.log_cdf(family), values).tolist() == [-np.inf, -np.inf, 0]
    assert evaluate(tails.log_sf(family), values).tolist() == [0, 0, -np.inf]


def bare(name):
    return dataclasses.replace(family_named(name), forms=())


def test_long_sums_of_counts_keep_their_value_and_slopes():
    for name, values, at in [
        ("poisson", (1e6,), np.array([9.9e5, 1.001e6, 1.02e6, 1.3e6])),
        ("negative_binomial", (3e4, 2), np.array([5e3, 3e5, 1e6])),
    ]:
        closed, summed = (tail_function(f, tails.log_sf)(at, *values) for f in (family_named(name), bare(name)))
        assert_allclose(summed[0], closed[0], rtol=1e-7)
        assert_allclose(summed[1:], closed[1:], rtol=1e-5, atol=1e-7)


def test_a_summed_tail_finds_extra_zeros_across_a_valley():
    family = ls.family_from_log_density(
        "where(y == 0, log(p + (1 - p)*exp(-mu)), log(1 - p) + y*log(mu) - mu - lgamma(y + 1))",
        "count",
        {"mu": "positive", "p": "unit"},
    )
    y = np.array([0, 20, 100, 200])
    assert_allclose(-ls.nll(family, y, event=0, mu=100, p=0.3), np.log(0.7) + stats.poisson(100).logsf(y))


@pytest.mark.parametrize(
    ("density", "support", "log_sf", "at"),
    [
        ("-log(2*b) - abs(y - a)/b", "real", "where(y < a, log1p(-exp((y - a)/b)/2), (a - y)/b - log(2))", [-3, 1, 60]),
        ("where(y < 1, log(a) - a*y, log(b) - a - b*(y - 1))", "positive",
         "where(y < 1, -a*y, -a - b*(y - 1))", [1e-6, 0.5, 1, 1.1, 300]),
        ("where(y >= a, log(b) + b*log(a) - (b + 1)*log(y), -inf)", "positive",
         "where(y < a, 0, b*log(a/y))", [0.5, 2.1, 1e6]),
        ("log(max(1 - abs(y - a)/b, 0)) - log(b)", "real",
         "where(y < a, log(1 - max(1 + (y - a)/b, 0)**2/2), 2*log(1 - (y - a)/b) - log(2))", [0, 1.8, 2.1, 2.29]),
        ("log(exp(-(y - a)**2/2) + exp(-(y - 100*b)**2/2)) - log(8*pi)/2", "real",
         "log((normal_cdf(a - y) + normal_cdf(100*b - y))/2)", [1, 3, 15, 29, 40]),
    ],
)  # fmt: skip
def test_tails_hold_across_kinks_jumps_edges_and_valleys(density, support, log_sf, at):
    parameters = (parameter("a", "positive"), parameter("b", "positive"))
    closed, summed = (
        tail_function(declare("piecewise", density, support, *parameters, **forms), tails.log_sf)(np.array(at), 2, 0.3)
        for forms in ({"log_sf": log_sf}, {})
    )
    assert_allclose(summed[0], closed[0], rtol=1e-9, atol=1e-300)
    assert_allclose(summed[1:], closed[1:], rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize(("name", "tau"), [("box_cox_normal", {}), ("box_cox_t", {"tau": 4})])
@pytest.mark.parametrize("nu", [1.5, -1])
def test_box_cox_tails_keep_their_digits_at_the_cut(name, tau, nu):
    values = {"mu": 2, "sigma": 0.4, "nu": nu} | tau
    stated, integrated = (Members.at(family, values) for family in (family_named(name), bare(name)))
    for share in 2.0 ** -np.array([12, 20, 24, 28, 40, 52]):
        y = laws.quantile(stated, np.asarray(share if nu > 0 else 1 - share))
        for members in (stated, integrated):
            assert_allclose(laws.probability(members, y, above=nu < 0), share, rtol=1e-8)


def test_tweedie_series_end_at_any_size():
    assert_allclose(ls.nll("tweedie", [1e30, 1e55, 1e200], mu=1, sigma=1, nu=1.5), [2e30, 2e55, 2e200])
