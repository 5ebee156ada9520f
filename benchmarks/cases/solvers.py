"""Mini-batch descent and nonlinear curves. Our time includes input checks and standard errors."""

import numpy as np
import scipy.optimize
import scipy.special
from harness import Entrant, Race, case, correlated

import lossmith as ls


def first_coefficients(fit):
    return np.array([*fit.coefficients["mu"].values()])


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
