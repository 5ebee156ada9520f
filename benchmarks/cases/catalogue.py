"""A regression on five columns for every family and modifier. Our time includes input checks and standard errors.

Every score is the mean negative log-likelihood. A peer that stops a little short counts all the same.
"""

import functools
from dataclasses import dataclass

import numpy as np
from family_sweep import true_predictors
from harness import Entrant, Race, case, cells, correlated, frame, in_r

import lossmith as ls
from lossmith.families.likelihood import Likelihood
from lossmith.families.registry import family_named, registered_families

IN_CORE = {"gaussian", "bernoulli", "poisson", "gamma", "categorical"}
TERMS = " + ".join(f"x{k}" for k in range(5))
QUANTILE = 0.9


@dataclass
class Sample:
    family: object
    X: np.ndarray
    y: np.ndarray
    options: dict

    def fit(self):
        fit = ls.fit_arrays(self.X, self.y, self.family, **self.options)
        fit.std_errors()
        return fit

    def race(self, *peers):
        ours = Entrant(self.fit, lambda fit: -fit.log_likelihood / len(self.y))
        entrants = dict(peer(self) for peer in peers)
        return Race(ours, entrants, tolerance=1e-6, same_optimum=False)

    @functools.cached_property
    def design(self):
        return np.column_stack([np.ones(len(self.X)), self.X])

    @functools.cached_property
    def shapes(self):
        return self.fit().parameters

    def score_at(self, coefficients):
        """For a peer that fits mu alone, with our values of the other parameters."""
        family, options = family_named(self.family), dict(self.options)
        predictor = self.design @ coefficients + options.pop("offset", 0)
        mu, weights = Likelihood.usual(family).links[0].to_parameter(predictor), options.pop("weights", 1)
        return float(np.mean(weights * ls.nll(family, self.y, mu=mu, **self.shapes | options)))

    def in_r(self, timed, score, *packages, setup=""):
        columns = {name: values for name, values in self.options.items() if np.ndim(values)}
        return in_r(frame(self.X, y=self.y, **columns), timed, score, packages, setup)


def drawn(name, rows):
    """Rows from the family itself, with a slope on its first parameter."""
    family = family_named(name)
    X, eta, random = correlated(rows, 5)
    options = {known.name: 1.0 * random.integers(1, 30, rows) for known in family.known}
    classes = tuple(range(len(family.classes))) if family.support == "classes" else None
    predictors = true_predictors(family, eta, random)
    y = ls.Distribution(Likelihood.usual(family), predictors, tuple(options.values()), rows, classes).sample(
        seed=random
    )
    return Sample(name, X, y, options | ({"quantile": QUANTILE} if name == "asymmetric_laplace" else {}))


def by_log_likelihood(name, call, package):
    return lambda s: (f"R {name}", s.in_r(call, "-as.numeric(logLik(fit)) / nrow(d)", package))


def gamlss(family, response="y", more=""):
    call = f"gamlss({response} ~ {TERMS}, family = {family}, data = d, trace = FALSE, n.cyc = 200{more})"
    return by_log_likelihood("gamlss", call, "gamlss")


def survreg(law, response="y"):
    return by_log_likelihood("survreg", f"survreg(Surv({response}) ~ {TERMS}, d, dist = '{law}')", "survival")


def mgcv(formula, family):
    return by_log_likelihood("mgcv", f"gam({formula}, family = {family}, data = d, method = 'ML')", "mgcv")


def quantreg(s):
    q, method = s.options.get("quantile", 0.5), "br" if len(s.y) < 5_000 else "pfn"
    # Its default errors for many rows fit two more quantiles, and those by a kernel are its quickest sandwich.
    call = f"f <- rq(y ~ {TERMS}, {q}, d, method = '{method}'); summary(f, se = 'ker'); f"
    score = f"{{ r <- d$y - X %*% coef(fit); 1 + log(mean(r * ({q} - (r < 0))) / {q * (1 - q)}) }}"
    return f"R quantreg {method}", s.in_r(call, score, "quantreg", setup="X <- cbind(1, as.matrix(d[1:5]))")


def statsmodels(build, method="newton", **options):
    def peer(s):
        def run():
            import statsmodels.api as sm

            fit = build(sm, s).fit(method=method, maxiter=500, disp=False, **options)
            return fit, fit.bse

        return f"statsmodels {method}", Entrant(run, lambda found: -found[0].llf / len(s.y))

    return peer


