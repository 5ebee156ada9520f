"""Families for responses anywhere on the real line."""

from lossmith.families.family import declare, parameter

ALIASES = {"normal": "gaussian", "t": "student_t"}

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
    quantile="mu + sigma*where(probability < 1/2, log(2*probability), -log(2*(1 - probability)))",
)

student_t = declare(
    "student_t",
    "lgamma((nu + 1)/2) - lgamma(nu/2) - log(nu*pi)/2 - log(sigma) - (nu + 1)*log(1 + z**2/nu)/2",
    "real",
    parameter("mu", "real", "median"),
    parameter("sigma", "positive", "mad"),
    parameter("nu", "positive", "5"),
    let=_STANDARDISED,
    about="Symmetric noise with outliers; the smaller nu, the heavier the tails.",
    mean="where(nu > 1, mu, nan)",
    variance="where(nu > 2, sigma**2*nu/(nu - 2), where(nu > 1, inf, nan))",
    cdf="student_cdf(nu, z)",
    quantile="mu + sigma*student_quantile(nu, probability)",
)
