"""What a fit gives for new rows: means, quantiles, probabilities, draws, scores and intervals."""

import functools
import math

import numpy as np
from harness import Entrant, Race, case, cells, correlated, frame
from scipy import stats

import lossmith as ls

FITTED_ROWS, COLUMNS = 5_000, 10
FORMULA = "y ~ " + " + ".join(f"x{j}" for j in range(COLUMNS))
MIXTURE = ls.mixture("gaussian", components=2)

# A response from the generator, a predictor of its size and one of its spread.
RESPONSES = {
    "gaussian": lambda random, eta, spread: random.normal(eta, spread),
    "student_t": lambda random, eta, spread: eta + spread * random.standard_t(4, len(eta)),
    "skew_normal": lambda random, eta, spread: stats.skewnorm(3, eta, spread).rvs(random_state=random),
    "gamma": lambda random, eta, spread: random.gamma(4 / spread**2, np.exp(eta) * spread**2 / 4),
    "bernoulli": lambda random, eta, spread: 1.0 * (random.logistic(size=len(eta)) < eta),
    "poisson": lambda random, eta, spread: random.poisson(np.exp(1 + eta)),
    "negative_binomial": lambda random, eta, spread: random.poisson(np.exp(1 + eta) * random.gamma(2 / spread, spread)),
    "zero_inflated_poisson": lambda random, eta, spread: (
        random.poisson(np.exp(1 + eta)) * random.binomial(1, 0.7, len(eta))
    ),
    MIXTURE: lambda random, eta, spread: random.normal(eta + 4 * random.binomial(1, 0.3, len(eta))),
}


def fitted_and_new(family, rows, varying_spread=False):
    """The columns and the response of the rows to fit, and those of the new rows."""
    X, eta, random = correlated(FITTED_ROWS + rows, COLUMNS, seed=3)
    y = 1.0 * RESPONSES[family](random, eta, np.exp(0.2 * varying_spread * X[:, 0]))
    return (X[:FITTED_ROWS], y[:FITTED_ROWS]), (X[FITTED_ROWS:], y[FITTED_ROWS:])


def size(values):
    return float(np.abs(values).mean())


def race(ours, peers, tolerance=1e-6, score=size):
    return Race(Entrant(ours, score), {name: Entrant(run, score) for name, run in peers.items()}, tolerance)


def statsmodels_glm(family, X, y):
    import statsmodels.api as sm

    kinds = {"gaussian": sm.families.Gaussian(), "poisson": sm.families.Poisson()}
    kind = kinds.get(family, sm.families.Gamma(sm.families.links.Log()))
    return sm.GLM(y, sm.add_constant(X), kind).fit(tol=1e-12)


def mean_race(family, rows, as_frame):
    from glum import GeneralizedLinearRegressor
    from sklearn import linear_model

    (X, y), (new, _) = fitted_and_new(family, rows)
    X, new = (frame(X), frame(new)) if as_frame else (X, new)
    ours = ls.fit(FORMULA, X.assign(y=y), family) if as_frame else ls.fit_arrays(X, y, family)
    exact = {"solver": "newton-cholesky", "tol": 1e-10}
    if family == "gaussian":
        learned = linear_model.LinearRegression().fit(X, y).predict
    else:
        learned = linear_model.PoissonRegressor(alpha=0, **exact).fit(X, y).predict
    by_glum = GeneralizedLinearRegressor(family=family, alpha=0, gradient_tol=1e-10).fit(X, y)
    peers = {"scikit-learn": lambda: learned(new), "glum": lambda: by_glum.predict(new)}
    return race(lambda: ours.predict(new), peers)


cells("predict: Poisson mean, array")(functools.partial(mean_race, "poisson", as_frame=False))
cells("predict: Poisson mean, pandas")(functools.partial(mean_race, "poisson", as_frame=True))
case("predict one row, array", target=1)(functools.partial(mean_race, "gaussian", 1, as_frame=False))
case("predict one row, pandas", target=1)(functools.partial(mean_race, "gaussian", 1, as_frame=True))


def quantiles_race(family, peer_distribution, rows):
    """The peer is given our spread, so that both predict the same numbers."""
    (X, y), (new, _) = fitted_and_new(family, rows)
    ours, theirs = ls.fit_arrays(X, y, family), statsmodels_glm(family, X, y)
    sigma, design = ours.parameters.get("sigma"), np.column_stack([np.ones(rows), new])

    def predict():
        d = ours.distribution(new)
        return d.mean(), d.quantile(0.05), d.quantile(0.95)

    def by_peer():
        mean = theirs.predict(design)
        law, arguments = peer_distribution(mean, sigma)
        return mean, law.ppf(0.05, *arguments), law.ppf(0.95, *arguments)

    return race(predict, {"statsmodels and SciPy": by_peer})


for name, family, law in [
    ("Gaussian", "gaussian", lambda mean, sigma: (stats.norm, (mean, sigma))),
    ("gamma", "gamma", lambda mean, sigma: (stats.gamma, (sigma**-2, 0, mean * sigma**2))),
    ("Poisson", "poisson", lambda mean, _: (stats.poisson, (mean,))),
]:
    cells(f"predict: mean and two quantiles, {name}")(functools.partial(quantiles_race, family, law))


