"""The whole default comparison, against the time that a peer takes over two fits of one family."""

import contextlib
import functools

import numpy as np
import scipy.stats
from harness import SIZES, Entrant, Race, case, cells, correlated, frame

import lossmith as ls

RESPONSES = {
    "real numbers": lambda random, eta, noise: eta + noise,
    "positive amounts": lambda random, eta, noise: random.gamma(4, np.exp(eta) / 4),
    "counts": lambda random, eta, noise: random.negative_binomial(2, 2 / (2 + np.exp(1 + eta))),
}


def comparison_race(kind, rows, with_peer):
    X, eta, random = correlated(rows, 10)
    noise = np.exp(0.2 * X[:, 0] - 0.1 * X[:, 1]) * random.standard_t(5, len(X))
    table = frame(X, y=RESPONSES[kind](random, eta, noise))

    def ondil_twice(rows=None):
        from ondil import distributions, estimators, links

        for _ in range(2):
            student_t, equation = distributions.StudentT(tail_link=links.Log()), dict.fromkeys(range(3), "all")
            model = estimators.OnlineDistributionalRegression(student_t, equation=equation, method="ols")
            model.fit(X[:rows], (eta + noise)[:rows])
        return model

    def ondil_score(model):
        mu, sigma, nu = model.predict_distribution_parameters(X).T
        return -float(scipy.stats.t(nu, mu, sigma).logpdf(eta + noise).mean())

    ours = Entrant(lambda: ls.compare("y ~ .", table), lambda ranking: -ranking.best.log_likelihood / len(X))
    if not with_peer:
        return Race(ours, {})
    # Both compile on their first call, which takes so long that the harness would time no other.
    ours.run()
    with contextlib.suppress(ImportError):
        ondil_twice(2_000)
    # The peer is a yardstick of time. It always fits the Student-t response, so only there do the scores compare.
    tolerance = 1e-3 if kind == "real numbers" else np.inf
    return Race(ours, {"two ondil Student-t fits": Entrant(ondil_twice, ondil_score)}, tolerance, same_optimum=False)


for kind in RESPONSES:
    case(f"compare: {kind}, 100k x 10", 1)(functools.partial(comparison_race, kind, 100_000, True))
cells("compare: real numbers", SIZES[:2])(functools.partial(comparison_race, "real numbers", with_peer=False))
