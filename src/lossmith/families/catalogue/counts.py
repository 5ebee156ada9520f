"""Families for counts."""

from lossmith.families.family import Known, declare, parameter
from lossmith.families.modifiers.zeros import WithZeros

ALIASES = {
    "zip": "zero_inflated_poisson",
    "zinb": "zero_inflated_negative_binomial",
    "nb": "negative_binomial",
    "negbin": "negative_binomial",
    "pig": "poisson_inverse_gaussian",
}

_TRIALS = (Known("trials", "count"),)
_CHOOSE = "lgamma(trials + 1) - lgamma(y + 1) - lgamma(trials - y + 1)"
_OVERDISPERSION = "max((sd**2 - mean)/mean**2, 1/(10*mean))"

poisson = declare(
    "poisson",
    "y*log(mu) - mu - lgamma(y + 1)",
    "count",
    parameter("mu", "positive", "mean"),
    about="Counts of independent events; the variance equals the mean.",
    mean="mu",
    variance="mu",
    cdf="gamma_sf(y + 1, mu)",
    log_cdf="log_gamma_sf(y + 1, mu)",
    log_sf="log_gamma_cdf(y + 1, mu)",
)

negative_binomial = declare(
    "negative_binomial",
    "lgamma(y + size) - lgamma(size) - lgamma(y + 1) + y*log(sigma*mu) - (y + size)*log(1 + sigma*mu)",
    "count",
    parameter("mu", "positive", "mean"),
    parameter("sigma", "positive", _OVERDISPERSION),
    let={"size": "1/sigma"},
    about="Counts more spread out than Poisson's; the variance is mu + sigma mu^2.",
    mean="mu",
    variance="mu + sigma*mu**2",
    # Both branches are computed, and the first is slow unless it is given 0.
    cdf="where(sigma*mu < 0.001, beta_sf(y + 1, size, where(sigma*mu < 0.001, mu/(size + mu), 0)), "
    "beta_cdf(size, y + 1, size/(size + mu)))",
    log_cdf="log_beta_cdf(size, y + 1, 1/(sigma*mu))",
    log_sf="log_beta_cdf(y + 1, size, sigma*mu)",
)

geometric = declare(
    "geometric",
    "y*log(mu) - (y + 1)*log(1 + mu)",
    "count",
    parameter("mu", "positive", "mean"),
    about="Failures before the first success, with mean mu.",
    mean="mu",
    variance="mu*(1 + mu)",
    log_cdf="log1mexp(-(y + 1)*log(1 + 1/mu))",
    log_sf="-(y + 1)*log(1 + 1/mu)",
)

binomial = declare(
    "binomial",
    f"{_CHOOSE} + y*log(mu) + (trials - y)*log(1 - mu)",
    "count",
    parameter("mu", "unit", "mean/average(trials)"),
    known=_TRIALS,
    about="Successes in a known number of `trials`, each with probability mu.",
    mean="trials*mu",
    variance="trials*mu*(1 - mu)",
    cdf="where(y < trials, beta_cdf(trials - y, y + 1, 1 - mu), 1)",
    log_cdf="where(y < trials, log_beta_cdf(trials - y, y + 1, (1 - mu)/mu), 0)",
    log_sf="where(y < trials, log_beta_cdf(y + 1, trials - y, mu/(1 - mu)), -inf)",
    highest="trials",
)

beta_binomial = declare(
    "beta_binomial",
    f"{_CHOOSE} + log_rising(a, y) + log_rising(b, trials - y) - log_rising(1/sigma, trials)",
    "count",
    parameter("mu", "unit", "mean/average(trials)"),
    parameter("sigma", "positive", "0.2"),
    known=_TRIALS,
    let={"a": "mu/sigma", "b": "(1 - mu)/sigma"},
    about="Successes in known `trials` whose probability varies from row to row around mu.",
    mean="trials*mu",
    variance="trials*mu*(1 - mu)*(1 + trials*sigma)/(1 + sigma)",
    highest="trials",
)

poisson_inverse_gaussian = declare(
    "poisson_inverse_gaussian",
    "y*log(mu) - y*log(1 + 2*sigma*mu)/2 - 2*mu/(1 + root) - lgamma(y + 1) + bessel_series(max(y - 1, 0), root/sigma)",
    "count",
    parameter("mu", "positive", "mean"),
    parameter("sigma", "positive", _OVERDISPERSION),
    let={"root": "sqrt(1 + 2*sigma*mu)"},
    about="Counts with the negative binomial's variance and a longer tail.",
    mean="mu",
    variance="mu + sigma*mu**2",
)

zero_inflated_poisson = WithZeros(poisson, hurdle=False)
zero_inflated_negative_binomial = WithZeros(negative_binomial, hurdle=False)
hurdle_poisson = WithZeros(poisson, hurdle=True)
hurdle_negative_binomial = WithZeros(negative_binomial, hurdle=True)
