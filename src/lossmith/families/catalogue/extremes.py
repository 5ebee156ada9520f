"""Families for block maxima and for excesses over a threshold."""

from lossmith.families.family import declare, parameter

ALIASES = {"generalized_extreme_value": "gev", "gpd": "generalized_pareto"}

_EULER = "0.5772156649015329"

gumbel = declare(
    "gumbel",
    "-log(sigma) - z - exp(-z)",
    "real",
    parameter("mu", "real", "mean - 0.45*sd"),
    parameter("sigma", "positive", "0.78*sd"),
    let={"z": "(y - mu)/sigma"},
    about="Maxima of many light-tailed values; mu is the mode.",
    mean=f"mu + {_EULER}*sigma",
    variance="(pi*sigma)**2/6",
    log_cdf="-exp(-z)",
    log_sf="log(cexpexp(-z))",
    quantile="mu - sigma*log(-log(probability))",
)

gev = declare(
    "gev",
    "where(nu*z > -1, -log(sigma) - (1 + nu)*w - exp(-w), -inf)",
    "real",
    parameter("mu", "real", "median - 0.4*mad"),
    parameter("sigma", "positive", "mad"),
    parameter("nu", "real", "0"),
    let={
        "z": "(y - mu)/sigma",
        "w": "z*logrel(nu*z)",
        "reduced": "-log(-log(probability))",
        # lgamma(1 - nu)/nu and (lgamma(1 - 2 nu) - 2 lgamma(1 - nu))/nu^2, by their series near zero.
        "first": f"where(nu**2 < 1e-8, {_EULER} + nu*pi**2/12 + 0.400685634*nu**2, lgamma(1 - nu)/nu)",
        "second": "where(nu**2 < 1e-7, pi**2/6 + 2.404113806*nu + 3.788131*nu**2, "
        "(lgamma(1 - 2*nu) - 2*lgamma(1 - nu))/nu**2)",
    },
    about="Block maxima, such as yearly floods; nu > 0 is a heavy tail and nu < 0 a bounded one.",
    mean="where(nu < 1, mu + sigma*first*exprel(nu*first), inf)",
    variance="where(nu < 1/2, sigma**2*exp(2*nu*first)*second*exprel(nu**2*second), inf)",
    log_cdf="where(nu*z > -1, -exp(-w), where(nu > 0, -inf, 0))",
    log_sf="where(nu*z > -1, log(cexpexp(-w)), where(nu > 0, 0, -inf))",
    quantile="where(nu*reduced < -700, mu - sigma/nu, "
    "where(abs(reduced) > 1e300, reduced, mu + sigma*reduced*exprel(nu*reduced)))",
    lowest="where(nu > 0, mu - sigma/nu, -inf)",
    highest="where(nu < 0, mu - sigma/nu, inf)",
)

generalized_pareto = declare(
    "generalized_pareto",
    "where(nu*z > -1, -log(mu) - (1 + nu)*w, -inf)",
    "positive",
    parameter("mu", "positive", "median/log(2)"),
    parameter("nu", "real", "0.1"),
    let={"z": "y/mu", "w": "z*logrel(nu*z)", "reduced": "-log(1 - probability)"},
    about="Excesses over a high threshold; mu is the scale, and nu the tail's shape as in gev.",
    mean="where(nu < 1, mu/(1 - nu), inf)",
    variance="where(nu < 1/2, mu**2/((1 - nu)**2*(1 - 2*nu)), inf)",
    log_cdf="where(nu*z > -1, log1mexp(-w), 0)",
    log_sf="where(nu*z > -1, -w, -inf)",
    crps="where(nu < 2, y + mu*(1/(2 - nu) - 2*where(nu*z > -1, w*exprel((nu - 1)*w), 1/(1 - nu))), inf)",
    quantile="where(probability < 1, mu*reduced*exprel(nu*reduced), where(nu < 0, -mu/nu, inf))",
    highest="where(nu < 0, -mu/nu, inf)",
)
