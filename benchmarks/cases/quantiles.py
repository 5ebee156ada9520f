"""Median regression. Our time includes input checks and standard errors, and that of R's `rq.fit` neither."""

import numpy as np
from harness import Entrant, Race, case, correlated, frame, in_r

import lossmith as ls


def median_race(against):
    X, eta, random = correlated(100_000, 10)
    y, with_ones = eta + random.standard_t(4, size=len(eta)), np.column_stack([np.ones(len(X)), X])

    def loss(coefficients):
        return float(np.abs(y - with_ones @ np.array(list(coefficients))).mean())

    def statsmodels():
        from statsmodels.regression.quantile_regression import QuantReg

        return QuantReg(y, with_ones).fit(0.5).params

    timed, score = "rq.fit(X, d$y, 0.5, 'pfn')", "mean(abs(d$y - X %*% fit$coefficients))"
    peers = {
        "statsmodels": Entrant(statsmodels, loss),
        "R quantreg pfn": in_r(frame(X, y=y), timed, score, ["quantreg"], "X <- cbind(1, as.matrix(d[-11]))"),
    }
    ours = Entrant(lambda: ls.fit_arrays(X, y, "laplace"), lambda fit: loss(fit.coefficients["mu"].values()))
    return Race(ours, {against: peers[against]}, input_bytes=X.nbytes)


@case("median regression, 100k x 10, against R", target=2)
def against_r():
    return median_race("R quantreg pfn")


@case("median regression, 100k x 10, against statsmodels", target=20)
def against_statsmodels():
    return median_race("statsmodels")
