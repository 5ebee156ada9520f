import dataclasses

import numpy as np
import pandas as pd
import pytest
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import lossmith as ls
from lossmith.families.family import declare, parameter
from lossmith.model.kinks.corners import find_corners, rounded
from lossmith.model.optimise import optimise, optimise_within
from lossmith.tables.batches import Batches


def density(text, *shapes, support="real"):
    usual = parameter("mu", "real", "median"), parameter("sigma", "positive", "mad")
    return declare("own", f"-log(sigma) + {text}", support, *usual, *shapes, let={"z": "(y - mu)/sigma"})


def table(rows, seed=0, noise="laplace"):
    rng = np.random.default_rng(seed)
    x, u, g = rng.uniform(size=rows), rng.normal(size=rows), rng.choice(list("abc"), rows)
    y = 20 + 3 * x + (g == "b") + 0.3 * u + getattr(rng, noise)(size=rows) * (0.3 + x)
    return pd.DataFrame({"x": x, "u": u, "g": g, "y": y})


def values(by_name):
    return np.array(list(by_name["mu"].values()))


def pinball(residuals, q, weights=1):
    return float(np.sum(weights * residuals * (q - (residuals < 0))))


def linear_programme(X, y, q, weights):
    bounds = np.column_stack([(q - 1) * weights, q * weights])
    return -scipy.optimize.linprog(-y, A_eq=X.T, b_eq=np.zeros(X.shape[1]), bounds=bounds).eqlin.marginals


def assert_is_linear_programme(X, y, q, weights):
    with_ones = np.column_stack([np.ones(len(y)), X])
    best = pinball(y - with_ones @ linear_programme(with_ones, y, q, weights), q, weights)
    # Under another link for the scale, the general solver of kinks takes over.
    for link in ("log", "softplus"):
        fit = ls.fit_arrays(X, y, family="asymmetric_laplace", quantile=q, weights=weights, link={"sigma": link})
        assert pinball(y - with_ones @ values(fit.coefficients), q, weights) <= best * (1 + 1e-12)
        assert_allclose(fit.parameters["sigma"], best / weights.sum(), rtol=1e-7)
        assert_allclose(
            fit.log_likelihood, weights.sum() * (np.log(q * (1 - q) / fit.parameters["sigma"]) - 1), atol=1e-6
        )


def assert_no_lower_point(fit):
    """Nelder and Mead's search, which needs no derivatives, gains nothing at either of two scales."""
    objective, point = fit.model.training.setup.objective, fit.model.training.point
    root = np.linalg.cholesky(fit.model.uncertainty.covariance)
    for size in (1e-2, 1e-5):
        options = {"maxfev": 150, "initial_simplex": size * np.vstack([np.eye(len(point)), -np.ones(len(point))])}
        found = scipy.optimize.minimize(
            lambda u: objective.evaluate(point + root @ u, 0).value, 0 * point, method="Nelder-Mead", options=options
        )
        assert found.fun >= -fit.log_likelihood - 1e-9


@given(st.integers(12, 80), st.integers(1, 4), st.sampled_from([0.5, 0.1, 0.75]), st.booleans(), st.integers(0, 999))
def test_the_optimum_is_that_of_the_linear_programme(rows, columns, q, tied, seed):
    rng = np.random.default_rng(seed)
    X, noise = 2 * rng.normal(size=(rows, columns)), 2 * rng.standard_t(2, size=rows)
    X, noise = (np.round(X), np.round(noise)) if tied else (X, noise)
    assert_is_linear_programme(X, X.sum(axis=1) + noise, q, rng.integers(1, 4, rows) * rng.choice([1, 0.37]))


@pytest.mark.parametrize("kind", ["plain", "tied", "sorted", "rare level"])
def test_large_tables_reach_it_from_the_rows_near_the_kink(kind, rng):
    X, noise = rng.normal(size=(8_200, 2)), rng.standard_t(2, size=8_200)
    if kind == "tied":
        X, noise = np.round(X), np.round(noise)
    if kind == "rare level":
        X[:, 1] = np.arange(len(X)) < 3
    assert_is_linear_programme(X, X.sum(axis=1) + (np.sort(noise) if kind == "sorted" else noise), 0.8, np.ones(len(X)))


def test_many_levels_each_get_their_median(rng):
    rows = pd.DataFrame({"g": np.repeat(np.arange(70), 61).astype(str), "y": rng.normal(size=70 * 61)})
    assert_allclose(ls.fit("y ~ g", rows, family="laplace").predict(), rows.groupby("g").y.transform("median"))


def test_as_many_rows_are_fitted_exactly_as_there_are_coefficients():
    rows = table(200)
    residuals = rows.y - ls.fit("y ~ x + u + g", rows, family="laplace").predict()
    assert (residuals.abs() < 1e-13).sum() == 5