def for_mu(name, coefficients):
    return lambda s: (name, Entrant(lambda: coefficients(s), s.score_at))


def glum(family, link="log"):
    def coefficients(s):
        from glum import GeneralizedLinearRegressor

        trials, given = s.options.get("trials"), s.options.get
        y, weights = (s.y, given("weights")) if trials is None else (s.y / trials, trials)
        model = GeneralizedLinearRegressor(family=family, link=link, alpha=0)
        model.fit(s.X, y, sample_weight=weights, offset=given("offset"))
        return np.append(model.intercept_, model.coef_)

    return for_mu("glum", coefficients)


def scikit_learn(regressor, **options):
    def coefficients(s):
        from sklearn import linear_model

        model = getattr(linear_model, regressor)(alpha=0, **options).fit(s.X, s.y)
        return np.append(model.intercept_, model.coef_)

    return for_mu("scikit-learn", coefficients)


def least_squares_on_logs(s):
    import statsmodels.api as sm

    fit = sm.OLS(np.log(s.y), s.design, hasconst=True).fit(method="qr")
    return fit.params + 0 * fit.bse


def huber_by_reweighting(s):
    import statsmodels.api as sm

    return sm.RLM(s.y, s.design).fit().params


def several_least_squares(s):
    def run():
        from sklearn.linear_model import Ridge

        return np.cov((s.y - Ridge(alpha=0, solver="cholesky").fit(s.X, s.y).predict(s.X)).T, bias=True)

    return "scikit-learn", Entrant(run, lambda covariance: np.linalg.slogdet(2 * np.pi * np.e * covariance)[1] / 2)


def above_zero(build, method):
    """A hurdle with a constant probability of zero is a model of the other rows."""

    def peer(s):
        above = s.y > 0
        name, entrant = statsmodels(build, method)(Sample(s.family, s.X[above], s.y[above], {}))
        shares = np.array([above.mean(), 1 - above.mean()])
        return name, Entrant(entrant.run, lambda found: shares[0] * entrant.score(found) - shares @ np.log(shares))

    return peer


def beta_model(sm, s):
    from statsmodels.othermod.betareg import BetaModel

    return BetaModel(s.y, s.design)


def negative_binomial(kind):
    return lambda sm, s: sm.NegativeBinomial(s.y, s.design, loglike_method=kind, check_rank=False)


def truncated_poisson(sm, s):
    return sm.TruncatedLFPoisson(s.y, s.design, check_rank=False)


def truncated_negative_binomial(sm, s):
    return sm.TruncatedLFNegativeBinomialP(s.y, s.design, check_rank=False)


NEWTON = {"solver": "newton-cholesky", "tol": 1e-5}
PEERS = {
    "asymmetric_laplace": [quantreg],
    "beta": [statsmodels(beta_model)],
    "beta_binomial": [gamlss("BB", "cbind(y, trials - y)")],
    "binomial": [glum("binomial", "logit")],
    "box_cox_normal": [gamlss("BCCG")],
    "box_cox_t": [gamlss("BCT")],
    "cauchy": [gamlss("TF", more=", nu.start = 1, nu.fix = TRUE")],
    "exponential": [scikit_learn("GammaRegressor", **NEWTON), glum("gamma")],
    "generalized_gamma": [gamlss("GG")],
    "generalized_normal": [gamlss("PE2")],
    "geometric": [statsmodels(negative_binomial("geometric")), glum("negative.binomial(1)")],
    "gev": [mgcv(f"list(y ~ {TERMS}, ~ 1, ~ 1)", "gevlss")],
    "gumbel": [survreg("extreme", "-y")],
    "huber": [scikit_learn("HuberRegressor"), for_mu("statsmodels", huber_by_reweighting)],
    "hurdle_negative_binomial": [above_zero(truncated_negative_binomial, "bfgs")],
    "hurdle_poisson": [above_zero(truncated_poisson, "bfgs")],
    "inverse_gaussian": [scikit_learn("TweedieRegressor", power=3, link="log", **NEWTON), glum("inverse.gaussian")],
    "laplace": [quantreg],
    "log_logistic": [survreg("loglogistic")],
    "logistic": [survreg("logistic")],
    "lognormal": [for_mu("statsmodels", least_squares_on_logs)],
    "multivariate_gaussian": [several_least_squares],
    "negative_binomial": [statsmodels(negative_binomial("nb2"), method) for method in ("newton", "bfgs")],
    "ordinal": [by_log_likelihood("polr", f"polr(factor(y) ~ {TERMS}, d, Hess = TRUE)", "MASS")],
    "poisson_inverse_gaussian": [gamlss("PIG")],
    "sinh_arcsinh": [gamlss("SHASHo")],
    "skew_normal": [gamlss("SN1")],
    "skew_t": [gamlss("ST2")],
    "student_t": [gamlss("TF")],
    "tweedie": [mgcv(f"y ~ {TERMS}", "tw")],
    "weibull": [survreg("weibull")],
    "zero_inflated_negative_binomial": [
        statsmodels(lambda sm, s: sm.ZeroInflatedNegativeBinomialP(s.y, s.design), "bfgs")
    ],
    "zero_inflated_poisson": [statsmodels(lambda sm, s: sm.ZeroInflatedPoisson(s.y, s.design), "bfgs")],
}


