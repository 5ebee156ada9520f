"""Generalised linear models and distributional regression. Our time includes input checks and standard errors."""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
import time

import numpy as np
import pandas as pd
import scipy.special
import scipy.stats
from harness import Entrant, Race, case, correlated

import lossmith as ls

RESPONSES = {
    "bernoulli": lambda eta, random: 1.0 * (random.random(len(eta)) < scipy.special.expit(eta)),
    "poisson": lambda eta, random: 1.0 * random.poisson(np.exp(eta)),
    "gamma": lambda eta, random: random.gamma(2, np.exp(eta) / 2),
    "gaussian": lambda eta, random: eta + random.normal(size=len(eta)),
}
LOSSES = {
    "bernoulli": lambda y, eta: np.logaddexp(0, eta) - y * eta,
    "poisson": lambda y, eta: np.exp(eta) - y * eta + scipy.special.gammaln(y + 1),
    "gamma": lambda y, eta: y * np.exp(-eta) + eta,
    "gaussian": lambda y, eta: (y - eta) ** 2,
}
# Within this, relative, of our loss a peer has the same optimum: a tenth of a standard error or so at 1M rows.
SAME_OPTIMUM = 1e-8


def with_errors(fit):
    fit.std_errors()
    return fit


def scikit_learn(family, X, y, solver):
    from sklearn import linear_model as lm

    if family == "gaussian":
        model = lm.Ridge(alpha=0, solver=solver)
    elif family == "bernoulli":
        model = lm.LogisticRegression(C=np.inf, solver=solver, tol=1e-5, max_iter=1000)
    else:
        regressor = lm.PoissonRegressor if family == "poisson" else lm.GammaRegressor
        model = regressor(alpha=0, solver=solver, tol=1e-5, max_iter=1000)
    model.fit(X, y)
    return np.append(model.intercept_, model.coef_)


def glum(family, X, y):
    from glum import GeneralizedLinearRegressor

    name = {"bernoulli": "binomial", "gaussian": "normal"}.get(family, family)
    return GeneralizedLinearRegressor(family=name, alpha=0, drop_first=True).fit(X, y)


def statsmodels(family, X, y):
    import statsmodels.api as sm

    if family == "gamma":
        return sm.GLM(y, X, sm.families.Gamma(sm.families.links.Log()), hasconst=True).fit().params
    if family == "gaussian":
        return sm.OLS(y, X, hasconst=True).fit(method="qr").params
    return (sm.Logit if family == "bernoulli" else sm.Poisson)(y, X, check_rank=False).fit(disp=False).params


def glm_race(family, rows, columns, order="C"):
    X, eta, random = correlated(rows, columns)
    X, y = np.asarray(X, order=order), RESPONSES[family](eta, random)
    with_constant = np.column_stack([np.ones(rows), X])

    def score(values):
        return float(LOSSES[family](y, with_constant @ np.array(list(values))).mean())

    peers = {
        f"scikit-learn {solver}": Entrant(functools.partial(scikit_learn, family, X, y, solver), score)
        for solver in (["cholesky"] if family == "gaussian" else ["newton-cholesky", "lbfgs"])
    }
    peers["glum"] = Entrant(lambda: glum(family, X, y), lambda m: score(np.append(m.intercept_, m.coef_)))
    peers["statsmodels"] = Entrant(lambda: statsmodels(family, with_constant, y), score)
    ours = Entrant(lambda: with_errors(ls.fit_arrays(X, y, family)), lambda f: score(f.coefficients["mu"].values()))
    return Race(ours, peers, SAME_OPTIMUM, input_bytes=X.nbytes, remarks=[floor(X)])


def floor(X):
    times = []
    for _ in range(3):
        start = time.perf_counter()
        X @ np.ones(X.shape[1]), X.T @ X
        times.append(time.perf_counter() - start)
    return f"one read of X and one X'X by BLAS: {min(times) * 1e3:,.1f} ms"


for family, title in [("bernoulli", "logistic"), ("poisson", "Poisson"), ("gamma", "gamma")]:
    case(f"core: {title}, 1M x 50", 5)(functools.partial(glm_race, family, 1_000_000, 50))
    case(f"core: {title}, 2M x 10", 5)(functools.partial(glm_race, family, 2_000_000, 10))
case("core: least squares, 1M x 50", 2.5)(functools.partial(glm_race, "gaussian", 1_000_000, 50))
case("core: logistic, 200k x 200", 2.5)(functools.partial(glm_race, "bernoulli", 200_000, 200))
case("core: logistic, Fortran order, 1M x 50", 5)(functools.partial(glm_race, "bernoulli", 1_000_000, 50, "F"))
case("core: logistic, 20k x 10", 2)(functools.partial(glm_race, "bernoulli", 20_000, 10))
case("core: logistic, 500 x 5", 1)(functools.partial(glm_race, "bernoulli", 500, 5))


@case("core: logistic from a formula, 500 x 5", 2)
def small_formula():
    import statsmodels.formula.api as smf

    X, eta, random = correlated(500, 5)
    table = pd.DataFrame(X, columns=list("abcde")).assign(y=RESPONSES["bernoulli"](eta, random))
    formula = "y ~ a + b + c + d + e"
    ours = Entrant(lambda: with_errors(ls.fit(formula, table, "bernoulli")), lambda fit: -fit.log_likelihood)
    return Race(ours, {"statsmodels": Entrant(lambda: smf.logit(formula, table).fit(disp=False), lambda r: -r.llf)})