@pytest.mark.parametrize(("unit", "options"), [(1e-9, {}), (1e9, {}), (1e-9, {"sigma": 1.0}), (1e9, {"sigma": 1.0})])
def test_units_change_nothing(unit, options):
    rows = table(101)
    usual = ls.fit("y ~ x + u", rows, family="laplace", **options)
    scaled = ls.fit("y ~ x + u", rows.assign(y=rows.y * unit, u=rows.u * 1e6), family="laplace", **options)
    factors = unit / np.array([1, 1, 1e6])
    assert_allclose(values(scaled.coefficients), values(usual.coefficients) * factors, rtol=1e-10)
    assert_allclose(values(scaled.std_errors()), values(usual.std_errors()) * factors, rtol=0.1 if options else 0.03)


def test_an_outlier_of_any_size_changes_nothing():
    rows = table(101)
    near, far = (ls.fit("y ~ x", rows.assign(y=rows.y + size * (rows.index == 0)), "laplace") for size in (50, 1e10))
    assert_allclose(values(far.coefficients), values(near.coefficients), rtol=1e-10)
    assert_allclose(values(far.std_errors()), values(near.std_errors()), rtol=0.1)


def test_weights_are_repeats_and_an_offset_is_a_shift(rng):
    rows = table(120).assign(w=rng.integers(1, 4, 120))
    weighted = ls.fit("y ~ x", rows, family="laplace", sigma="~ x", weights="w", offset="u")
    repeated = ls.fit("I(y - u) ~ x", rows.loc[rows.index.repeat(rows.w)], family="laplace", sigma="~ x")
    assert_allclose(values(weighted.coefficients), values(repeated.coefficients), rtol=1e-10)
    assert_allclose(values(weighted.std_errors()), values(repeated.std_errors()), rtol=1e-6)


OWN = {
    "formula on sigma": ("laplace", {"sigma": "~ x + g"}, (1, 0)),
    "log link": ("laplace", {"link": "log", "sigma": "~ x"}, (1, 0)),
    "free quantile": ("asymmetric_laplace", {"quantile": "~ 1"}, (1, 0)),
    "where": (density("-where(z < 0, -0.7*z, 0.3*z)"), {}, (1, 0)),
    "abs and where": (density("-abs(z)*where(y < mu, 0.7, 0.3)"), {}, (1, 0)),
    "dead zone": (density("-max(abs(z) - 0.5, 0)"), {}, (1, 0)),
    "kink and square": (density("-abs(z) - z**2/2"), {}, (1, 0)),
    "log of y": (density("-log(y) - abs(log(y) - mu)/sigma", support="positive"), {}, (1, 0)),
    "huber": (density("-where(abs(z) < 1, z**2/2, abs(z) - 1/2)"), {}, (0, 0)),
    "power near 1": (density("-abs(z)**1.05"), {"sigma": "~ x"}, (0, 1)),
    "free power": (density("-lgamma(1 + 1/nu) - abs(z)**nu", parameter("nu", "positive", "2")), {}, (0, 1)),
    "a power each side": (density("-where(z < 0, (-2*z)**1.2, z**1.2)"), {}, (0, 2)),
}


@pytest.mark.parametrize("name", OWN)
def test_kinks_are_found_from_the_declaration_and_the_optimum_is_true(name):
    family, options, expected = OWN[name]
    fit = ls.fit("y ~ x + u", table(150, noise="logistic"), family=family, **options)
    corners = find_corners(fit.model.training.setup.objective, fit.model.training.point)
    assert (len(corners.kinks), len(corners.cusps)) == expected
    assert_no_lower_point(fit)


def test_every_spelling_of_the_pinball_loss_gives_one_answer():
    built_in = ls.fit("y ~ x + u", table(150), family="asymmetric_laplace", quantile=0.3)
    for text in ("-where(z < 0, -0.7*z, 0.3*z)", "min(0.7*z, -0.3*z)", "-z*(0.3 - (y < mu))", "z*(0.2 - sign(z)/2)"):
        own = ls.fit("y ~ x + u", table(150), family=density(text))
        assert_allclose(values(own.coefficients), values(built_in.coefficients), rtol=1e-10)
        assert_allclose(values(own.std_errors()), values(built_in.std_errors()), rtol=1e-5)


def test_a_density_that_jumps_is_refused():
    with pytest.raises(ls.InputError, match="jumps at a point that moves with mu"):
        ls.fit("y ~ x", table(50), family=density("-abs(z) + where(z < 0, log(0.3), log(0.7))"))


