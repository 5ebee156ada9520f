"""How sure a fit is, and whether the data support it: standard errors, scores and the report."""

import functools
import tempfile
from pathlib import Path

import numpy as np
from cases.predictions import FORMULA, RESPONSES, fitted_and_new, race
from harness import cells, correlated, frame
from scipy import stats

import lossmith as ls


def sandwich_race(clustered, rows):
    """Each has fitted already. A cluster has about 25 rows, which lie anywhere."""
    import statsmodels.api as sm
    from glum import GeneralizedLinearRegressor
    from statsmodels.stats import sandwich_covariance

    X, eta, random = correlated(rows, 10, seed=4)
    y, groups = RESPONSES["negative_binomial"](random, eta, np.ones(rows)), random.integers(rows // 25, size=rows)
    ours, cluster = ls.fit_arrays(X, y, "poisson"), groups if clustered else None
    start = list(ours.coefficients["mu"].values())
    by_statsmodels = sm.Poisson(y, sm.add_constant(X), check_rank=False).fit(start, disp=False)
    by_glum = GeneralizedLinearRegressor(family="poisson", alpha=0, gradient_tol=1e-8).fit(X, y)

    def statsmodels():
        if clustered:
            return np.sqrt(sandwich_covariance.cov_cluster(by_statsmodels, groups).diagonal())
        return np.sqrt(sandwich_covariance.cov_white_simple(by_statsmodels).diagonal())

    peers = {"statsmodels": statsmodels, "glum": lambda: by_glum.std_errors(X, y, robust=True, clusters=cluster)}
    return race(lambda: list(ours.std_errors("HC1", cluster=cluster)["mu"].values()), peers, 1e-4)


cells("standard errors: robust, Poisson")(functools.partial(sandwich_race, False))
cells("standard errors: by cluster, Poisson")(functools.partial(sandwich_race, True))


@cells("evaluate: gamma")
def evaluation(rows):
    """The peer is the script that gives the same five scores from the same coefficients."""
    import scoringrules

    (X, y), (new, observed) = fitted_and_new("gamma", rows)
    fit = ls.fit_arrays(X, y, "gamma")
    (intercept, *slopes), shape = fit.coefficients["mu"].values(), fit.parameters["sigma"] ** -2

    def ours():
        scores = fit.evaluate(new, observed)
        return scores.nll, scores.crps, scores.coverage, scores.rmse, scores.mae

    def by_hand():
        mean = np.exp(intercept + new @ slopes)
        scale, errors = mean / shape, np.abs(observed - mean)
        nll = -stats.gamma.logpdf(observed, shape, scale=scale).mean()
        lower, upper = np.outer(stats.gamma.ppf([0.05, 0.95], shape), scale)
        crps = scoringrules.crps_gamma(observed, shape, scale=scale).mean()
        return nll, crps, np.mean((lower <= observed) & (observed <= upper)), np.sqrt(np.mean(errors**2)), errors.mean()

    return race(ours, {"SciPy and scoringrules": by_hand})


@cells("report: gamma")
def report(rows):
    X, y = fitted_and_new("gamma", rows)[1]
    fit = ls.fit(FORMULA, frame(X, y=y), "gamma")

    def write():
        with tempfile.TemporaryDirectory() as folder:
            fit.report(path := Path(folder, "report.html"))
            return path.stat().st_size

    return race(write, {})
