"""Families for counts."""

from lossmith.families.family import declare, parameter

poisson = declare(
    "poisson",
    "y*log(mu) - mu - lgamma(y + 1)",
    "count",
    parameter("mu", "positive", "mean"),
    about="Counts of independent events; the variance equals the mean.",
    mean="mu",
    variance="mu",
    cdf="gamma_sf(y + 1, mu)",
)
