"""Families for positive amounts and lifetimes."""

from lossmith.families.family import declare, parameter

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
    quantile="mu*gamma_quantile(shape, probability)/shape",
)