@case("core: Poisson from a frame, 700k rows, 289 levels", 5)
def frame_with_factors():
    X, eta, random = correlated(700_000, 6)
    table = pd.DataFrame(X, columns=list("abcdef"))
    for levels in (5, 20, 64, 200):
        codes = random.choice(levels, len(table), p=random.dirichlet(np.full(levels, 2.0)))
        eta += 0.2 * random.normal(size=levels)[codes]
        table[f"g{levels}"] = pd.Categorical.from_codes(codes, [f"level {k:03}" for k in range(levels)])
    y = RESPONSES["poisson"](eta - 1, random)
    whole = table.assign(y=y)

    def score(model):
        return float(LOSSES["poisson"](y, np.log(model.predict(table))).mean())

    ours = Entrant(lambda: with_errors(ls.fit("y ~ .", whole, "poisson")), score)
    peers = {"glum": Entrant(lambda: glum("poisson", table, y), score)}
    return Race(ours, peers, same_optimum=False, input_bytes=int(table.memory_usage().sum()))


@case("core: 10 classes, 200k x 30", 3)
def classes():
    from sklearn.linear_model import LogisticRegression

    X, _, random = correlated(200_000, 30)
    y = np.argmax(X @ random.normal(size=(30, 10)) / 6 + random.gumbel(size=(len(X), 10)), axis=1)

    def score(probabilities):
        return float(-np.log(probabilities[np.arange(len(y)), y]).mean())

    def peer(solver):
        model = LogisticRegression(C=np.inf, solver=solver, tol=1e-5, max_iter=1000)
        return Entrant(lambda: model.fit(X, y), lambda fitted: score(fitted.predict_proba(X)))

    ours = Entrant(lambda: with_errors(ls.fit_arrays(X, y, "categorical")), lambda fit: score(fit.predict(X)))
    return Race(ours, {f"scikit-learn {s}": peer(s) for s in ("newton-cholesky", "lbfgs")})


def distributional_race(family):
    X, eta, random = correlated(100_000, 10)
    scale, degrees = np.exp(0.2 * X[:, 0] - 0.1 * X[:, 1]), np.exp(1.8 + 0.2 * X[:, 2])
    y = eta + scale * (random.normal(size=len(X)) if family == "gaussian" else random.standard_t(degrees))
    options = {"sigma": X} if family == "gaussian" else {"sigma": X, "nu": X}

    def ondil(rows=None):
        from ondil import distributions, estimators, links

        distribution = distributions.Normal() if family == "gaussian" else distributions.StudentT(tail_link=links.Log())
        equation = dict.fromkeys(range(distribution.n_params), "all")
        return estimators.OnlineDistributionalRegression(distribution, equation=equation, method="ols").fit(
            X[:rows], y[:rows]
        )

    def ondil_score(model):
        mu, sigma, *nu = model.predict_distribution_parameters(X).T
        return -float((scipy.stats.t(*nu, mu, sigma) if nu else scipy.stats.norm(mu, sigma)).logpdf(y).mean())

    ours = Entrant(lambda: with_errors(ls.fit_arrays(X, y, family, **options)), lambda f: -f.log_likelihood / len(y))
    with contextlib.suppress(ImportError):
        ondil(2_000)  # it compiles on first use
    # ondil stops a little short by default; it is counted all the same.
    return Race(ours, {"ondil": Entrant(ondil, ondil_score)}, same_optimum=False, input_bytes=X.nbytes)


case("core: Gaussian on mu and sigma, 100k x 10", 10)(functools.partial(distributional_race, "gaussian"))
case("core: Student-t on all three, 100k x 10", 25)(functools.partial(distributional_race, "student_t"))

PROCESS = """
import sys
import numpy as np
X, y = (np.load(f"{sys.argv[1]}/{name}.npy") for name in "Xy")
"""
OUR_PROCESS = """
import lossmith as ls
fit = ls.fit_arrays(X, y, "bernoulli")
fit.std_errors()
print(fit.coefficients["mu"]["x0"])
"""
PEER_PROCESS = """
from sklearn.linear_model import LogisticRegression
print(LogisticRegression(C=np.inf, solver=sys.argv[2], tol=1e-5).fit(X, y).coef_[0, 0])
"""


@case("core: whole process, logistic, 1M x 50", 1)
def whole_process():
    X, eta, random = correlated(1_000_000, 50)
    folder = tempfile.TemporaryDirectory()
    np.save(f"{folder.name}/X.npy", X)
    np.save(f"{folder.name}/y.npy", RESPONSES["bernoulli"](eta, random))

    def run(code, *arguments):
        caches = {"LOSSMITH_CACHE": f"{folder.name}/kernels", "NUMBA_CACHE_DIR": f"{folder.name}/numba"}
        command = [sys.executable, "-c", PROCESS + code, folder.name, *arguments]
        return subprocess.run(command, env=os.environ | caches, capture_output=True, check=True).stdout

    start = time.perf_counter()
    run(OUR_PROCESS)
    first = f"the first-ever process, with an empty cache: {(time.perf_counter() - start) * 1e3:,.0f} ms"
    peers = {
        f"scikit-learn {solver}": Entrant(functools.partial(run, PEER_PROCESS, solver), float)
        for solver in ("newton-cholesky", "lbfgs")
    }
    return Race(Entrant(lambda: run(OUR_PROCESS), float), peers, tolerance=1e-2, remarks=[first])
