"""Networks, users' JAX functions and boosted trees."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lossmith as ls
from lossmith.boosting import Objective
from lossmith.hypotheses.flexible import learned

pytestmark = pytest.mark.slow


def wavy(rows, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {"x": rng.uniform(-3, 3, rows), "z": rng.normal(size=rows), "g": rng.choice(list("abc"), rows)}
    )
    mean, spread = np.sin(2 * table.x) + (table.g == "b"), 0.1 + 0.4 * (table.z > 0)
    table["y"] = mean + spread * rng.normal(size=rows)
    table["true_nll"] = np.log(spread * np.sqrt(2 * np.pi)) + ((table.y - mean) / spread) ** 2 / 2
    table["count"] = rng.poisson(np.exp(mean + table.z / 2))
    table["kind"] = np.array(["low", "middle", "high"])[np.digitize(table.y, [0, 0.8])]
    return table.assign(
        other=table.y + rng.normal(size=rows), time=np.exp(table.y).clip(upper=3), seen=table.y < np.log(3)
    )


TRAIN, TEST = wavy(2000), wavy(2000, seed=1)


@pytest.fixture(params=["mlp", "boosting"])
def hypothesis(request):
    pytest.importorskip("optax" if request.param == "mlp" else "lightgbm")
    return (
        ls.MLP(hidden=(32, 32), epochs=120)
        if request.param == "mlp"
        else ls.Boosting(learning_rate=0.2, patience=10, folds=3)
    )


def test_mean_and_spread_are_learned_whatever_the_units(hypothesis, tmp_path):
    fit = ls.fit("y ~ x + z + g", TRAIN, sigma="~ x + z + g", hypothesis=hypothesis)
    scores = fit.evaluate(TEST)
    assert scores.nll < TEST.true_nll.mean() + 0.25
    assert 0.86 < scores.coverage < 0.94
    assert len(fit.history.held_out) == len(fit.history) > 5

    def moved(table):
        return table.assign(y=1e9 * table.y + 1e13, x=1e3 * table.x + 1.7e12)

    large = ls.fit("y ~ x + z + g", moved(TRAIN), sigma="~ x + z + g", hypothesis=hypothesis)
    assert large.evaluate(moved(TEST)).nll - np.log(1e9) == pytest.approx(scores.nll, abs=0.03)

    assert "no standard errors" in str(fit)
    with pytest.raises(ls.InputError, match="no standard errors"):
        fit.std_errors()
    fit.report(tmp_path / "report.html")
    fit.save(tmp_path / "model.json")
    assert_array_equal(ls.load(tmp_path / "model.json").distribution(TEST).std(), fit.distribution(TEST).std())
    code = "import sys, lossmith as ls; ls.load(sys.argv[1]).predict(dict(x=[0], z=[0], g=['a']))"
    code += "; assert not {'jax', 'lightgbm'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code, tmp_path / "model.json"], check=True)


@pytest.mark.parametrize(
    ("response", "family", "options"),
    [
        ("kind", "categorical", {}),
        ("count", "poisson", {"offset": "I(z/2)"}),
        ("y", "laplace", {}),
        ("time", "lognormal", {"event": "seen"}),
        ("y + other", "multivariate_gaussian", {}),
    ],
)
def test_any_family_beats_its_linear_fit(hypothesis, response, family, options):
    fits = [ls.fit(f"{response} ~ x + g", TRAIN, family, hypothesis=each, **options) for each in (hypothesis, None)]
    assert fits[0].evaluate(TEST).nll < fits[1].evaluate(TEST).nll - 0.15


def test_weights_count_and_a_seed_repeats(hypothesis):
    table = pd.concat([TRAIN.assign(w=3.0), TRAIN.assign(y=TRAIN.y + 4, w=1.0)])
    first, again = (ls.fit("y ~ x + g", table, weights="w", hypothesis=hypothesis, seed=3) for _ in range(2))
    assert np.mean(first.predict(TEST) - TEST.y) == pytest.approx(1, abs=0.2)
    assert_array_equal(first.predict(TEST), again.predict(TEST))


def test_an_ensemble_predicts_the_mixture_of_its_members(tmp_path):
    pytest.importorskip("optax")
    settings = ls.MLP(hidden=16, ensemble=3, epochs=20)
    fit = ls.fit("y ~ x", TRAIN, sigma="~ z", offset="z", hypothesis=settings)
    distribution = fit.distribution(TEST)
    means, spreads = (
        np.array([distribution.parameters[f"{name}[{k}]"] for k in (1, 2, 3)]) for name in ("mu", "sigma")
    )
    assert_allclose(distribution.mean(), means.mean(axis=0), atol=1e-12)
    assert_allclose(distribution.variance(), (spreads**2).mean(axis=0) + means.var(axis=0))
    assert fit.log_likelihood == pytest.approx(-len(TRAIN) * fit.evaluate(TRAIN).nll)
    assert "ensemble of 3" in str(fit)
    fit.save(tmp_path / "model.json")
    assert_array_equal(ls.load(tmp_path / "model.json").predict(TEST), fit.predict(TEST))
    classes = ls.fit("kind ~ x", TRAIN, "categorical", hypothesis=settings).predict(TEST)
    assert_allclose(classes.sum(axis=1), 1)


def test_the_variance_does_not_swallow_a_fast_wave(rng):
    pytest.importorskip("optax")
    x = rng.uniform(0, 6, 1500)
    table = {"x": x, "y": 0.4 * np.sin(2 * np.pi * x) + 0.02 * rng.normal(size=1500)}
    fit = ls.fit("y ~ x", table, sigma="~ x", hypothesis=ls.MLP(), seed=0)
    assert np.abs(fit.predict(table) - 0.4 * np.sin(2 * np.pi * x)).mean() < 0.02


def test_a_jax_function_reaches_the_optimum_of_the_same_linear_model(tmp_path):
    pytest.importorskip("optax")
    own = ls.JaxFunction(lambda w, X: w["a"] + X @ w["b"], {"a": 0.0, "b": np.zeros(2)}, batch_size=2000, epochs=1500)
    fit, exact = (ls.fit("time ~ x + z", TRAIN, "gamma", hypothesis=each) for each in (own, None))
    assert fit.log_likelihood == pytest.approx(exact.log_likelihood, abs=1e-3)
    assert_allclose(fit.predict(TEST), exact.predict(TEST), rtol=1e-3)
    with pytest.raises(ls.InputError, match="cannot be saved"):
        fit.save(tmp_path / "model.json")


def test_compiled_trees_give_the_same_predictions(monkeypatch):
    pytest.importorskip("lightgbm")
    fit = ls.fit("kind ~ x + g", TRAIN, "categorical", hypothesis=ls.Boosting(learning_rate=0.5, patience=3, folds=1))
    found = []
    for compiled in (False, True):
        monkeypatch.setattr(learned, "_is_worth_compiling", lambda _, compiled=compiled: compiled)
        found.append(fit.predict(TEST))
    assert_array_equal(*found)
    assert fit.log_likelihood == pytest.approx(-len(TRAIN) * fit.evaluate(TRAIN).nll)


def nearly_noiseless(rows, seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.uniform(-2, 2, (rows, 3)), columns=list("abc"))
    return table.assign(y=np.exp(table.a) + np.sin(table.b) * table.c / 3 + 0.01 * rng.normal(size=rows))


@pytest.mark.parametrize("kind", ["mlp", "boosting"])
def test_the_spread_suits_the_whole_ensemble_and_not_one_member(kind):
    pytest.importorskip("optax" if kind == "mlp" else "lightgbm")
    settings = (
        ls.MLP((32, 32), ensemble=5, epochs=600) if kind == "mlp" else ls.Boosting(learning_rate=0.3, patience=10)
    )
    fits = [ls.fit("y ~ .", nearly_noiseless(300, seed), sigma="~ .", hypothesis=settings) for seed in (0, 2)]
    assert 0.87 < np.mean([fit.evaluate(nearly_noiseless(500, 1)).coverage for fit in fits]) < 0.94


def test_trees_fit_a_response_without_any_noise():
    pytest.importorskip("lightgbm")
    table = {"x": np.arange(100) % 10, "y": 1.0 * (np.arange(100) % 10 > 4)}
    fit = ls.fit("y ~ x", table, sigma="~ x", hypothesis=ls.Boosting(learning_rate=0.5, patience=5, folds=2))
    assert_allclose(fit.predict(table), table["y"], atol=1e-9)
    assert np.isfinite(fit.log_likelihood)


def test_copies_of_a_row_do_not_shrink_the_spread():
    pytest.importorskip("lightgbm")
    fit = ls.fit("y ~ x + z + g", pd.concat([TRAIN[:150]] * 3), hypothesis=ls.Boosting(learning_rate=0.3, patience=10))
    assert fit.evaluate(TEST).coverage > 0.85


@pytest.mark.parametrize("library", ["lightgbm", "xgboost"])
@pytest.mark.parametrize("unit", [1, 1e9])
def test_the_bare_objective_learns_in_any_units_and_counts_weights(library, unit):
    module = pytest.importorskip(library)
    X, y, weights = np.tile(TRAIN[["x", "z"]], (2, 1)), unit * np.r_[TRAIN.y, TRAIN.y + 4], np.repeat([3.0, 1.0], 2000)
    objective = Objective("gaussian", y, weights)
    if library == "lightgbm":
        settings = {**objective.lightgbm_parameters, "verbosity": -1, "num_leaves": 8, "num_threads": 1}
        data = module.Dataset(X, y, weight=weights)
        scores = module.train(settings, data, 60, feval=objective.lightgbm_metric).predict(X)
    else:
        settings, data = (
            {**objective.xgboost_parameters, "max_depth": 3, "nthread": 1},
            module.DMatrix(X, y, weight=weights),
        )
        scores = module.train(settings, data, 30, obj=objective, custom_metric=objective.xgboost_metric).predict(data)
    mean = objective.distribution(scores).mean()[:2000] / unit
    assert np.mean(mean - TRAIN.y) == pytest.approx(1, abs=0.1)
    assert np.corrcoef(mean, np.sin(2 * TRAIN.x))[0, 1] > 0.9


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ls.MLP(hidden=(0,)), "width"),
        (lambda: ls.MLP(validation=1), "validation"),
        (lambda: ls.Boosting(learning_rate=-1), "learning_rate"),
        (lambda: ls.fit("y ~ x", TRAIN, hypothesis="forest"), "'mlp', 'boosting'"),
        (lambda: ls.fit("y ~ x", TRAIN, hypothesis="mlp", penalty="lasso"), "Leave out penalty"),
        (lambda: ls.fit("y ~ s(x)", TRAIN, hypothesis="boosting"), r"s\(x\)"),
    ],
)
def test_mistaken_settings_are_named(make, message):
    with pytest.raises(ls.InputError, match=message):
        make()
