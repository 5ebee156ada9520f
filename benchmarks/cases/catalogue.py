"""Counts and censored lifetimes. Our time includes input checks and standard errors."""

import numpy as np
from harness import Entrant, Race, case, correlated, frame, in_r

import lossmith as ls


def ours(table, response, family, **options):
    terms = " + ".join(name for name in table if name.startswith("x"))

    def run():
        fit = ls.fit(f"{response} ~ {terms}", table, family, **options)
        fit.std_errors()
        return fit

    return Entrant(run, lambda fit: -fit.log_likelihood / len(table))


def counts(rows, varying):
    X, eta, random = correlated(rows, 10)
    size = np.exp(0.7 - varying * X @ random.normal(scale=0.1, size=10))
    return X, random.negative_binomial(size, size / (size + np.exp(1 + eta)))


@case("negative binomial, 100k x 10, on mu and sigma", target=50)
def both_parameters(rows=100_000):
    X, y = counts(rows, varying=True)
    table, terms = frame(X, y=y), " + ".join(f"x{k}" for k in range(10))
    call = f"gamlss(y ~ {terms}, sigma.formula = ~ {terms}, family = NBI, data = d, trace = FALSE)"
    peer = in_r(table, call, "-as.numeric(logLik(fit)) / nrow(d)", ["gamlss"])
    return Race(ours(table, "y", "negative_binomial", sigma=f"~ {terms}"), {"R gamlss": peer}, input_bytes=X.nbytes)


@case("negative binomial, 100k x 10, constant sigma", target=5)
def constant_dispersion(rows=100_000):
    X, y = counts(rows, varying=False)
    with_constant = np.column_stack([np.ones(rows), X])

    def statsmodels(method):
        def run():
            import statsmodels.api as sm

            return sm.NegativeBinomial(y, with_constant, check_rank=False).fit(method=method, maxiter=200, disp=False)

        return Entrant(run, lambda fit: -fit.llf / rows)

    peers = {f"statsmodels {method}": statsmodels(method) for method in ("newton", "bfgs", "lbfgs")}
    return Race(ours(frame(X, y=y), "y", "negative_binomial"), peers, input_bytes=X.nbytes)


@case("censored Weibull, 200k x 10", target=10)
def censored_weibull(rows=200_000):
    X, eta, random = correlated(rows, 10)
    life, limit = np.exp(eta) * random.weibull(1.5, rows), random.exponential(2.5, rows)
    table = frame(X, time=np.minimum(life, limit), died=life <= limit)

    def lifelines():
        from lifelines import WeibullAFTFitter

        return WeibullAFTFitter().fit(table, "time", "died")

    call = "survreg(Surv(time, died) ~ ., data = d)"
    peers = {
        "lifelines": Entrant(lifelines, lambda fit: -fit.log_likelihood_ / rows),
        "R survreg": in_r(table, call, "-fit$loglik[2] / nrow(d)", ["survival"]),
    }
    return Race(ours(table, "time", "weibull", event="died"), peers, input_bytes=X.nbytes)
