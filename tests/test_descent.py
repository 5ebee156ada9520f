import json
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import lossmith as ls


def table(rows=200, seed=0):
    rng = np.random.default_rng(seed)
    x, g = rng.normal(size=rows), rng.choice(list("abc"), rows)
    eta = 0.5 + 0.6 * x - 0.4 * (g == "b")
    responses = {
        "gaussian": eta + 0.3 * rng.normal(size=rows),
        "bernoulli": rng.random(rows) < 1 / (1 + np.exp(-eta)),
        "poisson": rng.poisson(np.exp(eta)),
        "gamma": rng.gamma(3, np.exp(eta)),
    }
    return pd.DataFrame({"x": x, "g": g, "w": rng.integers(1, 4, rows), **responses})


def values(by_name):
    return np.array([value for part in by_name.values() for value in part.values()])


@pytest.mark.parametrize("solver", [ls.GradientDescent(), ls.GradientDescent(0.1, momentum=0.8), ls.Adam()], ids=repr)
@pytest.mark.parametrize("family", ["gaussian", "bernoulli", "poisson", "gamma"])
def test_descent_reaches_newtons_optimum_in_any_units(family, solver):
    rows = table().assign(x=lambda t: 1e9 + 1e4 * t.x, gaussian=lambda t: t.gaussian * 1e-7)
    newton, found = (ls.fit(f"{family} ~ x + g", rows, family, weights="w", solver=each) for each in (None, solver))
    errors = values(newton.std_errors())
    assert_allclose(values(found.coefficients) / errors, values(newton.coefficients) / errors, atol=1e-4)
    assert_allclose(values(found.std_errors()), errors, rtol=1e-4)
    assert found.history[0] > found.history[-1] == pytest.approx(-newton.log_likelihood / rows.w.sum())


def test_descent_reaches_the_outside_answers(shared):
    for case in json.loads((shared / "reference/cases.json").read_text()):
        if case["group"] == "core":
            rows = pd.read_csv(shared / "reference" / case["data"])
            fit = ls.fit(case["formula"], rows, case["family"], solver=ls.GradientDescent(), **case["options"])
            assert_allclose(fit.log_likelihood, case["expect"]["log_likelihood"], rtol=1e-7, err_msg=case["name"])


@pytest.mark.parametrize("kind", [ls.GradientDescent, ls.Adam])
def test_mini_batches_reach_it_on_sorted_rows_and_repeat_with_a_seed(kind):
    rows = table(2_000).sort_values("bernoulli")
    first, again, other = (
        ls.fit("bernoulli ~ x", rows, "bernoulli", solver=kind(batch_size=200), seed=seed) for seed in (1, 1, 2)
    )
    assert first.log_likelihood > ls.fit("bernoulli ~ x", rows, "bernoulli").log_likelihood - 2e-3
    assert first.history == again.history != other.history
    assert first.history.steps[:3] == (0, 10, 20)


@pytest.mark.parametrize(
    "solver", [ls.GradientDescent(7), ls.GradientDescent(7, batch_size=20), ls.Adam(700)], ids=repr
)
@pytest.mark.parametrize("options", [{}, {"sigma": 0.3}])
def test_divergence_names_the_learning_rate(solver, options):
    with pytest.raises(ls.ConvergenceError, match=f"diverged: at the learning rate {solver.learning_rate}") as caught:
        ls.fit("gaussian ~ x", table(), solver=solver, **options)
    assert list(caught.value.last["mu"]) == ["Intercept", "x"]


def test_a_run_that_ends_on_its_step_count_says_how_far_it_is():
    with pytest.warns(ls.LossmithWarning, match="ran out of steps at step 5 and has not converged"):
        fit = ls.fit("gaussian ~ x", table(), solver=ls.GradientDescent(0.05, steps=5))
    gap = ls.fit("gaussian ~ x", table()).log_likelihood - fit.log_likelihood
    assert f"log-likelihood is {gap:.3g} higher" in fit.notes[0]
    assert fit.history.steps == (0, 1, 2, 3, 4, 5)
    with pytest.raises(ls.InputError, match="standard errors"):
        fit.std_errors()


def test_separation_is_not_taken_for_convergence():
    with pytest.raises(ls.SeparationError):
        ls.fit("I(x > 0) ~ x", table(), "bernoulli", solver=ls.Adam(steps=200))


