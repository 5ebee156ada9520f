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
from harness import Entrant, Race, case, cells, correlated, frame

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


def plain_race(family, rows, columns=10):
    X, eta, random = correlated(rows, columns)
    return glm_race(family, X, RESPONSES[family](eta, random))


def glm_race(family, X, y):
    with_constant = np.column_stack([np.ones(len(X)), X])

    def score(values):
        return float(LOSSES[family](y, with_constant @ np.array(list(values))).mean())

    peers = {
        f"scikit-learn {solver}": Entrant(functools.partial(scikit_learn, family, X, y, solver), score)
        for solver in (["cholesky"] if family == "gaussian" else ["newton-cholesky", "lbfgs"])
    }
    peers["glum"] = Entrant(lambda: glum(family, X, y), lambda m: score(np.append(m.intercept_, m.coef_)))
    if X.size <= 10**7:  # beyond that it is far behind the others
        peers["statsmodels"] = Entrant(lambda: statsmodels(family, with_constant, y), score)
    ours = Entrant(lambda: with_errors(ls.fit_arrays(X, y, family)), lambda f: score(f.coefficients["mu"].values()))
    return Race(ours, peers, SAME_OPTIMUM, input_bytes=X.nbytes, remarks=[floor(X)] if X.size > 10**7 else [])


def floor(X):
    times = []
    for _ in range(3):
        start = time.perf_counter()
        X @ np.ones(X.shape[1]), X.T @ X
        times.append(time.perf_counter() - start)
    return f"one read of X and one X'X by BLAS: {min(times) * 1e3:,.1f} ms"


for family, title in [("bernoulli", "logistic"), ("poisson", "Poisson"), ("gamma", "gamma")]:
    case(f"core: {title}, 1M x 50", 8)(functools.partial(plain_race, family, 1_000_000, 50))
    case(f"core: {title}, 2M x 10", 8)(functools.partial(plain_race, family, 2_000_000))
    cells(f"arrays: {title}")(functools.partial(plain_race, family))
cells("arrays: least squares")(functools.partial(plain_race, "gaussian"))
case("core: least squares, 1M x 50", 2.5)(functools.partial(plain_race, "gaussian", 1_000_000, 50))
case("core: logistic, 200k x 200", 2.5)(functools.partial(plain_race, "bernoulli", 200_000, 200))
case("core: logistic, 500 x 5", 1)(functools.partial(plain_race, "bernoulli", 500, 5))


@cells("awkward: logistic, rows sorted by the response")
def sorted_rows(rows):
    X, eta, random = correlated(rows, 10, seed=1)
    y = RESPONSES["bernoulli"](eta, random)
    order = np.lexsort([X[:, 0], y])
    return glm_race("bernoulli", X[order], y[order])


@cells("awkward: logistic, rare events")
def rare_events(rows):
    X, eta, random = correlated(rows, 10, seed=2)
    return glm_race("bernoulli", X, RESPONSES["bernoulli"](eta + np.log(max(5e-4, 40 / rows)), random))


@cells("awkward: Poisson, skewed columns")
def skewed_columns(rows):
    X, _, random = correlated(rows, 10, seed=3)
    X = np.exp(1.2 * X)
    eta = np.tanh(X / 30) @ random.normal(scale=0.5, size=10)
    return glm_race("poisson", X * 10.0 ** random.integers(-2, 4, size=10), RESPONSES["poisson"](eta, random))


@cells("awkward: logistic, nearly collinear columns")
def nearly_collinear(rows):
    X, eta, random = correlated(rows, 10, seed=4)
    X[:, 9] = X[:, 0] + X[:, 1] + 1e-4 * X[:, 9]
    X[:, 8] += 2000
    return glm_race("bernoulli", X, RESPONSES["bernoulli"](eta, random))


@cells("awkward: logistic, Fortran order")
def fortran_order(rows):
    X, eta, random = correlated(rows, 10, seed=5)
    return glm_race("bernoulli", np.asfortranarray(X), RESPONSES["bernoulli"](eta, random))


@cells("awkward: Poisson, a text factor of 5,000 levels (50 in 500 rows)")
def many_levels(rows):
    X, eta, random = correlated(rows, 5, seed=6)
    levels = 5_000 if rows > 5_000 else 50
    codes = random.permutation(np.arange(rows) % levels)
    y = RESPONSES["poisson"](2 + eta + 0.3 * random.normal(size=levels)[codes], random)
    table = frame(X, place=pd.Series([f"place {k}" for k in range(levels)]).to_numpy()[codes])
    whole, typed = table.assign(y=y), table.astype({"place": "category"})

    def score(mean):
        return float(LOSSES["poisson"](y, np.log(mean)).mean())

    def by_scikit_learn(solver):
        from sklearn import compose, linear_model, pipeline, preprocessing

        encoder = compose.make_column_transformer((preprocessing.OneHotEncoder(), ["place"]), remainder="passthrough")
        model = linear_model.PoissonRegressor(alpha=0, solver=solver, tol=1e-7, max_iter=5000)
        return pipeline.make_pipeline(encoder, model).fit(table, y)

    ours = Entrant(lambda: with_errors(ls.fit("y ~ .", whole, "poisson")), lambda fit: score(fit.predict(table)))
    peers = {
        "glum": Entrant(
            lambda: glum("poisson", table.astype({"place": "category"}), y), lambda m: score(m.predict(typed))
        ),
        "scikit-learn lbfgs": Entrant(lambda: by_scikit_learn("lbfgs"), lambda model: score(model.predict(table))),
    }
    return Race(ours, peers, 1e-7)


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


def classes_race(classes, columns, rows):
    from sklearn.linear_model import LogisticRegression

    X, _, random = correlated(rows, columns)
    y = np.argmax(X @ random.normal(size=(columns, classes)) / 6 + random.gumbel(size=(rows, classes)), axis=1)

    def score(probabilities):
        return float(-np.log(probabilities[np.arange(len(y)), y]).mean())

    def peer(solver):
        model = LogisticRegression(C=np.inf, solver=solver, tol=1e-5, max_iter=1000)
        return Entrant(lambda: model.fit(X, y), lambda fitted: score(fitted.predict_proba(X)))

    ours = Entrant(lambda: with_errors(ls.fit_arrays(X, y, "categorical")), lambda fit: score(fit.predict(X)))
    return Race(ours, {f"scikit-learn {s}": peer(s) for s in ("newton-cholesky", "lbfgs")})


case("core: 10 classes, 200k x 30", 3)(functools.partial(classes_race, 10, 30, 200_000))
cells("arrays: four classes")(functools.partial(classes_race, 4, 10))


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
