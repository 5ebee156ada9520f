"""Smooths and group effects against mgcv, at equal held-out loss, and a lasso path against glum."""

import numpy as np
import pandas as pd
from harness import Entrant, PeerMissing, Race, case, correlated, in_r

import lossmith as ls

HELD_OUT = 20_000
# In R the held-out rows come first in the table.
TRAIN, TEST = f"d[-(1:{HELD_OUT}), ]", f"d[1:{HELD_OUT}, ]"


def uniform_columns(rows):
    random = np.random.default_rng(0)
    return pd.DataFrame(random.uniform(size=(HELD_OUT + rows, 4)), columns=list("abcd")), random


def race_in_r(table, formula, options, peers):
    train, test = table[HELD_OUT:], table[:HELD_OUT]
    ours = Entrant(lambda: ls.fit(formula, train, **options), lambda fit: fit.evaluate(test).nll)
    return Race(ours, peers, tolerance=2e-3, same_optimum=False, input_bytes=int(train.memory_usage().sum()))


@case("smooths: two each on mu and sigma, 100k rows", target=10)
def location_and_scale():
    d, random = uniform_columns(100_000)
    spread = np.exp(0.5 * np.sin(3 * d.c) + 0.8 * (d.d - 0.5) ** 2)
    d["y"] = np.sin(2 * np.pi * d.a) + np.exp(2 * d.b) / 3 + spread * random.normal(size=len(d))
    formulas = "list(y ~ s(a, bs = 'cr') + s(b, bs = 'cr'), ~ s(c, bs = 'cr') + s(d, bs = 'cr'))"
    call = f"gam({formulas}, gaulss(), {TRAIN}, optimizer = 'efs')"  # several times faster than its default
    score = f"{{ p <- predict(fit, {TEST}, type = 'response'); -mean(dnorm({TEST}$y, p[, 1], 1 / p[, 2], TRUE)) }}"
    peers = {"mgcv gaulss": in_r(d, call, score, ["mgcv"])}
    return race_in_r(d, "y ~ s(a) + s(b)", {"sigma": "~ s(c) + s(d)"}, peers)


def bam(table, terms):
    call = f"bam(y ~ {terms}, data = {TRAIN}, discrete = TRUE, nthreads = parallel::detectCores())"
    score = f"-mean(dnorm({TEST}$y, predict(fit, {TEST}), sqrt(fit$sig2), TRUE))"
    return {"mgcv bam discrete": in_r(table, call, score, ["mgcv"])}


@case("smooths: four on mu, 100k rows", target=2)
def four_on_the_mean():
    d, random = uniform_columns(100_000)
    d["y"] = np.sin(2 * np.pi * d.a) + np.exp(2 * d.b) / 3 + 4 * (d.c - 0.5) ** 2 + random.normal(size=len(d))
    peers = bam(d, " + ".join(f's({name}, bs = "cr")' for name in "abcd"))
    return race_in_r(d, "y ~ s(a) + s(b) + s(c) + s(d)", {}, peers)


@case("smooths: two, and 10,000 groups, 1M rows")
def many_groups():
    """No peer: mgcv keeps a dense square of the groups. The figure of interest is the memory."""
    d, random = uniform_columns(1_000_000)
    d["group"] = random.integers(10_000, size=len(d))
    d["y"] = np.sin(2 * np.pi * d.a) + d.b**2 + random.normal(size=10_000)[d.group] + random.normal(size=len(d))
    return race_in_r(d, "y ~ s(a) + s(b) + re(group)", {}, {})


@case("lasso: logistic path of 100 steps, 100k x 200", target=2)
def lasso_path():
    X, _, random = correlated(100_000, 200)
    y = 1.0 * (X[:, :20] @ random.normal(0, 0.3, 20) + random.logistic(size=len(X)) > 0)
    strengths = np.abs((y - y.mean()) @ X).max() / len(y) * np.geomspace(1, 1e-4, 100)

    def mean_objective(intercepts, slopes):
        losses = [np.mean(np.logaddexp(0, (1 - 2 * y) * (a + X @ b))) for a, b in zip(intercepts, slopes, strict=True)]
        return float(np.mean(losses + strengths * np.abs(slopes).sum(axis=1)))

    def ours():
        penalty = ls.Lasso(strengths, standardize=False, choose="bic")
        return ls.fit_arrays(X, y, "bernoulli", penalty=penalty).coefficient_path().to_numpy()

    by_columns = np.asfortranarray(X)

    def glum():
        try:
            from glum import GeneralizedLinearRegressor
        except ImportError:
            raise PeerMissing("no glum") from None
        model = GeneralizedLinearRegressor(family="binomial", l1_ratio=1, alpha_search=True, alpha=list(strengths))
        return model.fit(by_columns, y)

    peers = {"glum": Entrant(glum, lambda model: mean_objective(model.intercept_path_, model.coef_path_))}
    ran = Entrant(ours, lambda path: mean_objective(path[:, 0], path[:, 1:]))
    return Race(ran, peers, tolerance=1e-4, input_bytes=X.nbytes)