def test_early_stopping_keeps_the_best_held_out_entry(rng):
    X = rng.normal(size=(400, 30))
    train, test = ls.split(pd.DataFrame(X).add_prefix("x").assign(y=X[:, 0] + rng.normal(size=400)), test=350)
    fit = ls.fit("y ~ .", train, solver=ls.GradientDescent(0.05, validation=test, patience=5))
    history = fit.history
    assert history.best == np.argmin(history.held_out) == len(history) - 6
    assert_allclose(fit.evaluate(test).nll, history.held_out[history.best])
    assert_allclose(fit.evaluate(train).nll, history[history.best])
    assert fit.evaluate(test).nll < ls.fit("y ~ .", train).evaluate(test).nll
    assert list(history.table()) == ["training", "held_out"]


def test_a_share_that_is_held_out_is_not_trained_on():
    train, test = ls.split(table(), 0.25, seed=3)
    fit = ls.fit("poisson ~ x + g", table(), "poisson", solver=ls.GradientDescent(validation=0.25), seed=3)
    assert_allclose(fit.log_likelihood, ls.fit("poisson ~ x + g", train, "poisson").log_likelihood)
    assert_allclose(fit.history.held_out[-1], fit.evaluate(test).nll)


def test_callbacks_see_every_entry_and_can_stop_the_run(tmp_path):
    seen = []
    solver = ls.Adam(callbacks=[seen.append, lambda progress: progress.step == 3])
    with pytest.warns(ls.LossmithWarning, match="stopped by a callback"):
        fit = ls.fit("gaussian ~ x", table(), solver=solver)
    assert [progress.loss for progress in seen] == list(fit.history)
    assert seen[-1].coefficients == fit.coefficients
    fit.save(tmp_path / "fit.json")
    assert ls.load(tmp_path / "fit.json").history == pickle.loads(pickle.dumps(fit)).history == fit.history


@pytest.mark.parametrize(
    "options",
    [{"learning_rate": 0}, {"steps": 2.5}, {"momentum": 1}, {"validation": 2}, {"callbacks": 3}, {"patience": 3}],
)
def test_bad_options_are_named(options):
    with pytest.raises(ls.InputError, match=next(iter(options))):
        ls.fit("gaussian ~ x", table(), solver=ls.GradientDescent(**options))


@pytest.fixture(scope="module")
def J():
    return ls.objective("gamma ~ x", table(), "gamma", sigma="~ x")


def test_an_objective_is_what_fit_minimises(J):
    fit = ls.fit("gamma ~ x", table(), "gamma", sigma="~ x")
    assert J.names == (("mu", "Intercept"), ("mu", "x"), ("sigma", "Intercept"), ("sigma", "x"))
    assert_allclose(J.value(fit.coefficients), -fit.log_likelihood)
    found = scipy.optimize.minimize(J.value, np.zeros(J.size), jac=J.gradient, hess=J.hessian, method="trust-exact")
    assert_allclose(found.x, values(fit.coefficients), atol=1e-5)
    with pytest.raises(ls.InputError, match="theta must be 4 numbers"):
        J.value([1, 2])


@given(st.lists(st.floats(-1, 1), min_size=4, max_size=4), st.floats(0.01, 100), st.floats(-5e3, 5e3))
def test_constants_shift_and_factors_scale(J, theta, factor, constant):
    changed = np.float64(factor) * (J + constant)
    assert_allclose(changed.value(theta), factor * (J.value(theta) + constant), atol=1e-8)
    assert_allclose(changed.gradient(theta), factor * J.gradient(theta))
    assert_allclose(J.gradient(theta), scipy.optimize.approx_fprime(theta, J.value, 1e-7), rtol=1e-4, atol=1e-2)


def test_unscaled_descent_is_the_textbook_loop(J):
    mean, theta, velocity = J / J.rows, np.zeros(4), 0
    run = mean.minimise(ls.GradientDescent(0.05, steps=300, momentum=0.5))
    for point in run.path[1:20]:
        velocity = 0.5 * velocity + mean.gradient(theta)
        theta = theta - 0.05 * velocity
        assert_allclose(point, theta)


def test_large_batches_are_gathered_ahead_and_a_sample_tells_the_distance(rng, monkeypatch):
    X = rng.normal(size=(20_000, 20))
    y, solver = X[:, 0] + rng.normal(size=20_000), ls.GradientDescent(batch_size=5_000, epochs=3)
    fits = []
    for threads in "12":
        monkeypatch.setenv("LOSSMITH_THREADS", threads)
        with pytest.warns(ls.LossmithWarning, match="has not converged"):
            fits.append(ls.fit_arrays(X, y, sigma=1.0, solver=solver))
    assert_allclose(values(fits[0].coefficients), values(fits[1].coefficients), rtol=1e-9)
    stated = float(fits[0].notes[0].split("log-likelihood is ")[1].split()[0])
    assert stated == pytest.approx(ls.fit_arrays(X, y, sigma=1.0).log_likelihood - fits[0].log_likelihood, rel=0.1)
