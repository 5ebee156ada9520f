"""Families for proportions and angles."""

from lossmith.families.family import declare, parameter

beta = declare(
    "beta",
    "(a - 1)*log(y) + (b - 1)*log(1 - y) + lgamma(precision) - lgamma(a) - lgamma(b)",
    "unit",
    parameter("mu", "unit", "mean"),
    parameter("sigma", "unit", "sd/sqrt(mean*(1 - mean))"),
    let={
        "precision": "(1 - sigma)*(1 + sigma)/sigma**2",
        "a": "mu*precision",
        "b": "(1 - mu)*precision",
        "rest": "stirling(precision) - stirling(a) - stirling(b)",
        "height": "exp(a*log(y/mu) + b*log((1 - y)/(1 - mu)) + rest)",
        "apart": "exp(2*rest - stirling(2*precision) + stirling(2*a) + stirling(2*b))",
    },
    about="Proportions strictly between 0 and 1; the variance is sigma^2 mu (1 - mu).",
    mean="mu",
    variance="sigma**2*mu*(1 - mu)",
    cdf="beta_cdf(a, b, y)",
    log_cdf="log_beta_cdf(a, b, y/(1 - y))",
    log_sf="log_beta_cdf(b, a, (1 - y)/y)",
    crps="(y - mu)*(2*beta_cdf(a, b, y) - 1) + sqrt(2*mu*(1 - mu)/(pi*precision))*(height - apart/sqrt(2))",
    quantile="beta_quantile(a, b, probability)",
)

von_mises = declare(
    "von_mises",
    "-log(2*pi) - log_bessel_i0e(1/sigma**2) - 2*sin((y - mu)/2)**2/sigma**2",
    "angle",
    parameter(
        "mu", "real", "2*atan(average(sin(y))/(sqrt(average(sin(y))**2 + average(cos(y))**2) + average(cos(y))))"
    ),
    parameter("sigma", "positive", "sqrt(-log(average(sin(y))**2 + average(cos(y))**2))"),
    about="Angles in radians around the direction mu, with concentration 1/sigma^2.",
    mean="mu - 2*pi*ceil(mu/(2*pi) - 1/2)",
)
