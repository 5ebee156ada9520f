"""Predictive distributions, a typed-in family, and distributions fitted to values alone."""

import numpy as np
import pandas as pd
from harness import Entrant, Race, case, correlated
from scipy import stats

import lossmith as ls

GUMBEL = "-log(sigma) - (y - mu)/sigma - exp(-(y - mu)/sigma)"


def negative_log_likelihood(fit):
    return -fit.log_likelihood


def typed_gumbel():
    return ls.family_from_log_density(GUMBEL, "real", {"mu": "real", "sigma": "positive"})


def prediction_race(family, draw, peer_family, peer_distribution):
    """From a data frame of new rows. The peer is given our spread, so that both predict the same numbers."""
    import statsmodels.api as sm
    import statsmodels.formula.api as smf

    X, eta, random = correlated(1_000_000, 10)
    table = pd.DataFrame(X, columns=[f"x{j}" for j in range(10)]).assign(y=draw(random, eta))
    formula = "y ~ " + " + ".join(table.columns[:-1])
    ours = ls.fit(formula, table[:20_000], family)
    theirs = smf.glm(formula, table[:20_000], family=peer_family(sm.families)).fit(tol=1e-12)
    sigma, with_ones = ours.parameters.get("sigma"), sm.add_constant(X)

    def predict():
        d = ours.distribution(table)
        return d.mean(), d.quantile(0.05), d.quantile(0.95)

    def by_peer(*args, **options):
        mean = np.asarray(theirs.predict(*args, **options))
        d = peer_distribution(mean, sigma)
        return mean, d.ppf(0.05), d.ppf(0.95)

    def score(columns):
        return float(np.abs(columns).mean())

    peers = {
        "statsmodels + scipy.stats": Entrant(lambda: by_peer(table), score),
        "the same, given the design": Entrant(lambda: by_peer(with_ones, transform=False), score),
    }
    return Race(Entrant(predict, score), peers, tolerance=1e-6)


@case("predict mean and two quantiles, Gaussian, 1M x 10", target=2)
def predict_gaussian():
    return prediction_race("gaussian", lambda r, eta: r.normal(eta), lambda f: f.Gaussian(), stats.norm)


@case("predict mean and two quantiles, gamma, 1M x 10", target=2)
def predict_gamma():
    return prediction_race(
        "gamma",
        lambda r, eta: r.gamma(4, np.exp(eta) / 4),
        lambda f: f.Gamma(f.links.Log()),
        lambda mean, sigma: stats.gamma(sigma**-2, scale=mean * sigma**2),
    )


@case("predict mean and two quantiles, Poisson, 1M x 10", target=2)
def predict_poisson():
    return prediction_race(
        "poisson", lambda r, eta: r.poisson(np.exp(1 + eta)), lambda f: f.Poisson(), lambda mean, _: stats.poisson(mean)
    )


@case("typed-in Gumbel beside the built-in, 1M x 10", target=1 / 1.2)
def typed_family():
    X, eta, random = correlated(1_000_000, 10)
    y, typed = eta + random.gumbel(size=len(eta)), typed_gumbel()
    built_in = Entrant(lambda: ls.fit_arrays(X, y, "gumbel"), negative_log_likelihood)
    return Race(Entrant(lambda: ls.fit_arrays(X, y, typed), negative_log_likelihood), {"built-in": built_in})


@case("Student-t fitted to 1M values", target=20)
def student_values():
    y = 3 + 2 * np.random.default_rng(0).standard_t(4, 1_000_000)
    peer = Entrant(lambda: stats.t.fit(y), lambda found: -stats.t.logpdf(y, *found).sum())
    return Race(Entrant(lambda: ls.fit_distribution(y, "student_t"), negative_log_likelihood), {"scipy t.fit": peer})


def mixture_race(y, family, tolerances):
    """Our restarts and standard errors are timed. The peer runs once, and is tried at loose tolerances too."""
    from sklearn.mixture import GaussianMixture

    points = y.reshape(len(y), -1)

    def peer(tol):
        kind = "full" if y.ndim > 1 else "spherical"
        model = GaussianMixture(3, covariance_type=kind, tol=tol, max_iter=1_000, random_state=0)
        return Entrant(lambda: model.fit(points), lambda fitted: -fitted.score(points) * len(y))

    ours = Entrant(lambda: ls.fit_distribution(y, ls.mixture(family, components=3)), negative_log_likelihood)
    return Race(ours, {f"scikit-learn, tol={tol:g}": peer(tol) for tol in tolerances}, same_optimum=False)


@case("Gaussian mixture of 3, 1M values", target=2)
def gaussian_mixture():
    random = np.random.default_rng(0)
    group = random.choice(3, 1_000_000, p=[0.5, 0.3, 0.2])
    return mixture_race(
        random.normal(np.array([0, 4, 9])[group], np.array([1, 0.7, 1.5])[group]), "gaussian", [1e-3, 1e-6]
    )


@case("multivariate Gaussian mixture of 3, 500k x 3", target=2)
def multivariate_mixture():
    random = np.random.default_rng(0)
    group = random.choice(3, 500_000, p=[0.5, 0.3, 0.2])
    centres, loadings = 4 * np.eye(3), np.eye(3) + 0.4 * random.normal(size=(3, 3, 3))
    y = centres[group] + np.einsum("nij,nj->ni", loadings[group], random.normal(size=(len(group), 3)))
    return mixture_race(y, "multivariate_gaussian", [1e-3, 1e-6])
