"""The scikit-learn classes beside scikit-learn's own linear models, on skewed columns and rows sorted by response."""

import functools

import numpy as np
import scipy.special
from harness import Entrant, Race, case, cells, correlated, frame

KINDS = ("gaussian", "poisson", "two classes", "five classes")


@functools.lru_cache(maxsize=1)
def rows_of(kind, rows):
    X, eta, random = correlated(rows, 10, seed=1)
    X[:, 0] = np.exp(X[:, 0] / 2)
    y = {
        "gaussian": lambda: eta + random.normal(size=rows),
        "poisson": lambda: random.poisson(np.exp(eta)),
        "two classes": lambda: 1 * (random.random(rows) < scipy.special.expit(eta - 2)),
        "five classes": lambda: (X[:, 1:6] / 2 + random.gumbel(size=(rows, 5))).argmax(axis=1),
    }[kind]()
    order = np.argsort(y, kind="stable")
    return X[order], y[order]


def estimators(kind):
    """Ours, and scikit-learn's by name."""
    from sklearn.linear_model import LinearRegression, LogisticRegression, PoissonRegressor, Ridge

    from lossmith.sklearn import Classifier, Regressor

    if kind == "gaussian":
        return Regressor(), {"LinearRegression": LinearRegression(), "Ridge, Cholesky": Ridge(0, solver="cholesky")}
    solvers = ("lbfgs", "newton-cholesky")
    if kind == "poisson":
        return Regressor(kind), {f"scikit-learn {name}": PoissonRegressor(alpha=0, solver=name) for name in solvers}
    return Classifier(), {f"scikit-learn {name}": LogisticRegression(C=np.inf, solver=name) for name in solvers}


def fitting(kind, rows):
    (X, y), (ours, peers) = rows_of(kind, rows), estimators(kind)

    def loss(model):
        if "classes" in kind:
            return -np.log(model.predict_proba(X)[np.arange(rows), y]).mean()
        mean = model.predict(X)
        return np.mean((y - mean) ** 2 if kind == "gaussian" else mean - y * np.log(mean))

    def entrant(model):
        return Entrant(lambda: model.fit(X, y), loss)

    return Race(entrant(ours), {name: entrant(peer) for name, peer in peers.items()}, tolerance=1e-6)


def predicting(kind, method, form, rows):
    (X, y), (ours, peers) = rows_of(kind, 2_000), estimators(kind)
    new = form(np.resize(X, (rows, X.shape[1])))

    def entrant(model):
        predict = getattr(model.fit(form(X), y), method)
        return Entrant(lambda: predict(new), lambda found: 1 + np.mean(found**2))

    return Race(entrant(ours), {"scikit-learn": entrant([*peers.values()][-1])}, tolerance=1e-3)


for kind in KINDS:
    cells(f"scikit-learn classes: fit, {kind}")(functools.partial(fitting, kind))
for kind, method, form in [
    ("gaussian", "predict", np.asarray),
    ("gaussian", "predict", frame),
    ("poisson", "predict", np.asarray),
    ("two classes", "predict", np.asarray),
    ("two classes", "predict_proba", np.asarray),
    ("five classes", "predict_proba", np.asarray),
]:
    name = f"scikit-learn classes: {method}, {kind}" + ", from a data frame" * (form is frame)
    cells(name)(functools.partial(predicting, kind, method, form))
    case(f"{name}, one row", 1)(functools.partial(predicting, kind, method, form, 1))
