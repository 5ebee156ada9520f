"""Families for responses anywhere on the real line."""

from lossmith.families.family import declare, parameter

ALIASES = {
    "normal": "gaussian",
    "t": "student_t",
    "student": "student_t",
    "double_exponential": "laplace",
    "quantile": "asymmetric_laplace",
}

_STANDARDISED = {"z": "(y - mu)/sigma"}

gaussian = declare(
    "gaussian",
    "-log(2*pi)/2 - log(sigma) - z**2/2",
    "real",
    parameter("mu", "real", "mean"),
    parameter("sigma", "positive", "sd"),
    let=_STANDARDISED,
    about="Symmetric noise with light tails.",
    mean="mu",
    variance="sigma**2",
    cdf="normal_cdf(z)",
    log_cdf="log_normal_cdf(z)",
    log_sf="log_normal_cdf(-z)",
    crps="sigma*(abs(z)*erf(abs(z)/sqrt(2)) + sqrt(2/pi)*exp(-z**2/2) - 1/sqrt(pi))",
    quantile="mu + sigma*normal_quantile(probability)",
)

laplace = declare(
    "laplace",
    "-log(2) - log(sigma) - abs(y - mu)/sigma",
    "real",
    parameter("mu", "real", "median"),
    parameter("sigma", "positive", "mad"),
    let=_STANDARDISED,
    about="Symmetric noise with a sharp peak; fits the median.",
    mean="mu",
    variance="2*sigma**2",
    cdf="where(z < 0, exp(z)/2, 1 - exp(-z)/2)",
    log_cdf="where(z < 0, z - log(2), log1p(-exp(-z)/2))",
    log_sf="where(z < 0, log1p(-exp(z)/2), -z - log(2))",
    crps="sigma*(abs(z) + exp(-abs(z)) - 3/4)",
    quantile="mu + sigma*where(probability < 1/2, log(2*probability), -log(2*(1 - probability)))",
)

student_t = declare(
    "student_t",
    "lgamma((nu + 1)/2) - lgamma(nu/2) - log(nu*pi)/2 - log(sigma) - (nu + 1)*log(1 + z**2/nu)/2",
    "real",
    parameter("mu", "real", "median"),
    parameter("sigma", "positive", "mad"),
    parameter("nu", "positive", "5"),
    let={
        **_STANDARDISED,
        "peak": "exp(log_rising(nu/2, 1/2) - log(nu*pi)/2)",
        "fall": "exp((1 - nu)*log1p(z**2/nu)/2)",
        "apart": "exp(log_rising(nu/2, 1/2) - log_rising(nu - 1/2, 1/2))",
    },
    about="Symmetric noise with outliers; the smaller nu, the heavier the tails.",
    mean="where(nu > 1, mu, nan)",
    variance="where(nu > 2, sigma**2*nu/(nu - 2), where(nu > 1, inf, nan))",
    cdf="student_cdf(nu, z)",
    log_cdf="log_student_cdf(nu, z)",
    log_sf="log_student_cdf(nu, -z)",
    crps="where(nu <= 1/2, inf, where(abs(nu - 1) < 0.001, nan, "
    "sigma*(abs(z)*(1 - 2*student_cdf(nu, -abs(z))) + 2*peak*(fall - apart)/(1 - 1/nu))))",
    quantile="mu + sigma*student_quantile(nu, probability)",
)

asymmetric_laplace = declare(
    "asymmetric_laplace",
    "log(quantile) + log(1 - quantile) - log(sigma) - (abs(y - mu) + (2*quantile - 1)*(y - mu))/(2*sigma)",
    "real",
    parameter("mu", "real", "median"),
    parameter("sigma", "positive", "mad/2"),
    parameter("quantile", "unit", "1/2", held=0.5),
    let={**_STANDARDISED, "q": "quantile", "below": "log(q) + (1 - q)*z", "above": "log(1 - q) - q*z"},
    about="Quantile regression: mu is the quantile that the option `quantile` names.",
    mean="mu + sigma*(1 - 2*q)/(q*(1 - q))",
    variance="sigma**2*(1/q**2 + 1/(1 - q)**2)",
    log_cdf="where(z < 0, below, log1mexp(above))",
    log_sf="where(z < 0, log1mexp(below), above)",
    crps="sigma*(where(z < 0, 2*exp(below)/(1 - q) - z + (1 - 2*q)/(q*(1 - q)), "
    "2*exp(above)/q + z - (1 - 2*q)/(q*(1 - q))) - (1 - q*(1 - q))/(2*q*(1 - q)))",
    quantile="mu + sigma*where(probability < q, log(probability/q)/(1 - q), -log((1 - probability)/(1 - q))/q)",
)

logistic = declare(
    "logistic",
    "-log(sigma) - z - 2*log(1 + exp(-z))",
    "real",
    parameter("mu", "real", "median"),
    parameter("sigma", "positive", "mad/log(4)"),
    let=_STANDARDISED,
    about="Symmetric noise with tails a little heavier than the Gaussian's. For yes or no, use bernoulli.",
    mean="mu",
    variance="(pi*sigma)**2/3",
    cdf="sigmoid(z)",
    log_cdf="-softplus(-z)",
    log_sf="-softplus(z)",
    crps="sigma*(z + 2*softplus(-z) - 1)",
    quantile="mu + sigma*logit(probability)",
)

cauchy = declare(
    "cauchy",
    "-log(pi) - log(sigma) - log(1 + z**2)",
    "real",
    parameter("mu", "real", "median"),
    parameter("sigma", "positive", "iqr/2"),
    let=_STANDARDISED,
    about="Symmetric noise so wild that it has no mean; mu is the median.",
    mean="nan",
    variance="nan",
    log_cdf="where(z < -1, log(atan(-1/z)/pi), where(z > 1, log1p(-atan(1/z)/pi), log(1/2 + atan(z)/pi)))",
    log_sf="where(z > 1, log(atan(1/z)/pi), where(z < -1, log1p(atan(1/z)/pi), log(1/2 - atan(z)/pi)))",
    quantile="mu + sigma*where(probability < 1/2, -1/tan(pi*probability), 1/tan(pi*(1 - probability)))",
)

huber = declare(
    "huber",
    "-log(area) - log(sigma) - where(z**2 < nu**2, z**2/2, nu*where(z < 0, -z, z) - nu**2/2)",
    "real",
    parameter("mu", "real", "median"),
    parameter("sigma", "positive", "mad"),
    parameter("nu", "positive", "1.345", held=1.345),
    let={
        **_STANDARDISED,
        "wing": "exp(-nu**2/2)/nu",
        "core": "sqrt(2*pi)*(1 - 2*normal_cdf(-nu))",
        "area": "core + 2*wing",
        "u": "where(z < 0, -z, z)",
        "beyond": "log(wing + sqrt(2*pi)*(normal_cdf(-u) - normal_cdf(-nu)))",
        "tail": "where(z**2 < nu**2, beyond, nu**2/2 - nu*u - log(nu)) - log(area)",
        "mass": "area*min(probability, 1 - probability)",
        "inner": "-normal_quantile(normal_cdf(-nu) + (mass - wing)/sqrt(2*pi))",
    },
    about="Gaussian within nu scales of mu and Laplace beyond, so outliers have a bounded pull.",
    mean="mu",
    variance="sigma**2*(core + 4*wing*(1 + 1/nu**2))/area",
    log_cdf="where(z < 0, tail, log1mexp(tail))",
    log_sf="where(z < 0, log1mexp(tail), tail)",
    quantile="mu + sigma*sign(probability - 1/2)*where(mass < wing, nu - log(mass/wing)/nu, inner)",
)
