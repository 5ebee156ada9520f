"""How often intervals hold the truth, in a seeded simulation.

    python benchmarks/interval_coverage.py [--replicates 2000] [FAMILY ...]

Each replicate draws a new design of one normal column, one uniform and one of two levels. Coefficient intervals
(95%, n = 200) are scored against the true coefficients of mu. Prediction intervals (90%, n = 30) are scored by
the true probability that they hold, at new rows drawn like the others. The exit status is 1 if any figure is out
of range. A fit that fails counts as a miss.
"""

import argparse
import sys
import warnings

import numpy as np
from scipy import stats

import lossmith as ls

FORMULA = "y ~ a + b + c"
COEFFICIENTS = np.array([1.5, 0.4, -0.3, 0.5])
COEFFICIENT_RANGE, PREDICTION_RANGE = (0.93, 0.97), (0.88, 0.92)

# The true distribution of the response for a predictor, written with SciPy alone.
TRUTHS = {
    "gaussian": lambda eta: stats.norm(eta, 2),
    "gamma": lambda eta: stats.gamma(3, scale=np.exp(eta) / 3),
    "student_t": lambda eta: stats.t(4, eta, 2),
    "negative_binomial": lambda eta: stats.nbinom(2, 2 / (2 + np.exp(eta))),
    "laplace": lambda eta: stats.laplace(eta, 2),
}


def draw(family, rows, random):
    table = {"a": random.normal(size=rows), "b": random.uniform(-2, 2, rows), "c": random.integers(2, size=rows)}
    truth = TRUTHS[family](COEFFICIENTS[0] + np.column_stack(list(table.values())) @ COEFFICIENTS[1:])
    return {**table, "y": truth.rvs(random_state=random)}, truth


def coefficients_held(family, random):
    intervals = ls.fit(FORMULA, draw(family, 200, random)[0], family).coefficient_intervals(0.95)
    lower, upper = np.transpose(list(intervals["mu"].values()))
    return (lower <= COEFFICIENTS) & (upper >= COEFFICIENTS)


def responses_held(family, random):
    fit, (new, truth) = ls.fit(FORMULA, draw(family, 30, random)[0], family), draw(family, 50, random)
    lower, upper = fit.interval(new, level=0.9)
    quantiles = fit.distribution(new).quantile([0.05, 0.95]).T
    step = fit.family.domain.discrete
    return [np.mean(truth.cdf(high) - truth.cdf(low - step)) for low, high in ((lower, upper), quantiles)]


def simulate(held, family, replicates):
    """The mean of what `held` returns, and the number of fits that failed."""
    random, results = np.random.default_rng(list(TRUTHS).index(family)), []
    for _ in range(replicates):
        try:
            results.append(held(family, random))
        except ls.ConvergenceError:
            continue
    return np.sum(results, axis=0) / replicates, replicates - len(results)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", default=list(TRUTHS))
    parser.add_argument("--replicates", type=int, default=2000)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", ls.LossmithWarning)
    # A probability varies far less than a hit or a miss does.
    fewer = max(arguments.replicates // 5, 1)
    print(f"{arguments.replicates:,} replicates for the coefficients, {fewer:,} for a new y\n")
    print(
        "| Family | 95% of each coefficient, n = 200 | 90% of a new y, n = 30 | Fitted quantiles alone | Failed fits |"
    )
    print("| --- | --- | --- | --- | --- |")
    within = True
    for family in arguments.families:
        coefficients, failed = simulate(coefficients_held, family, arguments.replicates)
        (responses, plain), more_failed = simulate(responses_held, family, fewer)
        within &= COEFFICIENT_RANGE[0] <= coefficients.min() and coefficients.max() <= COEFFICIENT_RANGE[1]
        within &= PREDICTION_RANGE[0] <= responses <= PREDICTION_RANGE[1]
        each = ", ".join(f"{share:.1%}" for share in coefficients)
        print(f"| {family} | {each} | {responses:.1%} | {plain:.1%} | {failed + more_failed} |", flush=True)
    return 0 if within else 1


if __name__ == "__main__":
    sys.exit(main())
