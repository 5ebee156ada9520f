"""Ridge and lasso against glum and scikit-learn, scored by the penalised loss that all of them minimise."""

import numpy as np
from harness import Entrant, Race, case, cells, correlated
from sklearn import linear_model

import lossmith as ls

COLUMNS = 30


def sparse_truth(rows, columns):
    """Correlated columns, and a predictor in a tenth of them."""
    X, _, random = correlated(rows, columns)
    return X, X[:, : columns // 10] @ random.normal(0, 0.3, columns // 10), random


def logistic_loss(X, y, intercept, slopes):
    return np.mean(np.logaddexp(0, (1 - 2 * y) * (intercept + X @ slopes)))


def squared_loss(X, y, intercept, slopes):
    return np.mean((y - intercept - X @ slopes) ** 2) / 2


def glum(**options):
    from glum import GeneralizedLinearRegressor

    return GeneralizedLinearRegressor(**options)


def race(X, y, family, penalty, score, peers, tolerance=1e-6):
    """`score` takes an intercept and slopes, and each of the `peers` makes an estimator."""

    def ours(fit):
        values = np.array([*fit.coefficients["mu"].values()])
        return float(score(values[0], values[1:]))

    def theirs(model):
        return float(score(np.ravel(model.intercept_)[0], np.ravel(model.coef_)))

    entrants = {name: Entrant(lambda make=make: make().fit(X, y), theirs) for name, make in peers.items()}
    return Race(Entrant(lambda: ls.fit_arrays(X, y, family, penalty=penalty), ours), entrants, tolerance)


@cells("penalties: ridge, logistic")
def ridge(rows):
    X, eta, random = sparse_truth(rows, COLUMNS)
    y, strength = 1.0 * (eta + random.logistic(size=rows) > 0), 0.01
    peers = {
        f"scikit-learn {solver}": lambda solver=solver: linear_model.LogisticRegression(
            C=1 / (rows * strength), solver=solver
        )
        for solver in ("lbfgs", "newton-cholesky")
    }

    def score(intercept, slopes):
        return logistic_loss(X, y, intercept, slopes) + strength * slopes @ slopes / 2

    return race(X, y, "bernoulli", ls.Ridge(strength, standardize=False), score, peers)


@cells("penalties: lasso of one strength, logistic")
def logistic_lasso(rows):
    X, eta, random = sparse_truth(rows, COLUMNS)
    y, strength = 1.0 * (eta + random.logistic(size=rows) > 0), 0.5 / np.sqrt(rows)

    def score(intercept, slopes):
        return logistic_loss(X, y, intercept, slopes) + strength * np.abs(slopes).sum()

    peers = {"glum": lambda: glum(family="binomial", l1_ratio=1, alpha=strength)}
    return race(X, y, "bernoulli", ls.Lasso(strength, standardize=False), score, peers)


@cells("penalties: lasso of one strength, Gaussian")
def gaussian_lasso(rows):
    X, eta, random = sparse_truth(rows, COLUMNS)
    y, strength = eta + random.normal(size=rows), 1 / np.sqrt(rows)

    def score(intercept, slopes):
        return squared_loss(X, y, intercept, slopes) + strength * np.abs(slopes).sum()

    peers = {
        "scikit-learn": lambda: linear_model.Lasso(strength, precompute=True),
        "glum": lambda: glum(l1_ratio=1, alpha=strength),
    }
    return race(X, y, "gaussian", ls.Lasso(strength, standardize=False), score, peers)


@cells("penalties: cross-validated lasso, Gaussian")
def validated_lasso(rows):
    """The folds differ, so the score is the loss of new rows."""
    X, eta, random = sparse_truth(rows + 20_000, COLUMNS)
    y = eta + random.normal(size=len(X))

    def score(intercept, slopes):
        return squared_loss(X[rows:], y[rows:], intercept, slopes)

    peers = {"scikit-learn LassoCV": lambda: linear_model.LassoCV(eps=1e-4, cv=5, precompute=True)}
    return race(X[:rows], y[:rows], "gaussian", ls.Lasso(standardize=False), score, peers, 1e-3 + 10 / rows)


@case("penalties: logistic lasso path of 100 steps, 100k x 200", target=2)
def lasso_path():
    X, eta, random = sparse_truth(100_000, 200)
    y = 1.0 * (eta + random.logistic(size=len(X)) > 0)
    strengths = np.abs((y - y.mean()) @ X).max() / len(y) * np.geomspace(1, 1e-4, 100)

    def mean_objective(intercepts, slopes):
        losses = [logistic_loss(X, y, a, b) for a, b in zip(intercepts, slopes, strict=True)]
        return float(np.mean(losses + strengths * np.abs(slopes).sum(axis=1)))

    def ours():
        penalty = ls.Lasso(strengths, standardize=False, choose="bic")
        return ls.fit_arrays(X, y, "bernoulli", penalty=penalty).coefficient_path().to_numpy()

    by_columns = np.asfortranarray(X)
    peer = Entrant(
        lambda: glum(family="binomial", l1_ratio=1, alpha_search=True, alpha=list(strengths)).fit(by_columns, y),
        lambda model: mean_objective(model.intercept_path_, model.coef_path_),
    )
    ran = Entrant(ours, lambda path: mean_objective(path[:, 0], path[:, 1:]))
    return Race(ran, {"glum": peer}, tolerance=1e-4, input_bytes=X.nbytes)