def family_race(name, rows):
    return drawn(name, rows).race(*PEERS.get(name, ()))


for family in registered_families():
    if family.name not in IN_CORE:
        cells(f"family: {family.name}")(functools.partial(family_race, family.name))


def right_censored(name, rows):
    s = drawn(name, rows)
    limit = np.random.default_rng(1).permutation(np.maximum(s.y, np.quantile(s.y, 0.6)))
    return Sample(name, s.X, np.minimum(s.y, limit), {"event": 1.0 * (s.y <= limit)})


@cells("modifier: right-censored Weibull")
def censored_weibull(rows):
    return right_censored("weibull", rows).race(survreg("weibull", "y, event"))


@cells("modifier: right-censored gamma")
def censored_gamma(rows):
    return right_censored("gamma", rows).race()


@cells("modifier: Gaussian censored below")
def tobit(rows):
    s = drawn("gaussian", rows)
    limit = float(np.quantile(s.y, 0.3))
    peer = survreg("gaussian", "y, y > min(y), type = 'left'")
    return Sample("gaussian", s.X, np.maximum(s.y, limit), {"censor_below": limit}).race(peer)


@cells("modifier: interval-censored lognormal")
def intervals(rows):
    s = drawn("lognormal", rows)
    lower = 2 ** np.floor(np.log2(s.y))
    return Sample("lognormal", s.X, lower, {"upper": 2 * lower}).race(
        survreg("lognormal", "y, upper, type = 'interval2'")
    )


@cells("modifier: truncated Poisson")
def truncated(rows):
    s = drawn("poisson", 4 * rows)
    seen = np.flatnonzero(s.y > 0)[:rows]
    return Sample("poisson", s.X[seen], s.y[seen], {"truncate_below": 0}).race(statsmodels(truncated_poisson, "bfgs"))


@cells("modifier: hurdle gamma")
def hurdle_gamma(rows):
    return drawn("hurdle_gamma", rows).race(gamlss("ZAGA"))


@cells("modifier: Poisson with weights and an offset")
def weights_and_offset(rows):
    X, eta, random = correlated(rows, 5)
    options = {"weights": 1.0 * random.integers(1, 5, rows), "offset": np.log(random.uniform(0.1, 1, rows))}
    return Sample("poisson", X, random.poisson(np.exp(eta + options["offset"])), options).race(glum("poisson"))


@cells("modifier: mixture of two Gaussian regressions")
def two_regressions(rows):
    X, eta, random = correlated(rows, 5)
    y = np.where(random.random(rows) < 0.6, random.normal(eta, 0.5), random.normal(3 - eta, 1))
    return Sample(ls.mixture("gaussian", components=2), X, y, {}).race()


def from_formula(table, response, family, **options):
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
    return Race(
        from_formula(table, "y", "negative_binomial", sigma=f"~ {terms}"), {"R gamlss": peer}, input_bytes=X.nbytes
    )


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
    return Race(from_formula(frame(X, y=y), "y", "negative_binomial"), peers, input_bytes=X.nbytes)


@case("censored Weibull, 200k x 10", target=10)
def ten_column_weibull(rows=200_000):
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
    return Race(from_formula(table, "time", "weibull", event="died"), peers, input_bytes=X.nbytes)
