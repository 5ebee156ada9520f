"""A typed-in family, and distributions fitted to values alone."""

import numpy as np
from harness import Entrant, Race, case, correlated
from scipy import stats

import lossmith as ls

GUMBEL = "-log(sigma) - (y - mu)/sigma - exp(-(y - mu)/sigma)"


def negative_log_likelihood(fit):
    return -fit.log_likelihood


def typed_gumbel():
    return ls.family_from_log_density(GUMBEL, "real", {"mu": "real", "sigma": "positive"})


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
