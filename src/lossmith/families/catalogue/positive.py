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
    let={
        "shape": "1/sigma**2",
        "height": "exp(shape*(log(y/mu) - y/mu + 1) - stirling(shape))",
        "apart": "exp(stirling(2*shape) - 2*stirling(shape))",
    },
    about="Positive amounts whose spread grows in proportion to their mean.",
    mean="mu",
    variance="(sigma*mu)**2",
    cdf="gamma_cdf(shape, shape*y/mu)",
    log_cdf="log_gamma_cdf(shape, shape*y/mu)",
    log_sf="log_gamma_sf(shape, shape*y/mu)",
    crps="(y - mu)*(2*gamma_cdf(shape, shape*y/mu) - 1) + mu*sigma*(sqrt(2/pi)*height - apart/sqrt(pi))",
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
    crps="y + mu*(2*exp(-y/mu) - 3/2)",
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
    crps="y*(2*normal_cdf(z) - 1) - 2*exp(mu + sigma**2/2)*(normal_cdf(z - sigma) - normal_cdf(-sigma/sqrt(2)))",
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
    crps="y*(2*cexpexp(w) - 1) + mu*gamma(1 + 1/sigma)*(2**(-1/sigma) - 2*gamma_cdf(1 + 1/sigma, exp(w)))",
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
        "above": "log_normal_cdf(-z) + log1mexp(mirrored - log_normal_cdf(-z))",
    },
    about="Positive amounts with a long right tail; the variance is sigma^2 mu^3.",
    mean="mu",
    variance="sigma**2*mu**3",
    log_cdf="where(z < 1, logsumexp(log_normal_cdf(z), mirrored), log1mexp(above))",
    log_sf="above",
)

tweedie = declare(
    "tweedie",
    "where(y == 0, -exp(log_events), tweedie_series(log_scale - log(2 - nu), shape) - log(y) - exp(log_scale)*gap)",
    "nonnegative",
    parameter("mu", "positive", "mean*(1 - zeros)"),
    parameter("sigma", "positive", "(sd**2 + zeros*mean**2)/(mean**(3/2)*sqrt(1 - zeros))"),
    parameter("nu", "one_to_two", "3/2"),
    let={
        "shape": "(2 - nu)/(nu - 1)",
        "log_events": "(2 - nu)*log(mu) - log(sigma) - log(2 - nu)",
        "log_scale": "(2 - nu)*log(y) - log(sigma)",
        "ratio": "log(mu) - log(y)",
        "gap": "ratio*(exprel((2 - nu)*ratio) - exprel((1 - nu)*ratio))",
        "x": "y/(sigma*(nu - 1)*mu**(nu - 1))",
    },
    about="Amounts with exact zeros, such as claims or rainfall; the variance is sigma mu^nu.",
    atoms=(0.0,),
    mean="mu",
    variance="sigma*mu**nu",
    cdf="min(exp(-exp(log_events)) + where(y == 0, 0, exp(tweedie_below(log_events, shape, x))), 1)",
    log_sf="where(y == 0, log1mexp(-exp(log_events)), tweedie_above(log_events, shape, x))",
)

generalized_gamma = declare(
    "generalized_gamma",
    "-log(2*pi)/2 - log(sigma) - log(y) - z**2*exprel2(q*z)/2 - where(q**2 < 0.001, series, stirling(shape))",
    "positive",
    parameter("mu", "positive", f"exp({_MEAN_LOG} + {_SD_LOG}/10)"),
    parameter("sigma", "positive", _SD_LOG),
    parameter("nu", "real", f"0.2/{_SD_LOG}"),
    let={
        "z": "(log(y) - log(mu))/sigma",
        "q": "sigma*nu",
        "shape": "1/q**2",
        "series": "q**2/12 - q**6/360 + q**10/1260",
        "x": "shape*exp(q*z)",
        "normal": "normal_quantile(probability)",
        "tail": "where(nu > 0, gamma_quantile(shape, probability), gamma_upper_quantile(shape, probability))",
        "first": "where(q**2 < 1e-8, sigma**2*(1 - nu)/2, log_rising(shape, 1/nu) - log(shape)/nu)",
        "second": "where(q**2 < 1e-8, sigma**2*(2 - nu), log_rising(shape, 2/nu) - 2*log(shape)/nu)",
    },
    about="Lifetimes and amounts; nu = 1 is the gamma, nu = 0 the lognormal and nu = 1/sigma the Weibull.",
    mean="where(sigma*q > -1, mu*exp(first), inf)",
    variance="where(sigma*q > -1/2, mu**2*exp(2*first)*expm1(second - 2*first), inf)",
    cdf="where(q**2 < 1e-10, normal_cdf(z + q*(z**2 + 2)/6), where(nu > 0, gamma_cdf(shape, x), gamma_sf(shape, x)))",
    quantile="mu*where(q**2 < 1e-10, exp(sigma*(normal - q*(min(normal**2, 1500) + 2)/6)), (tail/shape)**(1/nu))",
)
