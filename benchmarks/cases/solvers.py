"""Kinked losses, mini-batch descent and nonlinear curves. Our time includes input checks and standard errors."""

import numpy as np
import pandas as pd
import scipy.optimize
import scipy.special
from harness import Entrant, Race, case, correlated, in_r

import lossmith as ls


def first_coefficients(fit):
    return np.array([*fit.coefficients["mu"].values()])


def quantile_race(quantile, only):
    X, eta, random = correlated(100_000, 10)
    y = eta + random.standard_t(4, size=len(eta))
    family = {"family": "laplace"} if quantile == 0.5 else {"family": "asymmetric_laplace", "quantile": quantile}

    def pinball(coefficients):
        residuals = y - coefficients[0] - X @ coefficients[1:]
        return float(np.mean(residuals * (quantile - (residuals < 0))))

    def statsmodels():
        from statsmodels.regression.quantile_regression import QuantReg

        return QuantReg(y, with_ones).fit(quantile).params

    with_ones, table = np.column_stack([np.ones(len(y)), X]), pd.DataFrame(X).add_prefix("x").assign(y=y)
    peers = {"statsmodels": Entrant(statsmodels, pinball)}
    for method in ("pfn", "fn"):
        # The design is made once, outside the runs that count.
        timed = f"if (!exists('X')) X <<- cbind(1, as.matrix(d[-11])); rq.fit(X, d$y, {quantile}, '{method}')"
        score = f"{{ r <- d$y - X %*% fit$coefficients; mean(r * ({quantile} - (r < 0))) }}"
        peers[f"R quantreg {method}"] = in_r(table, timed, score, ["quantreg"])
    ours = Entrant(lambda: ls.fit_arrays(X, y, **family), lambda fit: pinball(first_coefficients(fit)))
    return Race(ours, {name: peer for name, peer in peers.items() if only in name}, input_bytes=X.nbytes)


@case("median regression, 100k x 10, against R", target=2)
def median_against_r():
    return quantile_race(0.5, "quantreg")


@case("median regression, 100k x 10, against statsmodels", target=20)
def median_against_statsmodels():
    return quantile_race(0.5, "statsmodels")


@case("90% quantile regression, 100k x 10", target=2)
def upper_quantile():
    return quantile_race(0.9, "")


@case("mini-batch logistic, 1M x 50", target=2)
def mini_batches():
    from sklearn.linear_model import SGDClassifier

    X, eta, random = correlated(1_000_000, 50)
    y = 1.0 * (random.random(len(eta)) < scipy.special.expit(eta))

    def loss(coefficients):
        predictor = coefficients[0] + X @ coefficients[1:]
        return float(np.mean(np.logaddexp(0, predictor) - y * predictor))

    def peer(**options):
        def run():
            model = SGDClassifier("log_loss", random_state=0, **options).fit(X, y)
            return np.append(model.intercept_, model.coef_)

        return Entrant(run, loss)

    solver = ls.GradientDescent(learning_rate=0.5, batch_size=8_192, epochs=1)
    ours = Entrant(
        lambda: ls.fit_arrays(X, y, family="bernoulli", solver=solver), lambda fit: loss(first_coefficients(fit))
    )
    one_epoch = {
        "max_iter": 1,
        "tol": None,
        "average": True,
        "learning_rate": "constant",
        "eta0": 0.003,
        "penalty": None,
    }
    peers = {"SGDClassifier": peer(), "SGDClassifier, 1 averaged epoch": peer(**one_epoch)}
    return Race(ours, peers, same_optimum=False, input_bytes=X.nbytes)


@case("four-parameter curve, 1M rows", target=3)
def four_parameter_curve():
    random = np.random.default_rng(0)
    dose = random.lognormal(0, 1.5, size=1_000_000)
    start = {"bottom": 0.0, "top": 8.0, "half": 1.0, "hill": 1.0}

    def curve(x, bottom, top, half, hill):
        return bottom + (top - bottom) / (1 + (half / x) ** hill)

    def jacobian(x, bottom, top, half, hill):
        logs = np.log(half / x)
        share = 1 / (1 + np.exp(hill * logs))
        slope = (bottom - top) * share * (1 - share)
        return np.array([1 - share, share, slope * (hill / half), slope * logs]).T

    def squares(values):
        return float(np.mean((y - curve(dose, *values)) ** 2))

    def peer(jac):
        return Entrant(lambda: scipy.optimize.curve_fit(curve, dose, y, [*start.values()], jac=jac)[0], squares)

    y = curve(dose, 1, 10, 2, 1.4) + 0.5 * random.normal(size=len(dose))
    formula = "y ~ bottom + (top - bottom) / (1 + (half / dose)**hill)"
    ours = Entrant(
        lambda: ls.fit_curve(formula, {"dose": dose, "y": y}, start=start), lambda fit: squares(first_coefficients(fit))
    )
    return Race(ours, {"curve_fit": peer(None), "curve_fit, Jacobian by hand": peer(jacobian)}, tolerance=1e-9)
