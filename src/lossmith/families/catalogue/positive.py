"""Families for positive amounts and lifetimes."""

from lossmith.families.family import declare, parameter

ALIASES = {"log_normal": "lognormal", "loglogistic": "log_logistic", "fisk": "log_logistic", "wald": "inverse_gaussian"}

_MEAN_LOG = "average(log(y))"
_SD_LOG = f"sqrt(average((log(y) - {_MEAN_LOG})**2))"

gamma = declare(
    "gamma",
    "shape*(log(y/mu) - y/mu + 1) + shape*log(shape) - shape - lgamma(shape) - log(y)",
    "positive",
    parameter("mu", "positive", "mean"),
    parameter("sigma", "positive", "sd/mean"),
    let={"shape": "1/sigma**2"},
    about="Positive amounts whose spread grows in proportion to their mean.",
    mean="mu",
    variance="(sigma*mu)**2",
    cdf="gamma_cdf(shape, shape*y/mu)",
    log_cdf="log_gamma_cdf(shape, shape*y/mu)",
    log_sf="log_gamma_sf(shape, shape*y/mu)",
    quantile="mu*gamma_quantile(shape, probability)/shape",
)

exponential = declare(
    "exponential",
    "-log(mu) - y/mu",
    "positive",
    parameter("mu", "positive", "mean"),
    about="Waiting times under a constant hazard.",
    mean="mu",
    variance="mu**2",
    log_cdf="log1mexp(-y/mu)",
    log_sf="-y/mu",
    quantile="-mu*log(1 - probability)",
)

lognormal = declare(
    "lognormal",
    "-log(2*pi)/2 - log(sigma) - log(y) - z**2/2",
    "positive",
    parameter("mu", "real", _MEAN_LOG),
    parameter("sigma", "positive", _SD_LOG),
    let={"z": "(log(y) - mu)/sigma"},
    about="Positive amounts whose logarithm is Gaussian, with mean mu and standard deviation sigma.",
    mean="exp(mu + sigma**2/2)",
    variance="expm1(sigma**2)*exp(2*mu + sigma**2)",
    cdf="normal_cdf(z)",
    log_cdf="log_normal_cdf(z)",
    log_sf="log_normal_cdf(-z)",
    quantile="exp(mu + sigma*normal_quantile(probability))",
)

weibull = declare(
    "weibull",
    "log(sigma) - log(y) + w - exp(w)",
    "positive",
    parameter("mu", "positive", f"exp({_MEAN_LOG} + 0.45*{_SD_LOG})"),
    parameter("sigma", "positive", f"1.28/{_SD_LOG}"),
    let={"w": "sigma*(log(y) - log(mu))"},
    about="Lifetimes with scale mu, whose hazard rises (sigma > 1) or falls (sigma < 1) with age.",
    mean="mu*gamma(1 + 1/sigma)",
    variance="(mu*gamma(1 + 1/sigma))**2*expm1(lgamma(1 + 2/sigma) - 2*lgamma(1 + 1/sigma))",
    cdf="cexpexp(w)",
    log_cdf="log(cexpexp(w))",
    log_sf="-exp(w)",
    quantile="mu*(-log(1 - probability))**(1/sigma)",
)

log_logistic = declare(
    "log_logistic",
    "log(sigma) - log(y) + w - 2*log(1 + exp(w))",
    "positive",
    parameter("mu", "positive", "median"),
    parameter("sigma", "positive", f"1.81/{_SD_LOG}"),
    let={"w": "sigma*(log(y) - log(mu))", "angle": "pi/sigma"},
    about="Lifetimes with median mu and shape sigma, whose hazard may rise and then fall.",
    mean="where(sigma > 1, mu*angle/sin(angle), inf)",
    variance="where(sigma > 2, mu**2*(2*angle/sin(2*angle) - (angle/sin(angle))**2), inf)",
    cdf="sigmoid(w)",
    log_cdf="-softplus(-w)",
    log_sf="-softplus(w)",
    quantile="mu*exp(logit(probability)/sigma)",
)

inverse_gaussian = declare(
    "inverse_gaussian",
    "-log(2*pi)/2 - log(sigma) - 3*log(y)/2 - (y/mu - 1)**2/(2*sigma**2*y)",
    "positive",
    parameter("mu", "positive", "mean"),
    parameter("sigma", "positive", "sqrt(average((y/mean - 1)**2/y))"),
    let={
        "z": "(y/mu - 1)/(sigma*sqrt(y))",
        "mirrored": "2/(mu*sigma**2) + log_normal_cdf(-(y/mu + 1)/(sigma*sqrt(y)))",
    },
    about="Positive amounts with a long right tail; the variance is sigma^2 mu^3.",
    mean="mu",
    variance="sigma**2*mu**3",
    log_cdf="logsumexp(log_normal_cdf(z), mirrored)",
    log_sf="log_normal_cdf(-z) + log1mexp(mirrored - log_normal_cdf(-z))",
)
