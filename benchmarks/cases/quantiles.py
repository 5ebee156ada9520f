"""Median and quantile regression. Our time includes input checks and standard errors."""

import numpy as np
import pandas as pd
from harness import Entrant, Race, case, correlated, in_r

import lossmith as ls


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
    ours = Entrant(
        lambda: ls.fit_arrays(X, y, **family), lambda fit: pinball(np.array([*fit.coefficients["mu"].values()]))
    )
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