def test_a_level_of_one_row_with_a_scale_of_its_own_is_unbounded():
    rows = table(60).assign(g=lambda t: t.g.where(t.index > 0, "z"))
    assert np.isfinite(values(ls.fit("y ~ g", rows, family="laplace").std_errors())).all()
    with pytest.raises(ls.ConvergenceError, match="unbounded"):
        ls.fit("y ~ g", rows, family="laplace", sigma="~ g")


@pytest.mark.parametrize(
    ("family", "noise"), [("laplace", "laplace"), ("laplace", "normal"), (OWN["where"][0], "standard_cauchy")]
)
def test_standard_errors_agree_with_a_bootstrap(family, noise, rng):
    """The noise grows with x, which the model does not say. Either estimate is itself good to about 12%."""
    rows = table(1_000, noise=noise)
    X, q = np.column_stack([np.ones(len(rows)), rows.x, rows.u]), 0.5 if family == "laplace" else 0.3
    counts = rng.multinomial(len(rows), np.full(len(rows), 1 / len(rows)), size=120)
    spread = np.std([linear_programme(X[w > 0], rows.y[w > 0].to_numpy(), q, w[w > 0]) for w in counts], axis=0)
    ratios = values(ls.fit("y ~ x + u", rows, family=family).std_errors()) / spread
    assert_allclose(ratios, 1, atol=0.25)


@pytest.mark.parametrize(("noise", "density_at_median"), [("laplace", 0.5), ("normal", 0.3989), ("rounded", 0.3948)])
def test_standard_errors_approach_the_exact_ones(noise, density_at_median, rng):
    X = rng.normal(size=(20_000, 1))
    y = np.round(2 * rng.normal(size=len(X))) / 2 if noise == "rounded" else getattr(rng, noise)(size=len(X))
    errors = values(ls.fit_arrays(X, y, family="laplace").std_errors())
    assert_allclose(errors * np.sqrt(len(X)), 1 / (2 * density_at_median), rtol=0.35 if noise == "rounded" else 0.12)


@pytest.fixture(scope="module")
def training():
    return ls.fit("y ~ x + u", table(5_001), family="laplace").model.training


def test_batches_give_what_the_whole_does(training):
    objective = training.setup.objective
    pieces = [objective.batches.first.take(rows) for rows in np.array_split(np.arange(objective.rows), 3)]
    found = optimise(dataclasses.replace(objective, batches=Batches(pieces)), 0.9 * training.point)
    assert_allclose(found.point, training.point, rtol=1e-9)


def test_a_profile_is_the_fit_with_an_offset(training):
    base = training.point * [1, 1, 0, 1] + [0, 0, 1, 0]
    found = optimise_within(training.setup.objective, base, np.eye(4)[:, [0, 1, 3]])
    assert_allclose(-found.value, ls.fit("y ~ x", table(5_001), "laplace", offset="u").log_likelihood, rtol=1e-13)


@pytest.mark.parametrize("name", ["formula on sigma", "where", "dead zone", "power near 1"])
def test_a_rounded_loss_is_smooth_and_tends_to_the_true_one(name):
    family, options, _ = OWN[name]
    training = ls.fit("y ~ x", table(100), family=family, **options).model.training
    objective, point = training.setup.objective, training.point
    assert_allclose(rounded(objective, point, 1e-9).evaluate(point, 0).value, objective.evaluate(point, 0).value)
    assert optimise(rounded(objective, point, 0.1), point).method == "observed information"


def test_levels_of_a_few_rows_keep_their_standard_errors(rng):
    levels = rng.geometric(0.02, 200).astype(str)
    fit = ls.fit("y ~ x + g", table(200, noise="standard_cauchy").assign(g=levels), family="laplace")
    assert np.isfinite(values(fit.std_errors())).all()


def test_rows_that_are_all_near_the_kink_leave_an_empty_sum():
    rows = {"y": [1.0, 2.0, 4.0, 8.0], "x": [0.0, 1.0, 3.0, 2.0]}
    training = ls.fit("y ~ x", rows, "laplace").model.training
    objective = training.setup.objective
    far = objective.batches.map(lambda batch: dataclasses.replace(batch, weights=np.zeros(batch.rows)))
    assert dataclasses.replace(objective, batches=far).evaluate(training.point, 2).value == 0


@pytest.mark.slow
def test_intervals_for_an_extreme_quantile_keep_their_level(rng):
    """Without allowance for the few rows in a window, these hold about 87% of the time."""
    held = []
    for _ in range(300):
        x, y = rng.uniform(-2, 2, (100, 1)), rng.exponential(size=100) + np.log(0.1)
        intervals = ls.fit_arrays(x, y, "quantile", quantile=0.9).coefficient_intervals()["mu"]
        held += [lower < 0 < upper for lower, upper in intervals.values()]
    assert 0.915 < np.mean(held) < 0.98
