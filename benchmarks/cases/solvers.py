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