def predicted(family, rows):
    """The distribution of new rows, whose spread varies too; its parameters; and the new responses."""
    has_sigma = family in ("gaussian", "student_t", "skew_normal", "gamma", "negative_binomial")
    (X, y), (new, observed) = fitted_and_new(family, rows, has_sigma)
    fit = ls.fit(FORMULA, frame(X, y=y), family, **({"sigma": "~ x0 + x1"} if has_sigma else {}))
    d = fit.distribution(frame(new))
    parameters = [values[0] if (values == values[0]).all() else values for values in d.parameters.values()]
    return d, parameters, observed


# SciPy's law and its arguments, from our parameters.
LAWS = {
    "gaussian": lambda mu, sigma: (stats.norm, mu, sigma),
    "student_t": lambda mu, sigma, nu: (stats.t, nu, mu, sigma),
    "skew_normal": lambda mu, sigma, nu: (stats.skewnorm, nu, mu, sigma),
    "gamma": lambda mu, sigma: (stats.gamma, sigma**-2, 0, mu * sigma**2),
    "negative_binomial": lambda mu, sigma: (stats.nbinom, 1 / sigma, 1 / (1 + sigma * mu)),
}


def quantile_race(family, rows):
    d, parameters, _ = predicted(family, rows)
    law, *arguments = LAWS[family](*parameters)
    return race(lambda: d.quantile(0.9), {"SciPy": lambda: law.ppf(0.9, *arguments)})


def cdf_race(family, rows):
    d, parameters, y = predicted(family, rows)
    law, *arguments = LAWS[family](*parameters)
    return race(lambda: d.cdf(y), {"SciPy": lambda: law.cdf(y, *arguments)})


for family in ("gamma", "negative_binomial", "skew_normal"):
    cells(f"quantile: {family}")(functools.partial(quantile_race, family))
for family in ("gaussian", "student_t", "negative_binomial"):
    cells(f"cdf: {family}")(functools.partial(cdf_race, family))


@cells("quantile: zero_inflated_poisson")
def zero_inflated_quantile(rows):
    from statsmodels.distributions import zipoisson

    d, (mu, extra), _ = predicted("zero_inflated_poisson", rows)
    return race(lambda: d.quantile(0.9), {"statsmodels": lambda: zipoisson.ppf(0.9, mu, extra)})


@cells("quantile: Gaussian mixture")
def mixture_quantile(rows):
    d = predicted(MIXTURE, rows)[0]
    return race(lambda: d.quantile(0.9), {})


def sample_race(family, draw, rows):
    d, parameters, _ = predicted(family, rows)
    random = np.random.default_rng(0)
    # Draws agree only as samples of one law do.
    return race(lambda: d.sample(seed=random), {"NumPy": lambda: draw(random, *parameters)}, 10 / math.sqrt(rows))


for family, draw in {
    "gaussian": lambda random, mu, sigma: random.normal(mu, sigma),
    "gamma": lambda random, mu, sigma: random.gamma(sigma**-2, mu * sigma**2),
    "negative_binomial": lambda random, mu, sigma: random.negative_binomial(1 / sigma, 1 / (1 + sigma * mu)),
}.items():
    cells(f"sample: {family}")(functools.partial(sample_race, family, draw))


def crps_race(family, score, rows):
    import scoringrules

    d, parameters, y = predicted(family, rows)
    return race(lambda: d.crps(y), {"scoringrules": lambda: score(scoringrules, y, *parameters)})


def mixture_crps(rules, y, first, first_sd, second, second_sd, odds):
    means, sds = np.column_stack([first, second]), np.broadcast_to([first_sd, second_sd], (len(y), 2))
    return rules.crps_mixnorm(y, means, sds, np.broadcast_to(np.array([1, odds]) / (1 + odds), means.shape))


for family, score in {
    "gaussian": lambda rules, y, mu, sigma: rules.crps_normal(y, mu, sigma),
    "student_t": lambda rules, y, mu, sigma, nu: rules.crps_t(y, nu, mu, sigma),
    "gamma": lambda rules, y, mu, sigma: rules.crps_gamma(y, sigma**-2, scale=mu * sigma**2),
    "poisson": lambda rules, y, mu: rules.crps_poisson(y, mu),
    "negative_binomial": lambda rules, y, mu, sigma: rules.crps_negbinom(y, 1 / sigma, mu=mu),
    MIXTURE: mixture_crps,
}.items():
    name = "Gaussian mixture" if family is MIXTURE else family
    cells(f"CRPS: {name}")(functools.partial(crps_race, family, score))


@cells("interval: Gaussian")
def gaussian_interval(rows):
    import statsmodels.api as sm

    (X, y), (new, _) = fitted_and_new("gaussian", rows)
    ours, theirs, design = ls.fit_arrays(X, y), sm.OLS(y, sm.add_constant(X)).fit(), sm.add_constant(new)
    peers = {"statsmodels": lambda: theirs.get_prediction(design).conf_int(obs=True, alpha=0.1)}
    return race(lambda: ours.interval(new, level=0.9), peers)


@cells("interval: negative_binomial")
def count_interval(rows):
    (X, y), (new, _) = fitted_and_new("negative_binomial", rows)
    fit = ls.fit_arrays(X, y, "negative_binomial")
    return race(lambda: fit.interval(new, level=0.9), {})
