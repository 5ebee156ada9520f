"""Censoring, truncation and extra zeros, through whole fits."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import lossmith as ls
from lossmith.families.family import declare, parameter
from lossmith.families.registry import hurdle, zero_inflated

ROWS = 300
# For each family, SciPy's law at the predictors, and the predictors of the truth.
LAWS = {
    "gaussian": (lambda m, s: stats.norm(m, np.exp(s)), (4, 0.5)),
    "student_t": (lambda m, s, n: stats.t(np.exp(n), m, np.exp(s)), (4, 0, 0.7)),
    "gamma": (lambda m, s: stats.gamma(np.exp(-2 * s), scale=np.exp(m + 2 * s)), (1.5, -0.5)),
    "weibull": (lambda m, s: stats.weibull_min(np.exp(s), scale=np.exp(m)), (1.5, 0.4)),
    "negative_binomial": (lambda m, s: stats.nbinom(np.exp(-s), 1 / (1 + np.exp(m + s))), (1.5, -1)),
}


def recorded(kind, y, rng):
    """The response and the options of a way of recording, and the interval that each row then stands for."""
    whole = y.dtype.kind == "i"
    if kind == "event":
        limit = rng.integers(2, 9, len(y))
        seen = np.minimum(y, limit)
        return seen, {"event": y <= limit}, seen, np.where(y <= limit, y, np.inf)
    if kind == "limits":
        low, high = np.where(y <= 2, -np.inf, np.minimum(y, 6 - whole)), np.where(y >= 6, np.inf, np.maximum(y, 2))
        return np.clip(y, 2, 6), {"censor_below": 2, "censor_above": 6}, low, high
    low = np.where(rng.random(len(y)) < 0.2, y, np.minimum(2 * np.ceil(y / 2) - 2, 8))
    low = np.where(whole & (low < 0), y, low)
    high = np.where(low == y, y, np.where(low == 8, np.inf, low + 2))
    return low, {"upper": high}, low, high


def check_maximum(fit, log_likelihood):
    point = np.array([value for part in fit.coefficients.values() for value in part.values()])
    assert_allclose(fit.log_likelihood, log_likelihood(point), rtol=1e-10)
    steps = 1e-4 * np.eye(len(point))
    differences = [[log_likelihood(point + a + b) - log_likelihood(point + a - b) for b in steps] for a in steps]
    opposite = [[log_likelihood(point - a + b) - log_likelihood(point - a - b) for b in steps] for a in steps]
    assert_allclose([(log_likelihood(point + a) - log_likelihood(point - a)) / 2e-4 for a in steps], 0, atol=1e-4)
    errors = np.sqrt(np.linalg.inv(-np.subtract(differences, opposite) / 4e-8).diagonal())
    assert_allclose([value for part in fit.std_errors("observed").values() for value in part.values()], errors, 1e-4)


@pytest.mark.parametrize(
    ("name", "kind", "truncation"),
    [
        *((name, "event", {}) for name in LAWS),
        *((name, "limits", {}) for name in ("gaussian", "negative_binomial")),
        *((name, "upper", {}) for name in ("gamma", "weibull", "negative_binomial")),
        ("weibull", "event", {"truncate_below": 1}),
        ("negative_binomial", "limits", {"truncate_below": 0}),
        ("gaussian", "upper", {"truncate_below": 2, "truncate_above": 7}),
    ],
)
def test_a_censored_fit_maximises_scipys_likelihood(name, kind, truncation, rng):
    law, (level, *others) = LAWS[name]
    first, last = truncation.get("truncate_below", -np.inf), truncation.get("truncate_above", np.inf)
    x = rng.uniform(-1, 1, ROWS)
    y = law(level + 0.5 * x, *others).rvs(random_state=rng)
    x, y = (values[(y > first) & (y <= last)] for values in (x, y))
    seen, options, low, high = recorded(kind, y, rng)

    def log_likelihood(point):
        each = law(point[0] + point[1] * x, *point[2:])
        exact = each.pmf(y) if name == "negative_binomial" else each.pdf(y)
        within = each.cdf(np.minimum(high, last)) - each.cdf(np.maximum(low, first))
        return np.log(np.where(low == high, exact, within) / (each.cdf(last) - each.cdf(first))).sum()

    check_maximum(ls.fit("y ~ x", {"y": seen, "x": x}, name, **options, **truncation), log_likelihood)


@pytest.fixture
def lifetimes(rng):
    x = rng.uniform(-1, 1, ROWS)
    y, limit = np.exp(1 + x) * rng.weibull(1.5, ROWS), rng.uniform(1, 8, ROWS)
    return {"time": np.minimum(y, limit), "died": 1 * (y <= limit), "x": x, "entry": np.minimum(y, 1) / 2}


def test_a_prediction_under_censoring_is_the_uncensored_familys(lifetimes):
    fit = pickle.loads(pickle.dumps(ls.fit("time ~ x", lifetimes, "weibull", event="died")))
    law = LAWS["weibull"][0](*(fit.coefficients[name]["Intercept"] for name in ("mu", "sigma")))
    assert fit.family.name == "weibull"
    assert_allclose(fit.predict({"x": [0]}), law.mean())


def test_a_prediction_under_truncation_is_conditional(rng):
    y = rng.poisson(1.5, ROWS)
    fit = ls.fit("y ~ 1", {"y": y[y > 0]}, "poisson", truncate_below=0)
    assert_allclose(fit.predict()[0], y[y > 0].mean(), rtol=1e-7)
    assert fit.distribution().sample(seed=0).min() == 1


def test_a_family_with_no_cdf_is_censored_and_truncated_by_quadrature(lifetimes, tmp_path):
    density = "log(k) + log(rate) + (k - 1)*log(y) - rate*y**k"
    own = declare("own", density, "positive", parameter("rate", "positive"), parameter("k", "positive"))
    options = {"event": "died", "truncate_below": "entry"}
    fit = ls.fit("time ~ x", lifetimes, own, **options)
    assert_allclose(fit.log_likelihood, ls.fit("time ~ x", lifetimes, "weibull", **options).log_likelihood, rtol=1e-10)
    fit.save(tmp_path / "model.json")
    assert ls.load(tmp_path / "model.json").family == fit.family


def test_a_censored_row_may_lie_far_in_the_tail(rng):
    y, event = np.append(rng.gamma(25, 1 / 25, 5_000), 9), np.append(np.ones(5_000), 0)
    fit = ls.fit("y ~ 1", {"y": y}, "gamma", event=event)
    assert np.isfinite(fit.log_likelihood)
    assert_allclose(fit.predict()[0], 1, rtol=0.02)


def test_zeros_may_be_censored_under_a_positive_family():
    y = np.array([0, 0, 0.7, 1.5, 2, 4, 0.9])
    clipped, zeros = (ls.fit("y ~ 1", {"y": v}, "lognormal", censor_below=0.5) for v in (np.maximum(y, 0.5), y))
    assert_allclose(zeros.log_likelihood, clipped.log_likelihood)


@pytest.mark.parametrize("name", ["gamma", "lognormal", "beta", "negative_binomial"])
def test_a_hurdle_is_two_fits_side_by_side(name, rng):
    x = rng.normal(size=ROWS)
    y = rng.negative_binomial(2, 0.3, ROWS) if name == "negative_binomial" else rng.beta(2, 5, ROWS)
    y = y * (rng.logistic(size=ROWS) < x)
    fit = ls.fit("y ~ x", {"y": y, "x": x}, hurdle(name), nu="~ x")
    above = ls.fit("y ~ x", {"y": y[y > 0], "x": x[y > 0]}, name, truncate_below=0)
    zero = ls.fit("y ~ x", {"y": y == 0, "x": x}, "bernoulli")
    assert_allclose(fit.log_likelihood, above.log_likelihood + zero.log_likelihood, rtol=1e-10)
    assert_allclose(fit.predict(), above.predict({"x": x}) * (1 - zero.predict()), rtol=1e-6)


def test_a_users_family_and_one_with_trials_take_extra_zeros(rng):
    own = declare("own", "y*log(mu) - mu - lgamma(y + 1)", "count", parameter("mu", "positive"))
    table = {"y": rng.binomial(9, 0.4, ROWS) * (rng.random(ROWS) < 0.7)}
    fits = [ls.fit("y ~ 1", table, family, censor_above=6) for family in (zero_inflated(own), "zip")]
    assert_allclose(fits[0].log_likelihood, fits[1].log_likelihood, rtol=1e-10)
    assert_allclose(ls.fit("y ~ 1", table, "zero_inflated_binomial", trials=9).predict()[0], table["y"].mean(), 1e-7)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("weibull", {"event": "a"}, r"event \(column 'a'\) must be 0 or 1, but is 2 in row 1"),
        ("binomial", {"trials": "a"}, r"'y' must be at most trials \(column 'a'\), but is 3 in row 1"),
        ("hurdle_binomial", {"trials": "a"}, r"'y' must be at most trials \(column 'a'\), but is 3 in row 1"),
        ("binomial", {"trials": 4, "event": 0}, "interval that the family can reach, but is 4 in row 3"),
        ("weibull", {"upper": "a"}, r"'y' must be at most upper \(column 'a'\), but is 3 in row 1"),
        ("weibull", {"upper": "y"}, None),
        ("poisson", {"truncate_below": 1}, r"'y' must be above truncate_below \(1\), but is 1 in row 0"),
        ("gamma", {"truncate_above": "a"}, r"at most truncate_above \(column 'a'\), but is 3 in row 1"),
        ("gamma", {"truncate_below": "a", "event": [1, 0, 1, 1]}, r"above truncate_below \(column 'a'\).* in row 0"),
        ("gaussian", {"censor_below": 3, "censor_above": 2}, "Swap the limits"),
        ("weibull", {"event": 1, "upper": "a"}, "either event or upper"),
        ("categorical", {"event": 1}, "cannot take event"),
        ("weibull", {"events": "a"}, "Did you mean 'event'"),
        ("hurdle_gaussian", {}, "censor_below=0"),
    ],
)
def test_rows_and_options_that_cannot_be_right_are_named(family, options, message):
    table = {"y": [1, 3, 2, 4], "a": [1, 2, 5, 9]}
    if message is None:
        assert_allclose(*(ls.fit("y ~ 1", table, family, **given).log_likelihood for given in (options, {})))
        return
    with pytest.raises(ls.InputError, match=message):
        ls.fit("y ~ 1", table, family, **options)


def test_only_a_censored_time_may_be_zero_and_none_negative():
    for y, event, message in [(0, 1, "above 0, but is 0 in row 2"), (-1, 0, "at least 0, but is -1 in row 2")]:
        with pytest.raises(ls.InputError, match=message):
            ls.fit("y ~ 1", {"y": [1, 3, y, 4]}, "weibull", event=[1, 1, event, 1])
    with_zero = ls.fit("y ~ 1", {"y": [1, 3, 0, 4]}, "weibull", event=[1, 1, 0, 1])
    assert_allclose(with_zero.log_likelihood, ls.fit("y ~ 1", {"y": [1, 3, 4]}, "weibull").log_likelihood)


@pytest.mark.parametrize(("name", "unit"), [("gaussian", 1e-9), ("logistic", 1e9), ("lognormal", 1), ("weibull", 1)])
@pytest.mark.parametrize("level", ["a", "b"])
def test_a_level_that_is_wholly_censored_is_named_and_gets_no_standard_error(name, unit, level, lifetimes):
    group = np.resize(list("abc"), ROWS)
    table = lifetimes | {"time": lifetimes["time"] * unit, "g": group, "died": lifetimes["died"] * (group != level)}
    with pytest.warns(ls.LossmithWarning, match="'g.*censored on one side"):
        fit = ls.fit("time ~ x + g", table, name, event="died")
    rest = ls.fit("time ~ x + g", {k: v[group != level] for k, v in table.items()}, name, event="died")
    assert np.isnan(fit.std_errors()["mu"]["g[T.b]"])
    assert_allclose(fit.log_likelihood, rest.log_likelihood, rtol=1e-9)
    assert_allclose(fit.std_errors()["mu"]["x"], rest.std_errors()["mu"]["x"], rtol=1e-5)


@pytest.mark.parametrize(("options", "side"), [({"event": 0}, "right"), ({"censor_below": 99}, "left")])
def test_rows_that_are_all_censored_on_one_side_are_refused(options, side, lifetimes):
    with pytest.raises(ls.InputError, match=f"Every row of 'time' is {side}-censored"):
        ls.fit("time ~ x", lifetimes, "weibull", **options)


def test_an_event_in_words_is_told_how_to_name_the_observed_one():
    table = {"t": [1.0, 2, 3, 4, 6, 9], "status": ["dead", "alive", "dead", "dead", "alive", "dead"]}
    with pytest.raises(ls.InputError, match="'status'.*'dead' in row 0.*status == "):
        ls.fit("t ~ 1", table, "exponential", event="status")
    assert ls.fit("t ~ 1", table, "exponential", event="status == 'dead'").predict()[0] == pytest.approx(25 / 4)
